#include "calibrate/sublayers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/mix.h"
#include "quant/quant.h"

bool activations_fill(activations *f, const cut_model *m, size_t rows, arena *mem, error *err) {
    f->residual = f->residual ? f->residual : ARENA_NEW(mem, float, (rows * m->width));
    f->side = f->side ? f->side : ARENA_NEW(mem, float, (rows * m->side_width + 1));
    f->kv = f->kv ? f->kv : ARENA_NEW(mem, float, (rows * m->kv_width + 1));
    return (f->residual && f->side && f->kv) || fail_memory(err);
}

/* Loads a weight without rounding. It tries 16 bits first, because a layer's experts are large. */
static bool load_exactly(sublayer_run *run, int weight, error *err) {
    static const tensor_type halves[] = {TYPE_BF16, TYPE_F16};
    for (size_t i = 0; i < COUNT_OF(halves); i++) {
        bool lossless = false;
        void *data = sublayer_retype(run, weight, halves[i], err);
        if (!data || !cut_read_tensor(sublayer_source(run, weight), halves[i], data, &lossless, err))
            return false;
        if (lossless)
            return true;
    }
    return sublayer_encode(run, weight, TYPE_F32, err);
}

bool sublayer_open(sublayer_run *run, const cut_model *m, size_t index, error *err) {
    *run = (sublayer_run){.owner = m, .sublayer = &m->sublayers.items[index]};
    for (int i = 0; i < run->sublayer->weight_count; i++) {
        const source_tensor *t = sublayer_source(run, i);
        run->weights[i] = t->info;
        bool usable = source_is_verbatim(t) && !type_is_quantized(t->info.type);
        if (!usable && !load_exactly(run, i, err))
            return false;
    }
    return true;
}

void sublayer_copy(sublayer_run *run, const sublayer_run *other) {
    *run = (sublayer_run){.owner = other->owner, .sublayer = other->sublayer};
    memcpy(run->weights, other->weights, sizeof run->weights);
}

void sublayer_close(sublayer_run *run) {
    backend_destroy(run->device);
    free(run->counting);
    free(run->qkv);
    for (int i = 0; i < SUBLAYER_MAX_WEIGHTS; i++)
        free(run->owned[i]);
    *run = (sublayer_run){0};
}

void sublayer_give(sublayer_run *run, int weight, tensor_type type, void *data) {
    free(run->owned[weight]);
    run->owned[weight] = data;
    cut_point_tensor(&run->weights[weight], type, data);
    if (run->device)
        run->device->calls->set_weight(run->device, &run->weights[weight]);
}

void *sublayer_take(sublayer_run *run, int weight) {
    void *data = run->owned[weight];
    run->owned[weight] = NULL;
    return data;
}

void *sublayer_retype(sublayer_run *run, int weight, tensor_type type, error *err) {
    const tensor *t = &run->weights[weight];
    void *data = calloc(tensor_rows(t), type_row_bytes(type, t->dims[0]));
    if (data)
        sublayer_give(run, weight, type, data);
    else
        fail_memory(err);
    return data;
}

bool sublayer_encode(sublayer_run *run, int weight, tensor_type type, error *err) {
    void *data = sublayer_retype(run, weight, type, err);
    return data && cut_read_tensor(sublayer_source(run, weight), type, data, NULL, err);
}

static bool start(sublayer_run *run, error *err) {
    const cut_model *m = run->owner;
    const sublayer *s = run->sublayer;
    run->prog = (program){
        .ops = run->ops,
        .op_count = s->op_count,
        .width = (int)m->width,
        .vocabulary = m->model->shape.vocabulary,
        .has_embedding = s == m->sublayers.items,
        .has_head = s == m->sublayers.items + m->sublayers.count - 1,
    };
    run->prog.reads_tokens = run->prog.has_embedding;
    run->prog.slot_widths[SLOT_SIDE] = s->reads_side ? (int)m->side_width : 0;
    cut_bind_ops(m, s, run->weights, run->ops);
    for (const op *o = run->ops; o < run->ops + s->op_count; o++) {
        run->prog.slot_widths[o->in] = MAX(run->prog.slot_widths[o->in], o->in_width);
        run->prog.slot_widths[o->out] = MAX(run->prog.slot_widths[o->out], o->out_width);
    }
    run->counting = calloc((size_t)m->length, sizeof *run->counting);
    run->qkv = s->shared.width
                   ? calloc((size_t)m->length * (size_t)run->ops[s->shared.op].in_width, sizeof(float))
                   : NULL;
    if (!run->counting || (s->shared.width && !run->qkv))
        return fail_memory(err);
    for (int i = 0; i < m->length; i++)
        run->counting[i] = i;
    backend_options options = {.threads = m->threads,
                               .cache = CACHE_F32,
                               .context = m->length,
                               .max_rows = m->length,
                               .max_outputs = m->length,
                               .cache_tokens = m->length,
                               .states = 1};
    run->device = backend_create_on_host(&run->prog, &options, err);
    return run->device != NULL;
}

typedef struct watcher {
    const sublayer_run *run;
    const sublayer_work *work;
} watcher;

static void sum_input(void *context, const tensor *weight, int expert, const float *input) {
    const sublayer_run *run = ((const watcher *)context)->run;
    for (int i = 0; i < run->sublayer->weight_count; i++)
        if (weight == &run->weights[i])
            input_sums_add(&run->sums[i], weight, expert, input);
}

static void see_input(void *context, const tensor *weight, const float *input, int rows) {
    const watcher *w = context;
    const sublayer *s = w->run->sublayer;
    float *const *copies = w->work->inputs;
    for (int i = 0; copies && i < s->input_count; i++)
        if (copies[i] && weight == &w->run->weights[s->inputs[i].first])
            memcpy(copies[i], input, (size_t)rows * weight->dims[0] * sizeof *input);
    for (int row = 0; w->run->sums && row < rows; row++)
        sum_input(context, weight, 0, input + row * weight->dims[0]);
}

static void copy_route(void *context, int row, int rank, int expert, float routing_weight,
                       const float *input) {
    const watcher *w = context;
    const route_copy *copy = w->work->routes;
    const op *o = &w->run->ops[w->run->sublayer->routed_op];
    if (rank == 0)
        memcpy(copy->inputs + (size_t)row * o->in_width, input, (size_t)o->in_width * sizeof *input);
    if (copy->experts) {
        copy->experts[row * o->experts.used + rank] = expert;
        copy->routing_weights[row * o->experts.used + rank] = routing_weight;
    }
}

/* Runs just before the attention. A KV source layer copies its keys and values to the activations, and a
 * layer that shares them puts them beside its queries. */
static bool exchange_shared_kv(const sublayer_run *run, const sublayer_work *work, error *err) {
    const shared_kv *shared = &run->sublayer->shared;
    const op *o = &run->ops[shared->op];
    backend *compute = run->device;
    float *qkv = run->qkv;
    size_t width = (size_t)o->in_width, queries = width - (size_t)shared->width;
    size_t count = (size_t)work->rows * width;
    if (!compute->calls->read_slot(compute, o->in, qkv, count, err))
        return false;
    for (size_t row = (size_t)work->rows; row-- > 0;) {
        float *kept = work->in.kv + row * run->owner->kv_width + shared->column;
        float *own = qkv + row * width + queries;
        if (shared->is_reader)
            memmove(qkv + row * width, qkv + row * queries, queries * sizeof *qkv);
        memcpy(shared->is_reader ? own : kept, shared->is_reader ? kept : own,
               (size_t)shared->width * sizeof *own);
    }
    return !shared->is_reader || compute->calls->write_slot(compute, o->in, qkv, count, err);
}

static bool run_ops(sublayer_run *run, const sublayer_work *work, batch b, batch_result *result, error *err) {
    const sublayer *s = run->sublayer;
    bool ends_at_once = b.tap_until && b.tap_until == &run->weights[s->inputs[0].first];
    if (s->shared.width && !ends_at_once) {
        b.op_count = s->shared.op;
        if (!run->device->calls->run(run->device, &b, result, err) || !exchange_shared_kv(run, work, err))
            return false;
        b.first_op = s->shared.op;
        b.op_count = s->op_count - s->shared.op;
    }
    return run->device->calls->run(run->device, &b, result, err);
}

float *sublayer_apply(sublayer_run *run, const sublayer_work *work, error *err) {
    if (!run->device && !start(run, err))
        return NULL;
    tap watch = {.see = see_input,
                 .context = &(watcher){run, work},
                 .see_expert = run->sums ? sum_input : NULL,
                 .see_route = work->routes ? copy_route : NULL};
    const tensor *last = NULL;
    for (int i = 0; work->inputs_only && i < run->sublayer->input_count; i++)
        if (work->inputs[i])
            last = &run->weights[run->sublayer->inputs[i].first];
    batch b = {
        .segments = &(segment){.rows = work->rows, .pages = run->counting},
        .segment_count = 1,
        .rows = work->rows,
        .tokens = work->in.tokens,
        .residual = work->in.residual,
        .outputs = run->counting,
        .output_count = run->prog.has_head ? work->rows : 0,
        .tap = work->inputs || work->routes || run->sums ? &watch : NULL,
        .tap_until = last,
    };
    backend *compute = run->device;
    size_t side_values = (size_t)work->rows * run->owner->side_width;
    bool makes_side = run->prog.has_embedding && side_values;
    batch_result result;
    if (!report_continue(err) ||
        (run->sublayer->reads_side &&
         !compute->calls->write_slot(compute, SLOT_SIDE, work->in.side, side_values, err)) ||
        !run_ops(run, work, b, &result, err) ||
        (makes_side && !compute->calls->read_slot(compute, SLOT_SIDE, work->in.side, side_values, err)))
        return NULL;
    return run->prog.has_head ? result.logits : (float *)result.residual;
}

bool sublayer_advance(sublayer_run *run, activations in, float *out, int length, int count, error *err) {
    size_t rows = (size_t)length, width = run->owner->width;
    for (size_t at = 0; at < rows * (size_t)count; at += rows) {
        const float *after = sublayer_apply(
            run, &(sublayer_work){.rows = length, .in = activations_at(run->owner, in, at)}, err);
        if (!after)
            return false;
        memcpy(out + at * width, after, rows * width * sizeof *out);
    }
    return true;
}

void sublayer_weigh_rows(matrix_view rows, matrix_view residual) {
    for (size_t i = 0; i < rows.rows; i++) {
        const float *beside = residual.values + i * residual.stride;
        float squares = 0;
        for (size_t j = 0; j < residual.columns; j++)
            squares += beside[j] * beside[j];
        float factor = squares > 0 ? sqrtf((float)residual.columns / squares) : 0;
        for (size_t j = 0; j < rows.columns; j++)
            rows.values[i * rows.stride + j] *= factor;
    }
}

bool sublayer_blame(const source_tensor *t, error *err) {
    return err && err->kind == ERROR_FAILED && source_blame(t, err);
}
