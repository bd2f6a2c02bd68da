/* The inside of a token_trie. */
#pragma once

#include "grammar/matcher.h"

enum {
    PLAIN_TOKEN_LIMIT = 32,  /* characters; a longer token counts as not plain */
    TOKEN_BYTE_LIMIT = 1024, /* a longer token is never allowed as text */
};

/* Tokens with the same bytes are siblings, of which only the last has children. */
typedef struct trie_node {
    uint32_t children; /* the index of the first child; the others follow it */
    int32_t token;     /* that ends here, or TOKEN_NONE */
    uint32_t child_count;
    uint8_t byte;
    uint8_t longest; /* the most characters of any token from here down; UINT8_MAX if one is not plain */
} trie_node;

struct token_trie {
    const tokenizer *tok;
    size_t words;
    ARRAY(trie_node) nodes;
    uint32_t all, not_plain; /* two roots: every token that is text, and those that `plain` leaves out */
    /* Mask n holds the tokens that are at most n plain characters, the last of which may be unfinished. */
    uint64_t *plain;
    uint64_t *ordinary; /* every token that is in use and does not end generation */
    token_list ends;
};

/* A token's bytes, or none if it does not stand for text. */
meta_string trie_token_text(const token_trie *trie, int32_t id);

static inline void mask_set(uint64_t *mask, int32_t id) {
    mask[id >> 6] |= (uint64_t)1 << (id & 63);
}
