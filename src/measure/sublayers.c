#include "measure/sublayers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "base/report.h"
#include "base/util.h"
#include "convert/mix.h"
#include "quant/quant.h"

enum {
    READ_ROWS = 256,
};

static bool read_as(const source_tensor *t, tensor_type type, void *out, error *err) {
    read_scratch scratch = {0};
    size_t rows = tensor_rows(&t->info), columns = t->info.dims[0];
    float *values = malloc(MIN(READ_ROWS, rows) * columns * sizeof *values);
    bool ok = values || fail_memory(err);
    for (size_t first = 0; ok && first < rows; first += READ_ROWS) {
        size_t count = MIN(READ_ROWS, rows - first);
        ok = source_read_rows(t, first, count, values, &scratch, err);
        if (ok && !quant_all_finite(values, count * columns))
            ok =
                fail(err, "holds NaN or infinity; the weights are damaged, so download or save them again") ||
                source_blame(t, err);
        if (ok)
            quant_encode(type, values, (uint8_t *)out + first * type_row_bytes(type, columns), count, columns,
                         NULL);
    }
    free(values);
    read_scratch_free(&scratch);
    return ok;
}

static void point_at(tensor *t, tensor_type type, const void *data) {
    t->type = type;
    t->size = type_row_bytes(type, t->dims[0]) * tensor_rows(t);
    t->data = data;
    t->file = NULL;
}

/* Building a program reads the vectors, and only points at the matrices. */
static bool open_model(cut_model *m, error *err) {
    const source *src = m->src;
    tensor *tensors = calloc(src->tensors.count, sizeof *tensors);
    if (!tensors)
        return fail_memory(err);
    for (size_t i = 0; i < src->tensors.count; i++)
        tensors[i] = src->tensors.items[i].info;
    gguf *file = gguf_adopt(src->origin.path, &src->meta, tensors, src->tensors.count, err);
    m->model = file ? model_adopt(file, err) : NULL;
    for (size_t i = 0; m->model && i < src->tensors.count; i++) {
        if (tensor_rows(&tensors[i]) > 1)
            continue;
        float *values = ARENA_NEW(&m->model->mem, float, tensors[i].dims[0]);
        if (!values)
            return fail_memory(err);
        if (!read_as(&src->tensors.items[i], TYPE_F32, values, err))
            return false;
        point_at(&tensors[i], TYPE_F32, values);
    }
    return m->model != NULL;
}

/* Where an op names its matrices. */
typedef struct weight_site {
    const tensor **weight;
    bool new_input, adds_to_stream;
} weight_site;

static int sites_of(op *o, weight_site out[MATMUL_MAX_PARTS]) {
    bool adds = o->add && o->out == SLOT_STREAM;
    int count = 0;
    switch (o->kind) {
    case OP_EMBED:
        out[count++] = (weight_site){.weight = &o->embed.tokens};
        if (o->embed.positions)
            out[count++] = (weight_site){.weight = &o->embed.positions};
        break;
    case OP_MATMUL:
        for (; count < o->matmul.part_count; count++)
            out[count] =
                (weight_site){&o->matmul.parts[count].weight, count == 0, adds && o->matmul.part_count == 1};
        break;
    case OP_FFN:
        if (o->ffn.gate.weight)
            out[count++] = (weight_site){&o->ffn.gate.weight, true, false};
        out[count++] = (weight_site){&o->ffn.up.weight, !o->ffn.gate.weight, false};
        out[count++] = (weight_site){&o->ffn.down.weight, true, adds};
        break;
    case OP_EXPERTS: /* add_op() refuses it */
    default:
        break;
    }
    return count;
}

static bool add_op(const cut_model *m, sublayer *s, op next, error *err) {
    weight_site sites[MATMUL_MAX_PARTS];
    int count = sites_of(&next, sites);
    if (next.kind == OP_EXPERTS || s->op_count == SUBLAYER_MAX_OPS ||
        s->weight_count + count > SUBLAYER_MAX_WEIGHTS)
        return fail(err, "%s: this architecture cannot be calibrated; use -q with --imatrix",
                    m->src->origin.path);
    s->ops[s->op_count++] = next;
    for (const weight_site *site = sites; site < sites + count; site++) {
        if (site->new_input)
            s->inputs[s->input_count++] = (sublayer_input){s->weight_count, 0, site->adds_to_stream};
        s->weights[s->weight_count++] = (size_t)(*site->weight - m->model->file->tensors);
        if (s->input_count)
            s->inputs[s->input_count - 1].end = s->weight_count;
    }
    return true;
}

/* A sublayer starts wherever the stream is normed afresh. Every row passes through every layer, so the pick
 * moves to the head. */
static bool cut(cut_model *m, const program *whole, error *err) {
    op pick = {0};
    for (const op *o = whole->ops, *end = o + whole->op_count; o < end; o++) {
        if (o->kind == OP_PICK) {
            pick = *o;
            continue;
        }
        bool starts = o == whole->ops || (o->in == SLOT_STREAM && o[-1].out == SLOT_STREAM);
        if (starts && !array_push(&m->sublayers, (sublayer){.op_count = 0}))
            return fail_memory(err);
        sublayer *s = &m->sublayers.items[m->sublayers.count - 1];
        if ((o + 2 == end && !add_op(m, s, pick, err)) || !add_op(m, s, *o, err))
            return false;
    }
    return true;
}

bool cut_model_open(cut_model *m, const source *src, int length, int threads, error *err) {
    *m = (cut_model){.src = src, .threads = threads, .length = length};
    const program *whole =
        open_model(m, err) ? model_program(m->model, 0, m->model->shape.layers, err) : NULL;
    return whole && cut(m, whole, err);
}

void cut_model_close(cut_model *m) {
    model_close(m->model);
    free(m->sublayers.items);
    *m = (cut_model){0};
}

bool sublayer_open(sublayer_run *run, const cut_model *m, size_t index, error *err) {
    *run = (sublayer_run){.owner = m, .sublayer = &m->sublayers.items[index]};
    for (int i = 0; i < run->sublayer->weight_count; i++) {
        const source_tensor *t = sublayer_source(run, i);
        run->weights[i] = t->info;
        bool usable = source_is_verbatim(t) && !type_is_quantized(t->info.type);
        if (!usable && !sublayer_encode(run, i, TYPE_F32, err))
            return false;
    }
    return true;
}

void sublayer_copy(sublayer_run *run, const sublayer_run *other) {
    *run = (sublayer_run){.owner = other->owner, .sublayer = other->sublayer};
    memcpy(run->weights, other->weights, sizeof run->weights);
}

static void stop(sublayer_run *run) {
    backend_destroy(run->device);
    free(run->counting);
    run->device = NULL;
    run->counting = NULL;
}

void sublayer_close(sublayer_run *run) {
    stop(run);
    for (int i = 0; i < SUBLAYER_MAX_WEIGHTS; i++)
        free(run->owned[i]);
    *run = (sublayer_run){0};
}

void sublayer_give(sublayer_run *run, int weight, tensor_type type, void *data) {
    stop(run);
    free(run->owned[weight]);
    run->owned[weight] = data;
    point_at(&run->weights[weight], type, data);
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
    return data && read_as(sublayer_source(run, weight), type, data, err);
}

static bool start(sublayer_run *run, error *err) {
    const cut_model *m = run->owner;
    const sublayer *s = run->sublayer;
    run->prog = (program){
        .ops = run->ops,
        .op_count = s->op_count,
        .width = m->model->shape.width,
        .vocabulary = m->model->shape.vocabulary,
        .has_embedding = s == m->sublayers.items,
        .has_head = s == m->sublayers.items + m->sublayers.count - 1,
    };
    const tensor *next = run->weights;
    for (int i = 0; i < s->op_count; i++) {
        op *o = &run->ops[i];
        *o = s->ops[i];
        weight_site sites[MATMUL_MAX_PARTS];
        for (int k = 0, count = sites_of(o, sites); k < count; k++)
            *sites[k].weight = next++;
        run->prog.slot_widths[o->out] = MAX(run->prog.slot_widths[o->out], o->out_width);
    }
    stop(run);
    run->counting = calloc((size_t)m->length, sizeof *run->counting);
    if (!run->counting)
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
    run->device = cpu_backend_create(&run->prog, &options, err);
    return run->device != NULL;
}

typedef struct watcher {
    const sublayer_run *run;
    float *const *copies;
} watcher;

static void copy_input(void *context, const tensor *weight, const float *input, int rows) {
    const watcher *w = context;
    const sublayer *s = w->run->sublayer;
    for (int i = 0; i < s->input_count; i++)
        if (w->copies[i] && weight == &w->run->weights[s->inputs[i].first])
            memcpy(w->copies[i], input, (size_t)rows * weight->dims[0] * sizeof *input);
}

float *sublayer_apply(sublayer_run *run, const sublayer_work *work, error *err) {
    if (!run->device && !start(run, err))
        return NULL;
    tap watch = {.see = copy_input, .context = &(watcher){run, work->inputs}};
    const tensor *last = NULL;
    for (int i = 0; work->inputs_only && i < run->sublayer->input_count; i++)
        if (work->inputs[i])
            last = &run->weights[run->sublayer->inputs[i].first];
    batch b = {
        .segments = &(segment){.rows = work->rows, .pages = run->counting},
        .segment_count = 1,
        .rows = work->rows,
        .tokens = work->tokens,
        .stream = work->stream,
        .outputs = run->counting,
        .output_count = run->prog.has_head ? work->rows : 0,
        .tap = work->inputs ? &watch : NULL,
        .tap_until = last,
    };
    batch_result result;
    if (!report_continue(err) || !run->device->calls->run(run->device, &b, &result, err))
        return NULL;
    return run->prog.has_head ? result.logits : (float *)result.stream;
}

bool sublayer_advance(sublayer_run *run, const int32_t *tokens, const float *in, float *out, int length,
                      int count, error *err) {
    size_t size = (size_t)length * run->owner->model->shape.width;
    for (size_t i = 0; i < (size_t)count; i++) {
        sublayer_work work = {.rows = length, .tokens = tokens + i * length, .stream = in + i * size};
        const float *after = sublayer_apply(run, &work, err);
        if (!after)
            return false;
        memcpy(out + i * size, after, size * sizeof *out);
    }
    return true;
}

void sublayer_weigh_rows(matrix_view rows, matrix_view stream) {
    for (size_t i = 0; i < rows.rows; i++) {
        const float *beside = stream.values + i * stream.stride;
        float squares = 0;
        for (size_t j = 0; j < stream.columns; j++)
            squares += beside[j] * beside[j];
        float factor = squares > 0 ? sqrtf((float)stream.columns / squares) : 0;
        for (size_t j = 0; j < rows.columns; j++)
            rows.values[i * rows.stride + j] *= factor;
    }
}

bool sublayer_blame(const source_tensor *t, error *err) {
    return err && err->kind == ERROR_FAILED && source_blame(t, err);
}
