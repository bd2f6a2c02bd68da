#!/bin/bash
# Installs ingot with pip in bare Debian roots, and uses it there. It needs root, debootstrap and the network.
#
#   scripts/check_wheel.sh FOLDER [WHEEL]
#
# One root has only Python, and gets the wheel (by default the one in build/). The other also has the build
# tools, and installs this repository's HEAD from a git URL. Both are kept in FOLDER for the next run.
# LANG, CMAKE_ARGS and the SKBUILD_ and CCACHE_ variables reach the build, and a CCACHE_DIR is shared with it.
set -euo pipefail

repository=$(cd "$(dirname "$0")/.." && pwd)
mkdir -p "$1"
work=$(cd "$1" && pwd)
mirror=${DEBIAN_MIRROR:-http://deb.debian.org/debian}
suite=${DEBIAN_SUITE:-bookworm}
trusted=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}

# inside ROOT COMMAND...: its mounts and processes are private, so they end with the command.
inside() {
    local passed
    mapfile -t passed < <(env | grep -E '^(LANG=|CMAKE_ARGS=|SKBUILD_|CCACHE_|HF_HUB_.*TIMEOUT=)' || true)
    cp /etc/resolv.conf /etc/hosts "$1/etc"
    unshare --mount --pid --fork --kill-child sh -ec '
        mount -t proc proc "$0/proc"
        [ -z "${CCACHE_DIR:-}" ] || { mkdir -p "$0$CCACHE_DIR"; mount --bind "$CCACHE_DIR" "$0$CCACHE_DIR"; }
        exec chroot "$0" "$@"' "$1" env -i HOME=/root PATH=/check/venv/bin:/usr/sbin:/usr/bin "${passed[@]}" "${@:2}"
}

make_roots() {
    if [ ! -d "$work/python" ]; then
        rm -rf "$work/new"
        debootstrap --variant=minbase --include=python3 "$suite" "$work/new" "$mirror" >"$work/debootstrap.log"
        mv "$work/new" "$work/python"
    fi
    if [ ! -d "$work/tools" ]; then
        rm -rf "$work/new"
        cp -a "$work/python" "$work/new"
        mv "$work/new" "$work/tools"
    fi
    inside "$work/tools" DEBIAN_FRONTEND=noninteractive sh -c 'apt-get update && apt-get install -y "$@"' sh \
        --no-install-recommends git ccache $("$repository/scripts/setup.sh" list) >"$work/apt.log"
}

# check ROOT REQUIREMENT. Debian's Python has no pip, so pip runs from its own wheel.
check() {
    inside "$1" python3 -m venv --without-pip /check/venv
    inside "$1" python "/check/$(basename "$1"/check/pip-*.whl)/pip" install -q --no-index --find-links /check "$2"
    # A network that inspects TLS has an authority of its own. It goes where ingot must look in this root.
    for store in "$1"/etc/ssl/certs/ca-certificates.crt "$1"/check/venv/lib/*/site-packages/certifi/cacert.pem; do
        [ ! -f "$store" ] || { cat "$trusted" >>"$store"; break; }
    done
    inside "$1" HF_HOME=/check/hub INGOT_CACHE=/check/cache python /check/use_installed.py /check
}

stock() {
    rm -rf "$1/check"
    python3 -m pip download -q --dest "$1/check" pip certifi scikit-build-core
    cp "$repository/tests/wheel/use_installed.py" "$repository/tests/fixtures/tiny-q8_0.gguf" "$1/check"
}

make_roots

echo "== the wheel, with only Python"
wheel=${2:-$(ls "$repository"/build/ingot-*.whl)}
stock "$work/python"
cp "$wheel" "$work/python/check"
inside "$work/python" sh -c '! command -v cc && ! ldconfig -p | grep -E "libcurl|blas" && [ ! -e /etc/ssl/certs/ca-certificates.crt ]'
check "$work/python" "/check/$(basename "$wheel")"

echo "== a git URL, with the build tools"
stock "$work/tools"
# Not a shallow copy: pip clones with a filter, and git 2.39 then fetches from such a one without end.
git clone -q --bare --no-local --single-branch "$repository" "$work/tools/check/ingot.git"
check "$work/tools" git+file:///check/ingot.git
