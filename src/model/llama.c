/* Llama 2 and 3, SmolLM2 and Mistral. */
#include "model/decoder.h"

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, RULE_INTERLEAVED),
    DECODER_FFN_TENSORS,
    {0},
};

const family llama_family = {
    DECODER_FAMILY,
    .architecture = "llama",
    .model_types = "llama",
    .layer_tensors = layer_tensors,
};

const family mistral_family = {
    DECODER_FAMILY,
    .architecture = "llama",
    .model_types = "mistral",
    .windows = WINDOWS_EVERYWHERE,
    .layer_tensors = layer_tensors,
};
