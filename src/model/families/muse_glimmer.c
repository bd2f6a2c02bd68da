/* Muse Glimmer's text model: gated attention, a norm after each sublayer as well as before, and RoPE only in
 * the layers that have a window. */
#include "model/families/decoder.h"

#include "model/builder.h"

enum {
    WINDOW_PERIOD = 4,
};

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 131072},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT, 2},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT, 128},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 2048},
    {"final_logit_softcapping", SHAPE_FIELD(logit_cap), KEY_REAL, 20},
    {"output_multiplier", SHAPE_FIELD(logit_multiplier), KEY_REAL, 0.19611613513818404},
    {"qk_scale_factor", SHAPE_FIELD(query_scale), KEY_REAL, 3.87},
    {0},
};

/* Unless the config lists them, the layers with full attention and those without RoPE are every fourth,
 * counted from the last. A GGUF cannot tell the two kinds apart, so they must be the same. */
static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    const json_t *bases = json_member(config, "layer_rope_theta");
    for (int layer = 0; layer < shape->layers; layer++) {
        bool is_fourth = (shape->layers - 1 - layer) % WINDOW_PERIOD == 0;
        int *window = &shape->layer_specs[layer].window;
        if (!json_member(config, "layer_types"))
            *window = is_fourth ? 0 : shape->window;
        float usual = is_fourth ? 0 : shape->rope.base;
        float base = bases ? (float)json_number_value(json_array_get(bases, (size_t)layer)) : usual;
        if (base != (*window ? shape->rope.base : 0))
            return fail(err,
                        "layer_rope_theta is only supported as rope_theta in the layers with a sliding "
                        "window and 0 in the others; layer %d differs",
                        layer);
    }
    return shape->logit_multiplier != 0 || fail(err, "output_multiplier must be positive");
}

static const tensor_rule layer_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    {"attn_q", "self_attn.q_proj", extent_width, extent_queries, RULE_INTERLEAVED},
    {"attn_k", "self_attn.k_proj", extent_width, extent_keys, RULE_INTERLEAVED},
    {"attn_v", "self_attn.v_proj", extent_width, extent_keys, 0},
    {"attn_gate", "self_attn.gate_proj", extent_width, extent_queries, 0},
    {"attn_output", "self_attn.o_proj", extent_queries, extent_width, 0},
    {"attn_q_norm", NULL, extent_head, NULL, RULE_QUERY_SCALE},
    {"attn_k_norm", NULL, extent_head, NULL, 0},
    {"post_attention_norm", "post_attention_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    {"ffn_norm", "pre_feedforward_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    DECODER_FFN_MATRICES,
    {"post_ffw_norm", "post_feedforward_layernorm", extent_width, NULL, RULE_PLUS_ONE},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    emit_attention_into(b, SEPARATE_OR_FUSED_QKV " attn_gate", "attn_output", SLOT_BRANCH);
    add_norm(b, "post_attention_norm", SLOT_BRANCH, SLOT_RESIDUAL);
    emit_norm(b, "ffn_norm");
    emit_dense_into(b, ACTIVATION_SILU, SLOT_BRANCH);
    add_norm(b, "post_ffw_norm", SLOT_BRANCH, SLOT_RESIDUAL);
}

const family muse_glimmer_family = {
    DECODER_BASICS,
    .architecture = "muse-glimmer",
    .model_types = "muse_glimmer muse_glimmer_text",
    .own_config = own_config,
    .activations = "silu swish",
    .activation_keys = "hidden_activation",
    .assumed = "post_norm_eps=1e-8 attention_bias=false",
    .finish_config = finish_config,
    .has_logit_multiplier = true,
    .normed_embedding = true,
    .added_norm_epsilon = 1e-8f,
    .gguf_only = true,
    .windows = WINDOWS_WITH_ROPE,
    .source_towers = "vision_tower vision_adapter vision_projection",
    .tensors = decoder_tensors,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};
