/* What an error in a row of weights costs: e H e', where the Hessian H sums the products of the row's inputs.
 */
#pragma once

#include <stdint.h>

#include "calibrate/algebra.h"

/* H in the form that rounding reads. */
typedef struct gptq_order {
    uint32_t *columns; /* are rounded from last to first, and a group's stay together */
    float *feedback;   /* in that order, as group_search describes it */
} gptq_order;

/* A zeroed one is closed. */
typedef struct hessian {
    size_t columns;
    float *hessian; /* its upper triangle */
    size_t samples;
    /* Runtimes round an input to 8 bits in blocks as long as the weights' own, which buries small values that
     * share a block with an outlier. The squared error of each column: in small blocks, then in super-blocks.
     */
    float *noise;
    gptq_order orders[2]; /* for groups of 16 and of 32; made when first needed */
} hessian;

/* H starts as zeros. */
bool hessian_open(hessian *m, size_t columns, error *err);
void hessian_close(hessian *m);

/* Adds rows of inputs, which must be dense. */
void hessian_add(hessian *m, matrix_view inputs, pool *workers);
/* Ends the adding. A few samples make some directions look free by chance, so H is drawn toward its diagonal.
 * Fails if an input was not finite. */
bool hessian_damp(hessian *m, error *err);
/* H = factor * H + plain * I */
void hessian_blend(hessian *m, float factor, float plain);

/* NULL on failure. */
const gptq_order *hessian_order(hessian *m, int group, pool *workers, error *err);
/* Turns sums of target' * input into the weights that best predict the targets from the inputs. */
bool hessian_regress(const hessian *m, matrix_view sums, pool *workers, error *err);
