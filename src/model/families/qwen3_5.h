/* What Qwen4 takes over from Qwen3.5 and Qwen3-Next. */
#pragma once

#include "model/families/decoder.h"
#include "model/mixers/delta.h"

extern const config_key qwen3_next_experts[];
extent extent_gated_queries; /* each query head is followed by its gate */
/* Reads and checks the delta rule's other keys. */
bool hybrid_finish_config(model_shape *shape, const json_t *config, error *err);

/* The `projections` of emit_delta(), for a layer whose file has any form. */
#define DELTA_INPUTS "attn_qkv_gate attn_qkv attn_gate ssm_ba ssm_beta_alpha ssm_beta ssm_alpha"

// clang-format off
#define HYBRID_CONFIG                                                            \
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},           \
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 256},                  \
    {"linear_num_key_heads", SHAPE_FIELD(recurrent.key_heads), KEY_INT, 16},     \
    {"linear_num_value_heads", SHAPE_FIELD(recurrent.value_heads), KEY_INT, 32}, \
    {"linear_key_head_dim", SHAPE_FIELD(recurrent.head_size), KEY_INT, 128},     \
    {"linear_conv_kernel_dim", SHAPE_FIELD(recurrent.taps), KEY_INT, 4}

#define GATED_ATTENTION_TENSORS                                            \
    {"attn_q", "self_attn.q_proj", extent_width, extent_gated_queries, 0}, \
    {"attn_k", "self_attn.k_proj", extent_width, extent_keys, 0},          \
    {"attn_v", "self_attn.v_proj", extent_width, extent_keys, 0},          \
    {"attn_output", "self_attn.o_proj", extent_queries, extent_width, 0},  \
    DECODER_HEAD_NORMS(RULE_PLUS_ONE)

#define DELTA_INPUT_TENSORS                                                       \
    {"attn_qkv", "linear_attn.in_proj_qkv", extent_width, extent_delta_qkv, 0},   \
    {"attn_gate", "linear_attn.in_proj_z", extent_width, extent_delta_values, 0}, \
    {"ssm_beta", "linear_attn.in_proj_b", extent_width, extent_delta_heads, 0},   \
    {"ssm_alpha", "linear_attn.in_proj_a", extent_width, extent_delta_heads, 0}

#define DELTA_RULE_TENSORS                                                                         \
    {"ssm_conv1d", "linear_attn.conv1d", extent_delta_taps, extent_delta_qkv, 0},                  \
    {"ssm_a", "linear_attn.A_log", extent_delta_heads, NULL, RULE_WHOLE_NAMES | RULE_MINUS_EXP},   \
    {"ssm_dt.bias", "linear_attn.dt_bias", extent_delta_heads, NULL, RULE_WHOLE_NAMES},            \
    {"ssm_norm", "linear_attn.norm", extent_delta_head_size, NULL, 0},                             \
    {"ssm_out", "linear_attn.out_proj", extent_delta_values, extent_width, 0}

#define HYBRID_EXPERT_TENSORS                                                               \
    DECODER_EXPERT_MATRICES("mlp.gate", "mlp.experts", "gate_proj", "up_proj", "down_proj"), \
    {"ffn_gate_inp_shexp", "mlp.shared_expert_gate", extent_width, NULL, 0},                \
    {"ffn_gate_shexp", "mlp.shared_expert.gate_proj", extent_width, extent_ffn, 0},         \
    {"ffn_up_shexp", "mlp.shared_expert.up_proj", extent_width, extent_ffn, 0},             \
    {"ffn_down_shexp", "mlp.shared_expert.down_proj", extent_ffn, extent_width, 0}
// clang-format on
