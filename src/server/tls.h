/* The certificate and the key with which the server speaks TLS. */
#pragma once

#include "base/buffer.h"

/* Both are PEM text. A zeroed one is empty. */
typedef struct tls_identity {
    buffer certificate, key;
} tls_identity;

/* Reads and checks them, since libmicrohttpd would only say that it can't start. Free *out whatever the
 * result. */
bool tls_identity_read(tls_identity *out, const char *certificate_path, const char *key_path, error *err);
void tls_identity_free(tls_identity *self);
