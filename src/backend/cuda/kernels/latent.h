/* Latent attention's matrices, one a head: into the latent's space before the softmax, and out of it after
 * (latent.cu). */
#pragma once

#include "backend/cuda/kernels/mqa.h"

BEGIN_C

enum {
    HEAD_BAND = 16, /* outputs that a warp takes */
    MAX_HEAD_INPUTS = 512,
};

/* f16, by head, output and input. Zeros pad the outputs to whole bands, and the inputs to VECTOR_BLOCK. */
typedef struct head_matrices {
    const half_bits *weights;
    int inputs;
    int outputs; /* a multiple of 4 */
} head_matrices;

HOST_AND_DEVICE int padded_inputs(const head_matrices *m) {
    return ROUND_UP(m->inputs, VECTOR_BLOCK);
}

HOST_AND_DEVICE size_t head_weight_count(const head_matrices *m) {
    return (size_t)ROUND_UP(m->outputs, HEAD_BAND) * padded_inputs(m);
}

/* Fills the start of each query from the op's input, where heads lie `step` apart. It must follow
 * launch_prepare(), beside which it runs. */
void launch_absorb(const gpu *on, const mqa *work, const head_matrices *key_up, int step, half_bits *queries);
/* Merges the splits' results, and makes the operand from them. */
void launch_expand(const gpu *on, const mqa *work, const head_matrices *value_up, half_bits *operand);

END_C
