/* Turning rows of floats into each tensor type, and back. */
#pragma once

#include "format/tensor.h"

bool quant_can_decode(tensor_type type);
bool quant_can_encode(tensor_type type);
/* Whether the type is so coarse that rounding to it without importance ruins a model. */
bool quant_needs_importance(tensor_type type);

/* `count` is a whole number of the type's blocks. `blocks` need not be aligned. */
void quant_decode(tensor_type type, const void *blocks, float *out, size_t count);

/* Encodes `rows` rows of `columns` finite values. `importance` is NULL or one weight a column. The bytes are
 * llama.cpp's (docs/quantization-types.md has the exceptions), on every instruction set, however the rows are
 * divided among calls. Sixteen blocks are encoded at once, so a multiple of 16 rows wastes no work. */
void quant_encode(tensor_type type, const float *values, void *blocks, size_t rows, size_t columns,
                  const float *importance);

/* False if any value is a NaN or an infinity. */
bool quant_all_finite(const float *values, size_t count);
