/* Qwen3.5, dense and with experts: most layers have the gated delta rule, and the others gated attention. */
#include "model/families/decoder.h"
#include "model/mixers/delta.h"
#include "model/words.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 256},
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 0.25},
    {"linear_num_key_heads", SHAPE_FIELD(recurrent.key_heads), KEY_INT, 16},
    {"linear_num_value_heads", SHAPE_FIELD(recurrent.value_heads), KEY_INT, 32},
    {"linear_key_head_dim", SHAPE_FIELD(recurrent.head_size), KEY_INT, 128},
    {"linear_conv_kernel_dim", SHAPE_FIELD(recurrent.taps), KEY_INT, 4},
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

static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    const char *gate = json_member_string(config, "output_gate_type");
    if (gate && !has_word(shape->family->activations, gate))
        return fail(err, "output_gate_type is only supported as silu or swish");
    const json_t *size = json_member(config, "linear_value_head_dim");
    return (size ? json_integer_value(size) : 128) == shape->recurrent.head_size ||
           fail(err, "linear_value_head_dim is only supported as equal to linear_key_head_dim");
}

/* Each query head is followed by its gate. */
static tensor_axis extent_gated_queries(extent_site at) {
    return axis_of(2 * extent_queries(at).size);
}

static tensor_axis extent_two_widths(extent_site at) {
    return axis_of(2 * at.shape->width);
}

static const tensor_rule attention_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    {"attn_q", "self_attn.q_proj", extent_width, extent_gated_queries, 0},
    {"attn_k", "self_attn.k_proj", extent_width, extent_keys, 0},
    {"attn_v", "self_attn.v_proj", extent_width, extent_keys, 0},
    {"attn_output", "self_attn.o_proj", extent_queries, extent_width, 0},
    DECODER_HEAD_NORMS(RULE_PLUS_ONE),
    {0},
};

static const tensor_rule recurrent_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    {"attn_qkv", "linear_attn.in_proj_qkv", extent_width, extent_delta_qkv, 0},
    {"attn_gate", "linear_attn.in_proj_z", extent_width, extent_delta_values, 0},
    {"ssm_beta", "linear_attn.in_proj_b", extent_width, extent_delta_heads, 0},
    {"ssm_alpha", "linear_attn.in_proj_a", extent_width, extent_delta_heads, 0},
    {"ssm_conv1d", "linear_attn.conv1d", extent_delta_taps, extent_delta_qkv, 0},
    {"ssm_a", "linear_attn.A_log", extent_delta_heads, NULL, RULE_WHOLE_NAMES | RULE_MINUS_EXP},
    {"ssm_dt.bias", "linear_attn.dt_bias", extent_delta_heads, NULL, RULE_WHOLE_NAMES},
    {"ssm_norm", "linear_attn.norm", extent_delta_head_size, NULL, 0},
    {"ssm_out", "linear_attn.out_proj", extent_delta_values, extent_width, 0},
    {0},
};

static const tensor_rule dense_tensors[] = {
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    DECODER_FFN_MATRICES,
    {0},
};

static const tensor_rule expert_tensors[] = {
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    DECODER_EXPERT_MATRICES("mlp.gate", "mlp.experts", "gate_proj", "up_proj", "down_proj"),
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate", extent_width, NULL, 0},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj", extent_width, extent_ffn, 0},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj", extent_width, extent_ffn, 0},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj", extent_ffn, extent_width, 0},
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
        emit_delta(b, "attn_qkv_gate attn_qkv attn_gate ssm_beta_alpha ssm_beta ssm_alpha", "ssm_out");
    else
        emit_attention(b, SEPARATE_OR_FUSED_QKV, "attn_output");
    emit_norm(b, "post_attention_norm");
    emit_ffn(b, ACTIVATION_SILU);
}

#define QWEN3_5_FAMILY                                                                                       \
    DECODER_BASICS, .own_config = own_config, .activations = "silu swish", .finish_config = finish_config,   \
                    .rope_halves = true, .rope_sections = {11, 11, 10}, .recurrent_mixer = &delta_mixer,     \
                    .attention_tensors = attention_tensors, .recurrent_tensors = recurrent_tensors,          \
                    .gated_attention = true, .gguf_only = true, .source_towers = "visual",                   \
                    .source_mtp = "mtp.", .tensors = decoder_tensors_plus_one, .mtp_tensors = mtp_tensors,   \
                    .emit_layer = emit_layer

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
