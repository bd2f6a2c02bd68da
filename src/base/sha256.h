/* SHA-256, the identity of everything that we store. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/file.h"
#include "base/report.h"

typedef struct digest {
    uint8_t bytes[32];
} digest;

enum {
    DIGEST_HEX_SIZE = 65,
};

/* A zeroed one is ready. Every hash that was added to must be finished, which frees it. */
typedef struct sha256 {
    void *state;
    bool failed;
} sha256;

void sha256_add(sha256 *hash, const void *data, size_t size);
/* Adds a file's first `size` bytes, and counts them in `job` unless that is NULL. */
bool sha256_add_file(sha256 *hash, const mapped_file *file, uint64_t size, progress *job, error *err);
bool sha256_finish(sha256 *hash, digest *out, error *err);
bool sha256_bytes(const void *data, size_t size, digest *out, error *err);
bool sha256_file(const char *path, digest *out, error *err);

/* Lower case and NUL-terminated; returns `out`. */
char *digest_hex(const digest *value, char out[DIGEST_HEX_SIZE]);
