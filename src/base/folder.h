/* Whole folders: their names, their size, their removal, and the disk that they are on. */
#pragma once

#include <stdint.h>

#include "base/arena.h"

typedef struct folder_listing {
    const char **paths; /* each begins with the folder's own, and they are sorted */
    size_t count;
} folder_listing;

/* A folder that doesn't exist is empty. */
bool folder_list(folder_listing *out, const char *folder, arena *mem, error *err);

typedef struct folder_usage {
    uint64_t bytes;
    int64_t modified; /* the latest of its files, in seconds since 1970 */
} folder_usage;

/* Both also take a plain file, and neither follows a link. The first adds to *usage. */
bool folder_measure(const char *path, folder_usage *usage, error *err);
bool folder_remove(const char *path, error *err);

/* The bytes that are free where the folder is or would be made. Fails if this user can't write there. */
bool folder_room(const char *folder, uint64_t *bytes, error *err);
