#include "calibrate/hessian.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "quant/blocks.h"

/* The paper's `damp` is `percdamp` times the mean of H's diagonal. Here each entry also grows by a fraction
 * of itself, which is larger when there are few samples for each column. */
#define RELATIVE_DAMP 0.005f
#define RELATIVE_DAMP_BY_SCARCITY 0.35f
#define PERCDAMP 0.005f
/* A regression has more freedom to fit noise than rounding has, so it is damped further. */
#define RIDGE 0.02f
#define RIDGE_BY_SCARCITY 2

bool hessian_open(hessian *H, size_t columns, error *err) {
    *H = (hessian){.columns = columns,
                   .values = calloc(columns * columns, sizeof(float)),
                   .noise = calloc(2 * columns, sizeof(float))};
    return (H->values && H->noise) || fail_memory(err);
}

static void drop_factor(gptq_cholesky *factor) {
    free(factor->perm);
    free(factor->U);
    *factor = (gptq_cholesky){0};
}

static void drop_factors(hessian *H) {
    for (size_t i = 0; i < COUNT_OF(H->factors); i++)
        drop_factor(&H->factors[i]);
}

void hessian_close(hessian *H) {
    drop_factors(H);
    free(H->values);
    free(H->noise);
    *H = (hessian){0};
}

static void add_rounding_noise(float *noise, matrix_view rows, size_t block) {
    for (size_t at = 0; rows.columns % block == 0 && at < rows.rows * rows.columns; at += block) {
        const float *x = rows.values + at;
        float most = 0, *sums = noise + at % rows.columns;
        for (size_t j = 0; j < block; j++)
            most = MAX(most, fabsf(x[j]));
        float variance = most * most / (127 * 127 * 12);
        for (size_t j = 0; j < block; j++)
            sums[j] += MIN(variance, x[j] * x[j]);
    }
}

void hessian_add(hessian *H, matrix_view inputs, pool *workers) {
    algebra_add_gram(workers, dense(H->values, H->columns, H->columns), inputs, 1);
    add_rounding_noise(H->noise, inputs, SMALL_BLOCK);
    add_rounding_noise(H->noise + H->columns, inputs, SUPER_BLOCK);
    H->samples += inputs.rows;
}

static float *diagonal(const hessian *H, size_t column) {
    return H->values + column * (H->columns + 1);
}

/* Columns for each sample. */
static float scarcity(const hessian *H) {
    return (float)H->columns / (float)MAX(H->samples, 1);
}

bool hessian_damp(hessian *H, error *err) {
    double mean = 0;
    for (size_t j = 0; j < H->columns; j++)
        mean += *diagonal(H, j) / (double)H->columns;
    if (!isfinite(mean))
        return fail(err, "its inputs hold NaN or infinity, so the model is damaged; download it again");
    float damp = mean > 0 ? PERCDAMP * (float)mean : 1;
    for (size_t j = 0; j < H->columns; j++)
        *diagonal(H, j) += *diagonal(H, j) * (RELATIVE_DAMP + RELATIVE_DAMP_BY_SCARCITY * scarcity(H)) + damp;
    return true;
}

void hessian_blend(hessian *H, float factor, float plain) {
    drop_factors(H);
    for (size_t i = 0; i < H->columns * H->columns; i++)
        H->values[i] *= factor;
    for (size_t j = 0; j < H->columns; j++)
        *diagonal(H, j) += plain;
}

typedef struct ranked_column {
    float group_cost, cost;
    uint32_t group, column;
} ranked_column;

static int compare_ranks(const void *a, const void *b) {
    const ranked_column *x = a, *y = b;
    if (x->group != y->group)
        return x->group_cost < y->group_cost || (x->group_cost == y->group_cost && x->group < y->group) ? -1
                                                                                                        : 1;
    return x->cost < y->cost || (x->cost == y->cost && x->column < y->column) ? -1 : 1;
}

/* Act-order: the columns with the largest diagonal are quantized first, while the most are left to make up
 * for their errors. */
static void rank_columns(const hessian *H, column_order order, ranked_column *ranks, uint32_t *out) {
    size_t group = order == GROUPS_OF_16 ? 16 : 32;
    for (size_t first = 0; first < H->columns; first += group) {
        float sum = 0;
        for (size_t j = first; j < first + group; j++)
            sum += *diagonal(H, j);
        for (size_t j = first; j < first + group; j++)
            ranks[j] = (ranked_column){sum, order == UNSORTED_GROUPS_OF_32 ? 0 : *diagonal(H, j),
                                       (uint32_t)(first / group), (uint32_t)j};
    }
    qsort(ranks, H->columns, sizeof *ranks, compare_ranks);
    for (size_t j = 0; j < H->columns; j++)
        out[j] = ranks[j].column;
}

static bool cholesky(float *values, size_t n, pool *workers, error *err) {
    return algebra_cholesky(workers, dense(values, n, n)) ||
           fail(err, "its inputs are too extreme to calibrate with; convert without calibration");
}

/* With H = U' U the cost is |U e|^2, and row j of U says how column j can cancel the errors after it. */
static bool fill_factor(const hessian *H, gptq_cholesky *factor, pool *workers, error *err) {
    size_t n = H->columns;
    for (size_t j = 0; j < n; j++) {
        for (size_t i = j; i < n; i++) {
            size_t a = factor->perm[j], b = factor->perm[i];
            factor->U[j * n + i] = H->values[MIN(a, b) * n + MAX(a, b)];
        }
    }
    if (!cholesky(factor->U, n, workers, err))
        return false;
    for (size_t j = 0; j < n; j++) {
        float *row = factor->U + j * n, pivot = row[j], inverse = 1 / pivot;
        for (size_t i = j + 1; i < n; i++)
            row[i] *= inverse;
        row[j] = pivot * pivot;
    }
    return true;
}

const gptq_cholesky *hessian_cholesky(hessian *H, column_order order, pool *workers, error *err) {
    gptq_cholesky *factor = &H->factors[order];
    if (factor->perm)
        return factor;
    ranked_column *ranks = calloc(H->columns, sizeof *ranks);
    factor->perm = calloc(H->columns, sizeof *factor->perm);
    factor->U = calloc(H->columns * H->columns, sizeof *factor->U);
    bool ok = (ranks && factor->perm && factor->U) || fail_memory(err);
    if (ok)
        rank_columns(H, order, ranks, factor->perm);
    free(ranks);
    if (ok && fill_factor(H, factor, workers, err))
        return factor;
    drop_factor(factor);
    return NULL;
}

bool hessian_regress(const hessian *H, matrix_view sums, pool *workers, error *err) {
    size_t n = H->columns;
    float *ridged = malloc(n * n * sizeof *ridged);
    if (!ridged)
        return fail_memory(err);
    for (size_t i = 0; i < n * n; i++)
        ridged[i] = H->values[i];
    for (size_t j = 0; j < n; j++)
        ridged[j * (n + 1)] *= 1 + RIDGE + RIDGE_BY_SCARCITY * scarcity(H);
    bool ok = cholesky(ridged, n, workers, err);
    if (ok)
        algebra_solve(workers, sums, dense(ridged, n, n));
    free(ridged);
    return ok;
}
