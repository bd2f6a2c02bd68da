/* One batch through the program. */
#include "backend/cpu/state.h"

#include <string.h>

#include "backend/draw.h"
#include "quant/quant.h"

typedef struct pass {
    cpu_backend *self;
    const batch *work;
    int rows;           /* fewer after OP_PICK; 0 ends the run */
    const op *deferred; /* a norm that the next op applies while it prepares its input */
    const rope *turned; /* what self->turns holds */
} pass;

/* A copy rather than the mapping, so that a tied embedding is not resident twice. */
static bool read_row(const cpu_backend *self, const tensor *table, int row, float *out, error *err) {
    size_t size = type_row_bytes(table->type, table->dims[0]), at = (size_t)row * size;
    if (table->file && !file_read_at(table->file, table->offset + at, self->stored_row, size, err))
        return false;
    quant_decode(table->type, table->file ? self->stored_row : (const uint8_t *)table->data + at, out,
                 table->dims[0]);
    return true;
}

/* These tables are small, so they are read where they are mapped. */
static void add_row(const cpu_backend *self, const tensor *table, int row, float *restrict out) {
    float *restrict values = self->slots[SLOT_NORMED];
    size_t width = table->dims[0];
    quant_decode(table->type, (const uint8_t *)table->data + row * type_row_bytes(table->type, width), values,
                 width);
    for (size_t i = 0; i < width; i++)
        out[i] += values[i];
}

static bool embed(const pass *p, const op *o, error *err) {
    const cpu_backend *self = p->self;
    float *out = self->slots[o->out];
    for (int row = 0; row < p->rows; row++, out += o->out_width) {
        if (!read_row(self, o->embed.tokens, p->work->tokens[row], out, err))
            return false;
        if (o->embed.types)
            add_row(self, o->embed.types, p->work->types ? p->work->types[row] : 0, out);
        if (o->embed.positions)
            add_row(self, o->embed.positions, self->positions[row], out);
    }
    return true;
}

static void show_tap(pass *p, const projection *readers, int count, const float *input) {
    const tap *watcher = p->work->tap;
    for (int i = 0; watcher && i < count; i++)
        watcher->see(watcher->context, readers[i].weights->source, input, p->rows);
    for (int i = 0; watcher && i < count; i++)
        if (readers[i].weights->source == p->work->tap_until)
            p->rows = 0;
}

static void prepare_input(pass *p, const op *o, const projection *readers, int count) {
    cpu_backend *self = p->self;
    const op *n = p->deferred;
    self->dense = (row_plan){.strips = self->dense.strips};
    row_plan_add(&self->dense, p->rows, 0);
    operand_begin(&self->input, &self->dense, readers, count);
    operand_fill(&self->cpu, &self->input, self->slots[n ? n->in : o->in], o->in_width, n ? &n->norm : NULL,
                 self->slots[o->in]);
    p->deferred = NULL;
    show_tap(p, readers, count, self->slots[o->in]);
}

static void normalize(pass *p, const op *o, const op *next) {
    cpu_backend *self = p->self;
    if (next && (next->kind == OP_MATMUL || next->kind == OP_FFN || next->kind == OP_EXPERTS) &&
        next->in == o->out) {
        p->deferred = o;
        return;
    }
    for (size_t at = 0; at < (size_t)p->rows * o->in_width; at += o->in_width)
        self->cpu.tier->normalize(self->slots[o->in] + at, self->slots[o->out] + at, o->in_width, &o->norm);
}

static void matmul(pass *p, const op *o, const step *s) {
    cpu_backend *self = p->self;
    prepare_input(p, o, s->parts, s->part_count);
    if (p->rows > 0)
        matmul_run(&self->cpu, &self->input, s->parts, s->part_count, self->slots[o->out], o->out_width,
                   o->add);
}

static void ffn(pass *p, const op *o, const step *s) {
    cpu_backend *self = p->self;
    const projection *down = &s->parts[s->part_count - 1];
    prepare_input(p, o, s->parts, s->part_count - 1);
    if (p->rows == 0)
        return;
    operand_begin(&self->hidden, &self->dense, down, 1);
    matmul_activate(&self->cpu, &self->input, s->parts, s->part_count - 1, o->ffn.function, &self->hidden,
                    p->work->tap ? self->hidden_copy : NULL);
    show_tap(p, down, 1, self->hidden_copy);
    if (p->rows > 0)
        matmul_run(&self->cpu, &self->hidden, down, 1, self->slots[o->out], o->out_width, o->add);
}

static void show_routes(const pass *p, const op *o) {
    const cpu_backend *self = p->self;
    const tap *watcher = p->work->tap;
    const experts_op *e = &o->experts;
    for (int i = 0; i < p->rows * e->used; i++) {
        const route *r = &self->routes.choices[i];
        const float *input = self->slots[o->in] + (size_t)(i / e->used) * o->in_width;
        watcher->see_expert(watcher->context, e->gate, r->expert, input);
        watcher->see_expert(watcher->context, e->up, r->expert, input);
        watcher->see_expert(watcher->context, e->down, r->expert,
                            self->hidden_copy + r->place * e->down->dims[0]);
    }
}

/* Rows are grouped by expert, so each chosen expert is read once and the others not at all. */
static void experts(pass *p, const op *o, const step *s) {
    cpu_backend *self = p->self;
    const projection *router = &s->parts[0], *gate_and_up = &s->parts[1], *down = &s->parts[3];
    const row_plan *plan = &self->routes.plan;
    bool tapped = p->work->tap && p->work->tap->see_expert;
    prepare_input(p, o, router, 1);
    if (p->rows == 0)
        return;
    matmul_run(&self->cpu, &self->input, router, 1, self->expert_outputs, router->weights->rows, false);
    routing_choose(&self->routes, self->cpu.workers, &o->experts, self->expert_outputs, p->rows);
    operand_begin(&self->input, plan, gate_and_up, 2);
    operand_fill(&self->cpu, &self->input, self->slots[o->in], o->in_width, NULL, NULL);
    operand_begin(&self->hidden, plan, down, 1);
    matmul_activate(&self->cpu, &self->input, gate_and_up, 2, o->experts.function, &self->hidden,
                    tapped ? self->hidden_copy : NULL);
    if (tapped)
        show_routes(p, o);
    matmul_run(&self->cpu, &self->hidden, down, 1, self->expert_outputs, o->out_width, false);
    routing_combine(&self->routes, self->cpu.workers, &o->experts, self->expert_outputs, self->slots[o->out],
                    p->rows);
}

static void attention(pass *p, const op *o, const step *s) {
    cpu_backend *self = p->self;
    const rope *turn = o->attention.turn;
    if (turn && turn != p->turned) {
        for (int row = 0; row < p->rows; row++)
            rope_fill(turn, self->positions[row], self->turns + (size_t)row * 2 * turn->pairs);
        p->turned = turn;
    }
    attention_job job = {
        .spec = &o->attention,
        .bidirectional = self->prog->bidirectional,
        .layout = cache_layout_for(self->cache_type, o->attention.head_size),
        .cache = self->cache + s->cache_offset,
        .page_bytes = self->base.page_bytes,
        .qkv = self->slots[o->in],
        .out = self->slots[o->out],
        .turns = self->turns,
        .blocks = self->blocks,
        .scratch = self->attention_scratch,
    };
    attention_run(&self->cpu, &job, p->work);
}

static void pick(pass *p, const op *o) {
    float *stream = p->self->slots[SLOT_STREAM];
    size_t width = (size_t)o->in_width;
    p->rows = p->work->output_count;
    for (int i = 0; i < p->rows; i++)
        memmove(stream + i * width, stream + p->work->outputs[i] * width, width * sizeof *stream);
}

static void draw_output(void *context, size_t output, int worker) {
    const pass *p = context;
    const cpu_backend *self = p->self;
    size_t vocabulary = (size_t)self->prog->vocabulary;
    self->drawn[output] = draw_token(&p->work->draws[output], self->slots[SLOT_LOGITS] + output * vocabulary,
                                     (int)vocabulary, self->draw_scratch + worker * vocabulary);
}

static bool run_ops(pass *p, error *err) {
    const program *prog = p->self->prog;
    int end = p->work->op_count ? p->work->first_op + p->work->op_count : prog->op_count;
    for (int i = p->work->first_op; i < end && p->rows > 0; i++) {
        const op *o = &prog->ops[i];
        const step *s = &p->self->steps[i];
        switch (o->kind) {
        case OP_EMBED:
            if (!embed(p, o, err))
                return false;
            break;
        case OP_NORM:
            normalize(p, o, i + 1 < end ? o + 1 : NULL);
            break;
        case OP_MATMUL:
            matmul(p, o, s);
            break;
        case OP_ATTENTION:
            attention(p, o, s);
            break;
        case OP_FFN:
            ffn(p, o, s);
            break;
        case OP_EXPERTS:
            experts(p, o, s);
            break;
        case OP_PICK:
            pick(p, o);
            break;
        default:
            return fail(err, "the CPU cannot run this model's layers");
        }
    }
    return true;
}

bool cpu_run(backend *base, const batch *work, batch_result *result, error *err) {
    cpu_backend *self = (cpu_backend *)base;
    const program *prog = self->prog;
    if (!batch_check(base, prog, work, err))
        return false;
    for (int i = 0, row = 0; i < work->segment_count; i++)
        for (int k = 0; k < work->segments[i].rows; k++)
            self->positions[row++] = work->segments[i].position + k;
    if (!prog->has_embedding)
        memcpy(self->slots[SLOT_STREAM], work->stream, (size_t)work->rows * prog->width * sizeof(float));
    pass p = {.self = self, .work = work, .rows = work->rows};
    if (!run_ops(&p, err))
        return false;
    if (!prog->has_head) {
        *result = (batch_result){.stream = self->slots[SLOT_STREAM]};
        return true;
    }
    *result = (batch_result){.hidden = work->wants_hidden ? self->slots[SLOT_NORMED] : NULL};
    if (work->draws) {
        pool_run(self->cpu.workers, (size_t)work->output_count, draw_output, &p);
        result->drawn = self->drawn;
    }
    result->logits = self->slots[SLOT_LOGITS];
    return true;
}
