/* GLM-4.5 to 4.7: GQA with RoPE over half of each head, and DeepSeek V3's experts. */
#include "model/families/deepseek_moe.h"

#include "model/builder.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 131072},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 8},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 0.5},
    {0},
};

static const config_key expert_config[] = {
    DEEPSEEK_EXPERT_KEYS(128, 8, 1408, 1, 1),
    SIGMOID_ROUTER_KEYS(1, 1, 1),
    {0},
};

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, 0),
    DECODER_HEAD_NORMS(RULE_OPTIONAL),
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, 0},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    emit_attention(b, SEPARATE_OR_FUSED_QKV, "attn_output");
    emit_norm(b, "post_attention_norm");
    emit_ffn(b, ACTIVATION_SILU);
}

const family glm4_moe_family = {
    DEEPSEEK_MOE_FAMILY,      .architecture = "glm4moe",      .model_types = "glm4_moe",
    .own_config = own_config, .expert_config = expert_config, .assumed = SIGMOID_ROUTER,
    .rope_halves = true,      .layer_tensors = layer_tensors, .emit_layer = emit_layer,
};
