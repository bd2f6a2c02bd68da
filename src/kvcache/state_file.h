/* One saved page, or a snapshot with its last page. Its file starts with a label that spells out all that the
 * state depends on; a reader builds the label that it wants and compares every byte. The file's name, a hash,
 * only finds the candidate. */
#pragma once

#include "kvcache/cache_namespace.h"
#include "kvcache/image_mark.h"

/* The part of a label that one engine never changes. */
typedef struct state_header {
    char magic[8];
    uint32_t version, page_tokens;
    uint64_t page_bytes, state_bytes;
    digest weights;
    char program[32];
    char profile[128];
} state_header;

/* The state after `count` tokens. The file holds the page with the last of them. */
typedef struct state_key {
    const state_header *header;
    const cache_namespace *cache_namespace;
    const int32_t *tokens; /* from image_marks_hash_tokens() */
    int count;
    const image_mark *images;
    int image_count; /* of which those that start before `count` matter */
    bool snapshot;   /* the backend's state follows the page */
} state_key;

/* `weights` identifies the files that the backend runs. */
state_header state_header_of(const backend *store, const char *profile, digest weights);

/* Whether an open file is a saved state in a format that is no longer read. */
bool state_file_is_retired(int fd);

/* A name is built up a token at a time, from the name of the empty state. */
uint64_t state_name_start(const state_header *header, const cache_namespace *within);
uint64_t state_name_extend(uint64_t name, const int32_t *tokens, int count);

size_t state_file_size(const state_key *key);
/* Replaces `image` with the file's bytes, and returns where its page goes; NULL if memory ran out. */
void *state_file_start(buffer *image, const state_key *key);
/* Adds the checksum, once the page is in place. */
void state_file_add_hash(buffer *image);
/* Reads a file into `image` and returns its page, or NULL unless the file is whole and is the key's. */
const void *state_file_read(buffer *image, const char *path, const state_key *key, error *err);
