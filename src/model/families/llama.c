/* Llama 2 and 3, SmolLM2 and Mistral. */
#include "model/families/decoder.h"

const config_key mistral_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 131072},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 8},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 4096},
    {0},
};

const tensor_rule llama_layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, RULE_INTERLEAVED),
    DECODER_FFN_TENSORS,
    {0},
};

const family llama_family = {
    DECODER_FAMILY,
    .architecture = "llama",
    .model_types = "llama",
    .layer_tensors = llama_layer_tensors,
};

const family mistral_family = {
    DECODER_FAMILY,
    .architecture = "llama",
    .model_types = "mistral",
    .own_config = mistral_config,
    .windows = WINDOWS_EVERYWHERE,
    .layer_tensors = llama_layer_tensors,
};
