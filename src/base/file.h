/* Reading files and making folders. Writing is in atomic_file.h. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

/* A regular file, open and mapped read-only. A zeroed one is closed. */
typedef struct mapped_file {
    char *path;
    const uint8_t *data;
    size_t size;
    int fd;
    struct file_watch *watch; /* NULL unless file_watch_start() was called */
} mapped_file;

bool file_map(mapped_file *file, const char *path, error *err);
void file_unmap(mapped_file *file);
/* Copies a range without touching the mapping, so resident memory does not grow. Safe from any thread. */
bool file_read_at(const mapped_file *file, uint64_t offset, void *out, size_t size, error *err);

/* Appends a file's bytes; "-" is standard input. More than `limit` bytes is an error. */
bool file_read(buffer *out, const char *path, size_t limit, error *err);
/* Appends a text file as UTF-8 with \n line ends. It is UTF-8, unless a BOM says UTF-16 or UTF-32. */
bool file_read_text(buffer *out, const char *path, size_t limit, error *err);
/* The same for bytes that were read already, which it changes. */
bool file_decode_text(buffer *out, buffer *raw, const char *label, error *err);
/* The name of a path in messages: "standard input" for "-". */
const char *file_label(const char *path);
/* What follows a path's last slash. */
const char *file_base_name(const char *path);
bool file_has_ending(const char *path, const char *ending);

/* Fails with the remedy if these first bytes of a file are a Git LFS pointer. */
bool file_reject_lfs_pointer(const char *path, const void *data, size_t size, error *err);

bool file_exists(const char *path);
bool file_is_folder(const char *path);
/* Whether two paths name one existing file. */
bool file_is_same(const char *a, const char *b);
/* Takes a shared lock that lasts until the process ends, so that ingot's caches do not remove the file. */
void file_hold(const char *path);
/* Whether some process holds the file, or has any other flock() on it. */
bool file_is_held(const char *path);
/* Like mkdir -p. */
bool file_make_folders(const char *path, unsigned mode, error *err);
