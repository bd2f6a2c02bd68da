#include "random_model.h"

#include <math.h>
#include <string.h>

#include "quant/blocks.h"
#include "quant/quant.h"
#include "support.h"

float *random_floats(arena *mem, uint64_t *seed, size_t count, float size) {
    float *values = ARENA_NEW(mem, float, count);
    require(values);
    for (size_t i = 0; i < count; i++)
        values[i] = size * (2 * random_unit(seed) - 1);
    return values;
}

static bool is_moderate(tensor_type type, const uint8_t *block, float least, float most) {
    float values[SUPER_BLOCK], largest = 0;
    int count = type_layout_of(type)->block_values;
    quant_decode(type, block, values, count);
    for (int i = 0; i < count; i++) {
        if (!(fabsf(values[i]) <= most))
            return false;
        largest = fmaxf(largest, fabsf(values[i]));
    }
    return largest >= least;
}

/* Four unrelated scales in one block are seldom all small, so the bound widens while none is found. */
static void random_block(uint64_t *seed, tensor_type type, uint8_t *block) {
    for (int attempt = 0;; attempt++) {
        for (int i = 0; i < type_layout_of(type)->block_bytes; i++)
            block[i] = (uint8_t)random_next(seed);
        if (is_moderate(type, block, 0.02f, 0.25f + (float)attempt * 1e-3f))
            return;
    }
}

tensor *random_tensor(arena *mem, uint64_t *seed, tensor_type type, int columns, int rows) {
    enum {
        DISTINCT = 61
    }; /* blocks that are searched for; the rest are picked from those */
    size_t size = type_row_bytes(type, columns) * rows, block = (size_t)type_layout_of(type)->block_bytes;
    tensor *t = ARENA_NEW(mem, tensor, 1);
    uint8_t *data = ARENA_NEW(mem, uint8_t, size);
    require(t && data);
    *t = (tensor){.name = "random",
                  .type = type,
                  .dim_count = 2,
                  .dims = {columns, rows, 1, 1},
                  .size = size,
                  .data = data};
    if (type_layout_of(type)->block_values == 1 && quant_can_encode(type)) {
        quant_encode(type, random_floats(mem, seed, size / block, 0.15f), data, rows, columns, NULL);
        return t;
    }
    for (size_t i = 0; i < size / block; i++) {
        if (i < DISTINCT)
            random_block(seed, type, data + i * block);
        else
            memcpy(data + i * block, data + random_next(seed) % DISTINCT * block, block);
    }
    return t;
}

void fill_codes(tensor *t, uint8_t value) {
    uint8_t *data = (uint8_t *)t->data;
    for (size_t i = 0, block = (size_t)type_layout_of(t->type)->block_bytes; i < t->size; i++) {
        uint8_t before = data[i];
        data[i] = value;
        if (!is_moderate(t->type, data + i - i % block, 1e-3f, 4))
            data[i] = before;
    }
}

typedef struct maker {
    arena *mem;
    uint64_t *seed;
    const program_recipe *recipe;
    program *prog;
} maker;

static linear make_linear(const maker *m, int inputs, int outputs, bool has_bias) {
    return (linear){random_tensor(m->mem, m->seed, m->recipe->type, inputs, outputs),
                    has_bias ? random_floats(m->mem, m->seed, outputs, 0.5f) : NULL};
}

static norm make_norm(const maker *m, int width, bool centered) {
    return (norm){random_floats(m->mem, m->seed, width, 1),
                  centered ? random_floats(m->mem, m->seed, width, 0.3f) : NULL, 1e-5f, .centered = centered};
}

static op *add_op(const maker *m, op_kind kind, slot in, int in_width, slot out, int out_width) {
    op *next = &m->prog->ops[m->prog->op_count++];
    *next = (op){.kind = kind, .in = in, .out = out, .in_width = in_width, .out_width = out_width};
    next->add = out == SLOT_RESIDUAL && in != SLOT_RESIDUAL;
    m->prog->slot_widths[out] = MAX(m->prog->slot_widths[out], out_width);
    return next;
}

static void add_norm(const maker *m, bool centered) {
    int width = m->recipe->width;
    add_op(m, OP_NORM, SLOT_RESIDUAL, width, SLOT_NORMED, width)->norm = make_norm(m, width, centered);
}

static const tensor *make_experts(const maker *m, int inputs, int outputs) {
    tensor *t = random_tensor(m->mem, m->seed, m->recipe->type, inputs, outputs * m->recipe->experts);
    t->dim_count = 3;
    t->dims[1] = outputs;
    t->dims[2] = m->recipe->experts;
    return t;
}

static void add_experts(const maker *m, bool among_used) {
    const program_recipe *r = m->recipe;
    add_op(m, OP_EXPERTS, SLOT_NORMED, r->width, SLOT_RESIDUAL, r->width)->experts = (experts_op){
        .router = random_tensor(m->mem, m->seed, TYPE_F32, r->width, r->experts),
        .gate = make_experts(m, r->width, r->ffn_width),
        .up = make_experts(m, r->width, r->ffn_width),
        .down = make_experts(m, r->ffn_width, r->width),
        .used = 3,
        .among_used = among_used,
    };
}

static void add_layer(const maker *m, int layer) {
    const program_recipe *r = m->recipe;
    const int width = r->width, queries = r->heads * r->head_size, keys = r->kv_heads * r->head_size;
    const bool odd = layer % 2;
    add_norm(m, odd);
    add_op(m, OP_MATMUL, SLOT_NORMED, width, SLOT_QKV, queries + 2 * keys)->matmul =
        odd ? (matmul_op){.parts = {make_linear(m, width, queries + 2 * keys, true)}, 1}
            : (matmul_op){.parts = {make_linear(m, width, queries, false), make_linear(m, width, keys, true),
                                    make_linear(m, width, keys, false)},
                          3};
    rope_spec *rope = ARENA_NEW(m->mem, rope_spec, 1);
    require(rope);
    *rope = (rope_spec){r->head_size / 2, !odd, random_floats(m->mem, m->seed, r->head_size / 2, 1),
                        .scale = 1.1f};
    add_op(m, OP_ATTENTION, SLOT_QKV, queries + 2 * keys, SLOT_MIXED, queries)->attention =
        (attention_op){.heads = r->heads,
                       .kv_heads = r->kv_heads,
                       .head_size = r->head_size,
                       .scale = 1 / sqrtf((float)r->head_size),
                       .window = odd ? 0 : r->window,
                       .query_norm = odd ? (norm){0} : make_norm(m, r->head_size, false),
                       .key_norm = odd ? (norm){0} : make_norm(m, r->head_size, false),
                       .rope = rope};
    add_op(m, OP_MATMUL, SLOT_MIXED, queries, SLOT_RESIDUAL, width)->matmul =
        (matmul_op){.parts = {make_linear(m, queries, width, odd)}, 1};
    if (layer == r->layers - 1)
        add_op(m, OP_PICK, SLOT_RESIDUAL, width, SLOT_RESIDUAL, width);
    add_norm(m, odd);
    if (r->experts && !odd) {
        add_experts(m, layer == 0);
        return;
    }
    add_op(m, OP_FFN, SLOT_NORMED, width, SLOT_RESIDUAL, width)->ffn =
        (ffn_op){.gate = odd ? (linear){0} : make_linear(m, width, r->ffn_width, false),
                 .up = make_linear(m, width, r->ffn_width, odd),
                 .down = make_linear(m, r->ffn_width, width, odd),
                 .function = odd ? ACTIVATION_GELU_TANH : ACTIVATION_SILU};
}

static maker begin_program(arena *mem, uint64_t *seed, const program_recipe *r, int most_ops) {
    maker m = {mem, seed, r, ARENA_NEW(mem, program, 1)};
    require(m.prog);
    *m.prog = (program){.ops = ARENA_NEW(mem, op, most_ops),
                        .width = r->width,
                        .vocabulary = r->vocabulary,
                        .has_embedding = true,
                        .has_head = true,
                        .reads_tokens = true};
    require(m.prog->ops);
    add_op(&m, OP_EMBED, SLOT_RESIDUAL, r->width, SLOT_RESIDUAL, r->width)->embed.tokens =
        make_linear(&m, r->width, r->vocabulary, false).weight;
    return m;
}

static void add_tied_head(const maker *m) {
    add_norm(m, false);
    add_op(m, OP_MATMUL, SLOT_NORMED, m->recipe->width, SLOT_LOGITS, m->recipe->vocabulary)->matmul =
        (matmul_op){.parts = {{m->prog->ops->embed.tokens, NULL}}, 1};
}

program *random_program(arena *mem, uint64_t *seed, const program_recipe *r) {
    maker m = begin_program(mem, seed, r, 6 * r->layers + 4);
    for (int layer = 0; layer < r->layers; layer++)
        add_layer(&m, layer);
    add_tied_head(&m);
    return m.prog;
}

static void add_linear(const maker *m, slot in, int inputs, slot out, int outputs) {
    add_op(m, OP_MATMUL, in, inputs, out, outputs)->matmul =
        (matmul_op){.parts = {make_linear(m, inputs, outputs, false)}, 1};
}

static void add_delta_layer(const maker *m) {
    const program_recipe *r = m->recipe;
    const int values = r->heads * r->head_size, filtered = 2 * r->kv_heads * r->head_size + values;
    float *decay = random_floats(m->mem, m->seed, r->heads, 0.2f);
    for (int i = 0; i < r->heads; i++)
        decay[i] = -fabsf(decay[i]);
    add_norm(m, false);
    add_linear(m, SLOT_NORMED, r->width, SLOT_QKV, filtered + values + 2 * r->heads);
    delta_op *d = &add_op(m, OP_DELTA, SLOT_QKV, filtered + values + 2 * r->heads, SLOT_MIXED, values)->delta;
    *d = (delta_op){r->kv_heads, r->heads, r->head_size, 4, .decay = decay};
    d->filter = random_floats(m->mem, m->seed, (size_t)filtered * d->taps, 1);
    d->decay_bias = random_floats(m->mem, m->seed, r->heads, 1);
    d->out_norm = make_norm(m, r->head_size, false);
    add_linear(m, SLOT_MIXED, values, SLOT_RESIDUAL, r->width);
}

/* Norms SLOT_BRANCH, and adds it to the stream. */
static void add_branch(const maker *m) {
    int width = m->recipe->width;
    add_op(m, OP_NORM, SLOT_BRANCH, width, SLOT_RESIDUAL, width)->norm = make_norm(m, width, false);
}

/* Returns the op's index. With a `kv_source_layer` other than 0, it borrows that op's cache. */
static int add_gated_attention(const maker *m, const rope_spec *rope, int window, int kv_source_layer) {
    const program_recipe *r = m->recipe;
    const int queries = r->heads * r->head_size, keys = r->kv_heads * r->head_size;
    const int inputs = kv_source_layer ? queries : 2 * queries + 2 * keys;
    add_norm(m, false);
    matmul_op *qkv = &add_op(m, OP_MATMUL, SLOT_NORMED, r->width, SLOT_QKV, inputs)->matmul;
    qkv->parts[qkv->part_count++] = make_linear(m, r->width, kv_source_layer ? queries : 2 * queries, false);
    if (!kv_source_layer) {
        qkv->parts[1] = qkv->parts[2] = make_linear(m, r->width, keys, false);
        qkv->part_count = 3;
    }
    int index = m->prog->op_count;
    attention_op *a = &add_op(m, OP_ATTENTION, SLOT_QKV, inputs, SLOT_MIXED, queries)->attention;
    *a = (attention_op){r->heads,
                        r->kv_heads,
                        r->head_size,
                        1 / sqrtf((float)r->head_size),
                        window,
                        .rope = rope,
                        .gated = !kv_source_layer,
                        .shared_kv = kv_source_layer ? index - kv_source_layer : 0};
    a->query_norm = make_norm(m, r->head_size, false);
    a->value_norm = kv_source_layer ? (norm){0} : make_norm(m, r->head_size, false);
    add_linear(m, SLOT_MIXED, queries, SLOT_BRANCH, r->width);
    add_branch(m);
    return index;
}

static void add_shared_experts(const maker *m) {
    const program_recipe *r = m->recipe;
    add_norm(m, false);
    experts_op *e = &add_op(m, OP_EXPERTS, SLOT_NORMED, r->width, SLOT_BRANCH, r->width)->experts;
    *e = (experts_op){.used = 3, .among_used = true, .router_norm = make_norm(m, r->width, false)};
    e->router = random_tensor(m->mem, m->seed, TYPE_F32, r->width, r->experts);
    e->gate = e->up = make_experts(m, r->width, 2 * r->ffn_width);
    e->down = make_experts(m, r->ffn_width, r->width);
    e->scales = random_floats(m->mem, m->seed, r->experts, 2);
    op *shared = add_op(m, OP_FFN, SLOT_NORMED, r->width, SLOT_BRANCH, r->width);
    shared->add = true;
    shared->ffn.gate = shared->ffn.up = make_linear(m, r->width, 2 * r->ffn_width, false);
    shared->ffn.down = make_linear(m, r->ffn_width, r->width, false);
    shared->ffn.share = random_floats(m->mem, m->seed, r->width, 0.5f);
    add_branch(m);
}

program *random_hybrid(arena *mem, uint64_t *seed, const program_recipe *r, bool recurrent) {
    maker m = begin_program(mem, seed, r, 48);
    const int width = r->width, pairs = r->head_size / 4;
    m.prog->input_embed_count = 2;
    m.prog->ops->embed.scale = 3;
    add_op(&m, OP_EMBED, SLOT_SIDE, 2 * width, SLOT_SIDE, 2 * width)->embed.tokens =
        make_linear(&m, 2 * width, r->vocabulary, false).weight;
    norm *grouped = &add_op(&m, OP_NORM, SLOT_SIDE, 2 * width, SLOT_SIDE, 2 * width)->norm;
    *grouped = make_norm(&m, width, false);
    grouped->group = width;
    rope_spec *rope = ARENA_NEW(mem, rope_spec, 1);
    uint8_t *axes = ARENA_NEW(mem, uint8_t, pairs);
    require(rope && axes);
    for (int i = 0; i < pairs; i++)
        axes[i] = (uint8_t)(i % ROPE_AXES);
    *rope = (rope_spec){pairs, true, random_floats(mem, seed, pairs, 1), 1, .axes = axes};
    if (recurrent)
        add_delta_layer(&m);
    int kv_source_layer = add_gated_attention(&m, rope, r->window, 0);
    add_op(&m, OP_INJECT, SLOT_RESIDUAL, width, SLOT_RESIDUAL, width)->inject.index = 1;
    add_gated_attention(&m, NULL, r->window / 2, 0);
    add_gated_attention(&m, rope, r->window, kv_source_layer);
    add_op(&m, OP_PICK, SLOT_RESIDUAL, width, SLOT_RESIDUAL, width);
    add_shared_experts(&m);
    add_linear(&m, SLOT_RESIDUAL, width, SLOT_MIXED, width);
    add_op(&m, OP_GATE, SLOT_MIXED, width, SLOT_MIXED, width)->gate =
        (gate_op){ACTIVATION_GELU_TANH, .column = width};
    add_linear(&m, SLOT_MIXED, width, SLOT_RESIDUAL, width);
    add_op(&m, OP_SCALE, SLOT_RESIDUAL, width, SLOT_RESIDUAL, width)->scale.factor = 0.7f;
    add_tied_head(&m);
    add_op(&m, OP_SCALE, SLOT_LOGITS, r->vocabulary, SLOT_LOGITS, r->vocabulary)->scale = (scale_op){1.5f, 3};
    return m.prog;
}
