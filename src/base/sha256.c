#include "base/sha256.h"

#include <openssl/evp.h>
#include <stdio.h>

#include "base/util.h"

void sha256_add(sha256 *hash, const void *data, size_t size) {
    if (!hash->state && !hash->failed) {
        hash->state = EVP_MD_CTX_new();
        hash->failed = !hash->state || !EVP_DigestInit_ex(hash->state, EVP_sha256(), NULL);
    }
    hash->failed = hash->failed || !EVP_DigestUpdate(hash->state, data, size);
}

bool sha256_add_file(sha256 *hash, const mapped_file *file, uint64_t size, progress *job, error *err) {
    char chunk[1 << 17];
    for (uint64_t at = 0; at < size; at += sizeof chunk) {
        size_t some = MIN(sizeof chunk, size - at);
        if (!file_read_at(file, at, chunk, some, err) || (job && !progress_set(job, job->done + some, err)))
            return false;
        sha256_add(hash, chunk, some);
    }
    return true;
}

bool sha256_finish(sha256 *hash, digest *out, error *err) {
    sha256_add(hash, "", 0);
    bool ok = !hash->failed && EVP_DigestFinal_ex(hash->state, out->bytes, NULL);
    EVP_MD_CTX_free(hash->state);
    *hash = (sha256){0};
    return ok || fail(err, "libcrypto could not compute SHA-256");
}

bool sha256_bytes(const void *data, size_t size, digest *out, error *err) {
    sha256 hash = {0};
    sha256_add(&hash, data, size);
    return sha256_finish(&hash, out, err);
}

bool sha256_file(const char *path, digest *out, error *err) {
    mapped_file file;
    if (!file_map(&file, path, err))
        return false;
    sha256 hash = {0};
    bool ok = sha256_add_file(&hash, &file, file.size, NULL, err);
    file_unmap(&file);
    return sha256_finish(&hash, out, ok ? err : NULL) && ok;
}

char *digest_hex(const digest *value, char out[DIGEST_HEX_SIZE]) {
    for (size_t i = 0; i < sizeof value->bytes; i++)
        snprintf(out + 2 * i, 3, "%02x", value->bytes[i]);
    return out;
}
