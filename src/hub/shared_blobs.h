/* huggingface_hub 2 keeps a file that came by Xet once for all repositories, as CACHE/blobs/AB/ABCD...,
 * beside its .refs (a list of links to it) and its .lock. A repository's blobs/HASH is then a link to that
 * file. */
#pragma once

#include <sys/types.h>

#include "base/buffer.h"
#include "base/folder.h"

typedef struct shared_blob {
    const char *path;
    dev_t device;
    ino_t inode;
    folder_usage usage;
    ARRAY(const char *) users; /* the folders of the repositories that link to it, data sets included */
} shared_blob;

/* A zeroed one is empty. */
typedef struct shared_blobs {
    const char *cache;
    ARRAY(shared_blob) blobs;
    bool users_unknown; /* some repository could not be read, so no blob is sure to be unused */
    arena mem;
} shared_blobs;

/* `cache` must outlive the result. Free it whether this succeeds or not. */
bool shared_blobs_scan(shared_blobs *out, const char *cache, error *err);
void shared_blobs_free(shared_blobs *self);

/* `repo` is a repository's folder, or NULL to ask whether nothing uses the blob. */
bool shared_blob_belongs_to(const shared_blobs *self, const shared_blob *blob, const char *repo);
/* Removes the blobs that belonged to `repo` at the scan, unless something links to them now. */
bool shared_blobs_release(const shared_blobs *self, const char *repo, error *err);
