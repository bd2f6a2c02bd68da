#include "model/vision/pieces.h"

#include <math.h>
#include <stdio.h>

#include "base/util.h"
#include "quant/quant.h"

/* Every tensor has been checked, so only memory can run out; that is noted and reported once. */
typedef struct assembly {
    const gguf *file;
    const vision_shape *shape;
    arena *mem;
    program *prog;
    char prefix[32];
    bool failed;
} assembly;

static void *reserve(assembly *a, size_t count, size_t size) {
    void *memory = arena_alloc(a->mem, count, size);
    a->failed |= !memory;
    return memory;
}

static const tensor *part_of(const assembly *a, const char *module, const char *part) {
    char name[VISION_NAME_SIZE];
    snprintf(name, sizeof name, "%s%s.%s", a->prefix, module, part);
    return gguf_find_tensor(a->file, name);
}

static float *as_floats(assembly *a, const tensor *t) {
    size_t count = t->dims[0] * tensor_rows(t);
    float *values = reserve(a, count, sizeof *values);
    if (values)
        quant_decode(t->type, t->data, values, count);
    return values;
}

static linear linear_of(assembly *a, const char *module) {
    return (linear){part_of(a, module, "weight"), as_floats(a, part_of(a, module, "bias"))};
}

static norm norm_of(assembly *a, const char *module) {
    return (norm){.weight = as_floats(a, part_of(a, module, "weight")),
                  .bias = as_floats(a, part_of(a, module, "bias")),
                  .epsilon = a->shape->epsilon,
                  .centered = true};
}

static op *add_op(assembly *a, op_kind kind, slot in, int in_width, slot out, int out_width) {
    int *widths = a->prog->slot_widths;
    widths[in] = MAX(widths[in], in_width);
    widths[out] = MAX(widths[out], out_width);
    op *added = &a->prog->ops[a->prog->op_count++];
    *added = (op){.kind = kind, .in = in, .out = out, .in_width = in_width, .out_width = out_width};
    added->add = out == SLOT_RESIDUAL && in != SLOT_RESIDUAL;
    return added;
}

static void add_matmul(assembly *a, linear by, slot in, slot out) {
    add_op(a, OP_MATMUL, in, (int)by.weight->dims[0], out, (int)by.weight->dims[1])->matmul =
        (matmul_op){.parts = {by}, .part_count = 1};
}

static void add_ffn(assembly *a, const char *up, const char *down, activation function, slot in) {
    ffn_op ffn = {.up = linear_of(a, up), .down = linear_of(a, down), .function = function};
    add_op(a, OP_FFN, in, (int)ffn.up.weight->dims[0], SLOT_RESIDUAL, (int)ffn.down.weight->dims[1])->ffn =
        ffn;
}

/* Both frames are the same picture, so their weights add up. */
static void add_patches(assembly *a) {
    size_t inputs = (size_t)3 * a->shape->patch * a->shape->patch, count = inputs * a->shape->width;
    float *sum = as_floats(a, part_of(a, "v.patch_embd", "weight"));
    const float *second = as_floats(a, part_of(a, "v.patch_embd", "weight.1"));
    tensor *weight = reserve(a, 1, sizeof *weight);
    if (a->failed)
        return;
    for (size_t i = 0; i < count; i++)
        sum[i] += second[i];
    *weight = (tensor){.name = "v.patch_embd.weight",
                       .type = TYPE_F32,
                       .dim_count = 2,
                       .dims = {inputs, a->shape->width, 1, 1},
                       .size = count * sizeof *sum,
                       .data = sum};
    add_matmul(a, (linear){weight, as_floats(a, part_of(a, "v.patch_embd", "bias"))}, SLOT_RESIDUAL,
               SLOT_RESIDUAL);
}

/* 2D RoPE: half of a head's pairs follow the patch's row, and the others, at the same frequencies, its
 * column. */
static const rope_spec *make_rope(assembly *a) {
    int pairs = a->shape->width / a->shape->heads / 2, half = pairs / 2;
    rope_spec *rope = reserve(a, 1, sizeof *rope);
    float *frequencies = reserve(a, pairs, sizeof *frequencies);
    uint8_t *axes = reserve(a, pairs, sizeof *axes);
    if (a->failed)
        return NULL;
    for (int i = 0; i < pairs; i++) {
        frequencies[i] = 1 / powf(VISION_ROPE_BASE, (float)(i % half) / (float)half);
        axes[i] = i < half ? 1 : 2;
    }
    *rope = (rope_spec){.pairs = pairs, .halves = true, .frequencies = frequencies, .scale = 1, .axes = axes};
    return rope;
}

static void add_layer(assembly *a, const rope_spec *rope) {
    int width = a->shape->width, heads = a->shape->heads, head_size = width / heads;
    add_op(a, OP_NORM, SLOT_RESIDUAL, width, SLOT_NORMED, width)->norm = norm_of(a, "ln1");
    add_matmul(a, linear_of(a, "attn_qkv"), SLOT_NORMED, SLOT_QKV);
    add_op(a, OP_ATTENTION, SLOT_QKV, 3 * width, SLOT_MIXED, width)->attention =
        (attention_op){.heads = heads,
                       .kv_heads = heads,
                       .head_size = head_size,
                       .scale = 1 / sqrtf((float)head_size),
                       .rope = rope};
    add_matmul(a, linear_of(a, "attn_out"), SLOT_MIXED, SLOT_RESIDUAL);
    add_op(a, OP_NORM, SLOT_RESIDUAL, width, SLOT_NORMED, width)->norm = norm_of(a, "ln2");
    add_ffn(a, "ffn_up", "ffn_down", ACTIVATION_GELU_TANH, SLOT_NORMED);
}

static merger add_merger(assembly *a, const char *norm_name, const char *up, const char *down) {
    add_ffn(a, up, down, ACTIVATION_GELU_ERF, SLOT_RESIDUAL);
    return (merger){norm_of(a, norm_name), (int)part_of(a, norm_name, "weight")->dims[0],
                    a->prog->op_count - 1};
}

bool tower_pieces_build(tower_pieces *out, const gguf *file, const vision_shape *shape, arena *mem,
                        error *err) {
    assembly a = {.file = file, .shape = shape, .mem = mem, .prog = &out->prog};
    size_t ops = TOWER_FIRST_LAYER_OP + (size_t)shape->layers * TOWER_LAYER_OPS + 1 + shape->taps;
    *out = (tower_pieces){
        .prog = {.ops = reserve(&a, ops, sizeof(op)), .width = shape->width, .bidirectional = true},
        .mergers = reserve(&a, 1 + shape->taps, sizeof(merger))};
    if (a.failed)
        return fail_memory(err);
    out->positions = as_floats(&a, part_of(&a, "v.position_embd", "weight"));
    add_patches(&a);
    const rope_spec *rope = make_rope(&a);
    for (int i = 0; i < shape->layers; i++) {
        snprintf(a.prefix, sizeof a.prefix, "v.blk.%d.", i);
        add_layer(&a, rope);
    }
    a.prefix[0] = 0;
    merger *next = out->mergers;
    *next++ = add_merger(&a, "v.post_ln", "mm.0", "mm.2");
    for (int i = 0; i < shape->layers; i++) {
        snprintf(a.prefix, sizeof a.prefix, "v.deepstack.%d.", i);
        if (shape->tapped[i])
            *next++ = add_merger(&a, "norm", "fc1", "fc2");
    }
    return !a.failed || fail_memory(err);
}
