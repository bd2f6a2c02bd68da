/* Dense linear algebra on a compute's device. An output without room, which follows a failure, is skipped. */
#pragma once

#include "calibrate/compute.h"

#define NO_MATRIX ((matrix_view){0})

/* Not initialised. */
matrix_view matrix_new(device_arena *mem, size_t rows, size_t columns);
matrix_view matrix_zeros(device_arena *mem, size_t rows, size_t columns);
matrix_view matrix_upload(device_arena *mem, const float *values, size_t rows, size_t columns);
/* One row that stands for all. */
matrix_view matrix_upload_row(device_arena *mem, const float *values, size_t columns);
/* Its values, row after row, in the arena's host memory. NULL only if that has run out. */
float *matrix_read(device_arena *mem, matrix_view m);

static inline size_t matrix_bytes(matrix_view m) {
    return m.rows * m.columns * sizeof(float);
}

/* A square matrix's, as one column. */
static inline matrix_view diagonal_of(matrix_view m) {
    return (matrix_view){m.values, m.rows, 1, m.stride + 1};
}

/* Runs a kernel of array_jobs.h over a matrix of this shape. */
#define ALGEBRA_MAP(c, name, shape, span, ...)                                                               \
    algebra_map(c, SPAN_##name, &(name##_job){__VA_ARGS__}, shape, span)
void algebra_map(compute *c, span_kernel kernel, const void *job, matrix_view shape, size_t span);

/* out = factor * a * b, value by value, or out += that. NO_MATRIX counts as 1. A `b` with fewer columns than
 * `out` has one for each equal run of them. */
void algebra_set(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b);
void algebra_add(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b);
/* out += the sums of factor * a * b: over each such run, or if out has a stride of 0, over all the rows. */
void algebra_add_sums(compute *c, matrix_view out, float factor, matrix_view a, matrix_view b);
/* For each row, the sum of a * a * weights, read as matrix_read() does. `weights` may be NO_MATRIX. */
float *algebra_row_squares(device_arena *mem, matrix_view a, matrix_view weights);

void algebra_multiply(compute *c, matrix_product job);
void algebra_solve(compute *c, triangular_solve job);
/* Cholesky factorization: replaces the upper triangle of a symmetric matrix by U, where the matrix is U' U.
 * Returns U's diagonal as matrix_read() does, or NULL if the matrix is not positive definite. */
float *algebra_cholesky(device_arena *mem, matrix_view symmetric);
/* Decodes blocks, which may be in host memory unless `on_device`, into a dense matrix. */
void algebra_decode(compute *c, matrix_view out, tensor_type type, const void *blocks, bool on_device);
