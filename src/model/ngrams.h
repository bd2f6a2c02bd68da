/* N-gram embeddings, which Qwen calls per-layer embeddings (PLE): see ngram_hash and GATE_NGRAMS. */
#pragma once

#include "model/builder.h"

#define NGRAM_TABLE "per_layer_token_embd"

/* These are 0 but in the layer that has_ngrams. */
extent extent_ngram_head, extent_ngram_heads, extent_ngram_rows, extent_ngram_scale, extent_ngram_streams;
extent extent_ngram_taps;

/* One of a hash's lists of numbers: its key in a GGUF, and its tensor beside the table in a checkpoint. */
typedef struct ngram_list {
    const char *key, *source;
    uint64_t *values;
    size_t count;
} ngram_list;

enum {
    NGRAM_LISTS = 3,
};

/* The hash's sizes must have been checked. */
void ngram_lists(ngram_hash *hash, ngram_list out[NGRAM_LISTS]);
/* The hash's lists are checked only once the table's rows are known. */
bool ngrams_check(const model_shape *shape, error *err);
/* The ops that keep state, as mixer.outline gives them. */
op ngrams_outline_lookup(const model_shape *shape);
op ngrams_outline_gate(const model_shape *shape);
/* residual += the gated embeddings of the row's n-grams */
void emit_ngrams(builder *b);
