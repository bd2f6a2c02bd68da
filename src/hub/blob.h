/* A blob is named by its hash: the SHA-256 of an LFS file, and else Git's SHA-1. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* Every check that was started must be finished, which frees it. Finishing a zeroed one only fails. */
typedef struct blob_check {
    const char *name;
    void *state;
    bool failed;
} blob_check;

void blob_check_start(blob_check *check, const char *name, uint64_t size);
void blob_check_add(blob_check *check, const void *data, size_t size);
/* Fails only if no hash could be computed. */
bool blob_check_finish(blob_check *check, bool *matches, error *err);

/* "SHA-256" or "Git hash". */
const char *blob_hash_kind(const char *name);
