#include "calibrate/gptq.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/half.h"
#include "base/report.h"
#include "base/util.h"
#include "quant/quant.h"

/* A thread's scratch space for quantizing SEARCH_ROWS rows of W. */
typedef struct strip {
    size_t columns;
    float *rows, *corrected;
    search_column *W; /* in the order of the Cholesky factor; a quantized column holds its error */
    uint8_t (*codes)[SEARCH_ROWS]; /* in the tensor's order, like the next two */
    search_scales *chosen, *units; /* one a group, one a block */
    search_column losses;
    read_scratch scratch;
    arena mem;
} strip;

static bool strip_open(strip *s, size_t columns, error *err) {
    if (s->columns)
        return true;
    s->rows = ARENA_NEW(&s->mem, float, (size_t)SEARCH_ROWS *columns);
    s->corrected = ARENA_NEW(&s->mem, float, (size_t)SEARCH_ROWS *columns);
    s->W = ARENA_NEW(&s->mem, search_column, columns);
    s->codes = arena_alloc(&s->mem, columns, sizeof *s->codes);
    s->chosen = ARENA_NEW(&s->mem, search_scales, columns / 16);
    s->units = ARENA_NEW(&s->mem, search_scales, columns / SMALL_BLOCK);
    if (!s->rows || !s->corrected || !s->W || !s->codes || !s->chosen || !s->units)
        return fail_memory(err);
    s->columns = columns;
    return true;
}

static void search_strip(strip *s, const float *rows, tensor_type type, const gptq_cholesky *factor) {
    const code_grid *grid = quant_grid(type);
    size_t n = s->columns, group = (size_t)grid->group, block = (size_t)type_layout_of(type)->block_values;
    for (size_t j = 0; j < n; j++)
        for (size_t row = 0; row < SEARCH_ROWS; row++)
            s->W[j][row] = rows[row * n + factor->perm[j]];
    memset(s->units, 0, n / block * sizeof *s->units);
    memset(s->losses, 0, sizeof s->losses);
    for (size_t first = 0; grid->most_scale && first < n; first += group)
        quant_widen_units(grid, s->W + first, &s->units[factor->perm[first] / block]);

    for (size_t end = n; end > 0; end -= group) {
        size_t first = end - group, column = factor->perm[first];
        /* The paper's lazy batch update: one product brings in the errors of all the groups that are done. */
        search_column inherited[SMALL_BLOCK] = {0};
        uint8_t codes[SMALL_BLOCK][SEARCH_ROWS];
        algebra_add_product(dense(inherited[0], group, SEARCH_ROWS),
                            (matrix_view){factor->U + first * n + end, group, n - end, n},
                            dense((float *)(s->W + end), n - end, SEARCH_ROWS));
        quant_search(&(group_search){grid, factor->U + first * (n + 1), n, inherited,
                                     &s->units[column / block], s->W + first, codes,
                                     &s->chosen[column / group], s->losses});
        for (size_t j = 0; j < group; j++)
            memcpy(s->codes[factor->perm[first + j]], codes[j], SEARCH_ROWS);
    }
}

static void pack_row(const strip *s, size_t row, tensor_type type, uint8_t *out) {
    const code_grid *grid = quant_grid(type);
    const type_layout *layout = type_layout_of(type);
    size_t block = (size_t)layout->block_values, group = (size_t)grid->group;
    for (size_t first = 0; first < s->columns; first += block, out += layout->block_bytes) {
        const search_scales *groups = &s->chosen[first / group];
        const search_scales *halves = grid->most_scale ? &s->units[first / block] : groups;
        block_fields fields;
        fields.d = f32_to_f16(halves->scale[row]);
        fields.dmin = f32_to_f16(halves->min[row]);
        for (size_t g = 0; grid->most_scale && g < block / group; g++) {
            fields.scales[g] = (uint8_t)((int)groups[g].scale[row] + grid->scale_bias);
            fields.mins[g] = (uint8_t)(int)groups[g].min[row];
        }
        for (size_t j = 0; j < block; j++)
            fields.codes[j] = s->codes[first + j][row];
        quant_pack(type, &fields, out);
    }
}

typedef struct gptq_job {
    hessian *H;
    const tensor_type *types;
    /* For a matrix, a task is a strip of it. */
    const source_tensor *tensor;
    size_t matrix;
    correction change;
    uint8_t *blocks;
    /* For a sample, a task is a type. */
    const float *sample;
    double *losses;

    bool (*work)(const struct gptq_job *job, size_t task, strip *s, error *err);
    strip *strips; /* one for each thread */
    atomic_bool failed;
    error *err; /* belongs to the first task that fails */
} gptq_job;

static const gptq_cholesky *factor_for(hessian *H, tensor_type type, pool *workers, error *err) {
    const code_grid *grid = quant_grid(type);
    column_order order = grid->points.levels ? UNSORTED_GROUPS_OF_32
                         : grid->group == 16 ? GROUPS_OF_16
                                             : GROUPS_OF_32;
    return hessian_cholesky(H, order, workers, err);
}

static void run_task(void *context, size_t task, int worker) {
    gptq_job *job = context;
    strip *s = &job->strips[worker];
    error err;
    if (job->failed)
        return;
    bool ok = report_continue(&err) && strip_open(s, job->H->columns, &err) && job->work(job, task, s, &err);
    if (!ok && !atomic_exchange(&job->failed, true) && job->err)
        *job->err = err;
}

static bool run_job(gptq_job *job, size_t type_count, size_t tasks, pool *workers, error *err) {
    for (size_t i = 0; i < type_count; i++) /* so that tasks only look the factors up */
        if (!factor_for(job->H, job->types[i], workers, err))
            return false;
    job->strips = calloc((size_t)pool_size(workers), sizeof *job->strips);
    if (!job->strips)
        return fail_memory(err);
    job->err = err;
    pool_run(workers, tasks, run_task, job);
    for (int i = 0; i < pool_size(workers); i++) {
        read_scratch_free(&job->strips[i].scratch);
        arena_free(&job->strips[i].mem);
    }
    free(job->strips);
    return !job->failed;
}

static void correct(strip *s, correction change, size_t first, size_t count) {
    size_t n = s->columns;
    memset(s->corrected + count * n, 0, (SEARCH_ROWS - count) * n * sizeof(float));
    memcpy(s->corrected, s->rows, count * n * sizeof(float));
    if (change.values && change.of_inputs)
        algebra_add_product(dense(s->corrected, count, n), dense(s->rows, count, n),
                            dense(change.values, n, n));
    for (size_t i = 0; change.values && !change.of_inputs && i < count * n; i++)
        s->corrected[i] += change.values[first * n + i];
}

/* Scales are f16, so huge weights overflow them. */
static bool check_losses(const strip *s, tensor_type type, error *err) {
    return quant_all_finite(s->losses, SEARCH_ROWS) ||
           fail(err, "holds NaN or values too large for %s; give it bf16 or f32 with --tensor-type",
                type_name(type));
}

static bool round_strip(const gptq_job *job, size_t task, strip *s, error *err) {
    tensor_type type = job->types[0];
    size_t rows = job->tensor->info.dims[1], first = task * SEARCH_ROWS,
           count = MIN(SEARCH_ROWS, rows - first);
    if (!source_read_rows(job->tensor, job->matrix * rows + first, count, s->rows, &s->scratch, err))
        return false;
    correct(s, job->change, first, count);
    search_strip(s, s->corrected, type, factor_for(job->H, type, NULL, NULL));
    if (!check_losses(s, type, err))
        return false;
    for (size_t row = 0; row < count; row++)
        pack_row(s, row, type, job->blocks + (first + row) * type_row_bytes(type, s->columns));
    return true;
}

bool gptq_quantize(const source_tensor *t, size_t matrix, correction change, hessian *H, tensor_type type,
                   void *blocks, pool *workers, error *err) {
    gptq_job job = {.H = H,
                    .types = &type,
                    .tensor = t,
                    .matrix = matrix,
                    .change = change,
                    .blocks = blocks,
                    .work = round_strip};
    return run_job(&job, 1, CEIL_DIV(t->info.dims[1], SEARCH_ROWS), workers, err);
}

bool gptq_quantize_in_place(sublayer_run *run, int weight, correction change, hessian *H, tensor_type type,
                            pool *workers, error *err) {
    const source_tensor *t = sublayer_source(run, weight);
    void *blocks = sublayer_retype(run, weight, type, err);
    return blocks && (gptq_quantize(t, 0, change, H, type, blocks, workers, err) || sublayer_blame(t, err));
}

static bool try_type(const gptq_job *job, size_t task, strip *s, error *err) {
    search_strip(s, job->sample, job->types[task], factor_for(job->H, job->types[task], NULL, NULL));
    job->losses[task] = 0;
    for (size_t row = 0; row < SEARCH_ROWS; row++)
        job->losses[task] += s->losses[row];
    return check_losses(s, job->types[task], err);
}

bool gptq_try_types(const float *rows, hessian *H, const tensor_type *types, size_t count, double *losses,
                    pool *workers, error *err) {
    gptq_job job = {.H = H, .types = types, .sample = rows, .losses = losses, .work = try_type};
    return run_job(&job, count, count, workers, err);
}
