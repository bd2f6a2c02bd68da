/* Qwen3 with experts in every layer, and the same as Qwen3-VL's text model. */
#include "model/families/decoder.h"

static const config_key expert_config[] = {
    {"num_experts num_local_experts", SHAPE_FIELD(experts), KEY_INT, 128},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 8},
    {"moe_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, 768},
    {"norm_topk_prob", SHAPE_FIELD(shares_among_used), KEY_BOOL, false},
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 4},
    {0},
};

static const config_key vl_config[] = {
    {"num_experts num_local_experts", SHAPE_FIELD(experts), KEY_INT, 60},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 4},
    {"moe_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, 1408},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 128000},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 16},
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 5e5},
    {0},
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, 0),
    DECODER_HEAD_NORMS(0),
    DECODER_EXPERT_TENSORS("mlp", "gate_proj", "up_proj", "down_proj"),
    {0},
};

const family qwen3_moe_family = {
    DECODER_FAMILY,
    .architecture = "qwen3moe",
    .model_types = "qwen3_moe",
    .expert_config = expert_config,
    .assumed = "use_sliding_window=false " EXPERTS_IN_EVERY_LAYER,
    .rope_halves = true,
    .layer_tensors = layer_tensors,
};

const family qwen3_vl_moe_family = {
    QWEN3_VL_FAMILY,
    .architecture = "qwen3vlmoe",
    .model_types = "qwen3_vl_moe qwen3_vl_moe_text",
    .expert_config = vl_config,
    .assumed = EXPERTS_IN_EVERY_LAYER,
    .layer_tensors = layer_tensors,
};
