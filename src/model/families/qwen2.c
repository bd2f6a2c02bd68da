/* Qwen2 and Qwen2.5: biases on queries, keys and values. */
#include "model/families/decoder.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 32},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 4096},
    {0},
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_BIAS, 0),
    DECODER_FFN_TENSORS,
    {0},
};

const family qwen2_family = {
    DECODER_FAMILY,
    .architecture = "qwen2",
    .model_types = "qwen2",
    .rope_halves = true,
    .windows = WINDOWS_SWITCHED,
    .own_config = own_config,
    .layer_tensors = layer_tensors,
};
