/* Latent attention: DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash, and with an indexer DeepSeek V3.2 and
 * GLM-5. */
#include <string.h>

#include "base/util.h"
#include "model/config.h"
#include "model/families/deepseek_chat.h"
#include "model/families/deepseek_moe.h"
#include "model/mixers/latent.h"

/* The arguments are transformers' defaults. finish_config() adds the rotated values to the head size. */
// clang-format off
#define LATENT_KEYS(length, queries, unrotated, values)                          \
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, length},          \
    {"", SHAPE_FIELD(kv_heads), KEY_INT, 1},                                     \
    {"q_lora_rank", SHAPE_FIELD(latent.query_rank), KEY_INT_OR_NULL, queries},   \
    {"kv_lora_rank", SHAPE_FIELD(latent.rank), KEY_INT, 512},                    \
    {"qk_nope_head_dim", SHAPE_FIELD(head_size), KEY_INT, unrotated},            \
    {"qk_rope_head_dim", SHAPE_FIELD(rope.dims), KEY_INT, 64},                   \
    {"v_head_dim", SHAPE_FIELD(latent.value_size), KEY_INT, values}

#define INDEXER_KEYS(heads)                                                 \
    {"index_n_heads", SHAPE_FIELD(latent.indexer_heads), KEY_INT, heads},   \
    {"index_head_dim", SHAPE_FIELD(latent.indexer_size), KEY_INT, 128},     \
    {"index_topk", SHAPE_FIELD(latent.top_k), KEY_INT, 2048}
// clang-format on

static const config_key v2_config[] = {
    LATENT_KEYS(2048, 1536, 128, 128),
    DEEPSEEK_EXPERT_KEYS(64, KEY_REQUIRED, 1407, 2, 1),
    {"", SHAPE_FIELD(routing.gating), KEY_INT, GATING_SOFTMAX},
    {"first_k_dense_replace", SHAPE_FIELD(routing.dense_layers), KEY_INT, 0},
    {"n_group", SHAPE_FIELD(routing.groups), KEY_INT, 0},
    {"topk_group", SHAPE_FIELD(routing.groups_used), KEY_INT, 0},
    {0},
};

static const config_key v3_config[] = {
    LATENT_KEYS(4096, 1536, 128, 128),
    DEEPSEEK_EXPERT_KEYS(256, 8, 2048, 1, 2.5),
    SIGMOID_ROUTER_KEYS(3, 8, 4),
    {0},
};

static const config_key glm_config[] = {
    LATENT_KEYS(202752, 768, 192, 256),
    DEEPSEEK_EXPERT_KEYS(64, 4, 1536, 1, 1.8),
    SIGMOID_ROUTER_KEYS(1, 1, 1),
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {0},
};

static const config_key v32_config[] = {
    LATENT_KEYS(163840, 1536, 128, 128),
    DEEPSEEK_EXPERT_KEYS(256, 8, 2048, 1, 2.5),
    SIGMOID_ROUTER_KEYS(3, 8, 4),
    INDEXER_KEYS(64),
    {0},
};

static const config_key glm5_config[] = {
    LATENT_KEYS(202752, 2048, 192, 256),
    DEEPSEEK_EXPERT_KEYS(256, 8, 2048, 1, 2.5),
    SIGMOID_ROUTER_KEYS(3, 1, 1),
    INDEXER_KEYS(32),
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {0},
};

static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    if (!shape_check_size("qk_nope_head_dim", shape->head_size, MODEL_MAX_HEAD_SIZE, err) ||
        !shape_check_size("qk_rope_head_dim", shape->rope.dims, MODEL_MAX_HEAD_SIZE, err))
        return false;
    shape->head_size += shape->rope.dims;
    const config_key keys[] = {{"mscale_all_dim", SHAPE_FIELD(latent.log_multiplier), KEY_REAL, 0}, {0}};
    if (shape->rope.scaling == ROPE_YARN && !config_read_keys(shape, config_rope_scaling(config), keys, err))
        return false;
    shape->latent.log_multiplier /= 10;
    return true;
}

static bool finish_v2_config(model_shape *shape, const json_t *config, error *err) {
    const char *method = json_member_string(config, "topk_method");
    if (!method || strcmp(method, "greedy") == 0)
        shape->routing.groups = 0;
    else if (strcmp(method, "group_limited_greedy") != 0)
        return fail(err, "topk_method is only supported as greedy or group_limited_greedy");
    return finish_config(shape, config, err);
}

/* transformers goes by mlp_layer_types here, and without it makes one layer dense. */
static bool finish_glm_config(model_shape *shape, const json_t *config, error *err) {
    shape->routing.dense_layers = 1;
    return deepseek_read_layer_types(shape, config, err) && finish_config(shape, config, err);
}

static bool finish_v32_config(model_shape *shape, const json_t *config, error *err) {
    return deepseek_read_layer_types(shape, config, err) && finish_config(shape, config, err);
}

/* A layer's entry in a list of "full" and "shared", or in a string of F and S. 0 if it is neither. */
static char indexer_type(const json_t *types, size_t layer) {
    if (json_is_string(types))
        return layer < json_string_length(types) ? json_string_value(types)[layer] : '\0';
    const char *type = json_string_value(json_array_get(types, layer));
    return !type ? '\0' : strcmp(type, "full") == 0 ? 'F' : strcmp(type, "shared") == 0 ? 'S' : '\0';
}

static bool finish_glm5_config(model_shape *shape, const json_t *config, error *err) {
    const json_t *types = json_member(config, "indexer_types");
    types = types ? types : json_member(config, "index_topk_pattern");
    const config_key keys[] = {
        {"index_topk_freq", 0, KEY_INT, 1}, {"index_skip_topk_offset", sizeof(int), KEY_INT, 2}, {0}};
    int period_and_offset[2];
    if (!config_read_keys(period_and_offset, config, keys, err))
        return false;
    for (int layer = 0; layer < shape->layers; layer++) {
        char type = types ? indexer_type(types, (size_t)layer) : '\0';
        if (types && type != 'F' && type != 'S')
            return fail(err, "indexer_types must give full or shared for layer %d", layer);
        shape->layer_specs[layer].shares_selection =
            types ? type == 'S'
                  : MAX(layer - period_and_offset[1] + 1, 0) % MAX(period_and_offset[0], 1) != 0;
    }
    return finish_v32_config(shape, config, err);
}

static const tensor_rule layer_tensors[] = {
    {"attn_norm", "input_layernorm", extent_width, NULL, 0},
    {"attn_q", "self_attn.q_proj", extent_width, extent_direct_queries, 0},
    {"attn_q_a", "self_attn.q_a_proj", extent_width, extent_query_rank, RULE_OPTIONAL_BIAS},
    {"attn_q_a_norm", "self_attn.q_a_layernorm", extent_query_rank, NULL, 0},
    {"attn_q_b", "self_attn.q_b_proj", extent_query_rank, extent_queries, 0},
    {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", extent_width, extent_latent_key, RULE_OPTIONAL_BIAS},
    {"attn_kv_a_norm", "self_attn.kv_a_layernorm", extent_latent, NULL, 0},
    {"attn_k_b", "self_attn.kv_b_proj", extent_unrotated, extent_latent, RULE_HEADS | RULE_TRANSPOSED},
    {"attn_v_b", "self_attn.kv_b_proj", extent_latent, extent_value_head, RULE_HEADS},
    {"attn_output", "self_attn.o_proj", extent_value_heads, extent_width, RULE_OPTIONAL_BIAS},
    {"indexer.attn_q_b", "self_attn.indexer.wq_b", extent_query_rank, extent_indexer_queries,
     RULE_IF_SELECTS},
    {"indexer.attn_k", "self_attn.indexer.wk", extent_width, extent_indexer_key, RULE_IF_SELECTS},
    {"indexer.k_norm", "self_attn.indexer.k_norm", extent_indexer_key, NULL, RULE_IF_SELECTS | RULE_BIAS},
    {"indexer.proj", "self_attn.indexer.weights_proj", extent_width, extent_indexer_heads, RULE_IF_SELECTS},
    {"ffn_norm", "post_attention_layernorm", extent_width, NULL, 0},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    emit_latent_attention(b);
    emit_norm(b, "ffn_norm");
    emit_ffn(b, ACTIVATION_SILU);
}

#define LATENT_FAMILY                                                                                        \
    DEEPSEEK_MOE_FAMILY, .mixer = &latent_mixer, .layer_tensors = layer_tensors, .emit_layer = emit_layer

const family deepseek_v3_family = {
    LATENT_FAMILY,
    .architecture = "deepseek2",
    .model_types = "deepseek_v3 kimi_k2 kimi_k25",
    .source_towers = "vision_tower mm_projector",
    .expert_config = v3_config,
    .assumed = "rope_interleave=true " SIGMOID_ROUTER,
    .finish_config = finish_config,
};

const family deepseek_v2_family = {
    LATENT_FAMILY,
    .architecture = "deepseek2",
    .model_types = "deepseek_v2",
    .expert_config = v2_config,
    .assumed = "scoring_func=softmax norm_topk_prob=false moe_layer_freq=1 mlp_bias=false",
    .finish_config = finish_v2_config,
};

const family glm4_moe_lite_family = {
    LATENT_FAMILY,
    .architecture = "deepseek2",
    .model_types = "glm4_moe_lite",
    .expert_config = glm_config,
    .assumed = "rope_interleave=true " SIGMOID_ROUTER,
    .finish_config = finish_glm_config,
};

const family deepseek_v32_family = {
    LATENT_FAMILY,
    .architecture = "deepseek32",
    .model_types = "deepseek_v32",
    .expert_config = v32_config,
    .assumed = "mlp_bias=false " SIGMOID_ROUTER,
    .finish_config = finish_v32_config,
    .has_indexer = true,
    .indexer_rope_halves = true,
    .chat_template = deepseek_v32_template,
};

const family glm_dsa_family = {
    LATENT_FAMILY,
    .architecture = "glm-dsa",
    .model_types = "glm_moe_dsa",
    .expert_config = glm5_config,
    .assumed = "mlp_bias=false rope_interleave=true indexer_rope_interleave=true " SIGMOID_ROUTER,
    .finish_config = finish_glm5_config,
    .has_indexer = true,
};
