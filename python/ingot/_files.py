"""Where the package's native files are, and the certificates that they trust."""

import os
from pathlib import Path

HERE = Path(__file__).parent
PROGRAM = HERE / "bin" / "ingot"
LIBRARY = HERE / "lib" / "libingot.so"

SYSTEM_STORES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu and Arch
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",
)


def name_certificates() -> None:
    """A wheel's libcurl knows only where the machine that built it kept its certificates. The system's come
    first, since they hold a company's own. SSL_CERT_FILE and its like override this variable."""
    store = next((path for path in SYSTEM_STORES if os.path.isfile(path)), None)
    if store is None:
        import certifi

        store = certifi.where()
    os.environ.setdefault("INGOT_CA_FILE", store)
