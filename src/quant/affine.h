/* MLX's affine format. A row is cut into groups, and each value is scale * code + bias. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct affine_layout {
    int bits;       /* at most 8 */
    int group_size; /* a multiple of 8 */
} affine_layout;

/* Encodes whole groups of finite values as mlx.core.quantize() does on a CPU. The codes form one stream of
 * bits, the lowest first. */
void affine_encode(affine_layout layout, const float *values, size_t groups, uint8_t *codes, float *scales,
                   float *biases);
