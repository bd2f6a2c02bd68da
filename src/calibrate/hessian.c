#include "calibrate/hessian.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "quant/blocks.h"

/* Each diagonal entry grows by a share of itself, which is more when there are few samples a column, and by a
 * share of the mean entry, for columns that the samples hardly used. */
#define DAMPING 0.005f
#define DAMPING_BY_SCARCITY 0.35f
#define DAMPING_FLOOR 0.005f
/* A regression has more freedom to fit noise than rounding has, so it is damped further. */
#define RIDGE 0.02f
#define RIDGE_BY_SCARCITY 2

bool hessian_open(hessian *m, size_t columns, error *err) {
    *m = (hessian){.columns = columns,
                   .hessian = calloc(columns * columns, sizeof(float)),
                   .noise = calloc(2 * columns, sizeof(float))};
    return (m->hessian && m->noise) || fail_memory(err);
}

static void drop_order(gptq_order *order) {
    free(order->columns);
    free(order->feedback);
    *order = (gptq_order){0};
}

static void drop_orders(hessian *m) {
    for (size_t i = 0; i < COUNT_OF(m->orders); i++)
        drop_order(&m->orders[i]);
}

void hessian_close(hessian *m) {
    drop_orders(m);
    free(m->hessian);
    free(m->noise);
    *m = (hessian){0};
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

void hessian_add(hessian *m, matrix_view inputs, pool *workers) {
    algebra_add_gram(workers, dense(m->hessian, m->columns, m->columns), inputs, 1);
    add_rounding_noise(m->noise, inputs, SMALL_BLOCK);
    add_rounding_noise(m->noise + m->columns, inputs, SUPER_BLOCK);
    m->samples += inputs.rows;
}

static float *diagonal(const hessian *m, size_t column) {
    return m->hessian + column * (m->columns + 1);
}

static float scarcity(const hessian *m) {
    return (float)m->columns / (float)MAX(m->samples, 1);
}

bool hessian_damp(hessian *m, error *err) {
    double mean = 0;
    for (size_t j = 0; j < m->columns; j++)
        mean += *diagonal(m, j) / (double)m->columns;
    if (!isfinite(mean))
        return fail(err, "its inputs hold NaN or infinity, so the model is damaged; download it again");
    float floor = mean > 0 ? DAMPING_FLOOR * (float)mean : 1;
    for (size_t j = 0; j < m->columns; j++)
        *diagonal(m, j) += *diagonal(m, j) * (DAMPING + DAMPING_BY_SCARCITY * scarcity(m)) + floor;
    return true;
}

void hessian_blend(hessian *m, float factor, float plain) {
    drop_orders(m);
    for (size_t i = 0; i < m->columns * m->columns; i++)
        m->hessian[i] *= factor;
    for (size_t j = 0; j < m->columns; j++)
        *diagonal(m, j) += plain;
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

/* The costliest go first, while the most columns are left to make up for them. */
static void rank_columns(const hessian *m, size_t group, ranked_column *ranks, uint32_t *out) {
    for (size_t first = 0; first < m->columns; first += group) {
        float sum = 0;
        for (size_t j = first; j < first + group; j++)
            sum += *diagonal(m, j);
        for (size_t j = first; j < first + group; j++)
            ranks[j] = (ranked_column){sum, *diagonal(m, j), (uint32_t)(first / group), (uint32_t)j};
    }
    qsort(ranks, m->columns, sizeof *ranks, compare_ranks);
    for (size_t j = 0; j < m->columns; j++)
        out[j] = ranks[j].column;
}

static bool factor(float *values, size_t n, pool *workers, error *err) {
    return algebra_factor(workers, dense(values, n, n)) ||
           fail(err, "its inputs are too extreme to calibrate with; convert without calibration");
}

/* With H = U' U the cost is |U e|^2, and row j of U says how column j can cancel the errors after it. */
static bool fill_feedback(const hessian *m, gptq_order *order, pool *workers, error *err) {
    size_t n = m->columns;
    for (size_t j = 0; j < n; j++) {
        for (size_t i = j; i < n; i++) {
            size_t a = order->columns[j], b = order->columns[i];
            order->feedback[j * n + i] = m->hessian[MIN(a, b) * n + MAX(a, b)];
        }
    }
    if (!factor(order->feedback, n, workers, err))
        return false;
    for (size_t j = 0; j < n; j++) {
        float *row = order->feedback + j * n, pivot = row[j], inverse = 1 / pivot;
        for (size_t i = j + 1; i < n; i++)
            row[i] *= inverse;
        row[j] = pivot * pivot;
    }
    return true;
}

const gptq_order *hessian_order(hessian *m, int group, pool *workers, error *err) {
    gptq_order *order = &m->orders[group == SMALL_BLOCK];
    if (order->columns)
        return order;
    ranked_column *ranks = calloc(m->columns, sizeof *ranks);
    order->columns = calloc(m->columns, sizeof *order->columns);
    order->feedback = calloc(m->columns * m->columns, sizeof *order->feedback);
    bool ok = (ranks && order->columns && order->feedback) || fail_memory(err);
    if (ok)
        rank_columns(m, (size_t)group, ranks, order->columns);
    free(ranks);
    if (ok && fill_feedback(m, order, workers, err))
        return order;
    drop_order(order);
    return NULL;
}

bool hessian_regress(const hessian *m, matrix_view sums, pool *workers, error *err) {
    size_t n = m->columns;
    float *ridged = malloc(n * n * sizeof *ridged);
    if (!ridged)
        return fail_memory(err);
    for (size_t i = 0; i < n * n; i++)
        ridged[i] = m->hessian[i];
    for (size_t j = 0; j < n; j++)
        ridged[j * (n + 1)] *= 1 + RIDGE + RIDGE_BY_SCARCITY * scarcity(m);
    bool ok = factor(ridged, n, workers, err);
    if (ok)
        algebra_solve(workers, sums, dense(ridged, n, n));
    free(ridged);
    return ok;
}
