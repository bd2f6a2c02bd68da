/* What the descendants of Llama have in common: RMSNorm before attention with RoPE, and before a gated FFN.
 */
#pragma once

#include "model/family.h"

extern const config_key decoder_config[], mistral_config[];
extern const tensor_rule decoder_tensors[], llama_layer_tensors[];
/* The same where the source's norms multiply by 1 + weight. */
extern const tensor_rule decoder_tensors_plus_one[];
void emit_decoder_layer(builder *b);

/* The fields of `family` that they all share, those that most do, and those of both kinds of Qwen3-VL. */
#define DECODER_BASICS                                                                                       \
    .config = decoder_config, .uses_rope = true, .source_root = "model.", .source_layers = "layers.",        \
    .source_unused = "rotary_emb.inv_freq"
#define DECODER_FAMILY                                                                                       \
    DECODER_BASICS, .activations = "silu swish", .tensors = decoder_tensors, .emit_layer = emit_decoder_layer
#define QWEN3_VL_FAMILY                                                                                      \
    DECODER_FAMILY, .rope_halves = true, .rope_sections = {24, 20, 20}, .has_deepstack = true,               \
                    .gguf_only = true, .source_towers = "visual"

#define EXPERTS_IN_EVERY_LAYER "decoder_sparse_step=1 mlp_only_layers=none"

/* The rows of a layer's table. `qkv` holds the flags of the three projections, and `rotated` those that only
 * queries and keys add. */
// clang-format off
#define DECODER_ATTENTION_TENSORS(qkv, rotated)                                           \
    {"attn_norm", "input_layernorm", extent_width, NULL, 0},                              \
    {"attn_q", "self_attn.q_proj", extent_width, extent_queries, (qkv) | (rotated)},      \
    {"attn_k", "self_attn.k_proj", extent_width, extent_keys, (qkv) | (rotated)},         \
    {"attn_v", "self_attn.v_proj", extent_width, extent_keys, qkv},                       \
    {"attn_output", "self_attn.o_proj", extent_queries, extent_width, RULE_OPTIONAL_BIAS}

#define DECODER_HEAD_NORMS(flags)                                                    \
    {"attn_q_norm", "self_attn.q_norm", extent_head, NULL, flags},                   \
    {"attn_k_norm", "self_attn.k_norm", extent_head, NULL, (flags) | RULE_IF_CACHES}

#define DECODER_FFN_MATRICES                                                     \
    {"ffn_gate", "mlp.gate_proj", extent_width, extent_ffn, RULE_OPTIONAL_BIAS}, \
    {"ffn_up", "mlp.up_proj", extent_width, extent_ffn, RULE_OPTIONAL_BIAS},     \
    {"ffn_down", "mlp.down_proj", extent_ffn, extent_width, RULE_OPTIONAL_BIAS}

/* The arguments are the source's names. */
#define DECODER_EXPERT_MATRICES(router, experts, gate, up, down)                                            \
    {"ffn_gate_inp", router, extent_width, extent_experts, 0},                                              \
    {"ffn_gate_exps", experts ".#." gate, extent_width, extent_expert_ffn, RULE_EXPERTS | RULE_FIRST_HALF}, \
    {"ffn_up_exps", experts ".#." up, extent_width, extent_expert_ffn, RULE_EXPERTS | RULE_SECOND_HALF},    \
    {"ffn_down_exps", experts ".#." down, extent_expert_ffn, extent_width, RULE_EXPERTS}

#define DECODER_FFN_TENSORS                                          \
    {"ffn_norm", "post_attention_layernorm", extent_width, NULL, 0}, \
    DECODER_FFN_MATRICES

#define DECODER_EXPERT_TENSORS(block, gate, up, down)                        \
    {"ffn_norm", "post_attention_layernorm", extent_width, NULL, 0},         \
    DECODER_EXPERT_MATRICES(block ".gate", block ".experts", gate, up, down)
// clang-format on
