/* From the rows that leave the last layer to an input's embedding or score. It is little work, so the host
 * does it whatever the device. */
#pragma once

#include "model/family.h"

/* sentence-transformers' truncate_dim, and the default prompt that it puts before each text. */
#define EMBEDDING_DIMENSIONS_KEY "ingot.embedding.dimensions"
#define EMBEDDING_PROMPT_KEY "ingot.embedding.prompt"
/* Its max_seq_length, which is the default context. */
#define EMBEDDING_MAX_TOKENS_KEY "ingot.embedding.max_tokens"

typedef struct dense_layer {
    const float *weight, *bias;
} dense_layer;

typedef struct pooler {
    pooling kind;
    int width;
    norm last_norm;            /* absent if the weight is NULL */
    dense_layer hidden, score; /* POOLING_RANK: score(tanh(hidden(first row))) */
} pooler;

/* The values in a result. */
static inline int pooler_size(const pooler *self) {
    return self->kind == POOLING_RANK ? 1 : self->width;
}

/* Takes in the row at `position` of an input of `length` tokens. Rows come in order, and `out` holds the
 * result after the last. `scratch` has room for a row. */
void pooler_add(const pooler *self, const float *row, int position, int length, float *scratch, float *out);

/* Scales a vector to length 1, unless it is zero. */
void vector_normalize(float *values, int count);
