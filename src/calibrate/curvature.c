#include "calibrate/curvature.h"

#include <math.h>
#include <string.h>

#include "quant/quant.h"

/* Far more than H gets: errors that are fed to other rows must still fit their groups' scales. */
#define CURVATURE_DAMP 0.1f
#define CURVATURE_DAMP_BY_SCARCITY 2

enum {
    MOST_PART_ROWS = 4096,
    STAGES = 8,
};

size_t feedback_part_rows(size_t rows) {
    return CEIL_DIV(rows, CEIL_DIV(rows, MOST_PART_ROWS));
}

size_t feedback_stage_rows(size_t part_rows) {
    return ROUND_UP(CEIL_DIV(part_rows, STAGES), 16);
}

size_t feedback_share_count(size_t rows) {
    size_t count = 0, each = feedback_part_rows(rows);
    for (size_t start = 0; start < rows; start += each) {
        size_t n = MIN(each, rows - start), stage = feedback_stage_rows(n);
        for (size_t end = stage; end < n; end += stage)
            count += stage * (n - end);
    }
    return count;
}

void curvature_open(curvature *G, compute *c, size_t rows) {
    size_t each = feedback_part_rows(rows), count = CEIL_DIV(rows, each);
    *G = (curvature){.rows = rows, .mem.on = c};
    G->parts = HOST_NEW(&G->mem, curvature_part, count);
    for (; G->parts && G->part_count < count; G->part_count++)
        hessian_open(&G->parts[G->part_count].G, c, MIN(each, rows - G->part_count * each), 0);
}

void curvature_close(curvature *G) {
    for (size_t i = 0; i < G->part_count; i++)
        hessian_close(&G->parts[i].G);
    device_arena_free(&G->mem);
    *G = (curvature){0};
}

matrix_view unit_rows(device_arena *mem, matrix_view rows) {
    matrix_view out = matrix_new(mem, rows.rows, rows.columns);
    ALGEBRA_MAP(mem->on, normalize, out, 0, out, rows, .epsilon = 1e-30f);
    return out;
}

static matrix_view part_of(const curvature *G, matrix_view gradients, size_t index) {
    size_t each = feedback_part_rows(G->rows);
    return columns_of(gradients, index * each, each);
}

void curvature_add(curvature *G, matrix_view gradients, const float *weights) {
    device_arena mem = {.on = G->mem.on};
    matrix_view directions = unit_rows(&mem, gradients);
    for (size_t i = 0; i < G->part_count; i++)
        hessian_add(&G->parts[i].G, part_of(G, directions, i), weights, NO_MATRIX);
    device_arena_free(&mem);
}

/* Sums of each row's cost times its norm: as G has it, and what is left of it after feedback. */
typedef struct row_costs {
    double whole, left;
} row_costs;

/* With G = U' U, stage s costs |U_ss (E_s + inverse(U_ss) U_s,after E_after)|^2. The shares replace
 * U_s,after, and zeros the rest of the stage's upper triangle. */
static uint16_t *make_shares(matrix_view U, const float *norms, uint16_t *out, double *left, compute *c) {
    size_t n = U.rows, stage = feedback_stage_rows(n);
    for (size_t end = n, first; end > 0; end = first) {
        device_arena mem = {.on = c};
        first = (end - 1) / stage * stage;
        matrix_view band = rows_of(U, first, stage), corner = columns_of(band, first, stage),
                    beside = columns_of(band, end, SIZE_MAX);
        algebra_solve(c, (triangular_solve){beside, corner, .from_left = true});
        const float *own = matrix_read(&mem, corner), *shares = matrix_read(&mem, beside);
        for (size_t i = 0; own && i < corner.rows; i++)
            for (size_t j = i; j < corner.rows; j++)
                *left += own[i * corner.rows + j] * own[i * corner.rows + j] * norms[first + j];
        if (shares)
            quant_encode(TYPE_BF16, shares, out, beside.rows, beside.columns, NULL);
        out += beside.rows * beside.columns;
        algebra_set(c, corner, 0, NO_MATRIX, NO_MATRIX);
        device_arena_free(&mem);
    }
    return out;
}

static bool factor_part(curvature *G, curvature_part *part, const float *norms, row_feedback *out,
                        row_costs *sums, error *err) {
    size_t n = part->G.values.rows;
    float *costs = HOST_NEW(&G->mem, float, n), *sorted = HOST_NEW(&G->mem, float, n), *pivots;
    if (!hessian_damp_by(&part->G, CURVATURE_DAMP + CURVATURE_DAMP_BY_SCARCITY * hessian_scarcity(&part->G),
                         err))
        return false;
    for (size_t i = 0; i < n; i++) {
        costs[i] = part->G.diagonal[i] * norms[i];
        sums->whole += costs[i];
    }
    const int32_t *order = order_by_cost(&G->mem, costs, n, 1, true);
    part->order = device_upload(&G->mem, order, n * sizeof *order);
    if (!hessian_factor(&part->G, part->order, &G->mem, &part->shares, &pivots, err))
        return false;
    hessian_close(&part->G);
    for (size_t i = 0; i < n; i++)
        sorted[i] = norms[order[i]];
    part->norms = matrix_upload_row(&G->mem, sorted, n);
    memcpy(out->order, order, n * sizeof *order);
    out->order += n;
    out->shares = make_shares(part->shares, sorted, out->shares, &sums->left, G->mem.on);
    return true;
}

bool curvature_factor(curvature *G, const float *norms, row_feedback *out, double *gain, error *err) {
    row_feedback next = *out;
    row_costs sums = {0};
    for (size_t i = 0; i < G->part_count; i++)
        if (!factor_part(G, &G->parts[i], norms + i * feedback_part_rows(G->rows), &next, &sums, err))
            return false;
    *gain = sums.whole > 0 ? sums.left / sums.whole : 1;
    return true;
}

/* Feedback leaves errors E = inverse(I + shares) Z, where the rows of Z are independent. Tokens count by
 * the square root of their cost, as in G. Otherwise an attention sink alone would decide for the values. */
void curvature_try(curvature *G, matrix_view gradients, text_kind kind) {
    for (size_t i = 0; i < G->part_count; i++) {
        const curvature_part *part = &G->parts[i];
        device_arena mem = {.on = G->mem.on};
        matrix_view sorted = matrix_new(&mem, gradients.rows, part->shares.rows);
        ALGEBRA_MAP(mem.on, gather, sorted, 0, sorted, part_of(G, gradients, i), .columns = part->order);
        const float *without = algebra_row_squares(&mem, sorted, part->norms);
        algebra_solve(mem.on, (triangular_solve){sorted, part->shares, .unit = true});
        const float *with = algebra_row_squares(&mem, sorted, part->norms);
        for (size_t token = 0; without && with && token < sorted.rows; token++) {
            double root = sqrt((double)without[token]);
            G->without[kind] += root;
            G->with[kind] += root > 0 ? with[token] / root : 0;
        }
        device_arena_free(&mem);
    }
}

bool curvature_wins(const curvature *G) {
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++)
        if (!(G->with[kind] <= G->without[kind]))
            return false;
    return true;
}
