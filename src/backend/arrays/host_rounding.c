/* A rounding_job on the CPU, in strips of SEARCH_ROWS rows that are transposed so that a lane has a row. */
#include <string.h>

#include "backend/arrays/host.h"

typedef struct strip {
    const rounding_job *job;
    size_t first_row, rows;
    search_column *W; /* a rounded column holds its error */
    search_scales *units;
} strip;

typedef struct rounder {
    const rounding_job *job;
    search_column *space;
    size_t space_each; /* for a thread */
} rounder;

static void put_scales(const strip *s, const search_scales *found, scale_pair *out, size_t index,
                       size_t count) {
    for (size_t row = 0; row < s->rows; row++)
        out[(s->first_row + row) * count + index] = (scale_pair){found->scale[row], found->min[row]};
}

static void search_strip(const strip *s) {
    const rounding_job *job = s->job;
    const code_grid *grid = quant_grid(job->type);
    size_t n = job->weights.columns, group = (size_t)grid->group;
    size_t block = (size_t)type_layout_of(job->type)->block_values;
    search_column losses = {0};
    memset(s->units, 0, n / block * sizeof *s->units);
    for (size_t first = 0; grid->most_scale && first < n; first += group)
        quant_widen_units(grid, s->W + first, &s->units[(size_t)job->columns[first] / block]);

    for (size_t end = n; end > 0; end -= group) {
        size_t first = end - group;
        search_column inherited[SMALL_BLOCK] = {0};
        uint8_t codes[SMALL_BLOCK][SEARCH_ROWS];
        search_scales chosen;
        /* The paper's lazy batch update: one product brings in the errors of all the groups that are done. */
        if (end < n)
            blas_multiply(&(matrix_product){dense(inherited[0], group, SEARCH_ROWS),
                                            {(float *)job->feedback + first * n + end, group, n - end, n},
                                            dense(s->W[end], n - end, SEARCH_ROWS),
                                            .factor = 1});
        quant_search(&(group_search){grid, job->feedback + first * (n + 1), n, inherited,
                                     &s->units[(size_t)job->columns[first] / block], s->W + first, codes,
                                     &chosen, losses});
        put_scales(s, &chosen, job->groups, first / group, n / group);
        for (size_t row = 0; row < s->rows; row++)
            for (size_t j = 0; j < group; j++)
                job->codes[(s->first_row + row) * n + first + j] = codes[j][row];
    }
    for (size_t i = 0; i < n / block; i++)
        put_scales(s, &s->units[i], job->units, i, n / block);
    memcpy(job->losses + s->first_row, losses, s->rows * sizeof *losses);
}

/* A few columns at a time, so that both sides stay in the cache. */
static void transpose(const strip *s, bool back) {
    const matrix_view all = s->job->weights;
    for (size_t first = 0; first < all.columns; first += SMALL_BLOCK) {
        for (size_t row = 0; row < s->rows; row++) {
            float *values = all.values + (s->first_row + row) * all.stride;
            for (size_t j = first; j < first + SMALL_BLOCK; j++)
                *(back ? &values[j] : &s->W[j][row]) = back ? s->W[j][row] : values[j];
        }
    }
}

static void round_strip(void *context, size_t task, int worker) {
    const rounder *r = context;
    const matrix_view weights = r->job->weights;
    search_column *W = r->space + (size_t)worker * r->space_each;
    strip s = {r->job, task * SEARCH_ROWS, MIN(SEARCH_ROWS, weights.rows - task * SEARCH_ROWS), W,
               (search_scales *)(W + weights.columns)};
    if (s.rows < SEARCH_ROWS)
        memset(W, 0, weights.columns * sizeof *W);
    transpose(&s, false);
    search_strip(&s);
    transpose(&s, true);
}

bool round_on_host(const rounding_job *job, buffer *space, pool *workers) {
    rounder r = {job, .space_each = job->weights.columns + 2 * job->weights.columns / SMALL_BLOCK};
    r.space = reuse_space(space, (size_t)pool_size(workers) * r.space_each * sizeof *r.space);
    if (r.space)
        pool_run(workers, CEIL_DIV(job->weights.rows, SEARCH_ROWS), round_strip, &r);
    return r.space != NULL;
}
