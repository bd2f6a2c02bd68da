/* Gemma 4's text model. The small ones give each layer an input of its own, and share caches between layers;
 * one has experts beside each FFN. */
#include "model/families/gemma.h"

#include <stdlib.h>

#include "base/util.h"
#include "model/config.h"

static const config_key own_config[] = {
    GEMMA_CONFIG,
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 262144},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT, 512},
    {"attention_k_eq_v", SHAPE_FIELD(keys_are_values), KEY_BOOL, false},
    {"num_kv_shared_layers", SHAPE_FIELD(shared_kv_layer_count), KEY_INT, 0},
    {"hidden_size_per_layer_input", SHAPE_FIELD(side_width), KEY_INT_OR_NULL, 256},
    {"", SHAPE_FIELD(attention_scale), KEY_REAL, 1},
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
        if (layer < 0 || layer >= MIN(s->layers, MODEL_MAX_LAYERS) || s->windowed[layer] ||
            !json_equal(own, first))
            return fail(
                err, "per_layer_config is only supported with the same sizes for all full_attention layers");
    }
    return config_read_keys(s, first, keys, err);
}

/* The plain keys for the heads are the windowed layers'. */
static bool read_global_sizes(model_shape *s, const json_t *config, error *err) {
    const config_key keys[] = {
        {"global_head_dim", SHAPE_FIELD(head_size), KEY_INT, 512},
        {s->keys_are_values ? "num_global_key_value_heads" : "", SHAPE_FIELD(kv_heads), KEY_INT, s->kv_heads},
        {0},
    };
    s->local.head_size = s->head_size;
    s->local.kv_heads = s->kv_heads;
    json_t *list = json_member(config, "per_layer_config");
    return list ? read_listed_sizes(s, list, err) : config_read_keys(s, config, keys, err);
}

static bool finish_config(model_shape *s, const json_t *config, error *err) {
    if (s->layers >= 1 && s->layers <= MODEL_MAX_LAYERS)
        s->windowed[s->layers - 1] = false; /* as transformers has it, whatever the config says */
    if (json_is_true(json_member(config, "use_double_wide_mlp")))
        s->shared_kv_ffn_width = 2 * MIN(s->ffn_width, MODEL_MAX_WIDTH);
    const char *type = json_member_string(config, "model_type");
    if (type && strstr(type, "unified"))
        s->side_width = 0;
    if (!json_member(config, "rope_parameters")) {
        s->rope.scaling = ROPE_PROPORTIONAL;
        s->rope.fraction = 0.25f;
        s->rope.original_context = s->context;
    }
    return gemma_check_config(config, err) && read_global_sizes(s, config, err);
}

/* A GGUF has no key for either. */
static void finish_metadata(model_shape *s) {
    s->attention_scale = 1;
    s->keys_are_values = true;
}

static const tensor_rule tensors[] = {
    {"token_embd", "embed_tokens", EXTENT_WIDTH, EXTENT_VOCABULARY, 0},
    {"per_layer_token_embd", "embed_tokens_per_layer", EXTENT_ALL_SIDES, EXTENT_VOCABULARY, RULE_IF_SIDE},
    {"per_layer_model_proj", "per_layer_model_projection", EXTENT_WIDTH, EXTENT_ALL_SIDES, RULE_IF_SIDE},
    {"per_layer_proj_norm", "per_layer_projection_norm", EXTENT_SIDE, EXTENT_NONE, RULE_IF_SIDE},
    {"output_norm", "norm", EXTENT_WIDTH, EXTENT_NONE, 0},
    {"output", "lm_head", EXTENT_WIDTH, EXTENT_VOCABULARY, RULE_UNLESS_TIED},
    {0},
};

// clang-format off
#define LAYER_TENSORS                                                                       \
    GEMMA_LAYER_TENSORS(0, RULE_UNLESS_KEYS_ARE_VALUES),                                    \
    {"inp_gate", "per_layer_input_gate", EXTENT_WIDTH, EXTENT_SIDE, RULE_IF_SIDE},          \
    {"proj", "per_layer_projection", EXTENT_SIDE, EXTENT_WIDTH, RULE_IF_SIDE},              \
    {"post_norm", "post_per_layer_input_norm", EXTENT_WIDTH, EXTENT_NONE, RULE_IF_SIDE},    \
    {"layer_output_scale.weight", "layer_scalar", EXTENT_ONE, EXTENT_NONE, RULE_WHOLE_NAMES}
// clang-format on

static const tensor_rule dense_tensors[] = {LAYER_TENSORS, {0}};

static const tensor_rule expert_tensors[] = {
    LAYER_TENSORS,
    {"post_ffw_norm_1", "post_feedforward_layernorm_1", EXTENT_WIDTH, EXTENT_NONE, 0},
    {"pre_ffw_norm_2", "pre_feedforward_layernorm_2", EXTENT_WIDTH, EXTENT_NONE, 0},
    {"post_ffw_norm_2", "post_feedforward_layernorm_2", EXTENT_WIDTH, EXTENT_NONE, 0},
    DECODER_EXPERT_MATRICES("router.proj", "experts", "gate_proj", "up_proj", "down_proj"),
    {"ffn_gate_inp.scale", "router.scale", EXTENT_WIDTH, EXTENT_NONE, RULE_WHOLE_NAMES},
    {"ffn_down_exps.scale", "router.per_expert_scale", EXTENT_EXPERTS, EXTENT_NONE, RULE_WHOLE_NAMES},
    {0},
};

static void emit_layer(builder *b) {
    bool has_experts = layer_has(b, "ffn_gate_inp");
    emit_gemma_attention(b, layer_has(b, "attn_v") ? "attn_q attn_k attn_v" : "attn_q attn_k attn_k");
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
    GEMMA_FAMILY,                                                                                            \
        .architecture = "gemma4", .model_types = "gemma4 gemma4_text gemma4_unified gemma4_unified_text",    \
        .own_config = own_config, .finish_config = finish_config, .finish_metadata = finish_metadata,        \
        .normed_values = true, .needs_bos = true, .tensors = tensors, .emit_layer = emit_layer

const family gemma4_family = {GEMMA4_FAMILY, .layer_tensors = dense_tensors};

const family gemma4_moe_family = {
    GEMMA4_FAMILY,
    .model_switch = "enable_moe_block",
    .expert_config = expert_config,
    .layer_tensors = expert_tensors,
};
