/* What an error in a row of weights costs: e H e', where the Hessian H is a weighted sum of the products of
 * the row's inputs. */
#pragma once

#include "calibrate/algebra.h"

/* The act-orders that the types allow. Groups are sorted, and so are the columns within each, except that a
 * codebook's points need theirs side by side. */
typedef enum column_order {
    GROUPS_OF_16,
    GROUPS_OF_32,
    UNSORTED_GROUPS_OF_32,
    COLUMN_ORDERS,
} column_order;

/* The Cholesky factor that GPTQ reads. The paper inverts H, takes the upper Cholesky factor Hinv of the
 * result, and goes from the first column to the last. Going from the last to the first with U, where H = U'
 * U, gives the same weights without an inverse: U is Hinv's inverse, transposed, with rows and columns in
 * reverse order. */
typedef struct gptq_cholesky {
    column_order order;
    /* The act-order permutation of the columns, in which a group's stay together. */
    const int32_t *columns, *columns_on_device;
    matrix_view U; /* of the permuted H, with each row scaled as group_search's `feedback` describes */
    device_arena mem;
} gptq_cholesky;

/* A zeroed one is closed. */
typedef struct hessian {
    matrix_view values;            /* H's upper triangle */
    double weight, weight_squares; /* sums over the samples */
    float *diagonal;               /* on the host, once it is damped */
    /* If it has room: the weighted sums of drift' * input, which hessian_regress() turns into a correction.
     * The drift is how far the rounded model has strayed from the source. */
    matrix_view drift;
    gptq_cholesky factor; /* the latest that was needed */
    device_arena mem;
} hessian;

/* H starts as zeros. `drifts` is the width of the drift, or 0. */
void hessian_open(hessian *H, compute *c, size_t columns, size_t drifts);
void hessian_close(hessian *H);

/* Adds rows of inputs, each with its weight from the host. It overwrites `drift`, which may be NO_MATRIX. */
void hessian_add(hessian *H, matrix_view inputs, const float *weights, matrix_view drift);
/* Columns for each sample of equal weight that would say as much, by Kish's effective sample size. */
float hessian_scarcity(const hessian *H);
/* Makes each entry of the diagonal larger by a fraction of itself, and by a little of their mean, after the
 * last hessian_add(). Fails if an input was not finite. */
bool hessian_damp_by(hessian *H, float fraction, error *err);
/* The same for GPTQ. A few samples make some directions look free by chance, so it damps them more. */
bool hessian_damp(hessian *H, error *err);

/* The upper Cholesky factor of H with its columns in this order, and its diagonal. Fails if there is none. */
bool hessian_factor(const hessian *H, const int32_t *order_on_device, device_arena *mem, matrix_view *U,
                    float **pivots, error *err);
/* NULL on failure. */
const gptq_cholesky *hessian_cholesky(hessian *H, column_order order, error *err);
/* Ridge regression: turns `drift` into the weights that best predict the drift from the inputs. */
bool hessian_regress(hessian *H, error *err);

/* Sorts `count` indexes so that the largest cost comes last. Runs of `group` stay together, and are sorted
 * within only if `within`. NULL if memory runs out. */
int32_t *order_by_cost(device_arena *mem, const float *costs, size_t count, size_t group, bool within);
