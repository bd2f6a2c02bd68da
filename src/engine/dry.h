/* DRY ("don't repeat yourself"), p-e-w's sampler from text-generation-webui. A token that would continue a
 * repeat of n tokens loses multiplier * base^(n - allowed_length), once n reaches allowed_length. */
#pragma once

#include "engine/sampler.h"

enum {
    DRY_LONGEST_REPEAT = 256, /* a longer one counts as this long */
    DRY_MAX_BREAKERS = 64,
    DRY_MAX_BREAKER_SIZE = 64,
};

static inline size_t dry_breakers_size(const tokenizer *tok) {
    return (tokenizer_size(tok) + 63) / 64 * sizeof(uint64_t);
}

/* Returns `sampling.dry_breakers`, which the caller frees: the tokens whose text holds one of these strings,
 * and the last token of a string that takes several. NULL `strings` means the usual four. */
uint64_t *dry_find_breakers(const tokenizer *tok, const meta_string *strings, size_t count, error *err);

/* Calls `found` for each place where the text's end occurred before, with the token that came next there. */
typedef void dry_visitor(void *context, int32_t token, int length);
void dry_find_repeats(const sampling *how, history past, dry_visitor *found, void *context);
float dry_penalty(const sampling *how, int length);
