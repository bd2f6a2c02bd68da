#include "calibrate/baseline.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "calibrate/cut.h"
#include "convert/kept_codes.h"
#include "convert/packing.h"
#include "quant/quant.h"

enum {
    TASK_ROWS = 64,
};

typedef struct worker_space {
    read_scratch scratch;
    buffer values;
    bool failed;
    error why;
} worker_space;

typedef struct encoding {
    const source_tensor *tensor;
    const imatrix_entry *entry; /* or NULL */
    tensor_type type;
    uint8_t *blocks;
    size_t tasks_a_matrix;
    worker_space *spaces;
    bool checks_loss;
    atomic_bool has_lost;
} encoding;

static bool encode_rows(encoding *e, size_t task, worker_space *space) {
    size_t columns = e->tensor->info.dims[0], rows = e->tensor->info.dims[1];
    size_t matrix = task / e->tasks_a_matrix, row = task % e->tasks_a_matrix * TASK_ROWS;
    float *means = scratch_take(&space->values, (2 * TASK_ROWS + 1) * columns, sizeof *means, &space->why);
    if (!means || !report_continue(&space->why))
        return false;
    if (e->entry)
        imatrix_means(e->entry, matrix * columns, columns, means);
    row_range range = {matrix * rows + row, MIN(TASK_ROWS, rows - row), means + columns, &space->scratch};
    size_t row_bytes = type_row_bytes(e->type, columns);
    uint8_t *out = e->blocks + range.first * row_bytes;
    /* As in a plain conversion, codes that the source has already are not rounded again. */
    if (e->type == e->tensor->info.type && source_is_verbatim(e->tensor))
        return tensor_read(&e->tensor->info, range.first * row_bytes, out, range.count * row_bytes,
                           &space->why);
    if (kept_fits(e->tensor, e->type) && !type_has_factor(e->type))
        return kept_read_rows(e->tensor, e->type, range.first, range.count, out, &space->scratch,
                              &space->why);
    if (!cut_encode_rows(e->tensor, range, e->type, e->entry ? means : NULL, e->blocks, &space->why))
        return false;
    if (e->checks_loss) {
        float *back = range.values + TASK_ROWS * columns;
        quant_decode(e->type, out, back, range.count * columns);
        if (memcmp(range.values, back, range.count * columns * sizeof *back) != 0)
            e->has_lost = true;
    }
    return true;
}

static void encode_task(void *context, size_t task, int worker) {
    encoding *e = context;
    worker_space *space = &e->spaces[worker];
    space->failed = space->failed || (!e->has_lost && !encode_rows(e, task, space));
}

/* The entries are in the order of the sublayers, so imatrix_find() cannot search them. */
static const imatrix_entry *find_entry(const imatrix *importance, const char *name) {
    for (size_t i = importance ? importance->entries.count : 0; i-- > 0;)
        if (strcmp(importance->entries.items[i].name, name) == 0)
            return &importance->entries.items[i];
    return NULL;
}

static bool encode(encoding *e, pool *workers, error *err) {
    const tensor *t = &e->tensor->info;
    e->tasks_a_matrix = CEIL_DIV(t->dims[1], TASK_ROWS);
    e->spaces = calloc((size_t)pool_size(workers), sizeof *e->spaces);
    if (!e->spaces)
        return fail_memory(err);
    pool_run(workers, tensor_rows(t) / t->dims[1] * e->tasks_a_matrix, encode_task, e);
    bool ok = true;
    for (worker_space *space = e->spaces; space < e->spaces + pool_size(workers); space++) {
        ok = ok && (!space->failed || fail_as(err, space->why.kind, "%s", space->why.message));
        read_scratch_free(&space->scratch);
        buffer_free(&space->values);
    }
    free(e->spaces);
    return ok;
}

bool baseline_encode(const source_tensor *t, const imatrix *importance, tensor_type type, void *blocks,
                     pool *workers, error *err) {
    encoding e = {.tensor = t, .entry = find_entry(importance, t->info.name), .type = type, .blocks = blocks};
    return encode(&e, workers, err);
}

bool baseline_narrow(const source_tensor *t, tensor_type type, void *blocks, bool *lossless, pool *workers,
                     error *err) {
    encoding e = {.tensor = t, .type = type, .blocks = blocks, .checks_loss = true};
    bool ok = encode(&e, workers, err);
    *lossless = !e.has_lost;
    return ok;
}
