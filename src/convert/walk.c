#include "convert/walk.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "base/half.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"
#include "quant/quant.h"

enum {
    CHUNK_VALUES = 1 << 17,    /* as stored, as floats and encoded, a chunk stays in a core's cache */
    ROW_GROUP = 16,            /* the quantizers encode this many rows at once, one in each SIMD lane */
    CHUNKS_A_ROUND = 64,       /* for each thread */
    LARGEST_HALF = 0x477fe000, /* the bits of 65504.0f */
};

typedef struct worker_space {
    read_scratch scratch;
    buffer values;
} worker_space;

/* Work goes in rounds: a slice of each input's hash, then chunks. Between rounds one thread reports progress.
 */
typedef struct walk {
    const source *src;
    provenance *inputs;
    chunk_visitor *visit;
    void *context;
    worker_space *spaces;
    row_chunk *round;
    size_t tensor, row; /* where the next round begins */
    uint64_t values_done, values_total;
    atomic_bool failed;
    error *err; /* belongs to the first task that fails */
} walk;

/* NaN and infinity count too, so ordinary weights are cleared in this one quick pass. */
static bool any_exceeds_half(const float *values, size_t count) {
    typedef int32_t lanes __attribute__((vector_size(16)));
    lanes large = {0}, bits;
    size_t i = 0;
    for (; i + 4 <= count; i += 4) {
        memcpy(&bits, values + i, sizeof bits);
        large |= (bits & INT32_MAX) > LARGEST_HALF;
    }
    for (; i < count; i++)
        large[0] |= (float_bits(values[i]) & INT32_MAX) > LARGEST_HALF;
    return large[0] | large[1] | large[2] | large[3];
}

static bool read_chunk(const source_tensor *t, row_chunk *chunk, worker_space *space, error *err) {
    size_t count = chunk->count * t->info.dims[0];
    float *values = scratch_take(&space->values, count, sizeof *values, err);
    if (!values || !source_read_rows(t, chunk->first, chunk->count, values, &space->scratch, err))
        return false;
    chunk->values = values;
    chunk->exceeds_half = any_exceeds_half(values, count);
    if (!chunk->exceeds_half || quant_all_finite(values, count))
        return true;
    fail(err, "holds NaN or infinity; the weights are damaged, so download or save them again");
    return source_blame(t, err);
}

static bool do_task(walk *w, size_t task, int worker, error *err) {
    size_t input_count = w->inputs->inputs.count;
    if (task < input_count)
        return provenance_advance(w->inputs, task, (double)w->values_done / (double)w->values_total, err);
    row_chunk chunk = w->round[task - input_count];
    const source_tensor *t = &w->src->tensors.items[chunk.tensor];
    return (!quant_can_decode(t->info.type) || read_chunk(t, &chunk, &w->spaces[worker], err)) &&
           w->visit(w->context, &chunk, worker, err);
}

static void run_task(void *context, size_t task, int worker) {
    walk *w = context;
    error err;
    if (!w->failed && !do_task(w, task, worker, &err) && !atomic_exchange(&w->failed, true) && w->err)
        *w->err = err;
}

static size_t fill_round(walk *w, size_t limit) {
    size_t count = 0;
    while (count < limit && w->tensor < w->src->tensors.count) {
        const tensor *t = &w->src->tensors.items[w->tensor].info;
        size_t left = t->dims[1] - w->row % t->dims[1];
        size_t rows = MIN(ROUND_UP(CEIL_DIV(CHUNK_VALUES, t->dims[0]), ROW_GROUP), left);
        w->round[count++] = (row_chunk){.tensor = w->tensor, .first = w->row, .count = rows};
        w->values_done += rows * t->dims[0];
        w->row += rows;
        if (w->row == tensor_rows(t)) {
            w->tensor++;
            w->row = 0;
        }
    }
    return count;
}

bool walk_source(const source *src, provenance *inputs, pool *workers, chunk_visitor *visit, void *context,
                 error *err) {
    size_t threads = (size_t)pool_size(workers), limit = CHUNKS_A_ROUND * threads;
    walk w = {
        .src = src,
        .inputs = inputs,
        .visit = visit,
        .context = context,
        .spaces = calloc(threads, sizeof *w.spaces),
        .round = calloc(limit, sizeof *w.round),
        .values_total = source_parameter_count(src),
        .err = err,
    };
    progress job = {.label = "converting", .unit = "M weights", .total = CEIL_DIV(w.values_total, 1000000)};
    bool ok = ((w.spaces && w.round) || fail_memory(err)) && progress_set(&job, 0, err);
    for (size_t count; ok && (count = fill_round(&w, limit));) {
        pool_run(workers, inputs->inputs.count + count, run_task, &w);
        /* Packed codes are read through the mappings, which would otherwise stay resident. */
        for (size_t i = 0; i < src->checkpoint.file_count; i++)
            system_drop_mapped(src->checkpoint.files[i].data, src->checkpoint.files[i].size);
        ok = !w.failed && progress_set(&job, CEIL_DIV(w.values_done, 1000000), err);
    }
    progress_end(&job);
    for (size_t i = 0; w.spaces && i < threads; i++) {
        read_scratch_free(&w.spaces[i].scratch);
        buffer_free(&w.spaces[i].values);
    }
    free(w.spaces);
    free(w.round);
    return ok;
}
