/* A folder of plain files that appears whole or not at all. */
#pragma once

#include "base/arena.h"
#include "base/json.h"

/* It is filled under a hidden name beside its place. A zeroed one is closed. */
typedef struct atomic_folder {
    const char *path;
    const char *temporary; /* where to put the files */
    arena mem;
} atomic_folder;

/* Fails unless `path` is free or an empty folder. Discard the folder whether this succeeds or not. */
bool atomic_folder_create(atomic_folder *folder, const char *path, error *err);
/* Writes one small file in it. */
bool atomic_folder_save(atomic_folder *folder, const char *name, const void *data, size_t size, error *err);
/* The same for JSON, which it releases. */
bool atomic_folder_save_json(atomic_folder *folder, const char *name, json_t *value, error *err);
bool atomic_folder_commit(atomic_folder *folder, error *err);
/* Closes it, and removes the files unless they were committed. */
void atomic_folder_discard(atomic_folder *folder);
