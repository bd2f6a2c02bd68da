#include "op_builder.h"

#include <math.h>
#include <string.h>

#include "quant/quant.h"
#include "random_model.h"
#include "support.h"

static void *allocate(op_builder *p, size_t count, size_t size) {
    void *memory = arena_alloc(&p->mem, count, size);
    require(memory);
    return memory;
}

float *random_vector(op_builder *p, int count, float size) {
    return random_floats(&p->mem, &p->seed, (size_t)count, size);
}

tensor *random_matrix(op_builder *p, tensor_type type, int inputs, int outputs) {
    tensor *t = random_tensor(&p->mem, &p->seed, type, inputs, outputs);
    if (p->decoded) {
        size_t count = (size_t)inputs * outputs;
        float *values = allocate(p, count, sizeof *values);
        quant_decode(type, t->data, values, count);
        t->type = TYPE_F32;
        t->size = count * sizeof *values;
        t->data = values;
    }
    return t;
}

static const tensor *with_scales(op_builder *p, tensor *t) {
    float *scales = p->scaled ? allocate(p, t->dims[2], sizeof *scales) : NULL;
    for (size_t i = 0; scales && i < t->dims[2]; i++)
        scales[i] = 0.3f + 0.2f * (float)((i + t->dims[1]) % 7);
    t->scales = scales;
    return t;
}

linear random_linear(op_builder *p, tensor_type type, int inputs, int outputs, bool biased) {
    const tensor *weight = with_scales(p, random_matrix(p, type, inputs, outputs));
    return (linear){weight, biased ? random_vector(p, outputs, 1) : NULL};
}

norm random_norm(op_builder *p, int width, bool centered) {
    const float *weight = random_vector(p, width, 2);
    return (norm){weight, centered ? random_vector(p, width, 0.2f) : NULL, 1e-5f, .centered = centered};
}

op *add_op(op_builder *p, op_kind kind, slot in, int in_width, slot out, int out_width) {
    require(p->prog.op_count < MOST_BUILT_OPS);
    p->prog.ops = p->ops;
    p->prog.slot_widths[SLOT_RESIDUAL] = p->prog.width;
    p->prog.slot_widths[out] = MAX(p->prog.slot_widths[out], out_width);
    op *next = &p->ops[p->prog.op_count++];
    *next = (op){.kind = kind, .in = in, .out = out, .in_width = in_width, .out_width = out_width};
    next->add = out == SLOT_RESIDUAL && in != SLOT_RESIDUAL;
    return next;
}

void add_linear(op_builder *p, tensor_type type, slot in, int inputs, slot out, int outputs) {
    linear only = random_linear(p, type, inputs, outputs, false);
    add_op(p, OP_MATMUL, in, inputs, out, outputs)->matmul = (matmul_op){.parts = {only}, 1};
}

void add_embedding(op_builder *p, tensor_type type, int vocabulary, int positions) {
    int width = p->prog.width;
    embed_op *embed = &add_op(p, OP_EMBED, SLOT_RESIDUAL, width, SLOT_RESIDUAL, width)->embed;
    embed->tokens = random_matrix(p, type, width, vocabulary);
    embed->positions = positions ? random_matrix(p, TYPE_F16, width, positions) : NULL;
    p->prog.vocabulary = vocabulary;
    p->prog.has_embedding = true;
}

void add_norm(op_builder *p, bool centered) {
    int width = p->prog.width;
    add_op(p, OP_NORM, SLOT_RESIDUAL, width, SLOT_NORMED, width)->norm = random_norm(p, width, centered);
}

void add_matmul(op_builder *p, const tensor_type types[3]) {
    int width = p->prog.width, outputs[3] = {width - 60, 7, 53};
    add_norm(p, false);
    matmul_op *matmul = &add_op(p, OP_MATMUL, SLOT_NORMED, width, SLOT_RESIDUAL, width)->matmul;
    for (int i = 0; i < 3; i++)
        matmul->parts[matmul->part_count++] = random_linear(p, types[i], width, outputs[i], i == 1);
}

void add_ffn(op_builder *p, const tensor_type types[3], int width, activation function, bool biased) {
    int outer = p->prog.width;
    add_norm(p, biased);
    ffn_op *ffn = &add_op(p, OP_FFN, SLOT_NORMED, outer, SLOT_RESIDUAL, outer)->ffn;
    ffn->gate = types[0] == TYPE_LIMIT ? (linear){0} : random_linear(p, types[0], outer, width, biased);
    ffn->up = random_linear(p, types[1], outer, width, biased);
    ffn->down = random_linear(p, types[2], width, outer, biased);
    ffn->function = function;
}

const tensor *random_experts(op_builder *p, tensor_type type, int inputs, int outputs, int experts) {
    tensor *t = random_matrix(p, type, inputs, outputs * experts);
    t->dim_count = 3;
    t->dims[1] = outputs;
    t->dims[2] = experts;
    return with_scales(p, t);
}

void add_experts(op_builder *p, experts_op spec, const tensor_type types[3], int experts, int width) {
    int outer = p->prog.width;
    add_norm(p, false);
    spec.router = random_matrix(p, TYPE_F16, outer, experts);
    spec.gate = random_experts(p, types[0], outer, width, experts);
    spec.up = random_experts(p, types[1], outer, width, experts);
    spec.down = random_experts(p, types[2], width, outer, experts);
    add_op(p, OP_EXPERTS, SLOT_NORMED, outer, SLOT_RESIDUAL, outer)->experts = spec;
}

const rope_spec *make_rope(op_builder *p, rope_spec rope) {
    float *frequencies = allocate(p, (size_t)rope.pairs, sizeof *frequencies);
    for (int i = 0; i < rope.pairs; i++)
        frequencies[i] = powf(10000, -(float)i / (float)rope.pairs);
    rope.frequencies = frequencies;
    if (rope.short_context) {
        float *slowed = allocate(p, (size_t)rope.pairs, sizeof *slowed);
        for (int i = 0; i < rope.pairs; i++)
            slowed[i] = frequencies[i] / (float)(2 + i);
        rope.long_frequencies = slowed;
    }
    return memcpy(allocate(p, 1, sizeof rope), &rope, sizeof rope);
}

void add_attention(op_builder *p, attention_op heads, rope_spec rope) {
    int width = p->prog.width, mixed = heads.heads * heads.head_size;
    int qkv = mixed + 2 * heads.kv_heads * heads.head_size;
    heads.scale = 1 / sqrtf((float)heads.head_size);
    heads.rope = rope.pairs ? make_rope(p, rope) : NULL;
    if (heads.query_norm.epsilon > 0) {
        heads.query_norm = random_norm(p, heads.head_size, false);
        heads.key_norm = random_norm(p, heads.head_size, false);
    }
    add_norm(p, false);
    add_linear(p, TYPE_F16, SLOT_NORMED, width, SLOT_QKV, qkv);
    add_op(p, OP_ATTENTION, SLOT_QKV, qkv, SLOT_MIXED, mixed)->attention = heads;
    add_linear(p, TYPE_F16, SLOT_MIXED, mixed, SLOT_RESIDUAL, width);
}

void add_head(op_builder *p, tensor_type type, int vocabulary) {
    int width = p->prog.width;
    add_op(p, OP_PICK, SLOT_RESIDUAL, width, SLOT_RESIDUAL, width);
    add_norm(p, false);
    add_linear(p, type, SLOT_NORMED, width, SLOT_LOGITS, vocabulary);
    p->prog.vocabulary = vocabulary;
    p->prog.has_head = true;
}
