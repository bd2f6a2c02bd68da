/* Gemma 4's text model. The small ones have per-layer embeddings, and share KV caches between layers;
 * one has experts beside each FFN. */
#include "model/families/gemma.h"

#include <stdlib.h>

#include "base/util.h"
#include "model/config.h"

// clang-format off
#define GEMMA4_CONFIG                                                         \
    GEMMA_CONFIG,                                                             \
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 262144},                 \
    {"num_kv_shared_layers", SHAPE_FIELD(shared_kv_layer_count), KEY_INT, 0}, \
    {"", SHAPE_FIELD(attention_scale), KEY_REAL, 1}
// clang-format on

static const config_key own_config[] = {
    GEMMA4_CONFIG,
    {"sliding_window", SHAPE_FIELD(window), KEY_INT, 512},
    {"hidden_size_per_layer_input", SHAPE_FIELD(side_width), KEY_INT_OR_NULL, 256},
    {0},
};

static const config_key unified_config[] = {
    GEMMA4_CONFIG,
    {"sliding_window", SHAPE_FIELD(window), KEY_INT, 1024},
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 262144},
    {0},
};

static const config_key expert_config[] = {
    {"num_experts", SHAPE_FIELD(experts), KEY_INT, KEY_REQUIRED},
    {"top_k_experts", SHAPE_FIELD(experts_used), KEY_INT, KEY_REQUIRED},
    {"moe_intermediate_size expert_intermediate_size", SHAPE_FIELD(expert_width), KEY_INT, KEY_REQUIRED},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {0},
};

/* Newer configs list each layer's exceptions, by its number. */
static bool read_listed_sizes(model_shape *s, json_t *list, error *err) {
    const config_key keys[] = {
        {"head_dim", SHAPE_FIELD(head_size), KEY_INT, s->head_size},
        {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT, s->kv_heads},
        {0},
    };
    const char *number;
    const json_t *own, *first = NULL;
    json_object_foreach (list, number, own) {
        long layer = strtol(number, NULL, 10);
        first = first ? first : own;
        if (layer < 0 || layer >= s->layers || s->layer_specs[layer].window || !json_equal(own, first))
            return fail(
                err, "per_layer_config is only supported with the same sizes for all full_attention layers");
    }
    size_t known = !!json_object_get(first, keys[0].names) + !!json_object_get(first, keys[1].names);
    if (json_object_size(first) > known)
        return fail(err, "per_layer_config is only supported with head_dim and num_key_value_heads");
    return config_read_keys(s, first, keys, err);
}

/* The plain keys for the heads describe the layers with a window, and these the others. */
static bool read_global_sizes(model_shape *s, const json_t *config, bool keys_are_values, error *err) {
    const config_key keys[] = {
        {"global_head_dim", SHAPE_FIELD(head_size), KEY_INT, 512},
        {keys_are_values ? "num_global_key_value_heads" : "", SHAPE_FIELD(kv_heads), KEY_INT, s->kv_heads},
        {0},
    };
    s->local_head_size = s->head_size;
    json_t *list = json_member(config, "per_layer_config");
    return list ? read_listed_sizes(s, list, err) : config_read_keys(s, config, keys, err);
}

static bool finish_config(model_shape *s, const json_t *config, error *err) {
    bool keys_are_values;
    if (!config_read_keys(&keys_are_values, config,
                          (config_key[]){{"attention_k_eq_v", 0, KEY_BOOL, false}, {0}}, err))
        return false;
    s->layer_specs[s->layers - 1].window = 0; /* as transformers has it, whatever the config says */
    for (int index = 0; index < s->layers; index++) {
        layer_spec *layer = &s->layer_specs[index];
        layer->kv_heads = layer->window ? s->kv_heads : 0;
        layer->keys_are_values = keys_are_values && !layer->window;
        if (index >= s->layers - s->shared_kv_layer_count &&
            json_is_true(json_member(config, "use_double_wide_mlp")))
            layer->ffn_width = 2 * MIN(s->ffn_width, MODEL_MAX_WIDTH);
    }
    if (!json_member(config, "rope_parameters")) {
        s->rope.scaling = ROPE_PROPORTIONAL;
        s->rope.fraction = 0.25f;
        s->rope.original_context = s->context;
    }
    return gemma_check_config(config, err) && read_global_sizes(s, config, keys_are_values, err);
}

/* A GGUF has no key for either. */
static void finish_metadata(model_shape *s) {
    s->attention_scale = 1;
    for (int index = 0; index < s->layers; index++)
        s->layer_specs[index].keys_are_values = !s->layer_specs[index].window;
}

/* These three are 0 in a model without per-layer embeddings, which leaves their tensors out. */
static tensor_axis extent_side(extent_site at) {
    return axis_of(at.shape->side_width);
}

static tensor_axis extent_all_sides(extent_site at) {
    return axis_of(at.shape->layers * at.shape->side_width);
}

static tensor_axis extent_width_if_side(extent_site at) {
    return axis_of(at.shape->side_width ? at.shape->width : 0);
}

static const tensor_rule tensors[] = {
    {"token_embd", "embed_tokens", extent_width, extent_vocabulary, 0},
    {"per_layer_token_embd", "embed_tokens_per_layer", extent_all_sides, extent_vocabulary, 0},
    {"per_layer_model_proj", "per_layer_model_projection", extent_width, extent_all_sides, 0},
    {"per_layer_proj_norm", "per_layer_projection_norm", extent_side, NULL, 0},
    {"output_norm", "norm", extent_width, NULL, 0},
    {"output", "lm_head", extent_width, extent_vocabulary, RULE_UNLESS_TIED},
    {0},
};

// clang-format off
#define LAYER_TENSORS                                                                 \
    GEMMA_LAYER_TENSORS(0, RULE_UNLESS_KEYS_ARE_VALUES),                              \
    {"inp_gate", "per_layer_input_gate", extent_width, extent_side, 0},               \
    {"proj", "per_layer_projection", extent_side, extent_width, 0},                   \
    {"post_norm", "post_per_layer_input_norm", extent_width_if_side, NULL, 0},        \
    {"layer_output_scale.weight", "layer_scalar", extent_one, NULL, RULE_WHOLE_NAMES}
// clang-format on

static const tensor_rule dense_tensors[] = {LAYER_TENSORS, {0}};

static const tensor_rule expert_tensors[] = {
    LAYER_TENSORS,
    {"post_ffw_norm_1", "post_feedforward_layernorm_1", extent_width, NULL, 0},
    {"pre_ffw_norm_2", "pre_feedforward_layernorm_2", extent_width, NULL, 0},
    {"post_ffw_norm_2", "post_feedforward_layernorm_2", extent_width, NULL, 0},
    DECODER_EXPERT_MATRICES("router.proj", "experts", "gate_proj", "up_proj", "down_proj"),
    {"ffn_gate_inp.scale", "router.scale", extent_width, NULL, RULE_WHOLE_NAMES},
    {"ffn_down_exps.scale", "router.per_expert_scale", extent_experts, NULL, RULE_WHOLE_NAMES},
    {0},
};

static void emit_layer(builder *b) {
    bool has_experts = builder_layer(b)->has_experts;
    emit_gemma_attention(b, layer_has(b, "attn_v") ? SEPARATE_OR_FUSED_QKV : "attn_q attn_qkv attn_k attn_k");
    emit_gemma_ffn(b);
    if (has_experts) {
        set_norm(b, "post_ffw_norm_1", SLOT_BRANCH, SLOT_MIXED);
        emit_norm(b, "pre_ffw_norm_2");
        emit_experts_into(b, ACTIVATION_GELU_TANH, SLOT_BRANCH);
        add_norm(b, "post_ffw_norm_2", SLOT_BRANCH, SLOT_MIXED);
    }
    add_norm(b, "post_ffw_norm", has_experts ? SLOT_MIXED : SLOT_BRANCH, SLOT_RESIDUAL);
    if (layer_has(b, "inp_gate")) {
        emit_side_input(b, "inp_gate", ACTIVATION_GELU_TANH, "proj");
        add_norm(b, "post_norm", SLOT_BRANCH, SLOT_RESIDUAL);
    }
    emit_scale(b, "layer_output_scale");
}

#define GEMMA4_FAMILY                                                                                        \
    GEMMA_FAMILY, .architecture = "gemma4", .reads_layer_configs = true, .finish_config = finish_config,     \
                  .finish_metadata = finish_metadata, .normed_values = true, .needs_bos = true,              \
                  .tensors = tensors, .emit_layer = emit_layer

const family gemma4_family = {
    GEMMA4_FAMILY,
    .model_types = "gemma4 gemma4_text",
    .own_config = own_config,
    .layer_tensors = dense_tensors,
};

const family gemma4_moe_family = {
    GEMMA4_FAMILY,
    .model_types = "gemma4 gemma4_text",
    .model_switch = "enable_moe_block",
    .own_config = own_config,
    .expert_config = expert_config,
    .layer_tensors = expert_tensors,
};

const family gemma4_unified_family = {
    GEMMA4_FAMILY,
    .model_types = "gemma4_unified gemma4_unified_text",
    .own_config = unified_config,
    .layer_tensors = dense_tensors,
};
