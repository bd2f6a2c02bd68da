/* SentencePiece's precompiled normalization rules: a double-array trie from characters to their replacements.
 */
#pragma once

#include "format/metadata.h"

/* A zeroed one changes nothing. */
typedef struct charsmap {
    const uint32_t *units;
    size_t unit_count;
    const char *replacements; /* end to end, each with its NUL */
} charsmap;

/* Checks the stored form, which is not trusted, and copies it into `mem`. */
bool charsmap_load(charsmap *map, meta_string stored, arena *mem, error *err);
/* Appends the normalized text, which is valid UTF-8. A byte that is not counts as U+FFFD. */
void charsmap_apply(const charsmap *map, meta_string text, buffer *out);
