#include "server/tls.h"

#include <openssl/pem.h>

#include "base/file.h"
#include "base/report.h"

enum {
    PEM_FILE_LIMIT = 1 << 20,
};

static bool check_pair(const tls_identity *self, const char *certificate_path, const char *key_path,
                       error *err) {
    BIO *chain = BIO_new_mem_buf(buffer_text(&self->certificate), -1),
        *secret = BIO_new_mem_buf(buffer_text(&self->key), -1);
    X509 *certificate = chain ? PEM_read_bio_X509(chain, NULL, NULL, NULL) : NULL;
    /* Without this empty passphrase, libcrypto would ask the terminal for one. */
    EVP_PKEY *key = secret ? PEM_read_bio_PrivateKey(secret, NULL, NULL, "") : NULL;
    bool ok = (certificate || fail(err, "%s: holds no PEM certificate", certificate_path)) &&
              (key || fail(err, "%s: holds no PEM private key, or one that needs a passphrase", key_path)) &&
              (X509_check_private_key(certificate, key) == 1 ||
               fail(err, "%s: is not the key of the first certificate in %s", key_path, certificate_path));
    if (ok && X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0)
        log_line(LOG_WARN, "%s: the certificate has expired, so clients will refuse it", certificate_path);
    EVP_PKEY_free(key);
    X509_free(certificate);
    BIO_free(secret);
    BIO_free(chain);
    return ok;
}

bool tls_identity_read(tls_identity *out, const char *certificate_path, const char *key_path, error *err) {
    if (!certificate_path || !key_path)
        return fail_as(err, ERROR_USAGE, "TLS needs both --ssl-cert-file and --ssl-key-file");
    return file_read_text(&out->certificate, certificate_path, PEM_FILE_LIMIT, err) &&
           file_read_text(&out->key, key_path, PEM_FILE_LIMIT, err) &&
           check_pair(out, certificate_path, key_path, err);
}

void tls_identity_free(tls_identity *self) {
    buffer_free(&self->certificate);
    buffer_free(&self->key);
}
