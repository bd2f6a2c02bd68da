#include "model/vision/pieces.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/vision/patches.h"
#include "quant/quant.h"

enum {
    VIT_LAYER_OPS = 6,
    MOST_LAYER_OPS = 12, /* of any kind, and likewise outside its layers */
};

assembly assembly_start(tower_pieces *pieces, const gguf *file, const vision_shape *shape, arena *mem) {
    assembly a = {.pieces = pieces, .file = file, .shape = shape, .mem = mem};
    op *ops = assembly_reserve(&a, (size_t)(shape->layers + 1) * MOST_LAYER_OPS, sizeof *ops);
    *pieces =
        (tower_pieces){.shape = shape, .prog = {.ops = ops, .width = shape->width, .bidirectional = true}};
    return a;
}

void assembly_enter_layer(assembly *a, int layer) {
    snprintf(a->prefix, sizeof a->prefix, VISION_LAYER_PREFIX, layer);
}

void *assembly_reserve(assembly *a, size_t count, size_t size) {
    void *memory = arena_alloc(a->mem, count, size);
    a->failed |= !memory;
    return memory;
}

const tensor *assembly_tensor(const assembly *a, const char *module, const char *part) {
    char name[VISION_NAME_SIZE];
    snprintf(name, sizeof name, "%s%s.%s", a->prefix, module, part);
    return gguf_find_tensor(a->file, name);
}

float *assembly_floats(assembly *a, const tensor *t) {
    size_t count = t ? t->dims[0] * tensor_rows(t) : 0;
    float *values = t ? assembly_reserve(a, count, sizeof *values) : NULL;
    if (values)
        quant_decode(t->type, t->data, values, count);
    a->pieces->decoded_bytes += count * sizeof *values;
    return values;
}

const tensor *assembly_matrix(assembly *a, const tensor *like, const float *values, int inputs, int outputs) {
    tensor *matrix = assembly_reserve(a, 1, sizeof *matrix);
    if (a->failed)
        return like;
    *matrix = (tensor){.name = like->name,
                       .type = TYPE_F32,
                       .dim_count = 2,
                       .dims = {inputs, outputs, 1, 1},
                       .size = (size_t)inputs * outputs * sizeof *values,
                       .data = values};
    a->pieces->decoded_bytes += matrix->size; /* the backend packs it again */
    return matrix;
}

linear assembly_linear(assembly *a, const char *module) {
    return (linear){.weight = assembly_tensor(a, module, "weight"),
                    .bias = assembly_floats(a, assembly_tensor(a, module, "bias"))};
}

norm assembly_norm(assembly *a, const char *module) {
    const tensor *bias = assembly_tensor(a, module, "bias");
    return (norm){.weight = assembly_floats(a, assembly_tensor(a, module, "weight")),
                  .bias = assembly_floats(a, bias),
                  .epsilon = a->shape->epsilon,
                  .centered = bias != NULL};
}

norm assembly_plain_norm(assembly *a, int width) {
    float *ones = assembly_reserve(a, width, sizeof *ones);
    for (int i = 0; ones && i < width; i++)
        ones[i] = 1;
    return (norm){.weight = ones, .epsilon = a->shape->epsilon};
}

const rope_spec *assembly_rope(assembly *a, float base, int first_axis) {
    int pairs = a->shape->width / a->shape->heads / 2, half = pairs / 2;
    rope_spec *rope = assembly_reserve(a, 1, sizeof *rope);
    float *frequencies = assembly_reserve(a, pairs, sizeof *frequencies);
    uint8_t *axes = assembly_reserve(a, pairs, sizeof *axes);
    if (a->failed)
        return NULL;
    for (int i = 0; i < pairs; i++) {
        frequencies[i] = 1 / powf(base, (float)(i % half) / (float)half);
        axes[i] = (uint8_t)(i < half ? first_axis : AXIS_ROW + AXIS_COLUMN - first_axis);
    }
    *rope = (rope_spec){.pairs = pairs, .halves = true, .frequencies = frequencies, .scale = 1, .axes = axes};
    return rope;
}

op *assembly_op(assembly *a, op_kind kind, slot in, int in_width, slot out, int out_width) {
    program *prog = &a->pieces->prog;
    prog->slot_widths[in] = MAX(prog->slot_widths[in], in_width);
    prog->slot_widths[out] = MAX(prog->slot_widths[out], out_width);
    op *added = &prog->ops[prog->op_count++];
    *added = (op){.kind = kind, .in = in, .out = out, .in_width = in_width, .out_width = out_width};
    added->add = out == SLOT_RESIDUAL && in != SLOT_RESIDUAL;
    return added;
}

static int add_matmul(assembly *a, matmul_op spec, slot in, slot out) {
    int outputs = 0;
    for (int i = 0; i < spec.part_count; i++)
        outputs += (int)spec.parts[i].weight->dims[1];
    assembly_op(a, OP_MATMUL, in, (int)spec.parts[0].weight->dims[0], out, outputs)->matmul = spec;
    return a->pieces->prog.op_count - 1;
}

static matmul_op one_part(linear by) {
    return (matmul_op){.parts = {by}, .part_count = 1};
}

static int add_ffn(assembly *a, const char *up, const char *down, activation function, slot in) {
    ffn_op ffn = {.up = assembly_linear(a, up), .down = assembly_linear(a, down), .function = function};
    assembly_op(a, OP_FFN, in, (int)ffn.up.weight->dims[0], SLOT_RESIDUAL, (int)ffn.down.weight->dims[1])
        ->ffn = ffn;
    return a->pieces->prog.op_count - 1;
}

int assembly_product(assembly *a, linear by) {
    return add_matmul(a, one_part(by), SLOT_RESIDUAL, SLOT_RESIDUAL);
}

int assembly_mlp(assembly *a, const char *up, const char *down, activation function) {
    return add_ffn(a, up, down, function, SLOT_RESIDUAL);
}

int assembly_patches(assembly *a, const float *weights) {
    linear by = assembly_linear(a, "v.patch_embd");
    by.weight = assembly_matrix(a, by.weight, weights, patches_values(a->shape), a->shape->width);
    return assembly_product(a, by);
}

static matmul_op queries_keys_and_values(assembly *a) {
    if (assembly_tensor(a, "attn_qkv", "weight"))
        return one_part(assembly_linear(a, "attn_qkv"));
    return (matmul_op){
        .parts = {assembly_linear(a, "attn_q"), assembly_linear(a, "attn_k"), assembly_linear(a, "attn_v")},
        .part_count = 3};
}

static void add_layer(assembly *a, const rope_spec *rope) {
    int width = a->shape->width, heads = a->shape->heads, head_size = width / heads;
    bool swapped = a->shape->swapped_ffn;
    assembly_op(a, OP_NORM, SLOT_RESIDUAL, width, SLOT_NORMED, width)->norm = assembly_norm(a, "ln1");
    add_matmul(a, queries_keys_and_values(a), SLOT_NORMED, SLOT_QKV);
    assembly_op(a, OP_ATTENTION, SLOT_QKV, 3 * width, SLOT_MIXED, width)->attention =
        (attention_op){.heads = heads,
                       .kv_heads = heads,
                       .head_size = head_size,
                       .scale = 1 / sqrtf((float)head_size),
                       .rope = rope};
    add_matmul(a, one_part(assembly_linear(a, "attn_out")), SLOT_MIXED, SLOT_RESIDUAL);
    assembly_op(a, OP_NORM, SLOT_RESIDUAL, width, SLOT_NORMED, width)->norm = assembly_norm(a, "ln2");
    add_ffn(a, swapped ? "ffn_down" : "ffn_up", swapped ? "ffn_up" : "ffn_down", ACTIVATION_GELU_TANH,
            SLOT_NORMED);
}

int assembly_layers(assembly *a, const rope_spec *rope) {
    int first = a->pieces->prog.op_count;
    for (int i = 0; i < a->shape->layers; i++) {
        assembly_enter_layer(a, i);
        add_layer(a, rope);
    }
    a->prefix[0] = 0;
    return first;
}

const float *pieces_run(const tower_pieces *self, const vision_job *job, const float *input, int rows,
                        int first_op, int op_count, error *err) {
    segment whole = {.rows = rows, .pages = self->pages};
    batch work = {.segments = &whole,
                  .segment_count = 1,
                  .rows = rows,
                  .residual = input,
                  .mrope_positions = job->mrope_positions,
                  .first_op = first_op,
                  .op_count = op_count};
    batch_result result;
    return self->device->calls->run(self->device, &work, &result, err) ? result.residual : NULL;
}

static bool run_on_patches(const tower_pieces *self, vision_job *job, const float *input, int first_op,
                           int op_count, error *err) {
    int rows = patches_count(job->grid, self->shape);
    const float *output = pieces_run(self, job, input, rows, first_op, op_count, err);
    if (output)
        memcpy(job->residual, output, pieces_residual_values(self, job) * sizeof *output);
    return output != NULL;
}

bool pieces_embed(const tower_pieces *self, vision_job *job, int op_number, error *err) {
    return run_on_patches(self, job, job->normed, op_number, 1, err);
}

/* A layer at a time; on a GPU, where copying the residual would cost more than the layer, as many as
 * possible. */
bool pieces_run_layers(const tower_pieces *self, vision_job *job, int first_op, error *err) {
    int first = job->layers_done++;
    while (self->on_gpu && !self->shape->tapped[job->layers_done - 1] &&
           job->layers_done < self->shape->layers)
        job->layers_done++;
    return run_on_patches(self, job, job->residual, first_op + first * VIT_LAYER_OPS,
                          (job->layers_done - first) * VIT_LAYER_OPS, err);
}

bool pieces_project(const tower_pieces *self, vision_job *job, int op_number, int index, error *err) {
    const size_t tokens = (size_t)job->grid.height * job->grid.width, width = self->shape->out_width;
    const float *output = pieces_run(self, job, job->normed, (int)tokens, op_number, 1, err);
    float *rows = job->rows + job->views_done * job->view_values + index * width;
    for (size_t i = 0; output && i < tokens; i++)
        memcpy(rows + i * (job->view_values / tokens), output + i * width, width * sizeof *output);
    return output != NULL;
}

size_t pieces_residual_values(const tower_pieces *self, const vision_job *job) {
    return (size_t)patches_count(job->grid, self->shape) * self->shape->width;
}

void pieces_normalize(const norm *how, float *out, const float *in, size_t count, int width) {
    for (size_t at = 0; at < count; at += width)
        backend_normalize_on_host(how, in + at, width, out + at);
}
