#include "calibrate/sublayers.h"

#include "base/report.h"
#include "calibrate/baseline.h"
#include "convert/mix.h"

enum {
    HEAD_ROWS = 512, /* at a time, since a row of logits is large */
};

activations activations_new(const cut_model *m, const int32_t *tokens, text_rows rows, device_arena *mem) {
    size_t bytes = rows.count * sizeof(float);
    return (activations){tokens, rows.first, stash_take(mem, bytes * m->width),
                         m->side_width ? stash_take(mem, bytes * m->side_width) : NULL,
                         m->kv_width ? stash_take(mem, bytes * m->kv_width) : NULL};
}

void sublayer_set(sublayer_run *run, int weight, tensor_type type, const void *data) {
    const compute *c = run->mem.on;
    tensor *t = &run->weights.tensors[weight];
    cut_point_tensor(t, type, data);
    /* What stays on the host crosses the bus for each batch. */
    bool moves = !c->device->is_host && !cut_is_embedding(run->owner, run->sublayer) &&
                 c->used + t->size <= c->limit / 10 * 7;
    run->weights.resident[weight] = moves ? device_upload(&run->mem, data, t->size) : NULL;
}

/* It tries 16 bits first, because a layer's experts are large. */
void sublayer_load(sublayer_run *run, int weight) {
    static const tensor_type types[] = {TYPE_BF16, TYPE_F16, TYPE_F32};
    const source_tensor *t = sublayer_source(run, weight);
    compute *c = run->mem.on;
    if (source_is_verbatim(t) && !type_is_quantized(t->info.type)) {
        sublayer_set(run, weight, t->info.type, t->info.data);
        return;
    }
    bool lossless = false;
    for (size_t i = 0; !c->failed && !lossless && i < COUNT_OF(types); i++) {
        error why;
        void *data = spill_take(&run->mem, tensor_rows(&t->info) * type_row_bytes(types[i], t->info.dims[0]));
        if (data && compute_note(c, baseline_narrow(t, types[i], data, &lossless, c->workers, &why), &why) &&
            lossless)
            sublayer_set(run, weight, types[i], data);
    }
}

static bool read_table_row(const void *context, const tensor *table, size_t row, float *out, error *err) {
    const sublayer_run *run = context;
    read_scratch scratch = {0};
    bool ok = source_read_rows(sublayer_source(run, (int)(table - run->weights.tensors)), row, 1, out,
                               &scratch, err);
    read_scratch_free(&scratch);
    return ok;
}

static void begin(sublayer_run *run, const cut_model *m, const sublayer *s) {
    *run = (sublayer_run){.owner = m, .sublayer = s, .weights.count = s->weight_count, .mem.on = m->on};
    run->pass = (forward_pass){.tape = {.mem.on = m->on, .length = m->length, .weights = &run->weights},
                               .read_row = read_table_row,
                               .context = run};
    cut_bind_ops(m, s, run->weights.tensors, run->ops);
}

void sublayer_open(sublayer_run *run, const cut_model *m, size_t index, const weight_set *others) {
    const sublayer *s = &m->sublayers.items[index];
    begin(run, m, s);
    for (int weight = 0; weight < s->weight_count; weight++) {
        size_t at = s->weights[weight];
        run->weights.tensors[weight] = sublayer_source(run, weight)->info;
        run->weights.tensors[weight].data = NULL;
        if (others && others->blocks[at])
            sublayer_set(run, weight, others->planned[at].type, others->blocks[at]);
        else if (!cut_is_embedding(m, s))
            sublayer_load(run, weight);
    }
    run->pass.tape.norms = others ? others->norms.items : NULL;
    run->pass.tape.norm_count = others ? others->norms.count : 0;
}

void sublayer_copy(sublayer_run *run, const sublayer_run *other) {
    begin(run, other->owner, other->sublayer);
    run->weights = other->weights;
}

void sublayer_close(sublayer_run *run) {
    tape_close(&run->pass.tape);
    device_arena_free(&run->mem);
    *run = (sublayer_run){0};
}

bool sublayer_next_batch(const sublayer_run *run, text_rows all, text_rows *chunk) {
    const cut_model *m = run->owner;
    size_t most = cut_is_head(m, run->sublayer) ? HEAD_ROWS : m->on->device->batch_rows;
    size_t first = chunk->count ? chunk->first + chunk->count : all.first;
    error why;
    *chunk = (text_rows){first, MIN(MAX(most / m->length, 1) * m->length, all.first + all.count - first),
                         all.precise};
    return chunk->count && !m->on->failed && compute_note(m->on, report_continue(&why), &why);
}

/* Copies a batch's rows out of a stash, or into it. A matrix without columns has none. */
static void exchange(compute *c, matrix_view m, float *stash, size_t row, bool stores) {
    if (!stash || !m.columns)
        return;
    float *kept = stash + row * m.columns;
    compute_copy(c, stores ? kept : m.values, stores ? m.values : kept, matrix_bytes(m));
}

static variable load(sublayer_run *run, float *stash, size_t row, size_t columns) {
    variable v = tape_new(&run->pass.tape, run->pass.rows, columns);
    exchange(run->mem.on, v.value, stash, row, false);
    return v;
}

static variable result_of(const sublayer_run *run) {
    return run->pass.slots[cut_is_head(run->owner, run->sublayer) ? SLOT_LOGITS : SLOT_RESIDUAL];
}

variable sublayer_apply(sublayer_run *run, activations in, text_rows chunk) {
    const cut_model *m = run->owner;
    const sublayer *s = run->sublayer;
    forward_pass *p = &run->pass;
    size_t row = chunk.first - in.first;
    tape_clear(&p->tape);
    p->tape.precise = chunk.precise;
    p->rows = chunk.count;
    p->tokens = in.tokens + chunk.first;
    for (slot i = 0; i < SLOT_COUNT; i++) {
        p->slots[i] = NO_VARIABLE;
        p->is_partial[i] = false;
    }
    if (!cut_is_embedding(m, s))
        p->slots[SLOT_RESIDUAL] = run->input = load(run, in.residual, row, m->width);
    if (s->reads_side)
        p->slots[SLOT_SIDE] = load(run, in.side, row, m->side_width);
    if (s->shared.width) {
        run->kv = load(run, in.kv, row, m->kv_width);
        p->kv = slice(run->kv, (size_t)s->shared.column, (size_t)s->shared.width);
    }
    for (int i = 0; i < s->op_count && !p->tape.halted && !m->on->failed; i++)
        forward_op(p, &run->ops[i]);
    return result_of(run);
}

void sublayer_store(sublayer_run *run, activations out, text_rows chunk) {
    compute *c = run->mem.on;
    size_t row = chunk.first - out.first;
    exchange(c, result_of(run).value, out.residual, row, true);
    exchange(c, run->kv.value, out.kv, row, true);
    if (cut_is_embedding(run->owner, run->sublayer))
        exchange(c, run->pass.slots[SLOT_SIDE].value, out.side, row, true);
}

void sublayer_advance(sublayer_run *run, activations in, float *out, text_rows rows) {
    activations after = in;
    after.residual = out;
    for (text_rows chunk = {0}; sublayer_next_batch(run, rows, &chunk);) {
        sublayer_apply(run, in, chunk);
        sublayer_store(run, after, chunk);
    }
    tape_clear(&run->pass.tape);
}

void sublayer_back(sublayer_run *run, activations gradients, text_rows chunk) {
    compute *c = run->mem.on;
    size_t row = chunk.first - gradients.first;
    matrix_view side = gradient_of(run->pass.slots[SLOT_SIDE]), kv = gradient_of(run->kv);
    bool is_head = cut_is_head(run->owner, run->sublayer);
    if (is_head) {
        /* No layer has added to these yet. */
        side = matrix_zeros(&run->pass.tape.mem, chunk.count, run->owner->side_width);
        kv = matrix_zeros(&run->pass.tape.mem, chunk.count, run->owner->kv_width);
    } else {
        exchange(c, gradient_of(result_of(run)), gradients.residual, row, false);
        exchange(c, side, gradients.side, row, false);
        exchange(c, kv, gradients.kv, row, false);
    }
    tape_backward(&run->pass.tape);
    exchange(c, gradient_of(run->input), gradients.residual, row, true);
    exchange(c, side, gradients.side, row, true);
    exchange(c, kv, gradients.kv, row, true);
}

bool sublayer_note(const sublayer_run *run, int weight, bool ok, error *why) {
    if (!ok && why->kind == ERROR_FAILED)
        source_blame(sublayer_source(run, weight), why);
    return compute_note(run->mem.on, ok, why);
}
