/* The parts of the CPU's array_device. */
#pragma once

#include "backend/arrays.h"
#include "base/buffer.h"

/* Reuses a buffer as scratch space. NULL when memory runs out. */
static inline void *reuse_space(buffer *space, size_t bytes) {
    buffer_truncate(space, 0);
    return buffer_extend(space, bytes);
}

/* Runs a launch's rows from `first` up to `end`. */
typedef void span_runner(const span_launch *launch, size_t first, size_t end);
span_runner run_spans_c, run_spans_avx2, run_spans_avx512;

/* These three work on the calling thread, after arrays_load_blas(). The product's `count` is ignored. */
void blas_multiply(const matrix_product *job);
void blas_solve(const triangular_solve *job);
void blas_cholesky(matrix_view corner);

/* One product, on inputs that are rounded to bf16 unless it is precise. False when memory runs out. */
typedef bool fast_product(const matrix_product *job, buffer *space, pool *workers);
fast_product multiply_avx512bf16;

/* False when memory runs out. */
bool round_on_host(const rounding_job *job, buffer *space, pool *workers);
