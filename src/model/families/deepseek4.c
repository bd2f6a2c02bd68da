/* DeepSeek V4: compressed attention and experts on mixed residual streams. The first layers route by token.
 */
#include <string.h>

#include "base/util.h"
#include "model/config.h"
#include "model/families/deepseek_chat.h"
#include "model/families/deepseek_moe.h"
#include "model/mixers/compressed.h"
#include "model/mixers/latent.h"
#include "model/streams.h"

static const config_key own_config[] = {
    DEEPSEEK_EXPERT_KEYS(256, 6, 2048, 1, 1.5),
    {"", SHAPE_FIELD(routing.gating), KEY_INT, GATING_SQRT_SOFTPLUS},
    {"", SHAPE_FIELD(shares_among_used), KEY_BOOL, true},
    {"num_hash_layers", SHAPE_FIELD(routing.hashed_layers), KEY_INT, 3},
    {"moe_intermediate_size", SHAPE_FIELD(ffn_width), KEY_INT, 2048},
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 1 << 20},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT, 1},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT, 512},
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 0.125},
    {"qk_rope_head_dim", SHAPE_FIELD(rope.dims), KEY_INT, 0},
    {"compress_rope_theta", SHAPE_FIELD(compressed.rope_base), KEY_REAL, 160000},
    {"q_lora_rank", SHAPE_FIELD(latent.query_rank), KEY_INT, 1024},
    {"o_groups", SHAPE_FIELD(compressed.groups), KEY_INT, 8},
    {"o_lora_rank", SHAPE_FIELD(compressed.output_rank), KEY_INT, 1024},
    {"index_n_heads", SHAPE_FIELD(latent.indexer_heads), KEY_INT, 64},
    {"index_head_dim", SHAPE_FIELD(latent.indexer_size), KEY_INT, 128},
    {"index_topk", SHAPE_FIELD(latent.top_k), KEY_INT, 512},
    {"hc_mult", SHAPE_FIELD(streams.count), KEY_INT, 4},
    {"hc_sinkhorn_iters", SHAPE_FIELD(streams.iterations), KEY_INT, 20},
    {"hc_eps", SHAPE_FIELD(streams.epsilon), KEY_REAL, 1e-6},
    {0},
};

/* The released configs list ratios, and transformers saves these names. */
static const struct layer_type {
    const char *name;
    int ratio;
} layer_types[] = {{"sliding_attention", 0},
                   {"compressed_sparse_attention", RATIO_SPARSE},
                   {"heavily_compressed_attention", RATIO_HEAVY}};

/* Negative if the config has no valid entry for the layer. */
static int ratio_of(const json_t *config, int layer) {
    const json_t *types = json_member(config, "layer_types"),
                 *ratios = json_member(config, "compress_ratios");
    if (!types && !ratios)
        return layer > 1 && layer % 2 ? RATIO_SPARSE : RATIO_HEAVY;
    const json_t *given = json_array_get(types ? types : ratios, (size_t)layer);
    for (const struct layer_type *type = layer_types; type < layer_types + COUNT_OF(layer_types); type++)
        if (types ? json_is_string(given) && strcmp(json_string_value(given), type->name) == 0
                  : json_is_integer(given) && json_integer_value(given) == type->ratio)
            return type->ratio;
    return -1;
}

static bool read_ratios(model_shape *shape, const json_t *config, error *err) {
    for (const struct layer_type *type = layer_types + 1; type < layer_types + COUNT_OF(layer_types);
         type++) {
        const json_t *rate = json_member(json_member(config, "compress_rates"), type->name);
        if (rate && json_number_value(rate) != type->ratio)
            return fail(err, "compress_rates is only supported with %d for %s", type->ratio, type->name);
    }
    for (int layer = 0; layer < shape->layers; layer++)
        if ((shape->layer_specs[layer].compress_ratio = ratio_of(config, layer)) < 0)
            return fail(
                err, "compress_ratios must give 0, %d or %d for layer %d, or layer_types one of their names",
                RATIO_SPARSE, RATIO_HEAVY, layer);
    return true;
}

/* transformers saves the settings of the two kinds of layer apart. */
static bool read_ropes(model_shape *shape, const json_t *config, error *err) {
    rope_settings *r = &shape->rope;
    const json_t *all = json_member(config, "rope_parameters");
    const json_t *plain = json_member(all, "main"), *scaled = json_member(all, "compress");
    if (json_member(config, "partial_rotary_factor"))
        r->dims = 0;
    if (plain && scaled) {
        rope_settings other = *r;
        if (!config_read_rope_settings(r, scaled, shape->context, err) ||
            !config_read_rope_settings(&other, plain, shape->context, err))
            return false;
        if (other.scaling != ROPE_PLAIN || other.dynamic_after || other.fraction != r->fraction)
            return fail(err, "the main rope is only supported as default, over the same values as the other");
        shape->compressed.rope_base = r->base;
        r->base = other.base;
    }
    r->dims = r->dims ? r->dims : (int)((float)MIN(shape->head_size, MODEL_MAX_WIDTH) * MIN(r->fraction, 1));
    bool keeps_lengths = r->attention_factor == 1 || (r->attention_factor == 0 && !scaled);
    return r->scaling <= ROPE_LINEAR || (r->scaling == ROPE_YARN && keeps_lengths) ||
           fail(err, "the rope is only supported as default, linear, or yarn with an attention_factor of 1");
}

static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    const config_key keys[] = {{"sliding_window", SHAPE_FIELD(window), KEY_INT, 128}, {0}};
    /* DSpark, another kind of drafter, takes the MTP layer's place in the checkpoint. */
    shape->skips_mtp = json_member_number(config, "dspark_block_size") > 0 ||
                       json_member_number(config, "num_nextn_predict_layers") > 1;
    return config_read_keys(shape, config, keys, err) && read_ratios(shape, config, err) &&
           read_ropes(shape, config, err) &&
           deepseek_count_layers(shape, config, "hash_moe", "moe", &shape->routing.hashed_layers, err);
}

static bool is_hashed(extent_site at) {
    return at.layer - at.shape->layer_specs < at.shape->routing.hashed_layers;
}

static tensor_axis extent_hashed_routes(extent_site at) {
    return axis_of(is_hashed(at) ? at.shape->experts_used : 0);
}

static tensor_axis extent_ranked_experts(extent_site at) {
    return axis_of(is_hashed(at) ? 0 : at.shape->experts);
}

/* Where a source has two names, the second is the one that transformers saves. */
// clang-format off
#define MIXING_TENSORS(name)                                                                \
    {name "_fn.weight", name "_fn", extent_all_streams, extent_mixing_gates, RULE_WHOLE_NAMES}, \
    {name "_base.weight", name "_base", extent_mixing_gates, NULL, RULE_WHOLE_NAMES},       \
    {name "_scale.weight", name "_scale", extent_mixing_scales, NULL, RULE_WHOLE_NAMES}

#define HEAD_MIXING_TENSORS(name, flags)                                                                     \
    {name "_fn.weight", "hc_head_fn hc_head.hc_fn", extent_all_streams, extent_streams,                      \
     RULE_WHOLE_NAMES | (flags)},                                                                            \
    {name "_base.weight", "hc_head_base hc_head.hc_base", extent_streams, NULL, RULE_WHOLE_NAMES | (flags)}, \
    {name "_scale.weight", "hc_head_scale hc_head.hc_scale", extent_one, NULL, RULE_WHOLE_NAMES | (flags)}

#define COMPRESSOR_TENSORS(name, source, width, entry)                           \
    {name "_kv", source ".wkv", extent_width, width, 0},                         \
    {name "_gate", source ".wgate", extent_width, width, 0},                     \
    {name "_ape.weight", source ".ape", width, extent_ratio, RULE_WHOLE_NAMES},  \
    {name "_norm", source ".norm", entry, NULL, 0}
// clang-format on

static const tensor_rule tensors[] = {
    {"token_embd", "embed embed_tokens", extent_width, extent_vocabulary, 0},
    HEAD_MIXING_TENSORS("output_hc", 0),
    {"output_norm", "norm", extent_width, NULL, 0},
    {"output", "head lm_head", extent_width, extent_vocabulary, RULE_UNLESS_TIED},
    {0},
};

static const tensor_rule layer_tensors[] = {
    MIXING_TENSORS("hc_attn"),
    {"attn_norm", "attn_norm", extent_width, NULL, 0},
    {"attn_q_a", "attn.wq_a", extent_width, extent_query_rank, 0},
    {"attn_q_a_norm", "attn.q_norm", extent_query_rank, NULL, 0},
    {"attn_q_b", "attn.wq_b", extent_query_rank, extent_queries, 0},
    {"attn_kv", "attn.wkv", extent_width, extent_head, 0},
    {"attn_kv_a_norm", "attn.kv_norm attn.norm", extent_head, NULL, 0},
    {"attn_sinks.weight", "attn.attn_sink", extent_heads, NULL, RULE_WHOLE_NAMES},
    COMPRESSOR_TENSORS("attn_compressor", "attn.compressor", extent_compressor, extent_entry),
    COMPRESSOR_TENSORS("indexer_compressor", "attn.indexer.compressor", extent_indexer_compressor,
                       extent_indexer_entry),
    {"indexer.attn_q_b", "attn.indexer.wq_b", extent_query_rank, extent_selecting_queries, 0},
    {"indexer.proj", "attn.indexer.weights_proj", extent_width, extent_selecting_heads, 0},
    {"attn_output_a", "attn.wo_a", extent_group, extent_group_output, RULE_GROUPS},
    {"attn_output_b", "attn.wo_b", extent_group_outputs, extent_width, 0},
    MIXING_TENSORS("hc_ffn"),
    {"ffn_norm", "ffn_norm", extent_width, NULL, 0},
    DECODER_EXPERT_MATRICES("ffn.gate", "ffn.experts", "w1", "w3", "w2"),
    {"ffn_gate_tid2eid.weight", "ffn.gate.tid2eid", extent_hashed_routes, extent_vocabulary,
     RULE_WHOLE_NAMES | RULE_EXPERT_IDS},
    {"exp_probs_b.bias", "ffn.gate.bias", extent_ranked_experts, NULL, RULE_WHOLE_NAMES},
    {"ffn_gate_shexp", "ffn.shared_experts.w1", extent_width, extent_expert_ffn, 0},
    {"ffn_up_shexp", "ffn.shared_experts.w3", extent_width, extent_expert_ffn, 0},
    {"ffn_down_shexp", "ffn.shared_experts.w2", extent_expert_ffn, extent_width, 0},
    {0},
};

static const tensor_rule mtp_tensors[] = {
    {"nextn.enorm", "enorm", extent_width, NULL, 0},
    {"nextn.hnorm", "hnorm", extent_width, NULL, 0},
    {"nextn.eh_proj", "e_proj h_proj", extent_two_widths, extent_width, RULE_SIDE_BY_SIDE},
    HEAD_MIXING_TENSORS("nextn.hc_head", RULE_IN_METADATA),
    {"nextn.shared_head_norm", "norm", extent_width, NULL, 0},
    {0},
};

static void emit_layer(builder *b) {
    emit_mix_streams(b, "hc_attn", "attn_norm");
    emit_compressed_attention(b);
    emit_write_streams(b);
    emit_mix_streams(b, "hc_ffn", "ffn_norm");
    emit_ffn_into(b, ACTIVATION_CLAMPED_SILU, SLOT_BRANCH);
    emit_write_streams(b);
}

const family deepseek_v4_family = {
    DECODER_BASICS,
    .architecture = "deepseek4",
    .model_types = "deepseek_v4",
    .expert_config = own_config,
    .activations = "silu swish",
    .assumed = "scoring_func=sqrtsoftplus topk_method=noaux_tc norm_topk_prob=true n_shared_experts=1 "
               "swiglu_limit=10 compress_rate_csa=4 compress_rate_hca=128 mlp_bias=false vision_n_layers=0",
    .finish_config = finish_config,
    .start_metadata = deepseek_start_metadata,
    .has_routing_shape = true,
    .has_streams = true,
    .mixes_streams = true,
    .has_indexer = true,
    .mixer = &compressed_mixer,
    .gguf_only = true,
    .source_mtp = "mtp.",
    .source_mtp_layer = "0.",
    .chat_template = deepseek_v4_template,
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .mtp_tensors = mtp_tensors,
    .emit_layer = emit_layer,
};
