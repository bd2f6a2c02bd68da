/* The ops that work along each row and multiply by no matrix. */
#include "backend/cpu/pass.h"

#include <string.h>

#include "backend/cpu/scalar.h"
#include "backend/table_rows.h"
#include "quant/quant.h"

enum {
    TASK_VALUES = 8192, /* the fewest values that are worth waking a thread for */
};

/* These tables are small, so they are read where they are mapped. */
static void add_row(const cpu_backend *self, const tensor *table, int row, float *restrict out) {
    float *restrict values = self->spare;
    size_t width = table->dims[0];
    quant_decode(table->type, (const uint8_t *)table->data + row * type_row_bytes(table->type, width), values,
                 width);
    add_scaled(out, values, width, 1);
}

static const float *input_embeds_of(const pass *p, int row) {
    return p->work->input_embeds ? p->work->input_embeds[row] : NULL;
}

bool pass_embed(const pass *p, error *err) {
    const cpu_backend *self = p->self;
    const op *o = p->op;
    float *out = self->slots[o->out];
    for (int row = 0; row < p->rows; row++, out += o->out_width) {
        if (o->out == SLOT_RESIDUAL && input_embeds_of(p, row)) {
            memcpy(out, input_embeds_of(p, row), o->out_width * sizeof *out);
            continue;
        }
        if (!read_table_row(o->embed.tokens, (size_t)p->work->tokens[row], self->stored_row, out, err))
            return false;
        for (size_t size = o->embed.tokens->dims[0], at = size; at < (size_t)o->out_width; at += size)
            memcpy(out + at, out, size * sizeof *out);
        if (o->embed.scale != 0)
            scale_values(out, (size_t)o->out_width, o->embed.scale);
        if (o->embed.types)
            add_row(self, o->embed.types, p->work->types ? p->work->types[row] : 0, out);
        if (o->embed.positions)
            add_row(self, o->embed.positions, self->positions[row], out);
    }
    return true;
}

void pass_inject(const pass *p) {
    size_t width = (size_t)p->op->out_width;
    for (int row = 0; row < p->rows; row++)
        if (input_embeds_of(p, row))
            add_scaled(p->self->slots[p->op->out] + row * width,
                       input_embeds_of(p, row) + p->op->inject.index * width, width, 1);
}

typedef struct row_loop {
    const pass *p;
    row_visit *visit;
    size_t rows_each;
} row_loop;

static void visit_rows(void *context, size_t task, int worker) {
    (void)worker;
    const row_loop *loop = context;
    for (size_t row = task * loop->rows_each; row < MIN((task + 1) * loop->rows_each, (size_t)loop->p->rows);
         row++)
        loop->visit(loop->p, row);
}

void pass_each_row(const pass *p, row_visit *visit) {
    row_loop loop = {p, visit, CEIL_DIV(TASK_VALUES, (size_t)p->op->out_width)};
    pool_run(p->self->cpu.workers, CEIL_DIV((size_t)p->rows, loop.rows_each), visit_rows, &loop);
}

void normalize_streams(const kernels *tier, const float *in, float *out, int width, int size,
                       const norm *how) {
    for (int at = 0; at < width; at += size)
        tier->normalize(in + at, out + at, size,
                        &(norm){.weight = how->weight + at, .epsilon = how->epsilon});
}

static void norm_row(const pass *p, size_t row) {
    const op *o = p->op;
    const size_t width = (size_t)o->in_width, group = o->norm.group ? (size_t)o->norm.group : width;
    const float *in = p->self->slots[o->in] + row * width;
    float *out = p->self->slots[o->out] + row * width, *normed = o->add ? p->self->spare + row * width : out;
    if (o->norm.weight_spans_groups)
        normalize_streams(p->self->cpu.tier, in, normed, (int)width, (int)group, &o->norm);
    else
        for (size_t at = 0; at < width; at += group)
            p->self->cpu.tier->normalize(in + at, normed + at, (int)group, &o->norm);
    if (o->add)
        add_scaled(out, normed, width, 1);
}

void pass_norm(const pass *p) {
    pass_each_row(p, norm_row);
}

static void norm_across_heads(const pass *p, size_t row) {
    const attention_op *spec = &p->op->attention;
    float *queries = p->self->slots[p->op->in] + row * p->op->in_width;
    float *keys = queries + spec->heads * spec->head_size;
    p->self->cpu.tier->normalize(queries, queries, spec->heads * spec->head_size, &spec->query_norm);
    p->self->cpu.tier->normalize(keys, keys, spec->kv_heads * spec->head_size, &spec->key_norm);
}

void pass_norm_across_heads(const pass *p) {
    pass_each_row(p, norm_across_heads);
}

/* The kernels take whole BLOCKs, so these two work on padded copies. */
static void gate_row(const pass *p, size_t row) {
    const op *o = p->op;
    const cpu_backend *self = p->self;
    float *values = self->slots[o->out] + row * o->out_width;
    const float *gates = self->slots[SLOT_SIDE] + row * self->prog->slot_widths[SLOT_SIDE] + o->gate.column;
    for (int at = 0; at < o->out_width; at += BLOCK) {
        const size_t bytes = MIN(BLOCK, o->out_width - at) * sizeof(float);
        float block[BLOCK] = {0}, factors[BLOCK] = {0};
        memcpy(block, values + at, bytes);
        memcpy(factors, gates + at, bytes);
        activate_values(self->cpu.tier, block, factors, BLOCK, o->gate.function);
        memcpy(values + at, block, bytes);
    }
}

void logistic_values(const kernels *tier, float *values, int count, const logistic_activation *function) {
    const int rest = count % BLOCK, whole = count - rest;
    float end[BLOCK] = {0};
    tier->logistic(values, whole, function);
    memcpy(end, values + whole, rest * sizeof *end);
    tier->logistic(end, BLOCK, function);
    memcpy(values + whole, end, rest * sizeof *end);
}

void sigmoid_values(const kernels *tier, float *values, int count) {
    logistic_values(tier, values, count, &(logistic_activation){1, 1, 0});
}

static void scale_row(const pass *p, size_t row) {
    const op *o = p->op;
    float *values = p->self->slots[o->out] + row * o->out_width, cap = o->scale.cap;
    if (cap == 0) {
        scale_values(values, (size_t)o->out_width, o->scale.factor);
        return;
    }
    /* tanh(y) = 2 * sigmoid(2y) - 1 */
    logistic_activation function = {2 * o->scale.factor / cap, 2 * cap, -cap};
    logistic_values(p->self->cpu.tier, values, o->out_width, &function);
}

void pass_gate(const pass *p) {
    pass_each_row(p, gate_row);
}

void pass_scale(const pass *p) {
    pass_each_row(p, scale_row);
}
