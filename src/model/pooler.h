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
    const float *weight, *bias; /* bias may be NULL */
    int outputs;
    bool has_tanh;
} dense_layer;

typedef struct pooler {
    pooling rows; /* the mean, the first or the last */
    int width;
    norm last_norm; /* absent if the weight is NULL */
    /* What the pooled row then goes through: Dense modules, or a classifier. */
    dense_layer layers[MODEL_MAX_DENSE];
    int layer_count;
    bool ranks; /* the result is the first output, less the second if there is one */
} pooler;

/* The values in a result, and in the scratch space. */
int pooler_size(const pooler *self);
size_t pooler_scratch_size(const pooler *self);

/* Takes in the row at `position` of an input of `length` tokens. Rows come in order, `scratch` is kept from
 * one to the next, and `out` holds the result after the last. */
void pooler_add(const pooler *self, const float *row, int position, int length, float *scratch, float *out);

/* Scales a vector to length 1, unless it is zero. */
void vector_normalize(float *values, int count);
