/* What the descendants of Llama have in common: RMS norms before rope attention and a gated FFN. */
#pragma once

#include "model/family.h"

extern const config_key decoder_config[];
extern const tensor_rule decoder_tensors[];
void emit_decoder_layer(builder *b);

/* The fields of `family` that they share. */
#define DECODER_FAMILY                                                                                       \
    .config = decoder_config, .activations = "silu swish", .uses_rope = true, .source_root = "model.",       \
    .source_layers = "layers.", .source_unused = "rotary_emb.inv_freq", .tensors = decoder_tensors,          \
    .emit_layer = emit_decoder_layer

/* The rows of a layer's table. `qkv` holds the flags of the three projections, and `turned` those that only
 * queries and keys add. */
// clang-format off
#define DECODER_ATTENTION_TENSORS(qkv, turned)                                            \
    {"attn_norm", "input_layernorm", EXTENT_WIDTH, EXTENT_NONE, 0},                       \
    {"attn_q", "self_attn.q_proj", EXTENT_WIDTH, EXTENT_QUERIES, (qkv) | (turned)},       \
    {"attn_k", "self_attn.k_proj", EXTENT_WIDTH, EXTENT_KEYS, (qkv) | (turned)},          \
    {"attn_v", "self_attn.v_proj", EXTENT_WIDTH, EXTENT_KEYS, qkv},                       \
    {"attn_output", "self_attn.o_proj", EXTENT_QUERIES, EXTENT_WIDTH, RULE_OPTIONAL_BIAS}

#define DECODER_FFN_TENSORS                                                               \
    {"ffn_norm", "post_attention_layernorm", EXTENT_WIDTH, EXTENT_NONE, 0},               \
    {"ffn_gate", "mlp.gate_proj", EXTENT_WIDTH, EXTENT_FFN, RULE_OPTIONAL_BIAS},          \
    {"ffn_up", "mlp.up_proj", EXTENT_WIDTH, EXTENT_FFN, RULE_OPTIONAL_BIAS},              \
    {"ffn_down", "mlp.down_proj", EXTENT_FFN, EXTENT_WIDTH, RULE_OPTIONAL_BIAS}

/* Instead of those; the arguments are the source's names. */
#define DECODER_EXPERT_TENSORS(block, gate, up, down)                                           \
    {"ffn_norm", "post_attention_layernorm", EXTENT_WIDTH, EXTENT_NONE, 0},                     \
    {"ffn_gate_inp", block ".gate", EXTENT_WIDTH, EXTENT_EXPERTS, 0},                           \
    {"ffn_gate_exps", block ".experts.#." gate, EXTENT_WIDTH, EXTENT_EXPERT_FFN, RULE_EXPERTS}, \
    {"ffn_up_exps", block ".experts.#." up, EXTENT_WIDTH, EXTENT_EXPERT_FFN, RULE_EXPERTS},     \
    {"ffn_down_exps", block ".experts.#." down, EXTENT_EXPERT_FFN, EXTENT_WIDTH, RULE_EXPERTS}
// clang-format on
