/* The folder of saved states: private to the user, capped in size, and shared by processes without locks. */
#pragma once

#include <limits.h>

#include "base/sha256.h"
#include "format/gguf.h"

#define STATE_SUFFIX ".state"

typedef struct cache_folder {
    char path[PATH_MAX - 64]; /* leaves room for a file's name */
    uint64_t limit;
    uint64_t size;  /* of the states, at the last count */
    uint64_t added; /* by this process since then */
} cache_folder;

/* Makes `cache_dir`/states, and fails if anyone else could read or write there. */
bool cache_folder_open(cache_folder *folder, const char *cache_dir, uint64_t limit, error *err);
/* Counts the states and, if `wanted` more bytes would pass the limit or nearly fill the disk, removes the
 * least recently used. */
void cache_folder_trim(cache_folder *folder, uint64_t wanted);
/* Removes the files of retired formats. */
void cache_folder_remove_retired(const cache_folder *folder);
/* For a write that failed. If the disk lacks room for `wanted` bytes, removes the least recently used states
 * to make it, and returns true. */
bool cache_folder_yield_to_full_disk(cache_folder *folder, uint64_t wanted);
/* Call before adding a file; it trims when that is due. */
void cache_folder_make_room(cache_folder *folder, uint64_t size);
/* The most that one sequence may take without evicting its own start. */
uint64_t cache_folder_budget(const cache_folder *folder);
/* Sets a file's time of last use, in nanoseconds since 1970. False if there is no such file. */
bool cache_folder_touch(const char *path, int64_t time);
int64_t cache_folder_now(void);

/* A SHA-256 identity of a model's bytes. The folder remembers it for as long as the files are not touched. */
bool cache_folder_identify(const cache_folder *folder, const gguf *model_file, digest *out, error *err);
