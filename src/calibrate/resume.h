/* The work that a calibration has done so far, kept so that the same command goes on from there. It tells of
 * the text, so it lies in ingot's cache, privately, and never beside the output. A calibration needs none of
 * it: what cannot be saved gives a warning, and what cannot be loaded is done again. */
#pragma once

#include "base/atomic_file.h"
#include "base/sha256.h"
#include "convert/source.h"

/* A zeroed one keeps nothing. */
typedef struct resume_store {
    const char *cache, *folder; /* ingot's cache, and the store within it */
    digest
        identity; /* of the source and of this program, so an entry is only read by the code that wrote it */
    path_list used;
    bool read_only, has_resumed;
    arena mem;
} resume_store;

/* Hashes the source, and removes entries that were abandoned long ago. Close it whether this succeeds or not.
 */
bool resume_open(resume_store *store, const source *src, error *err);
/* With `finished`, removes every entry that was saved or loaded. */
void resume_close(resume_store *store, bool finished);

/* Makes a key, which starts as the store's identity, depend on more bytes. */
bool resume_extend_key(digest *key, const void *data, size_t size, error *err);

/* One entry that is being saved or loaded. The same calls of resume_transfer() do either. */
typedef struct resume_entry {
    resume_store *store;
    bool saving, failed;
    error why;
    atomic_file out;
    sha256 hash;
    mapped_file in;
    uint64_t at;
} resume_entry;

/* `part` numbers the entries of one key. Unless these are false, resume_end() must follow. Only an entry that
 * is whole begins to load. */
bool resume_begin_save(resume_entry *e, resume_store *store, const digest *key, size_t part);
bool resume_begin_load(resume_entry *e, resume_store *store, const digest *key, size_t part);
void resume_transfer(resume_entry *e, void *data, size_t size);
/* Fails only if loading did, which has then overwritten the caller's data. */
bool resume_end(resume_entry *e, error *err);
