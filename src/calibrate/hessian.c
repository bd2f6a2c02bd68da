#include "calibrate/hessian.h"

#include <math.h>
#include <stdlib.h>

/* The paper's `damp` is `percdamp` times the mean of H's diagonal. Here each entry also grows by a fraction
 * of itself, which is larger when there are few samples for each column. */
#define RELATIVE_DAMP 0.005f
#define RELATIVE_DAMP_BY_SCARCITY 0.35f
#define PERCDAMP 0.005f
/* A regression has more freedom to fit noise than rounding has, so it is damped further. */
#define RIDGE 0.02f
#define RIDGE_BY_SCARCITY 2

void hessian_open(hessian *H, compute *c, size_t columns, size_t drifts) {
    *H = (hessian){.factor.mem.on = c, .mem.on = c};
    H->values = matrix_zeros(&H->mem, columns, columns);
    H->drift = drifts ? matrix_zeros(&H->mem, drifts, columns) : NO_MATRIX;
}

void hessian_close(hessian *H) {
    device_arena_free(&H->factor.mem);
    device_arena_free(&H->mem);
    *H = (hessian){0};
}

void hessian_add(hessian *H, matrix_view inputs, const float *weights, matrix_view drift) {
    compute *c = H->mem.on;
    device_arena mem = {.on = c};
    float *roots = HOST_NEW(&mem, float, inputs.rows);
    for (size_t i = 0; roots && weights && i < inputs.rows; i++) {
        roots[i] = sqrtf(weights[i]);
        H->weight += weights[i];
        H->weight_squares += (double)weights[i] * weights[i];
    }
    matrix_view factors = matrix_upload(&mem, roots, inputs.rows, 1),
                weighted = matrix_new(&mem, inputs.rows, inputs.columns);
    algebra_set(c, weighted, 1, inputs, factors);
    algebra_multiply(c, (matrix_product){H->values, weighted, weighted, .a_transposed = true, .factor = 1,
                                         .adds = true, .upper = true});
    algebra_set(c, drift, 1, drift, factors);
    algebra_multiply(
        c, (matrix_product){H->drift, drift, weighted, .a_transposed = true, .factor = 1, .adds = true});
    device_arena_free(&mem);
}

float hessian_scarcity(const hessian *H) {
    double samples = H->weight_squares > 0 ? H->weight * H->weight / H->weight_squares : 1;
    return (float)((double)H->values.columns / samples);
}

bool hessian_damp_by(hessian *H, float fraction, error *err) {
    size_t n = H->values.columns;
    H->diagonal = matrix_read(&H->mem, diagonal_of(H->values));
    if (!compute_check(H->mem.on, err))
        return false;
    double mean = 0;
    for (size_t j = 0; j < n; j++)
        mean += H->diagonal[j] / (double)n;
    if (!isfinite(mean))
        return fail(err, "its inputs hold NaN or infinity, so the model is damaged; download it again");
    for (size_t j = 0; j < n; j++)
        H->diagonal[j] += H->diagonal[j] * fraction + (mean > 0 ? PERCDAMP * (float)mean : 1);
    algebra_set(H->mem.on, diagonal_of(H->values), 1, matrix_upload(&H->mem, H->diagonal, n, 1), NO_MATRIX);
    return true;
}

bool hessian_damp(hessian *H, error *err) {
    return hessian_damp_by(H, RELATIVE_DAMP + RELATIVE_DAMP_BY_SCARCITY * hessian_scarcity(H), err);
}

typedef struct ranked_column {
    float group_cost, cost;
    int32_t group, column;
} ranked_column;

static int compare_ranks(const void *a, const void *b) {
    const ranked_column *x = a, *y = b;
    if (x->group != y->group)
        return x->group_cost < y->group_cost || (x->group_cost == y->group_cost && x->group < y->group) ? -1
                                                                                                        : 1;
    return x->cost < y->cost || (x->cost == y->cost && x->column < y->column) ? -1 : 1;
}

int32_t *order_by_cost(device_arena *mem, const float *costs, size_t count, size_t group, bool within) {
    ranked_column *ranks = HOST_NEW(mem, ranked_column, count);
    int32_t *order = HOST_NEW(mem, int32_t, count);
    if (!ranks || !order)
        return NULL;
    for (size_t first = 0; first < count; first += group) {
        float sum = 0;
        for (size_t j = first; j < first + group; j++)
            sum += costs[j];
        for (size_t j = first; j < first + group; j++)
            ranks[j] = (ranked_column){sum, within ? costs[j] : 0, (int32_t)(first / group), (int32_t)j};
    }
    qsort(ranks, count, sizeof *ranks, compare_ranks);
    for (size_t j = 0; j < count; j++)
        order[j] = ranks[j].column;
    return order;
}

static bool cholesky(device_arena *mem, matrix_view symmetric, float **pivots, error *err) {
    *pivots = algebra_cholesky(mem, symmetric);
    return compute_check(mem->on, err) &&
           (*pivots ||
            fail(err, "its inputs are too extreme to calibrate with; convert without calibration"));
}

bool hessian_factor(const hessian *H, const int32_t *order_on_device, device_arena *mem, matrix_view *U,
                    float **pivots, error *err) {
    *U = matrix_new(mem, H->values.rows, H->values.columns);
    ALGEBRA_MAP(mem->on, gather, *U, 0, *U, H->values, order_on_device, order_on_device, .symmetric = true);
    return cholesky(mem, *U, pivots, err);
}

/* With H = U' U the cost is |U e|^2, and row j of U says how column j can cancel the errors after it.
 * Act-order quantizes the columns with the largest diagonal first, while the most are left to make up for
 * them. */
const gptq_cholesky *hessian_cholesky(hessian *H, column_order order, error *err) {
    gptq_cholesky *factor = &H->factor;
    device_arena *mem = &factor->mem;
    size_t n = H->values.columns;
    if (factor->columns && factor->order == order)
        return factor;
    device_arena_free(mem);
    factor->columns = NULL;
    const int32_t *columns =
        order_by_cost(mem, H->diagonal, n, order == GROUPS_OF_16 ? 16 : 32, order != UNSORTED_GROUPS_OF_32);
    float *pivots, *inverses = HOST_NEW(mem, float, n);
    factor->columns_on_device = device_upload(mem, columns, n * sizeof *columns);
    if (!hessian_factor(H, factor->columns_on_device, mem, &factor->U, &pivots, err))
        return NULL;
    for (size_t j = 0; j < n; j++) {
        inverses[j] = 1 / pivots[j];
        pivots[j] *= pivots[j];
    }
    algebra_set(mem->on, factor->U, 1, factor->U, matrix_upload(mem, inverses, n, 1));
    algebra_set(mem->on, diagonal_of(factor->U), 1, matrix_upload(mem, pivots, n, 1), NO_MATRIX);
    factor->order = order;
    factor->columns = columns;
    return factor;
}

bool hessian_regress(hessian *H, error *err) {
    compute *c = H->mem.on;
    device_arena mem = {.on = c};
    matrix_view U = matrix_new(&mem, H->values.rows, H->values.columns);
    float *pivots;
    algebra_set(c, U, 1, H->values, NO_MATRIX);
    algebra_add(c, diagonal_of(U), RIDGE + RIDGE_BY_SCARCITY * hessian_scarcity(H), diagonal_of(H->values),
                NO_MATRIX);
    bool ok = cholesky(&mem, U, &pivots, err);
    for (int half = 0; ok && half < 2; half++)
        algebra_solve(c, (triangular_solve){H->drift, U, .transposed = half});
    device_arena_free(&mem);
    return ok;
}
