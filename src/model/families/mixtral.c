/* Mixtral: Mistral with experts. Its GGUF is a Llama's with an expert count. */
#include "model/families/decoder.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 131072},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 8},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 0},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 1e6},
    {0},
};

static const config_key expert_config[] = {
    {"num_local_experts num_experts", SHAPE_FIELD(experts), KEY_INT, 8},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 2},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {0},
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(0, RULE_INTERLEAVED),
    DECODER_EXPERT_TENSORS("block_sparse_moe", "w1", "w3", "w2"),
    {0},
};

const family mixtral_family = {
    DECODER_FAMILY,
    .architecture = "llama",
    .model_types = "mixtral",
    .expert_config = expert_config,
    .own_config = own_config,
    .windows = WINDOWS_EVERYWHERE,
    .layer_tensors = layer_tensors,
};
