/* Which tokens spell the beginning of a term's text. */
#pragma once

#include "grammar/term.h"
#include "grammar/trie.h"

enum {
    MASK_CACHE_SIZE = 96,
};

typedef ARRAY(uint32_t) node_list;

/* The part of a mask that depends only on one head and the bytes that can follow it. */
typedef struct cached_mask {
    term head;
    byte_set follow;  /* the bytes that can come after it */
    uint64_t *inside; /* the tokens that stay within it */
    node_list exits;  /* the trie nodes whose byte can be the first after it */
    uint64_t used;
} cached_mask;

/* Set the first two fields and zero the rest. */
typedef struct masker {
    term_store *store;
    const token_trie *trie;
    cached_mask cache[MASK_CACHE_SIZE];
    uint64_t clock;
    int splits_left;
} masker;

/* Sets the bits of the tokens that can begin `state` as text. */
void masker_add(masker *m, term state, uint64_t *mask);
/* Drops the cache, as must be done when the store's terms are renumbered. The masker stays usable. */
void masker_clear(masker *m);
