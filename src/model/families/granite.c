/* Granite: Llama with four multipliers, dense or with experts. Granite 4's checkpoints have one model_type
 * for both, and their own names for the FFN. Those without Mamba layers give the same GGUFs as Granite 3. */
#include "model/families/decoder.h"

#include "model/words.h"

// clang-format off
#define MULTIPLIERS                                                       \
    {"embedding_multiplier", SHAPE_FIELD(embedding_scale), KEY_REAL, 1},  \
    {"attention_multiplier", SHAPE_FIELD(attention_scale), KEY_REAL, 1},  \
    {"residual_multiplier", SHAPE_FIELD(residual_scale), KEY_REAL, 1},    \
    {"logits_scaling", SHAPE_FIELD(logit_divisor), KEY_REAL, 1}

/* Granite 4's dense FFN and its shared expert are one module. `ending` is that of the GGUF's names. */
#define SHARED_MLP(ending, size)                                                         \
    {"ffn_gate" ending, "shared_mlp.input_linear", extent_width, size, RULE_FIRST_HALF}, \
    {"ffn_up" ending, "shared_mlp.input_linear", extent_width, size, RULE_SECOND_HALF},  \
    {"ffn_down" ending, "shared_mlp.output_linear", size, extent_width, 0}
// clang-format on

static const config_key own_config[] = {MULTIPLIERS, {0}};

static const config_key granite4_config[] = {
    MULTIPLIERS,
    {"shared_intermediate_size", SHAPE_FIELD(ffn_width), KEY_INT, 1024},
    {"num_local_experts", SHAPE_FIELD(experts), KEY_INT, KEY_REQUIRED},
    {0},
};

static const config_key granite4_moe_config[] = {
    MULTIPLIERS,
    {"shared_intermediate_size", SHAPE_FIELD(shared_expert_width), KEY_INT, 1024},
    {0},
};

static const config_key expert_config[] = {
    {"num_local_experts", SHAPE_FIELD(experts), KEY_INT, 8},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 2},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {0},
};

/* In a shape, as in a GGUF, 0 would stand for the usual value. */
static bool check_multipliers(model_shape *shape, const json_t *config, error *err) {
    (void)shape;
    for (const config_key *key = own_config; key->names; key++) {
        const json_t *value = json_member(config, key->names);
        if (value && (float)json_number_value(value) == 0)
            return fail(err, "%s must be positive", key->names);
    }
    return true;
}

/* Without layer_types, transformers makes every layer a Mamba layer. */
static bool check_granite4(model_shape *shape, const json_t *config, error *err) {
    for (int layer = 0; layer < shape->layers; layer++) {
        const char *type =
            json_string_value(json_array_get(json_member(config, "layer_types"), (size_t)layer));
        if (!type || !has_word("attention full_attention", type))
            return fail(err,
                        "layer_types does not give attention for layer %d, and Mamba layers are not "
                        "supported; choose a Granite 4 model without -h- in its name",
                        layer);
    }
    const char *positions = json_member_string(config, "position_embedding_type");
    if (!positions || strcmp(positions, "rope") != 0)
        return fail(err, "position_embedding_type is only supported as rope");
    return check_multipliers(shape, config, err);
}

static tensor_axis extent_shared_expert(extent_site at) {
    return axis_of(at.shape->shared_expert_width);
}

static const tensor_rule attention_tensors[] = {
    DECODER_ATTENTION_TENSORS(RULE_OPTIONAL_BIAS, RULE_INTERLEAVED),
    {"ffn_norm", "post_attention_layernorm", extent_width, NULL, 0},
    {0},
};

static const tensor_rule dense_tensors[] = {DECODER_FFN_MATRICES, {0}};
static const tensor_rule granite4_tensors[] = {SHARED_MLP("", extent_ffn), {0}};

static const tensor_rule expert_tensors[] = {
    {"ffn_gate_inp", "block_sparse_moe.router.layer", extent_width, extent_experts, 0},
    {"ffn_gate_exps", "block_sparse_moe.input_linear", extent_width, extent_expert_ffn,
     RULE_EXPERTS | RULE_FIRST_HALF},
    {"ffn_up_exps", "block_sparse_moe.input_linear", extent_width, extent_expert_ffn,
     RULE_EXPERTS | RULE_SECOND_HALF},
    {"ffn_down_exps", "block_sparse_moe.output_linear", extent_expert_ffn, extent_width, RULE_EXPERTS},
    SHARED_MLP("_shexp", extent_shared_expert),
    {0},
};

#define GRANITE_FAMILY                                                                                       \
    DECODER_FAMILY, .has_multipliers = true, .gguf_only = true, .attention_tensors = attention_tensors

const family granite_family = {
    GRANITE_FAMILY,           .architecture = "granite",          .model_types = "granite",
    .own_config = own_config, .finish_config = check_multipliers, .layer_tensors = dense_tensors,
};

const family granite_moe_family = {
    GRANITE_FAMILY,
    .architecture = "granitemoe",
    .model_types = "granitemoe",
    .own_config = own_config,
    .expert_config = expert_config,
    .finish_config = check_multipliers,
    .layer_tensors = expert_tensors,
};

const family granite4_family = {
    GRANITE_FAMILY,
    .architecture = "granite",
    .model_types = "granitemoehybrid",
    .own_config = granite4_config,
    .finish_config = check_granite4,
    .layer_tensors = granite4_tensors,
};

const family granite4_moe_family = {
    GRANITE_FAMILY,
    .architecture = "granitemoe",
    .model_types = "granitemoehybrid",
    .model_switch = "num_local_experts",
    .own_config = granite4_moe_config,
    .expert_config = expert_config,
    .finish_config = check_granite4,
    .layer_tensors = expert_tensors,
};
