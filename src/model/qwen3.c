/* Qwen3: each head of the queries and keys is normed. */
#include "model/decoder.h"

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, 0),
    DECODER_FFN_TENSORS,
    {"attn_q_norm", "self_attn.q_norm", EXTENT_HEAD, EXTENT_NONE, 0},
    {"attn_k_norm", "self_attn.k_norm", EXTENT_HEAD, EXTENT_NONE, 0},
    {0},
};

const family qwen3_family = {
    DECODER_FAMILY,      .architecture = "qwen3",     .model_types = "qwen3",
    .rope_halves = true, .windows = WINDOWS_SWITCHED, .layer_tensors = layer_tensors,
};
