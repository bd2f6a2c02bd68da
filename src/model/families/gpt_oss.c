/* gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped
 * SwiGLU. */
#include "model/builder.h"
#include "model/config.h"
#include "model/families/decoder.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 131072},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 8},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 64},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 128},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 150000},
    {0},
};

static const config_key expert_config[] = {
    {"num_local_experts num_experts", SHAPE_FIELD(experts), KEY_INT, 128},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 4},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {0},
};

/* The model was trained with YaRN's ramp unrounded, which llama.cpp's files don't say. */
static void start_metadata(model_shape *shape) {
    shape->rope.exact_ramp = true;
}

/* A config that says nothing of scaling gets the released model's. */
static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    (void)err;
    if (!config_rope_scaling(config))
        shape->rope = (rope_settings){.base = shape->rope.base,
                                      .scaling = ROPE_YARN,
                                      .factor = 32,
                                      .original_context = 4096,
                                      .exact_ramp = true};
    return true;
}

static tensor_axis extent_heads(extent_site at) {
    return axis_of(at.layer->heads);
}

enum {
    MATRICES = RULE_WHOLE_NAMES | RULE_EXPERTS | RULE_TRANSPOSED,
    GATE = RULE_WHOLE_NAMES | RULE_ALTERNATING | RULE_FIRST_HALF,
    UP = RULE_WHOLE_NAMES | RULE_ALTERNATING | RULE_SECOND_HALF,
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, 0),
    {"attn_sinks.weight", "self_attn.sinks", extent_heads, NULL, RULE_WHOLE_NAMES},
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, 0},
    {"ffn_gate_inp", "mlp.router", extent_width, extent_experts, RULE_BIAS},
    {"ffn_gate_exps.weight", "mlp.experts.gate_up_proj", extent_width, extent_expert_ffn, MATRICES | GATE},
    {"ffn_gate_exps.bias", "mlp.experts.gate_up_proj_bias", extent_expert_ffn, extent_experts, GATE},
    {"ffn_up_exps.weight", "mlp.experts.gate_up_proj", extent_width, extent_expert_ffn, MATRICES | UP},
    {"ffn_up_exps.bias", "mlp.experts.gate_up_proj_bias", extent_expert_ffn, extent_experts, UP},
    {"ffn_down_exps.weight", "mlp.experts.down_proj", extent_expert_ffn, extent_width, MATRICES},
    {"ffn_down_exps.bias", "mlp.experts.down_proj_bias", extent_width, extent_experts, RULE_WHOLE_NAMES},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    emit_attention(b, SEPARATE_OR_FUSED_QKV, "attn_output");
    emit_norm(b, "post_attention_norm");
    emit_ffn(b, ACTIVATION_CLAMPED_SWIGLU);
}

const family gpt_oss_family = {
    DECODER_BASICS,
    .architecture = "gpt-oss",
    .model_types = "gpt_oss",
    .own_config = own_config,
    .expert_config = expert_config,
    .activations = "silu swish",
    .assumed = "swiglu_limit=7 swiglu_alpha=1.702",
    .start_metadata = start_metadata,
    .finish_config = finish_config,
    .rope_halves = true,
    .windows = WINDOWS_ALTERNATING,
    .gguf_only = true,
    .tensors = decoder_tensors,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};
