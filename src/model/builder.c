#include "model/builder_state.h"

#include <math.h>

#include "base/util.h"
#include "model/words.h"
#include "quant/quant.h"

typedef char full_name[2 * WORD_SIZE];

static const char *name_in_layer(const builder *b, const char *name, const char *suffix, full_name out) {
    if (b->layer < 0)
        snprintf(out, sizeof(full_name), "%s%s", name, suffix);
    else
        snprintf(out, sizeof(full_name), "blk.%d.%s%s", b->layer, name, suffix);
    return out;
}

const tensor *builder_tensor(const builder *b, const char *name, const char *suffix) {
    full_name full;
    return gguf_find_tensor(b->model->file, name_in_layer(b, name, suffix, full));
}

static const tensor *find_weight(const builder *b, const char *name) {
    return builder_tensor(b, name, ".weight");
}

const layer_spec *builder_layer(const builder *b) {
    return &b->shape->layer_specs[b->layer];
}

bool layer_has(const builder *b, const char *name) {
    return find_weight(b, name) != NULL;
}

void *builder_allocate(builder *b, size_t count, size_t size) {
    void *memory = arena_alloc(&b->model->mem, count, size);
    b->failed = b->failed || !memory;
    return memory;
}

float *builder_values(builder *b, const char *name, const char *suffix) {
    const tensor *t = builder_tensor(b, name, suffix);
    float *values = t ? builder_allocate(b, t->dims[0] * t->dims[1], sizeof *values) : NULL;
    if (values)
        quant_decode(t->type, t->data, values, t->dims[0] * t->dims[1]);
    return values;
}

const tensor *builder_float_matrix(builder *b, const char *name, int columns, int rows) {
    full_name full;
    const size_t size = (size_t)columns * (size_t)rows * sizeof(float);
    float *values = builder_values(b, name, ".weight");
    if (!find_weight(b, name) && (values = builder_allocate(b, 1, size)))
        memcpy(values, model_tensor_key(b->model->file, name_in_layer(b, name, ".weight", full))->values,
               size);
    tensor *copy = values ? builder_allocate(b, 1, sizeof *copy) : NULL;
    if (copy)
        *copy = (tensor){"stream gates", TYPE_F32,      2, {(uint64_t)columns, (uint64_t)rows, 1, 1},
                         size,           .data = values};
    return copy;
}

static linear find_linear(builder *b, const char *name) {
    return (linear){find_weight(b, name), builder_values(b, name, ".bias")};
}

/* A program holds the residual divided by residual_scale, so that sublayers add to it unscaled. A norm gives
 * the same result from that if its epsilon is divided by the square. */
norm builder_norm(builder *b, const char *name) {
    float scale = b->shape->residual_scale;
    const tensor *t = find_weight(b, name);
    /* Calibration holds its norms in memory as f32, and tells by the address which tensor an op reads. */
    bool is_usable = t && !t->file && t->type == TYPE_F32;
    return (norm){.weight = is_usable ? t->data : builder_values(b, name, ".weight"),
                  .bias = builder_values(b, name, ".bias"),
                  .epsilon = b->shape->epsilon / (scale * scale),
                  .centered = b->shape->family->centered_norms};
}

norm builder_scaled_norm(builder *b, const char *name, const char *suffix, float factor) {
    float *weight = builder_values(b, name, suffix);
    for (size_t i = 0, count = weight ? builder_tensor(b, name, suffix)->dims[0] : 0; i < count; i++)
        weight[i] *= factor;
    return (norm){.weight = weight, .epsilon = b->shape->epsilon};
}

norm builder_weightless_norm(builder *b, int width) {
    float *ones = builder_allocate(b, (size_t)width, sizeof *ones);
    for (int i = 0; ones && i < width; i++)
        ones[i] = 1;
    return (norm){.weight = ones, .epsilon = b->shape->epsilon};
}

void builder_emit(builder *b, op next) {
    b->failed = !array_push(&b->ops, next) || b->failed;
}

op builder_op(const builder *b, op_kind kind, slot in, slot out) {
    return (op){
        .kind = kind, .in = in, .out = out, .in_width = b->shape->width, .out_width = b->shape->width};
}

slot builder_normed_slot(const builder *b) {
    return b->shape->family->encoder ? SLOT_RESIDUAL : SLOT_NORMED;
}

static void push_norm(builder *b, const char *name, slot in, slot out, bool add) {
    op next = builder_op(b, OP_NORM, in, out);
    next.norm = builder_norm(b, name);
    next.add = add;
    if (add && b->shape->family->added_norm_epsilon > 0)
        next.norm.epsilon = b->shape->family->added_norm_epsilon;
    builder_emit(b, next);
}

void set_norm(builder *b, const char *name, slot in, slot out) {
    push_norm(b, name, in, out, false);
}

void add_norm(builder *b, const char *name, slot in, slot out) {
    push_norm(b, name, in, out, true);
}

void builder_pick(builder *b) {
    op next = builder_op(b, OP_PICK, SLOT_RESIDUAL, SLOT_RESIDUAL);
    next.in_width = next.out_width = shape_residual_width(b->shape);
    if (b->pick_due)
        builder_emit(b, next);
    b->pick_due = false;
}

/* Between sublayers only the residual is live, so OP_PICK can drop rows here. */
void emit_norm(builder *b, const char *name) {
    builder_pick(b);
    set_norm(b, name, SLOT_RESIDUAL, builder_normed_slot(b));
}

op builder_matmul_op(builder *b, const char *names, slot in, slot out) {
    op next = {.kind = OP_MATMUL, .in = in, .out = out, .add = out == SLOT_RESIDUAL, .matmul.part_count = 0};
    for (char name[WORD_SIZE]; next_word(&names, name);) {
        linear part = find_linear(b, name);
        if (!part.weight)
            continue;
        next.matmul.parts[next.matmul.part_count++] = part;
        next.in_width = (int)part.weight->dims[0];
        next.out_width += (int)part.weight->dims[1];
    }
    return next;
}

int builder_matmul(builder *b, const char *names, slot in, slot out) {
    op next = builder_matmul_op(b, names, in, out);
    builder_emit(b, next);
    return next.out_width;
}

op builder_grouped(op matmul, int groups) {
    matmul.in_width *= groups;
    matmul.out_width *= groups;
    matmul.matmul.groups = groups > 1 ? groups : 0;
    return matmul;
}

void builder_low_rank_queries(builder *b, float epsilon) {
    op next = builder_op(b, OP_NORM, SLOT_BRANCH, SLOT_MIXED);
    next.in_width = next.out_width = builder_matmul(b, "attn_q_a", SLOT_NORMED, SLOT_BRANCH);
    next.norm = builder_norm(b, "attn_q_a_norm");
    next.norm.epsilon = epsilon;
    builder_emit(b, next);
}

void builder_qkv_part(builder *b, const char *names, slot in, int column, int width) {
    op next = builder_matmul_op(b, names, in, SLOT_QKV);
    next.matmul.column = column;
    next.out_width = width;
    builder_emit(b, next);
}

void builder_emit_mixer(builder *b, op mixing, const char *output, slot out) {
    mixing.in = SLOT_QKV;
    mixing.out = SLOT_MIXED;
    builder_emit(b, mixing);
    builder_matmul(b, output, SLOT_MIXED, out);
    b->pick_due = b->layer == b->pick_layer;
}

static op feed_forward(const builder *b, op_kind kind, slot out) {
    op next = builder_op(b, kind, builder_normed_slot(b), out);
    next.add = out == SLOT_RESIDUAL;
    return next;
}

static op dense_op(builder *b, activation function, slot out) {
    bool shared = layer_has(b, "ffn_up_shexp");
    op next = feed_forward(b, OP_FFN, out);
    next.ffn = (ffn_op){
        .gate = find_linear(b, shared ? "ffn_gate_shexp" : "ffn_gate"),
        .up = find_linear(b, shared ? "ffn_up_shexp" : "ffn_up"),
        .down = find_linear(b, shared ? "ffn_down_shexp" : "ffn_down"),
        .function = function,
        .share = builder_values(b, "ffn_gate_inp_shexp", ".weight"),
    };
    if (next.ffn.up.weight->dims[1] != next.ffn.down.weight->dims[0])
        next.ffn.gate = next.ffn.up;
    return next;
}

void emit_dense_into(builder *b, activation function, slot out) {
    builder_emit(b, dense_op(b, function, out));
}

/* The experts' own scales times the model's. NULL if there is neither. */
static const float *routing_scales(builder *b) {
    float *own = builder_values(b, "ffn_down_exps", ".scale"), common = b->shape->routing.scale;
    if (common == 0 || common == 1)
        return own;
    float *scales = builder_allocate(b, (size_t)b->shape->experts, sizeof *scales);
    for (int i = 0; scales && i < b->shape->experts; i++)
        scales[i] = (own ? own[i] : 1) * common;
    return scales;
}

/* The file may change under us, and a backend trusts these numbers. */
static const int32_t *copy_expert_ids(builder *b, const tensor *table) {
    size_t count = table->size / sizeof(int32_t);
    int32_t *ids = builder_allocate(b, count, sizeof *ids);
    if (ids)
        memcpy(ids, table->data, table->size);
    for (size_t i = 0; ids && i < count; i++)
        ids[i] = MIN(MAX(ids[i], 0), b->shape->experts - 1);
    return ids;
}

static router_spec find_router(builder *b) {
    const routing_shape *r = &b->shape->routing;
    const float *bias = builder_values(b, "exp_probs_b", ".bias");
    const tensor *table = find_weight(b, "ffn_gate_tid2eid");
    return (router_spec){.sigmoid = r->gating >= GATING_SIGMOID || bias,
                         .selection_bias = bias,
                         .groups = r->groups,
                         .groups_used = r->groups_used,
                         .sqrt_softplus = r->gating == GATING_SQRT_SOFTPLUS,
                         .token_experts = table ? copy_expert_ids(b, table) : NULL};
}

void emit_experts_into(builder *b, activation function, slot out) {
    const tensor *both = find_weight(b, "ffn_gate_up_exps");
    op next = feed_forward(b, OP_EXPERTS, out);
    next.experts = (experts_op){
        .router = find_weight(b, "ffn_gate_inp"),
        .gate = both ? both : find_weight(b, "ffn_gate_exps"),
        .up = both ? both : find_weight(b, "ffn_up_exps"),
        .down = find_weight(b, "ffn_down_exps"),
        .used = b->shape->experts_used,
        .among_used = b->shape->shares_among_used,
        .function = function,
        .router_norm = builder_scaled_norm(b, "ffn_gate_inp", ".scale", 1 / sqrtf((float)b->shape->width)),
        .scales = routing_scales(b),
        .routing = find_router(b),
        .router_bias = builder_values(b, "ffn_gate_inp", ".bias"),
        .gate_bias = builder_values(b, "ffn_gate_exps", ".bias"),
        .up_bias = builder_values(b, "ffn_up_exps", ".bias"),
        .down_bias = builder_values(b, "ffn_down_exps", ".bias"),
    };
    builder_emit(b, next);
}

void emit_ffn_into(builder *b, activation function, slot out) {
    bool routed = builder_layer(b)->has_experts;
    if (routed)
        emit_experts_into(b, function, out);
    if (routed && !layer_has(b, "ffn_up_shexp"))
        return;
    op next = dense_op(b, function, out);
    next.add = next.add || routed;
    builder_emit(b, next);
}

void emit_ffn(builder *b, activation function) {
    emit_ffn_into(b, function, SLOT_RESIDUAL);
}

void emit_side_input(builder *b, const char *gate, activation function, const char *output) {
    op next = builder_op(b, OP_GATE, SLOT_MIXED, SLOT_MIXED);
    next.in_width = next.out_width = builder_matmul(b, gate, SLOT_RESIDUAL, SLOT_MIXED);
    next.gate = (gate_op){.function = function, .column = b->layer * b->shape->side_width};
    builder_emit(b, next);
    builder_matmul(b, output, SLOT_MIXED, SLOT_BRANCH);
}

void emit_scale(builder *b, const char *name) {
    const float *factor = builder_values(b, name, ".weight");
    op next = builder_op(b, OP_SCALE, SLOT_RESIDUAL, SLOT_RESIDUAL);
    next.scale = (scale_op){.factor = factor ? *factor : 1};
    if (next.scale.factor != 1)
        builder_emit(b, next);
}
