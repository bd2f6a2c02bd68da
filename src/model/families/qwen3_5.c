/* Qwen3.5, dense and with experts, and its forerunner Qwen3-Next: most layers have the gated delta rule, and
 * the others gated attention. */
#include "model/families/qwen3_5.h"

#include "model/words.h"

static const config_key own_config[] = {
    HYBRID_CONFIG,
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 0.25},
    {"mtp_num_hidden_layers", SHAPE_FIELD(mtp_layers), KEY_INT, 0},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 4},
    {0},
};

static const config_key expert_config[] = {
    {"num_experts num_local_experts", SHAPE_FIELD(experts), KEY_INT, 256},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 8},
    {"moe_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, 512},
    {"shared_expert_intermediate_size", SHAPE_FIELD(ffn_width), KEY_INT, 512},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 2},
    {0},
};

const config_key qwen3_next_experts[] = {
    {"num_experts num_local_experts", SHAPE_FIELD(experts), KEY_INT, 512},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 10},
    {"moe_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, 512},
    {"shared_expert_intermediate_size", SHAPE_FIELD(ffn_width), KEY_INT, 512},
    {"norm_topk_prob", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 2},
    {0},
};

bool hybrid_finish_config(model_shape *shape, const json_t *config, error *err) {
    const char *gate = json_member_string(config, "output_gate_type");
    bool has_choice = shape->family->has_streams;
    shape->recurrent.sigmoid_gate = has_choice && gate && strcmp(gate, "sigmoid") == 0;
    if (gate && !shape->recurrent.sigmoid_gate && !has_word(shape->family->activations, gate))
        return fail(err, "output_gate_type is only supported as %ssilu or swish",
                    has_choice ? "sigmoid, " : "");
    const json_t *size = json_member(config, "linear_value_head_dim");
    return (size ? json_integer_value(size) : 128) == shape->recurrent.head_size ||
           fail(err, "linear_value_head_dim is only supported as equal to linear_key_head_dim");
}

tensor_axis extent_gated_queries(extent_site at) {
    return axis_of(2 * extent_queries(at).size);
}

/* Qwen3-Next has q, k, v and z in one matrix, a key head at a time. */
static reordering select_from_qkvz(const recurrent_shape *d, bool takes_gate) {
    size_t key = (size_t)d->head_size, values = key * (size_t)(d->value_heads / d->key_heads);
    reordering order = {.span = 2 * (key + values),
                        .ways = (size_t)d->key_heads,
                        .parts = {{0, key}, {key, key}, {2 * key, values}}};
    if (takes_gate)
        order = (reordering){.span = order.span, .ways = order.ways, .parts = {{2 * key + values, values}}};
    return order;
}

static tensor_axis extent_fused_qkv(extent_site at) {
    return (tensor_axis){extent_delta_qkv(at).size, select_from_qkvz(&at.shape->recurrent, false)};
}

static tensor_axis extent_fused_gate(extent_site at) {
    return (tensor_axis){extent_delta_values(at).size, select_from_qkvz(&at.shape->recurrent, true)};
}

static tensor_axis extent_fused_rates(extent_site at) {
    return axis_of(2 * at.shape->recurrent.value_heads);
}

static const tensor_rule attention_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    GATED_ATTENTION_TENSORS,
    {0},
};

static const tensor_rule recurrent_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    DELTA_INPUT_TENSORS,
    DELTA_RULE_TENSORS,
    {0},
};

static const tensor_rule next_recurrent_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    {"attn_qkv", "linear_attn.in_proj_qkvz", extent_width, extent_fused_qkv, 0},
    {"attn_gate", "linear_attn.in_proj_qkvz", extent_width, extent_fused_gate, 0},
    {"ssm_ba", "linear_attn.in_proj_ba", extent_width, extent_fused_rates, 0},
    DELTA_RULE_TENSORS,
    {0},
};

static const tensor_rule dense_tensors[] = {
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    DECODER_FFN_MATRICES,
    {0},
};

static const tensor_rule expert_tensors[] = {
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    HYBRID_EXPERT_TENSORS,
    {0},
};

static const tensor_rule mtp_tensors[] = {
    {"nextn.enorm", "pre_fc_norm_embedding", extent_width, NULL, RULE_PLUS_ONE},
    {"nextn.hnorm", "pre_fc_norm_hidden", extent_width, NULL, RULE_PLUS_ONE},
    {"nextn.eh_proj", "fc", extent_two_widths, extent_width, 0},
    {"nextn.shared_head_norm", "norm", extent_width, NULL, RULE_PLUS_ONE},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    if (builder_layer(b)->mixer == &delta_mixer)
        emit_delta(b, DELTA_INPUTS, "ssm_out", SLOT_RESIDUAL);
    else
        emit_attention(b, SEPARATE_OR_FUSED_QKV, "attn_output");
    emit_norm(b, "post_attention_norm");
    emit_ffn(b, ACTIVATION_SILU);
}

#define HYBRID_FAMILY                                                                                        \
    DECODER_BASICS,                                                                                          \
        .own_config = own_config, .activations = "silu swish", .finish_config = hybrid_finish_config,        \
        .rope_halves = true, .recurrent_mixer = &delta_mixer, .attention_tensors = attention_tensors,        \
        .gated_attention = true, .gguf_only = true, .source_mtp = "mtp.",                                    \
        .tensors = decoder_tensors_plus_one, .mtp_tensors = mtp_tensors, .emit_layer = emit_layer
#define QWEN3_5_FAMILY                                                                                       \
    HYBRID_FAMILY, .rope_sections = {11, 11, 10}, .recurrent_tensors = recurrent_tensors,                    \
                   .source_towers = "visual"

const family qwen3_5_family = {
    QWEN3_5_FAMILY,
    .architecture = "qwen35",
    .model_types = "qwen3_5 qwen3_5_text",
    .layer_tensors = dense_tensors,
};

const family qwen3_5_moe_family = {
    QWEN3_5_FAMILY,
    .architecture = "qwen35moe",
    .model_types = "qwen3_5_moe qwen3_5_moe_text",
    .expert_config = expert_config,
    .layer_tensors = expert_tensors,
};

const family qwen3_next_family = {
    HYBRID_FAMILY,
    .architecture = "qwen3next",
    .model_types = "qwen3_next",
    .expert_config = qwen3_next_experts,
    .assumed = "attention_bias=false " EXPERTS_IN_EVERY_LAYER,
    .grouped_value_heads = true,
    .recurrent_tensors = next_recurrent_tensors,
    .layer_tensors = expert_tensors,
};
