/* Qwen2 and Qwen2.5: biases on queries, keys and values. */
#include "model/decoder.h"

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_BIAS, 0),
    DECODER_FFN_TENSORS,
    {0},
};

const family qwen2_family = {
    DECODER_FAMILY,      .architecture = "qwen2",     .model_types = "qwen2",
    .rope_halves = true, .windows = WINDOWS_SWITCHED, .layer_tensors = layer_tensors,
};
