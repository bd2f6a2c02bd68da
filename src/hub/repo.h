/* A repository pinned to one commit, and the list of its files. */
#pragma once

#include "hub/cache.h"
#include "hub/http.h"
#include "hub/hub.h"

typedef struct hub_repo {
    const char *name;
    char *revision;
    char commit[COMMIT_DIGITS + 1];
    /* Each file's name, mapped to {"size", "blob_id", "lfs_sha256"} as in a cached tree. Where an offline
     * cache has no tree, these are the snapshot's files, with sizes only. */
    json_t *files;
    hub_settings settings;
    repo_cache cache;
    http_client http;
    bool offline;
    error why_offline;
} hub_repo;

/* Asks the hub, or else the cache. Close the repository whatever the result. */
bool repo_open(hub_repo *repo, const hub_reference *ref, arena *mem, error *err);
/* Call when the cache lacks a file. If only the hub's rate limit made the repository fall back on the cache,
 * this waits it out and opens the repository again. Otherwise it is false, and leaves *err alone. */
bool repo_wait_for_hub(hub_repo *repo, error *err);
/* Updates refs/REVISION. Call it after the downloads, so that the ref never names a partial snapshot. */
void repo_remember_revision(const hub_repo *repo);
void repo_close(hub_repo *repo);

static inline uint64_t repo_file_size(const json_t *file) {
    return (uint64_t)json_integer_value(json_object_get(file, "size"));
}

/* The name of a file's blob: its SHA-256 if it is stored in LFS, else Git's SHA-1. */
static inline const char *repo_file_hash(const json_t *file) {
    return json_member_string(file, json_member(file, "lfs_sha256") ? "lfs_sha256" : "blob_id");
}
