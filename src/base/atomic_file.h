/* The one way to write a file: it appears whole or not at all. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

/* A zeroed one is closed. Where the system allows it the file has no name until it is committed, so even
 * kill -9 leaves nothing behind. */
typedef struct atomic_file {
    char *path;
    char *temporary; /* NULL while the file has no name */
    int fd;          /* open for reading too */
    uint64_t end;    /* where atomic_file_write() continues */
} atomic_file;

/* Reserves `size` bytes (0 if unknown), so that a full disk shows before any work. The file then has that
 * size and reads as zeros. `mode` is 0666 or 0600, less the umask. */
bool atomic_file_create(atomic_file *file, const char *path, uint64_t size, unsigned mode, error *err);
bool atomic_file_write(atomic_file *file, const void *data, size_t size, error *err);
/* Safe from several threads at once. */
bool atomic_file_write_at(const atomic_file *file, uint64_t offset, const void *data, size_t size,
                          error *err);
/* Syncs, publishes and closes, whatever the result. Without `replace`, an existing file is an error. */
bool atomic_file_commit(atomic_file *file, bool replace, error *err);
/* Drops an uncommitted file; does nothing to a closed one. */
void atomic_file_discard(atomic_file *file);

/* Fails as atomic_file_create() would, and leaves nothing: for work that writes only at its end. */
bool atomic_file_check(const char *path, error *err);

/* Create, write and commit in one call, replacing any earlier file. */
bool atomic_file_save(const char *path, const void *data, size_t size, unsigned mode, error *err);
