/* What an error in a row of weights costs: e H e', where the Hessian H sums the products of the row's inputs.
 */
#pragma once

#include <stdint.h>

#include "calibrate/algebra.h"

/* The Cholesky factor that GPTQ reads. The paper inverts H, takes the upper Cholesky factor Hinv of the
 * result, and goes from the first column to the last. Going from the last to the first with U, where H = U'
 * U, gives the same weights without an inverse: U is Hinv's inverse, transposed, with rows and columns in
 * reverse order. */
typedef struct gptq_cholesky {
    uint32_t *perm; /* the act-order permutation of the columns, in which a group's stay together */
    float *U;       /* of the permuted H, with each row scaled as group_search's `feedback` describes */
} gptq_cholesky;

/* The act-orders that the types allow. Groups are sorted, and so are the columns within each, except that a
 * codebook's points need theirs side by side. */
typedef enum column_order {
    GROUPS_OF_16,
    GROUPS_OF_32,
    UNSORTED_GROUPS_OF_32,
    COLUMN_ORDERS,
} column_order;

/* A zeroed one is closed. */
typedef struct hessian {
    size_t columns;
    float *values; /* H's upper triangle */
    size_t samples;
    /* CPU kernels round an input to 8 bits in blocks as long as the weights' own, which buries small values
     * that share a block with an outlier. The squared error of each column: in small blocks, then in
     * super-blocks.
     */
    float *noise;
    gptq_cholesky factors[COLUMN_ORDERS]; /* made when first needed */
} hessian;

/* H starts as zeros. */
bool hessian_open(hessian *H, size_t columns, error *err);
void hessian_close(hessian *H);

/* Adds rows of inputs, which must be dense. */
void hessian_add(hessian *H, matrix_view inputs, pool *workers);
/* Adds `damp` to the diagonal, after the last hessian_add(). A few samples make some directions look free by
 * chance, so H is shrunk toward its diagonal. Fails if an input was not finite. */
bool hessian_damp(hessian *H, error *err);
/* H = factor * H + plain * I */
void hessian_blend(hessian *H, float factor, float plain);

/* NULL on failure. */
const gptq_cholesky *hessian_cholesky(hessian *H, column_order order, pool *workers, error *err);
/* Ridge regression: turns sums of target' * input into the weights that best predict the targets from the
 * inputs. */
bool hessian_regress(const hessian *H, matrix_view sums, pool *workers, error *err);
