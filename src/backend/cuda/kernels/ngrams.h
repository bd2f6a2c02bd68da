/* N-gram embeddings: the GPU's part of their lookup, and GATE_NGRAMS (ngrams.cu). */
#pragma once

#include "backend/cuda/kernels/streams.h"

BEGIN_C

/* One op's part of the states of a batch's segments. */
typedef struct segment_states {
    uint8_t *first; /* in state 0 */
    size_t stride;
    int words; /* of 4 bytes, with the padding */
    const batch_row *rows;
    const int32_t *first_rows; /* of each segment */
    int count;
} segment_states;

/* Copies them to `pinned`, one after another, or from there. */
void launch_move_states(const gpu *on, const segment_states *states, int32_t *pinned, bool to_host);

typedef struct ngram_gating {
    stream_rows at;
    norm_weights key_norm, value_norm;
    const float *filter;
    int taps, dilation;
    const float *in;
    float *queries; /* which y replaces */
    segment_states states;
} ngram_gating;

void launch_gate_ngrams(const gpu *on, const ngram_gating *work);

END_C
