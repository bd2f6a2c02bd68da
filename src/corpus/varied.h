/* The built-in varied text as one model's tokens, and even samples of it. */
#pragma once

#include "corpus/corpus.h"
#include "corpus/varied_text.h"

/* A zeroed one is empty, and mixes nothing in. */
typedef struct varied_corpus {
    corpus fitted[TEXT_KINDS], held_out[TEXT_KINDS];
} varied_corpus;

/* Chats and tool calls go through the template in `meta`, if it takes them. Free `out` whether this succeeds
 * or not. */
bool varied_encode(varied_corpus *out, const tokenizer *tok, const metadata *meta, error *err);
void varied_free(varied_corpus *v);

size_t varied_fitted_tokens(const varied_corpus *v);
/* Each writes exactly `count` tokens, which must be no more than there are. */
void varied_take_fitted(const varied_corpus *v, int32_t *out, size_t count);
void varied_take_held_out(const varied_corpus *v, text_kind kind, int32_t *out, size_t count);
