#include "backend/cpu/lora.h"

#include "backend/cpu/scalar.h"
#include "backend/op_weights.h"

enum {
    TASK_ROWS = 24,
};

static void put(const packed_lora *packed, void *array, size_t index, float value) {
    if (packed->is_f16)
        ((uint16_t *)array)[index] = finite_half(value);
    else
        ((float *)array)[index] = value;
}

static bool pack(packed_lora *out, const low_rank *change, const matrix *m, size_t first_row, bool exact,
                 arena *mem) {
    const size_t inputs = m->source->dims[0], rank = (size_t)change->rank, padded = ROUND_UP(rank, BLOCK);
    const size_t size = exact ? sizeof(float) : sizeof(uint16_t);
    *out = (packed_lora){change->rank, !exact, arena_alloc(mem, inputs * padded, size),
                         arena_alloc(mem, (size_t)m->panels * rank * PANEL, size)};
    if (!out->down || !out->up)
        return false;
    for (size_t r = 0; r < rank; r++) {
        for (size_t i = 0; i < inputs; i++)
            put(out, out->down, i * padded + r, change->a[r * inputs + i]);
        for (size_t row = 0; row < (size_t)m->rows; row++)
            put(out, out->up, (row / PANEL * rank + r) * PANEL + row % PANEL,
                change->b[(first_row + row) * rank + r]);
    }
    return true;
}

bool lora_attach(projection *part, const tensor *stored, size_t first_row, const program *prog, bool exact,
                 const lora_batch *rows, int *column, arena *mem) {
    lora_site *site = NULL;
    int widest = 0;
    for (int i = 0; i < prog->adapter_count; i++) {
        const low_rank *change = adapter_change(&prog->adapters[i], stored);
        if (!change)
            continue;
        if (!site)
            site = arena_alloc(mem, 1, sizeof *site + (size_t)prog->adapter_count * sizeof(packed_lora));
        if (!site || !pack(&site->by_adapter[i], change, part->weights, first_row, exact, mem))
            return false;
        site->batch = rows;
        site->column = *column;
        widest = MAX(widest, ROUND_UP(change->rank, BLOCK));
    }
    part->lora = site;
    *column += widest;
    return true;
}

/* The factors for `row`, or NULL. *run_end is the first row after it, up to `end`, that has another adapter.
 */
static const packed_lora *find_run(const lora_site *site, int row, int end, int *run_end) {
    const int32_t *adapters = site->batch->row_adapters;
    for (*run_end = row + 1; *run_end < end && adapters[*run_end] == adapters[row];)
        ++*run_end;
    return adapters[row] >= 0 && site->by_adapter[adapters[row]].rank ? &site->by_adapter[adapters[row]]
                                                                      : NULL;
}

static float *reduced_row(const lora_site *site, int row) {
    return site->batch->reduced + (size_t)row * site->batch->width + site->column;
}

typedef struct reduction {
    const kernels *tier;
    const projection *parts;
    int count;
    const float *in;
    int rows, width, rows_each;
} reduction;

static void reduce_rows(void *context, size_t task, int worker) {
    (void)worker;
    const reduction *job = context;
    const projection *part = &job->parts[task % job->count];
    const int first = (int)(task / job->count) * job->rows_each, end = MIN(first + job->rows_each, job->rows);
    for (int row = first, next; part->lora && row < end; row = next) {
        const packed_lora *factors = find_run(part->lora, row, end, &next);
        if (factors)
            job->tier->multiply(&(product){.a = job->in + (size_t)row * job->width,
                                           .a_stride = job->width,
                                           .queries = next - row,
                                           .b = factors->down,
                                           .b_is_f16 = factors->is_f16,
                                           .end = (int)part->weights->source->dims[0],
                                           .width = ROUND_UP(factors->rank, BLOCK),
                                           .out = reduced_row(part->lora, row),
                                           .out_stride = part->lora->batch->width,
                                           .next = factors->down});
    }
}

void lora_reduce(const cpu_context *cpu, const projection *parts, int count, const float *in, int rows,
                 int width) {
    bool applies = false;
    for (int i = 0; i < count; i++)
        applies = applies || lora_applies(&parts[i]);
    if (!applies || rows == 0)
        return;
    reduction job = {
        cpu->tier, parts, count, in, rows, width, MIN(CEIL_DIV(rows, pool_size(cpu->workers)), TASK_ROWS)};
    pool_run(cpu->workers, (size_t)CEIL_DIV(rows, job.rows_each) * count, reduce_rows, &job);
}

void lora_expand(const kernels *tier, const lora_site *site, const strip *piece, int panel,
                 float (*sums)[PANEL]) {
    for (int row = piece->first, end = row + piece->rows, next; row < end; row = next) {
        const packed_lora *factors = find_run(site, row, end, &next);
        if (!factors)
            continue;
        size_t panel_bytes =
            (size_t)factors->rank * PANEL * (factors->is_f16 ? sizeof(uint16_t) : sizeof(float));
        const uint8_t *up = (const uint8_t *)factors->up + panel * panel_bytes;
        tier->multiply(&(product){.a = reduced_row(site, row),
                                  .a_stride = site->batch->width,
                                  .queries = next - row,
                                  .b = up,
                                  .b_is_f16 = factors->is_f16,
                                  .end = factors->rank,
                                  .width = PANEL,
                                  .adds = true,
                                  .out = sums[row - piece->first],
                                  .out_stride = PANEL,
                                  .next = up + panel_bytes,
                                  .next_bytes = panel_bytes});
    }
}
