/* MiniMax M2: a sigmoid router, and one norm over all of a row's queries, and one over its keys. */
#include "model/config.h"
#include "model/families/deepseek_moe.h"

static const config_key own_config[] = {
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 196608},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 8},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT_OR_NULL, 128},
    {"", SHAPE_FIELD(rope.base), KEY_REAL, 5e6},
    {"", SHAPE_FIELD(rope.fraction), KEY_REAL, 1},
    {"rotary_dim", SHAPE_FIELD(rope.dims), KEY_INT, 0},
    {0},
};

static const config_key expert_config[] = {
    {"num_local_experts num_experts", SHAPE_FIELD(experts), KEY_INT, 256},
    {"num_experts_per_tok", SHAPE_FIELD(experts_used), KEY_INT, 8},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {"", SHAPE_FIELD(routing.gating), KEY_INT, GATING_SIGMOID},
    {0},
};

/* rotary_dim is the older way to say what partial_rotary_factor says, and gives way to it. */
static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    (void)err;
    if (json_member(config, "partial_rotary_factor") ||
        json_member(config_rope_scaling(config), "partial_rotary_factor"))
        shape->rope.dims = 0;
    return true;
}

static const tensor_rule layer_tensors[] = {
    DECODER_ATTENTION_TENSORS(0, 0),
    {"attn_q_norm", "self_attn.q_norm", extent_queries, NULL, 0},
    {"attn_k_norm", "self_attn.k_norm", extent_keys, NULL, 0},
    DECODER_EXPERT_TENSORS("block_sparse_moe", "w1", "w3", "w2"),
    {"exp_probs_b.bias", "block_sparse_moe.e_score_correction_bias", extent_selection_bias, NULL,
     RULE_WHOLE_NAMES},
    {0},
};

const family minimax_m2_family = {
    DECODER_FAMILY,
    .architecture = "minimax-m2",
    .model_types = "minimax_m2",
    .own_config = own_config,
    .expert_config = expert_config,
    .assumed = "scoring_func=sigmoid use_qk_norm=true qk_norm_type=per_layer use_routing_bias=true "
               "shared_intermediate_size=0",
    .finish_config = finish_config,
    .rope_halves = true,
    .has_routing_shape = true,
    .norms_span_heads = true,
    .gguf_only = true,
    .layer_tensors = layer_tensors,
};
