/* The rotations of program.h's `hadamard` (hadamard.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

typedef struct rotation {
    int block; /* 0 for none */
    int width;
    const float *signs;   /* or NULL */
    const int32_t *order; /* or NULL */
} rotation;

/* From one operand to another, which may be the same if there is no `order`. */
void launch_rotate(const gpu *on, const rotation *how, const half_bits *in, int rows, half_bits *out);
/* Restores the rows that came from a rotated table, and adds each to every run of how->width in its row of
 * `out`. Rows with input embeddings are left alone if it `skips_embeds`. */
void launch_add_restored(const gpu *on, const rotation *how, const float *in, const batch_row *rows,
                         int count, bool skips_embeds, int out_width, float *out);

END_C
