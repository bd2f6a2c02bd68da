/* Finds added tokens, which are cut out of a text before it is split into words. */
#pragma once

#include "tokenizer/tokenizer.h"

typedef struct added_token {
    meta_string text; /* not empty, and not owned */
    int32_t id;
    uint8_t matching; /* MATCH_* */
    bool is_control;
} added_token;

/* Push the tokens, then call added_prepare(). Release with free(set.tokens.items). */
typedef struct added_set {
    ARRAY(added_token) tokens;
    bool begins[256]; /* whether any token begins with this byte */
} added_set;

void added_prepare(added_set *set);

typedef struct added_match {
    size_t start, end; /* with any white space that the token swallows */
    int32_t id;
} added_match;

/* The leftmost, then longest, token at or after `from` that the options allow. If there is none, an empty
 * match of TOKEN_NONE at the end of the text. */
added_match added_find(const added_set *set, meta_string text, size_t from, encode_options options);
