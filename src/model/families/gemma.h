/* What Gemma 3 and 4 have in common: windows in most layers, and a norm after each sublayer as well as
 * before. */
#pragma once

#include "model/builder.h"
#include "model/families/decoder.h"

/* Refuses the settings that neither family implements. */
bool gemma_check_config(const json_t *config, error *err);
void emit_gemma_attention(builder *b, const char *projections);
void emit_gemma_ffn(builder *b);

#define GEMMA_FAMILY                                                                                         \
    DECODER_BASICS,                                                                                          \
        .activations = "gelu_pytorch_tanh", .activation_keys = "hidden_activation", .rope_halves = true,     \
        .scaled_embedding = true, .gguf_only = true, .windows = WINDOWS_PERIODIC,                            \
        .source_towers =                                                                                     \
            "vision_tower multi_modal_projector audio_tower embed_vision embed_audio vision_embedder"

/* The released configs leave out what equals transformers' default. */
// clang-format off
#define GEMMA_CONFIG                                                      \
    {"num_attention_heads", SHAPE_FIELD(heads), KEY_INT, 8},              \
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT, 4},           \
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT, 256},                   \
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 131072},   \
    {"tie_word_embeddings", SHAPE_FIELD(tied), KEY_BOOL, true},           \
    {"final_logit_softcapping", SHAPE_FIELD(logit_cap), KEY_REAL, 0},     \
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 1e6},                          \
    {"rope_local_base_freq", SHAPE_FIELD(local_rope.base), KEY_REAL, 1e4}

/* The arguments are flags: of the norms, and of the values' matrix. */
#define GEMMA_LAYER_TENSORS(norms, values)                                                \
    {"attn_norm", "input_layernorm", extent_width, NULL, norms},                          \
    {"attn_q", "self_attn.q_proj", extent_width, extent_queries, 0},                      \
    {"attn_k", "self_attn.k_proj", extent_width, extent_keys, RULE_IF_CACHES},            \
    {"attn_v", "self_attn.v_proj", extent_width, extent_keys, RULE_IF_CACHES | (values)}, \
    {"attn_output", "self_attn.o_proj", extent_queries, extent_width, 0},                 \
    DECODER_HEAD_NORMS(norms),                                                            \
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, norms},       \
    {"ffn_norm", "pre_feedforward_layernorm", extent_width, NULL, norms},                 \
    DECODER_FFN_MATRICES,                                                                 \
    {"post_ffw_norm", "post_feedforward_layernorm", extent_width, NULL, norms}
// clang-format on
