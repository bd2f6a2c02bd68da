/* Qwen3 with experts in every layer. */
#include "model/decoder.h"

static const config_key expert_config[] = {
    {"num_experts num_local_experts", SHAPE_FIELD(experts), KEY_INT, 128},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 8},
    {"moe_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, 768},
    {"norm_topk_prob", SHAPE_FIELD(shares_among_used), KEY_BOOL, false},
    {0},
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, 0),
    {"attn_q_norm", "self_attn.q_norm", EXTENT_HEAD, EXTENT_NONE, 0},
    {"attn_k_norm", "self_attn.k_norm", EXTENT_HEAD, EXTENT_NONE, 0},
    DECODER_EXPERT_TENSORS("mlp", "gate_proj", "up_proj", "down_proj"),
    {0},
};

const family qwen3_moe_family = {
    DECODER_FAMILY,
    .architecture = "qwen3moe",
    .model_types = "qwen3_moe",
    .expert_config = expert_config,
    .assumed = "use_sliding_window=false",
    .rope_halves = true,
    .layer_tensors = layer_tensors,
};
