/* The gated delta rule (delta.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

enum {
    DELTA_SIZE = 128,    /* what the heads are padded to */
    DELTA_KEPT_ROWS = 4, /* the most taps of the convolution */
};

/* As backend/program.h's delta_op, but the filter lies tap by tap. */
typedef struct delta_rule {
    int key_heads, value_heads, head_size, taps;
    const float *filter, *decay, *decay_bias;
    norm_weights out_norm;
    bool grouped, sigmoid_gate;
} delta_rule;

typedef struct recurrence {
    delta_rule rule;
    uint8_t *states; /* this layer's part of state 0 */
    size_t state_stride;
    /* The next such layer's, to prefetch, or NULL. */
    const uint8_t *next_states;
    const float *next_filter;

    const float *in;
    int in_stride;
    float *prepared; /* scratch: rows x delta_heads() x PREPARED_SIZE */
    half_bits *operand;

    const batch_row *rows;
    const int32_t *first_rows; /* of each segment */
    int row_count, segment_count;
} recurrence;

enum {
    PREPARED_SIZE = DELTA_SIZE + 4,
};

/* The heads of q, k and v together. */
HOST_AND_DEVICE int delta_heads(const delta_rule *rule) {
    return 2 * rule->key_heads + rule->value_heads;
}

/* A state is each value head's matrix, and then the filter's last inputs: that of position p in row p %
 * DELTA_KEPT_ROWS.
 */
HOST_AND_DEVICE size_t delta_state_bytes(const delta_rule *rule) {
    return sizeof(float) * DELTA_SIZE *
           (size_t)(rule->value_heads * DELTA_SIZE + DELTA_KEPT_ROWS * delta_heads(rule));
}

void launch_delta(const gpu *on, const recurrence *work);

END_C
