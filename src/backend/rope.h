/* RoPE's angles, as the host computes them. */
#pragma once

#include "backend/program.h"

/* Writes a row's RoPE cosines, then its sines. `length` is the length of its sequence, and `mrope_positions`
 * is NULL or the row's own. */
void rope_fill(const rope_spec *rope, int position, int length, const int32_t *mrope_positions, float *out);
