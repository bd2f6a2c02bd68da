/* One repository's part of huggingface_hub's cache:
 *   models--ORG--NAME/blobs/HASH             contents; HASH.incomplete while they arrive
 *                     snapshots/COMMIT/FILE  a relative link to a blob
 *                     refs/REVISION          the commit that a branch or tag last meant
 *                     trees/COMMIT.json      the commit's files
 *   .locks/models--ORG--NAME/HASH.lock       held with flock() by whoever writes the blob
 * Names must have passed the checks of names.h, which also make every path fit. */
#pragma once

#include "base/error.h"
#include "hub/names.h"

enum {
    CACHE_PATH_SIZE = 4096,
};

typedef struct repo_cache {
    const char *root;
    char folder[208];
} repo_cache;

void cache_open(repo_cache *cache, const char *root, const char *repo);
/* A path inside the repository's folder; returns `out`. */
char *cache_path(char out[CACHE_PATH_SIZE], const repo_cache *cache, const char *format, ...)
    PRINTF_LIKE(3, 4);
bool cache_make_parent(const char *path, error *err);

bool cache_read_ref(const repo_cache *cache, const char *revision, char commit[COMMIT_DIGITS + 1]);
/* Writes a ref or a tree. Those only save requests, so a failure (a read-only cache) is just logged. */
void cache_remember(const char *path, const char *text);

/* Waits for a blob's lock. Closing *fd releases it. */
bool cache_lock(const repo_cache *cache, const char *hash, int *fd, error *err);
/* Notes that a blob's contents have the hash that it is named by. */
void cache_mark_verified(const char *path, const char *hash);
bool cache_link(const repo_cache *cache, const char *commit, const char *name, const char *hash, error *err);
