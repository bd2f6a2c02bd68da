/* The kernels of calibration's array_device (arrays.cu and rounding.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

#define restrict __restrict__ /* which C++ lacks */
#include "backend/arrays.h"
#undef restrict

void launch_spans(const gpu *on, const span_launch *work);
void launch_decode(const gpu *on, tensor_type type, const void *blocks, float *out, size_t count);
void launch_cholesky(const gpu *on, matrix_view corner);

/* Fills the job's `units`, and clears its losses. */
void launch_begin_rounding(const gpu *on, const rounding_job *job);
/* Rounds the columns from `first` up to `end`, at most SUPER_BLOCK of them. Unless they are the last, the
 * job's `scratch` has the error that each takes over from those after them. */
void launch_round_panel(const gpu *on, const rounding_job *job, size_t first, size_t end);

END_C
