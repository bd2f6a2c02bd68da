/* Qwen3.5, dense and with experts: most layers have the gated delta rule, and the others gated attention. */
#include "model/builder.h"
#include "model/families/decoder.h"
#include "model/words.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 256},
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 0.25},
    {"linear_num_key_heads", SHAPE_FIELD(delta.key_heads), KEY_INT, 16},
    {"linear_num_value_heads", SHAPE_FIELD(delta.value_heads), KEY_INT, 32},
    {"linear_key_head_dim", SHAPE_FIELD(delta.head_size), KEY_INT, 128},
    {"linear_conv_kernel_dim", SHAPE_FIELD(delta.taps), KEY_INT, 4},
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
    return (size ? json_integer_value(size) : 128) == shape->delta.head_size ||
           fail(err, "linear_value_head_dim is only supported as equal to linear_key_head_dim");
}

// clang-format off
#define MIXER_TENSORS                                                                                        \
    {"attn_norm", "input_layernorm", EXTENT_WIDTH, EXTENT_NONE, RULE_PLUS_ONE},                              \
    {"attn_q", "self_attn.q_proj", EXTENT_WIDTH, EXTENT_GATED_QUERIES, RULE_IF_ATTENDS},                     \
    {"attn_k", "self_attn.k_proj", EXTENT_WIDTH, EXTENT_KEYS, RULE_IF_ATTENDS},                              \
    {"attn_v", "self_attn.v_proj", EXTENT_WIDTH, EXTENT_KEYS, RULE_IF_ATTENDS},                              \
    {"attn_output", "self_attn.o_proj", EXTENT_QUERIES, EXTENT_WIDTH, RULE_IF_ATTENDS},                      \
    DECODER_HEAD_NORMS(RULE_IF_ATTENDS | RULE_PLUS_ONE),                                                     \
    {"attn_qkv", "linear_attn.in_proj_qkv", EXTENT_WIDTH, EXTENT_DELTA_QKV, RULE_IF_RECURRENT},              \
    {"attn_gate", "linear_attn.in_proj_z", EXTENT_WIDTH, EXTENT_DELTA_VALUES, RULE_IF_RECURRENT},            \
    {"ssm_beta", "linear_attn.in_proj_b", EXTENT_WIDTH, EXTENT_DELTA_HEADS, RULE_IF_RECURRENT},              \
    {"ssm_alpha", "linear_attn.in_proj_a", EXTENT_WIDTH, EXTENT_DELTA_HEADS, RULE_IF_RECURRENT},             \
    {"ssm_conv1d", "linear_attn.conv1d", EXTENT_TAPS, EXTENT_DELTA_QKV, RULE_IF_RECURRENT},                  \
    {"ssm_a", "linear_attn.A_log", EXTENT_DELTA_HEADS, EXTENT_NONE,                                          \
     RULE_IF_RECURRENT | RULE_WHOLE_NAMES | RULE_MINUS_EXP},                                                 \
    {"ssm_dt.bias", "linear_attn.dt_bias", EXTENT_DELTA_HEADS, EXTENT_NONE,                                  \
     RULE_IF_RECURRENT | RULE_WHOLE_NAMES},                                                                  \
    {"ssm_norm", "linear_attn.norm", EXTENT_DELTA_HEAD, EXTENT_NONE, RULE_IF_RECURRENT},                     \
    {"ssm_out", "linear_attn.out_proj", EXTENT_DELTA_VALUES, EXTENT_WIDTH, RULE_IF_RECURRENT},               \
    {"post_attention_norm", "post_attention_layernorm", EXTENT_WIDTH, EXTENT_NONE, RULE_PLUS_ONE}
// clang-format on

static const tensor_rule dense_tensors[] = {MIXER_TENSORS, DECODER_FFN_MATRICES, {0}};

static const tensor_rule expert_tensors[] = {
    MIXER_TENSORS,
    DECODER_EXPERT_MATRICES("mlp.gate", "mlp.experts", "gate_proj", "up_proj", "down_proj"),
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate", EXTENT_WIDTH, EXTENT_NONE, 0},
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj", EXTENT_WIDTH, EXTENT_FFN, 0},
    {"ffn_up_shexp", "mlp.shared_expert.up_proj", EXTENT_WIDTH, EXTENT_FFN, 0},
    {"ffn_down_shexp", "mlp.shared_expert.down_proj", EXTENT_FFN, EXTENT_WIDTH, 0},
    {0},
};

static const tensor_rule mtp_tensors[] = {
    {"nextn.enorm", "pre_fc_norm_embedding", EXTENT_WIDTH, EXTENT_NONE, RULE_PLUS_ONE},
    {"nextn.hnorm", "pre_fc_norm_hidden", EXTENT_WIDTH, EXTENT_NONE, RULE_PLUS_ONE},
    {"nextn.eh_proj", "fc", EXTENT_TWO_WIDTHS, EXTENT_WIDTH, 0},
    {"nextn.shared_head_norm", "norm", EXTENT_WIDTH, EXTENT_NONE, RULE_PLUS_ONE},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    if (layer_has(b, "ssm_out"))
        emit_delta(b, "attn_qkv_gate attn_qkv attn_gate ssm_beta_alpha ssm_beta ssm_alpha", "ssm_out");
    else
        emit_attention(b, "attn_q attn_k attn_v", "attn_output");
    emit_norm(b, "post_attention_norm");
    emit_ffn(b, ACTIVATION_SILU);
}

#define QWEN3_5_FAMILY                                                                                       \
    DECODER_BASICS, .own_config = own_config, .activations = "silu swish", .finish_config = finish_config,   \
                    .rope_halves = true, .rope_sections = {11, 11, 10}, .has_delta = true,                   \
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
