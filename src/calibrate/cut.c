#include "calibrate/cut.h"

#include <stdlib.h>
#include <string.h>

#include "backend/op_weights.h"
#include "base/util.h"
#include "convert/plan.h"
#include "quant/quant.h"

enum {
    READ_ROWS = 256,
};

static bool read_finite(const source_tensor *t, row_range range, error *err) {
    return source_read_rows(t, range.first, range.count, range.values, range.scratch, err) &&
           (quant_all_finite(range.values, range.count * t->info.dims[0]) ||
            fail(err, "holds NaN or infinity; the weights are damaged, so download or save them again") ||
            source_blame(t, err));
}

bool cut_encode_rows(const source_tensor *t, row_range range, tensor_type type, const float *importance,
                     void *blocks, error *err) {
    size_t columns = t->info.dims[0];
    if (!read_finite(t, range, err))
        return false;
    quant_encode(type, range.values, (uint8_t *)blocks + range.first * type_row_bytes(type, columns),
                 range.count, columns, importance);
    return true;
}

/* Reads a whole tensor as f32, or if `out` is NULL, only checks it. */
static bool read_tensor(const source_tensor *t, float *out, error *err) {
    read_scratch scratch = {0};
    size_t rows = tensor_rows(&t->info), columns = t->info.dims[0];
    float *values = out ? NULL : malloc(MIN(READ_ROWS, rows) * columns * sizeof *values);
    bool ok = out || values || fail_memory(err);
    for (size_t first = 0; ok && first < rows; first += READ_ROWS)
        ok = read_finite(
            t,
            (row_range){first, MIN(READ_ROWS, rows - first), out ? out + first * columns : values, &scratch},
            err);
    free(values);
    read_scratch_free(&scratch);
    return ok;
}

bool cut_blame_damage(const cut_model *m, error *err) {
    for (const sublayer *s = m->sublayers.items; s < m->sublayers.items + m->sublayers.count; s++)
        for (int weight = 0; weight < s->weight_count; weight++)
            if (!read_tensor(cut_source(m, s, weight), NULL, err))
                return false;
    return fail(err, "%s: the model's predictions hold NaN or infinity, so it is damaged; download it again",
                m->src->origin.path);
}

void cut_point_tensor(tensor *t, tensor_type type, const void *data) {
    t->type = type;
    t->size = type_row_bytes(type, t->dims[0]) * tensor_rows(t);
    t->data = data;
    t->file = NULL;
}

/* The head's sublayer may have only one weight, so the gate before it stays as it is. */
static bool is_calibrated(const tensor *t) {
    return plan_is_quantizable(t) && !strstr(t->name, "output_hc_");
}

/* Building a program reads the small tensors, and only points at the matrices. */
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
        /* A table of whole numbers is in memory already. */
        if (is_calibrated(&tensors[i]) || !quant_can_decode(tensors[i].type))
            continue;
        float *values = ARENA_NEW(&m->model->mem, float, tensors[i].dims[0] * tensor_rows(&tensors[i]));
        if (!values)
            return fail_memory(err);
        if (!read_tensor(&src->tensors.items[i], values, err))
            return false;
        cut_point_tensor(&tensors[i], TYPE_F32, values);
    }
    return m->model != NULL;
}

/* -1 if the sublayer does not have it. */
static int find_weight(const sublayer *s, size_t tensor_index) {
    int found = s->weight_count - 1;
    while (found >= 0 && s->weights[found] != tensor_index)
        found--;
    return found;
}

bool cut_model_uses(const cut_model *m, size_t tensor_index) {
    for (size_t i = 0; i < m->sublayers.count; i++)
        if (find_weight(&m->sublayers.items[i], tensor_index) >= 0)
            return true;
    return false;
}

void cut_bind_ops(const cut_model *m, const sublayer *s, const tensor *weights, op *out) {
    for (int i = 0; i < s->op_count; i++) {
        out[i] = s->ops[i];
        weight_site sites[MATMUL_MAX_PARTS];
        for (int k = sites_of(&out[i], sites); k-- > 0;) {
            int found = find_weight(s, (size_t)(*sites[k].weight - m->model->file->tensors));
            if (found >= 0)
                *sites[k].weight = &weights[found];
        }
    }
}

static bool read_ngram_row(const void *table, size_t row, float *out, error *err) {
    read_scratch scratch = {0};
    bool ok = source_read_rows(table, row, 1, out, &scratch, err);
    read_scratch_free(&scratch);
    return ok;
}

static bool add_op(const cut_model *m, sublayer *s, op next, error *err) {
    weight_site sites[MATMUL_MAX_PARTS];
    int count = sites_of(&next, sites), first = s->weight_count;
    if (s->op_count == SUBLAYER_MAX_OPS || first + count > SUBLAYER_MAX_WEIGHTS ||
        (next.kind == OP_EXPERTS && s->routed.end))
        return fail(err, "%s: this architecture cannot be calibrated; use -q with --imatrix",
                    m->src->origin.path);
    bool is_stack = next.kind == OP_ATTENTION || (next.kind == OP_MATMUL && next.matmul.groups);
    bool has_inputs = s != m->sublayers.items && next.kind != OP_EXPERTS && !is_stack, opens = false;
    for (const weight_site *site = sites; site < sites + count; site++) {
        size_t index = (size_t)(*site->weight - m->model->file->tensors);
        opens |= site->new_input;
        if (!is_calibrated(*site->weight) || find_weight(s, index) >= 0)
            continue;
        if (has_inputs && opens)
            s->inputs[s->input_count++] = (sublayer_input){s->weight_count, 0, site->adds_to_residual};
        opens = false;
        s->is_by_head[s->weight_count] = is_stack;
        s->weights[s->weight_count++] = index;
        if (has_inputs)
            s->inputs[s->input_count - 1].end = s->weight_count;
    }
    if (next.kind == OP_EXPERTS) {
        s->routed = (sublayer_input){first, s->weight_count, next.add && next.out == SLOT_RESIDUAL};
        s->routed_op = s->op_count;
    }
    if (next.kind == OP_EMBED && next.embed.ngrams)
        next.embed.reader =
            (row_reader){read_ngram_row, &m->src->tensors.items[next.embed.tokens - m->model->file->tensors]};
    s->reads_side |= next.kind == OP_GATE && next.gate.form == GATE_BY_SIDE;
    s->ops[s->op_count++] = next;
    return true;
}

/* A sublayer starts at an op that reads the residual while no other slot holds anything that is still needed.
 * SLOT_SIDE travels with the residual, and the first sublayer makes all of it. */
static bool starts_sublayer(const op *o, const op *end) {
    unsigned written = 1u << SLOT_RESIDUAL | 1u << SLOT_SIDE;
    if (o->in != SLOT_RESIDUAL)
        return false;
    for (; o < end; o++) {
        unsigned read = (o->kind == OP_EMBED ? 0 : 1u << o->in) | (o->add ? 1u << o->out : 0);
        if (o->out == SLOT_SIDE || read & ~written)
            return false;
        written |= 1u << o->out;
    }
    return true;
}

static bool is_kv_source(const op *o, const op *end) {
    for (const op *later = o + 1; later < end; later++)
        if (later->kind == OP_ATTENTION && later - later->attention.shared_kv == o)
            return true;
    return false;
}

static int keys_and_values(const op *o) {
    return 2 * o->attention.kv_heads * o->attention.head_size;
}

static void settle_shared_kv(cut_model *m, sublayer *s, const op *o, const program *whole) {
    const op *kv_source_layer = o - o->attention.shared_kv, *end = whole->ops + whole->op_count;
    if (!is_kv_source(kv_source_layer, end))
        return;
    s->shared = (shared_kv){.width = keys_and_values(kv_source_layer)};
    for (const op *earlier = whole->ops; earlier < kv_source_layer; earlier++)
        if (earlier->kind == OP_ATTENTION && is_kv_source(earlier, end))
            s->shared.column += keys_and_values(earlier);
    m->kv_width = MAX(m->kv_width, (size_t)(s->shared.column + s->shared.width));
}

/* Calibration needs every row in every layer, so OP_PICK is dropped. So is OP_INJECT, because the text has no
 * images. */
static bool cut(cut_model *m, const program *whole, error *err) {
    int layer = -1;
    if (program_has_hadamard(whole))
        return fail_as(err, ERROR_USAGE,
                       "%s: Hadamard-rotated weights cannot be calibrated; start from the original weights",
                       m->src->origin.path);
    for (const op *o = whole->ops, *end = o + whole->op_count; o < end; o++) {
        if (o->kind == OP_PICK || o->kind == OP_INJECT)
            continue;
        if ((o == whole->ops || starts_sublayer(o, end)) &&
            !array_push(&m->sublayers, (sublayer){.op_count = 0}))
            return fail_memory(err);
        sublayer *s = &m->sublayers.items[m->sublayers.count - 1];
        /* Each layer starts with its one mixer. */
        layer += o->kind == OP_ATTENTION || o->kind == OP_DELTA;
        s->layer = layer;
        if (!add_op(m, s, *o, err))
            return false;
        if (o->kind == OP_ATTENTION)
            settle_shared_kv(m, s, o, whole);
    }
    m->width = (size_t)whole->width;
    m->side_width = (size_t)whole->slot_widths[SLOT_SIDE];
    return true;
}

bool cut_model_open(cut_model *m, const source *src, int length, compute *on, error *err) {
    *m = (cut_model){.src = src, .length = (size_t)length, .on = on};
    if (!open_model(m, err) || !model_check_unscaled(m->model, "calibration", err))
        return false;
    const program *whole =
        model_build(m->model, &(program_options){.end = m->model->shape.layers, .context = length}, err);
    return whole && cut(m, whole, err);
}

void cut_model_close(cut_model *m) {
    model_close(m->model);
    free(m->sublayers.items);
    *m = (cut_model){0};
}
