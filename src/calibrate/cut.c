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

bool cut_encode_rows(const source_tensor *t, row_range range, tensor_type type, const float *importance,
                     void *blocks, error *err) {
    size_t columns = t->info.dims[0];
    if (!source_read_rows(t, range.first, range.count, range.values, range.scratch, err))
        return false;
    if (!quant_all_finite(range.values, range.count * columns))
        return fail(err, "holds NaN or infinity; the weights are damaged, so download or save them again") ||
               source_blame(t, err);
    quant_encode(type, range.values, (uint8_t *)blocks + range.first * type_row_bytes(type, columns),
                 range.count, columns, importance);
    return true;
}

bool cut_read_tensor(const source_tensor *t, tensor_type type, void *out, bool *lossless, error *err) {
    read_scratch scratch = {0};
    size_t rows = tensor_rows(&t->info), columns = t->info.dims[0], most = MIN(READ_ROWS, rows) * columns;
    float *values = malloc(2 * most * sizeof *values);
    bool ok = values || fail_memory(err), same = true;
    for (size_t first = 0; ok && same && first < rows; first += READ_ROWS) {
        size_t count = MIN(READ_ROWS, rows - first);
        const uint8_t *encoded = (uint8_t *)out + first * type_row_bytes(type, columns);
        ok = cut_encode_rows(t, (row_range){first, count, values, &scratch}, type, NULL, out, err);
        if (ok && lossless) {
            quant_decode(type, encoded, values + most, count * columns);
            *lossless = same = memcmp(values, values + most, count * columns * sizeof *values) == 0;
        }
    }
    free(values);
    read_scratch_free(&scratch);
    return ok;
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
        if (is_calibrated(&tensors[i]))
            continue;
        float *values = ARENA_NEW(&m->model->mem, float, tensors[i].dims[0] * tensor_rows(&tensors[i]));
        if (!values)
            return fail_memory(err);
        if (!cut_read_tensor(&src->tensors.items[i], TYPE_F32, values, NULL, err))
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
    bool has_inputs = s != m->sublayers.items && next.kind != OP_EXPERTS && next.kind != OP_ATTENTION,
         opens = false;
    for (const weight_site *site = sites; site < sites + count; site++) {
        size_t index = (size_t)(*site->weight - m->model->file->tensors);
        opens |= site->new_input;
        if (!is_calibrated(*site->weight) || find_weight(s, index) >= 0)
            continue;
        if (has_inputs && opens)
            s->inputs[s->input_count++] = (sublayer_input){s->weight_count, 0, site->adds_to_residual};
        opens = false;
        s->is_by_head[s->weight_count] = next.kind == OP_ATTENTION;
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

/* A layer that shares another's KV cache becomes an ordinary attention, and is given that layer's keys and
 * values beside its own queries. */
static void settle_shared_kv(cut_model *m, sublayer *s, const op *o, const program *whole) {
    const op *kv_source_layer = o - o->attention.shared_kv, *end = whole->ops + whole->op_count;
    if (!is_kv_source(kv_source_layer, end))
        return;
    s->shared = (shared_kv){
        .op = s->op_count - 1, .width = keys_and_values(kv_source_layer), .is_reader = kv_source_layer != o};
    for (const op *earlier = whole->ops; earlier < kv_source_layer; earlier++)
        if (earlier->kind == OP_ATTENTION && is_kv_source(earlier, end))
            s->shared.column += keys_and_values(earlier);
    m->kv_width = MAX(m->kv_width, (size_t)(s->shared.column + s->shared.width));
    op *own = &s->ops[s->shared.op];
    own->in_width = kv_source_layer->in_width;
    own->attention.shared_kv = 0;
    own->attention.key_norm = kv_source_layer->attention.key_norm;
    own->attention.value_norm = kv_source_layer->attention.value_norm;
}

/* A sublayer runs alone, so it cannot take the positions that an earlier one selected. */
static bool check_selection(const cut_model *m, const indexer_spec *indexer, error *err) {
    return !indexer->top_k || indexer->heads || m->length <= indexer->top_k ||
           fail(err,
                "%s: its layers share a selection of %d positions, so passages cannot be longer than that",
                m->src->origin.path, indexer->top_k);
}

/* Calibration needs every row in every layer, so OP_PICK moves to the head. OP_INJECT is dropped, because the
 * text has no images. */
static bool cut(cut_model *m, const program *whole, error *err) {
    op pick = {0};
    int layer = -1;
    for (const op *o = whole->ops, *end = o + whole->op_count; o < end; o++) {
        pick = o->kind == OP_PICK ? *o : pick;
        if (o->kind == OP_PICK || o->kind == OP_INJECT)
            continue;
        if ((o == whole->ops || starts_sublayer(o, end)) &&
            !array_push(&m->sublayers, (sublayer){.op_count = 0}))
            return fail_memory(err);
        sublayer *s = &m->sublayers.items[m->sublayers.count - 1];
        /* Each layer starts with its one mixer. */
        layer += o->kind == OP_ATTENTION || o->kind == OP_DELTA;
        s->layer = layer;
        bool norms_for_head = o + 1 < end && o[1].kind == OP_MATMUL && o[1].out == SLOT_LOGITS;
        if ((norms_for_head && !add_op(m, s, pick, err)) || !add_op(m, s, *o, err))
            return false;
        if (o->kind == OP_ATTENTION && !check_selection(m, &o->attention.indexer, err))
            return false;
        if (o->kind == OP_ATTENTION)
            settle_shared_kv(m, s, o, whole);
    }
    m->width = (size_t)whole->width;
    m->side_width = (size_t)whole->slot_widths[SLOT_SIDE];
    return true;
}

bool cut_model_open(cut_model *m, const source *src, int length, int threads, error *err) {
    *m = (cut_model){.src = src, .threads = threads, .length = length};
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
