/* Qwen3: each head of the queries and keys is normed. Qwen3-VL's text model adds only what images need. */
#include "model/families/decoder.h"
#include "model/modules.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 32768},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 32},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 128},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 4096},
    {0},
};

static const config_key vl_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 128000},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 32},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 128},
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 5e5},
    {0},
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, 0),
    DECODER_FFN_TENSORS,
    DECODER_HEAD_NORMS(0),
    {0},
};

const family qwen3_family = {
    DECODER_FAMILY,
    .architecture = "qwen3",
    .model_types = "qwen3",
    .rope_halves = true,
    .windows = WINDOWS_SWITCHED,
    .own_config = own_config,
    .layer_tensors = layer_tensors,
    .classifier_tensors = decoder_classifier_tensors,
};

const family qwen3_vl_family = {
    QWEN3_VL_FAMILY,         .architecture = "qwen3vl",      .model_types = "qwen3_vl qwen3_vl_text",
    .own_config = vl_config, .layer_tensors = layer_tensors,
};
