#include "calibrate/gptq.h"

#include "base/half.h"
#include "quant/quant.h"

enum {
    PACKED_ROWS = 16, /* by one task */
};

bool gptq_fits(tensor_type type, size_t columns) {
    return quant_grid(type) && columns % (size_t)type_layout_of(type)->block_values == 0;
}

static column_order order_for(tensor_type type) {
    const code_grid *grid = quant_grid(type);
    return grid->points.levels ? UNSORTED_GROUPS_OF_32 : grid->group == 16 ? GROUPS_OF_16 : GROUPS_OF_32;
}

static size_t groups_of(const rounding_job *job) {
    return job->weights.columns / (size_t)quant_grid(job->type)->group;
}

static size_t blocks_of(const rounding_job *job) {
    return job->weights.columns / (size_t)type_layout_of(job->type)->block_values;
}

/* Copies the rows into the order of rounding. `order` is on the device, or NULL. */
static rounding_job begin_rounding(device_arena *mem, matrix_view rows, const int32_t *order,
                                   tensor_type type, const gptq_cholesky *factor) {
    rounding_job job = {type, matrix_new(mem, rows.rows, rows.columns), factor->U.values,
                        factor->columns_on_device, .scratch = matrix_new(mem, rows.rows, SUPER_BLOCK).values};
    job.codes = device_take(mem, rows.rows * rows.columns);
    job.groups = device_take(mem, rows.rows * groups_of(&job) * sizeof(scale_pair));
    job.units = device_take(mem, rows.rows * blocks_of(&job) * sizeof(scale_pair));
    job.losses = matrix_new(mem, rows.rows, 1).values;
    ALGEBRA_MAP(mem->on, gather, rows, 0, job.weights, rows, order, .columns = factor->columns_on_device);
    return job;
}

static void round_rows(compute *c, rounding_job job, size_t first, size_t count) {
    if (c->failed)
        return;
    job.codes += first * job.weights.columns;
    job.groups += first * groups_of(&job);
    job.units += first * blocks_of(&job);
    job.losses += first;
    job.weights = rows_of(job.weights, first, count);
    c->device->calls->round(c->device, &job);
}

/* Scales are f16, so huge weights overflow them. NULL on failure. */
static const float *read_losses(device_arena *mem, const rounding_job *job, error *err) {
    const float *losses = matrix_read(mem, dense(job->losses, job->weights.rows, 1));
    bool ok = compute_check(mem->on, err) &&
              (quant_all_finite(losses, job->weights.rows) ||
               fail(err, "holds NaN or values too large for %s; give it bf16 or f32 with --tensor-type",
                    type_name(job->type)));
    return ok ? losses : NULL;
}

/* Returns the end of the shares that it read. */
static const uint16_t *round_in_stages(compute *c, const rounding_job *job, const uint16_t *shares) {
    const matrix_view E = job->weights;
    for (size_t stage = feedback_stage_rows(E.rows), end = E.rows, first; end > 0; end = first) {
        device_arena mem = {.on = c};
        first = (end - 1) / stage * stage;
        matrix_view own = rows_of(E, first, stage), done = rows_of(E, end, SIZE_MAX);
        matrix_view taken = matrix_zeros(&mem, own.rows, own.columns),
                    F = matrix_new(&mem, own.rows, done.rows);
        algebra_decode(c, F, TYPE_BF16, shares, false);
        shares += F.rows * F.columns;
        algebra_multiply(c, (matrix_product){taken, F, done, .factor = 1});
        algebra_add(c, own, 1, taken, NO_MATRIX);
        round_rows(c, *job, first, stage);
        algebra_add(c, own, -1, taken, NO_MATRIX);
        device_arena_free(&mem);
    }
    return shares;
}

typedef struct packing {
    rounding_job found;    /* in host memory */
    const int32_t *order;  /* of the rows, or NULL */
    const int32_t *places; /* of each of the tensor's columns in the order of rounding */
    uint8_t *blocks;
} packing;

static void pack_row(const packing *p, size_t row) {
    const rounding_job *found = &p->found;
    const code_grid *grid = quant_grid(found->type);
    const type_layout *layout = type_layout_of(found->type);
    size_t n = found->weights.columns, block = (size_t)layout->block_values, group = (size_t)grid->group;
    const uint8_t *codes = found->codes + row * n;
    const scale_pair *groups = found->groups + row * groups_of(found),
                     *units = found->units + row * blocks_of(found);
    uint8_t *out = p->blocks + (p->order ? (size_t)p->order[row] : row) * type_row_bytes(found->type, n);
    for (const int32_t *places = p->places; places < p->places + n;
         places += block, out += layout->block_bytes) {
        scale_pair halves = grid->most_scale ? *units++ : groups[(size_t)*places / group];
        block_fields fields;
        fields.d = f32_to_f16(halves.scale);
        fields.dmin = f32_to_f16(halves.min);
        for (size_t g = 0; grid->most_scale && g < block / group; g++) {
            scale_pair own = groups[(size_t)places[g * group] / group];
            fields.scales[g] = (uint8_t)((int)own.scale + grid->scale_bias);
            fields.mins[g] = (uint8_t)(int)own.min;
        }
        for (size_t j = 0; j < block; j++)
            fields.codes[j] = codes[places[j]];
        quant_pack(found->type, &fields, out);
    }
}

static void pack_rows(void *context, size_t task, int worker) {
    (void)worker;
    const packing *p = context;
    for (size_t row = task * PACKED_ROWS; row < MIN((task + 1) * PACKED_ROWS, p->found.weights.rows); row++)
        pack_row(p, row);
}

static void *on_host(device_arena *mem, void *memory, size_t bytes) {
    void *copy = mem->on->device->is_host ? memory : spill_take(mem, bytes);
    if (copy != memory)
        compute_read(mem->on, copy, memory, bytes);
    return copy;
}

static bool pack(device_arena *mem, packing p, const gptq_cholesky *factor, error *err) {
    size_t rows = p.found.weights.rows, n = p.found.weights.columns;
    int32_t *places = HOST_NEW(mem, int32_t, n);
    p.found.codes = on_host(mem, p.found.codes, rows * n);
    p.found.groups = on_host(mem, p.found.groups, rows * groups_of(&p.found) * sizeof(scale_pair));
    p.found.units = on_host(mem, p.found.units, rows * blocks_of(&p.found) * sizeof(scale_pair));
    if (!read_losses(mem, &p.found, err))
        return false;
    for (size_t j = 0; j < n; j++)
        places[factor->columns[j]] = (int32_t)j;
    p.places = places;
    pool_run(mem->on->workers, CEIL_DIV(rows, PACKED_ROWS), pack_rows, &p);
    return true;
}

static matrix_view corrected_rows(const gptq_job *job, device_arena *mem, size_t first, size_t count) {
    matrix_view W =
        tape_decode(job->owner, mem, job->weight, job->matrix * job->weight->dims[1] + first, count);
    if (!job->H->drift.rows)
        return W;
    matrix_view change =
        job->drift_of_inputs ? matrix_new(mem, W.rows, W.columns) : rows_of(job->H->drift, first, count);
    if (job->drift_of_inputs)
        algebra_multiply(mem->on, (matrix_product){change, W, job->H->drift, .factor = 1});
    algebra_add(mem->on, W, 1, change, NO_MATRIX);
    return W;
}

bool gptq_quantize(const gptq_job *job, void *blocks, error *err) {
    const gptq_cholesky *factor = hessian_cholesky(job->H, order_for(job->type), err);
    const row_feedback *feedback = job->feedback && job->feedback->is_used ? job->feedback : NULL;
    const uint16_t *shares = feedback ? feedback->shares : NULL;
    size_t rows = job->weight->dims[1], each = feedback_part_rows(rows);
    bool ok = factor != NULL;
    for (size_t first = 0; ok && first < rows; first += each) {
        device_arena mem = {.on = job->H->mem.on};
        size_t count = MIN(each, rows - first);
        const int32_t *order = feedback ? feedback->order + first : NULL;
        rounding_job rounding = begin_rounding(
            &mem, corrected_rows(job, &mem, first, count),
            order ? device_upload(&mem, order, count * sizeof *order) : NULL, job->type, factor);
        if (feedback)
            shares = round_in_stages(mem.on, &rounding, shares);
        else
            round_rows(mem.on, rounding, 0, count);
        uint8_t *out = (uint8_t *)blocks + first * type_row_bytes(job->type, job->weight->dims[0]);
        ok = pack(&mem, (packing){rounding, order, NULL, out}, factor, err);
        device_arena_free(&mem);
    }
    return ok;
}

bool gptq_try_types(matrix_view rows, hessian *H, device_arena *mem, const float *losses[TYPE_LIMIT],
                    error *err) {
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        losses[type] = NULL;
    for (column_order order = 0; order < COLUMN_ORDERS; order++) {
        for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
            if (!gptq_fits(type, rows.columns) || order_for(type) != order)
                continue;
            const gptq_cholesky *factor = hessian_cholesky(H, order, err);
            if (!factor)
                return false;
            size_t mark = mem->blocks.count;
            rounding_job job = begin_rounding(mem, rows, NULL, type, factor);
            round_rows(mem->on, job, 0, rows.rows);
            losses[type] = read_losses(mem, &job, err);
            device_arena_rewind(mem, mark);
            if (!losses[type])
                return false;
        }
    }
    return true;
}
