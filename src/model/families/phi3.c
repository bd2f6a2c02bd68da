/* Phi-3 and Phi-4: fused projections, and often LongRoPE. */
#include "model/families/decoder.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 4096},
    {"original_max_position_embeddings", SHAPE_FIELD(rope.original_context), KEY_INT, 4096},
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 1},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 0},
    {0},
};

static tensor_axis extent_two_ffns(extent_site at) {
    return axis_of(2 * at.layer->ffn_width);
}

static const tensor_rule layer_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, 0},
    {"attn_qkv", "self_attn.qkv_proj", extent_width, extent_qkv, 0},
    {"attn_output", "self_attn.o_proj", extent_queries, extent_width, 0},
    {"ffn_norm", "post_attention_layernorm", extent_width, NULL, 0},
    {"ffn_up", "mlp.gate_up_proj", extent_width, extent_two_ffns, 0},
    {"ffn_down", "mlp.down_proj", extent_ffn, extent_width, 0},
    {0},
};

const family phi3_family = {
    DECODER_FAMILY,
    .architecture = "phi3",
    .model_types = "phi3",
    .own_config = own_config,
    .rope_halves = true,
    .gguf_only = true,
    .windows = WINDOWS_EVERYWHERE,
    .layer_tensors = layer_tensors,
};
