/* Dense linear algebra on row-major f32 matrices, by BLAS and LAPACK. Work is cut at fixed places, so the
 * number of threads never changes a result. */
#pragma once

#include "base/pool.h"

/* Loads the library, which other commands then need not pay for. Call it before anything else here. */
bool algebra_load(error *err);

typedef struct matrix_view {
    float *values;
    size_t rows, columns, stride;
} matrix_view;

static inline matrix_view dense(float *values, size_t rows, size_t columns) {
    return (matrix_view){values, rows, columns, columns};
}

/* out += a b, on the calling thread. */
void algebra_add_product(matrix_view out, matrix_view a, matrix_view b);
/* out = inputs weights' */
void algebra_apply(pool *workers, matrix_view out, matrix_view inputs, matrix_view weights);
/* out += a' b */
void algebra_add_cross(pool *workers, matrix_view out, matrix_view a, matrix_view b);
/* out += factor * a' a, in the upper triangle only. */
void algebra_add_gram(pool *workers, matrix_view out, matrix_view a, float factor);

/* Cholesky factorization: replaces the upper triangle of a symmetric matrix by U, where the matrix is U' U.
 * False if it is not positive definite. */
bool algebra_cholesky(pool *workers, matrix_view symmetric);
/* x = x inverse(U' U) */
void algebra_solve(pool *workers, matrix_view x, matrix_view factor);
