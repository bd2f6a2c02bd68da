/* Finds a token by its text. */
#pragma once

#include "tokenizer/tokenizer.h"

typedef struct token_index {
    const meta_string *texts; /* by id; not owned */
    int32_t *slots;
    size_t mask;
    uint64_t seed; /* random, so that no file can be built to collide */
} token_index;

/* An empty index with room for all `count` texts. */
bool index_create(token_index *index, const meta_string *texts, size_t count, arena *mem, error *err);
/* Of two tokens with one text, the first added is the one found. */
void index_add(token_index *index, int32_t id);
int32_t index_find(const token_index *index, const char *text, size_t size);
/* The same for a caller that tries ever longer texts, and keeps fnv1a(index->seed, text, size) as they grow.
 */
int32_t index_find_hashed(const token_index *index, uint64_t hash, const char *text, size_t size);
/* The slots that an open-addressed table of `count` entries gets: a power of two, at most half full. */
size_t index_slot_count(size_t count);
