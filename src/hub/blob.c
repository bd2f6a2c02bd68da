#include "hub/blob.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

#include "base/sha256.h"
#include "hub/names.h"

static bool is_lfs(const char *name) {
    return strlen(name) == SHA256_DIGITS;
}

void blob_check_start(blob_check *check, const char *name, uint64_t size) {
    *check = (blob_check){.name = name, .state = EVP_MD_CTX_new()};
    check->failed =
        !check->state || !EVP_DigestInit_ex(check->state, is_lfs(name) ? EVP_sha256() : EVP_sha1(), NULL);
    char header[32];
    if (!is_lfs(name))
        blob_check_add(check, header, (size_t)snprintf(header, sizeof header, "blob %" PRIu64, size) + 1);
}

void blob_check_add(blob_check *check, const void *data, size_t size) {
    check->failed = check->failed || !EVP_DigestUpdate(check->state, data, size);
}

bool blob_check_finish(blob_check *check, bool *matches, error *err) {
    digest found = {0};
    char hex[DIGEST_HEX_SIZE];
    bool ok = check->state && !check->failed && EVP_DigestFinal_ex(check->state, found.bytes, NULL);
    *matches = ok && strncmp(digest_hex(&found, hex), check->name, strlen(check->name)) == 0;
    EVP_MD_CTX_free(check->state);
    *check = (blob_check){0};
    return ok || fail(err, "libcrypto could not compute a hash");
}

const char *blob_hash_kind(const char *name) {
    return is_lfs(name) ? "SHA-256" : "Git hash";
}
