/* Qwen4, dense and with experts: Qwen3.5's layers on gated residual streams, with sparse attention, and with
 * n-gram embeddings in one layer. */
#include <limits.h>
#include <string.h>

#include "model/config.h"
#include "model/families/qwen3_5.h"
#include "model/mixers/indexer.h"
#include "model/ngrams.h"
#include "model/streams.h"

static const config_key own_config[] = {
    HYBRID_CONFIG,
    {"partial_rotary_factor", SHAPE_FIELD(rope.fraction), KEY_REAL, 1},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT_OR_NULL, 2},
    {"hc_count", SHAPE_FIELD(streams.count), KEY_INT, 4},
    {"hc_lowrank", SHAPE_FIELD(streams.rank), KEY_INT, 320},
    {"indexer_head_dim", SHAPE_FIELD(latent.indexer_size), KEY_INT, 256},
    {"indexer_budget", SHAPE_FIELD(latent.top_k), KEY_INT, 2048},
    {"indexer_compress_ratio", SHAPE_FIELD(latent.pool), KEY_INT, 4},
    {0},
};

/* As in transformers, the first of several end tokens is the one that n-grams do not cross. */
static bool read_ngrams(model_shape *shape, const json_t *config, error *err) {
    const json_t *layers = json_member(config, "ple_layer_ids"), *end = json_member(config, "eos_token_id");
    if (!layers || (json_is_array(layers) && !json_array_size(layers)))
        return true;
    json_int_t layer = json_integer_value(json_array_get(layers, 0));
    if (json_array_size(layers) != 1 || layer < 1 || layer > shape->layers)
        return fail(err, "ple_layer_ids is only supported as a list of one layer, from 1 to %d",
                    shape->layers);
    end = json_is_array(end) ? json_array_get(end, 0) : end;
    if (!json_is_integer(end) || json_integer_value(end) < 0 || json_integer_value(end) > INT_MAX)
        return fail(err, "eos_token_id must name a token, since n-grams end at it");
    ngram_shape *n = &shape->ngrams;
    *n = (ngram_shape){.layer = (int)layer - 1, .hash.boundary = (int)json_integer_value(end)};
    const config_key keys[] = {
        {"ngram_size", offsetof(ngram_shape, hash.size), KEY_INT, 3},
        {"heads_per_ngram", offsetof(ngram_shape, hash.heads_each), KEY_INT, 8},
        {"ple_conv_kernel_size", offsetof(ngram_shape, taps), KEY_INT, 4},
        {"ple_embed_dim", offsetof(ngram_shape, head_size), KEY_INT, shape->width},
        {0},
    };
    if (!config_read_keys(n, config, keys, err))
        return false;
    int64_t heads = (int64_t)(n->hash.size - 1) * n->hash.heads_each;
    if (heads < 1 || n->head_size % heads)
        return fail(err, "ple_embed_dim must be a multiple of (ngram_size - 1) * heads_per_ngram");
    n->head_size = (int)(n->head_size / heads);
    return true;
}

/* We run one MTP layer, with attention. */
static bool has_other_mtp(const json_t *config) {
    const json_t *types = json_member(config, "mtp_layer_types");
    types = types ? types : json_member(json_member(config, "mtp"), "layer_types");
    const char *first = json_string_value(json_array_get(types, 0));
    return json_member_number(config, "num_mtp_layers") > 1 ||
           json_member_number(config, "mtp_num_hidden_layers") > 1 ||
           (first && strcmp(first, delta_mixer.layer_type) == 0);
}

static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    bool is_mixture = shape->family->expert_config != NULL;
    const config_key keys[] = {
        {"indexer_n_heads", SHAPE_FIELD(latent.indexer_heads), KEY_INT, is_mixture ? 4 : 16}, {0}};
    shape->skips_mtp = has_other_mtp(config);
    return hybrid_finish_config(shape, config, err) && config_read_keys(shape, config, keys, err) &&
           (!is_mixture || read_ngrams(shape, config, err));
}

/* llama.cpp has no key for the gate, and always takes the sigmoid. */
static void start_metadata(model_shape *shape) {
    shape->recurrent.sigmoid_gate = true;
}

/* One matrix of the source gives the indexer's queries and then its key. */
static tensor_axis part_of_indexer(extent_site at, int first, int size) {
    size_t all = (size_t)extent_indexer_queries(at).size + (size_t)extent_indexer_key(at).size;
    return (tensor_axis){size, {.span = all, .ways = 1, .parts = {{(size_t)first, (size_t)size}}}};
}

static tensor_axis extent_query_part(extent_site at) {
    return part_of_indexer(at, 0, extent_indexer_queries(at).size);
}

static tensor_axis extent_key_part(extent_site at) {
    return part_of_indexer(at, extent_indexer_queries(at).size, extent_indexer_key(at).size);
}

// clang-format off
#define READ_GATE_TENSORS(name, source)                                                       \
    {name "_norm", source ".hc_norm", extent_all_streams, NULL, RULE_PLUS_ONE},               \
    {name "_up", source ".input_mix_weight_up", extent_stream_rank, extent_all_streams, 0},   \
    {name "_down", source ".input_mix_weight_down", extent_all_streams, extent_stream_rank, 0}
#define GATE_TENSORS(name, source)   \
    READ_GATE_TENSORS(name, source), \
    {name "_inject", source ".block_inject_weight", extent_all_streams, extent_streams, 0}
// clang-format on

static const tensor_rule tensors[] = {
    {"token_embd", "embed_tokens", extent_width, extent_vocabulary, 0},
    READ_GATE_TENSORS("output_hc", "hyper_connection_mixer"),
    {"output", "lm_head", extent_width, extent_vocabulary, RULE_UNLESS_TIED},
    {0},
};

static const tensor_rule attention_tensors[] = {
    GATED_ATTENTION_TENSORS,
    {"indexer.q_proj", "self_attn.indexer.index_qk_proj", extent_width, extent_query_part, 0},
    {"indexer.k_proj", "self_attn.indexer.index_qk_proj", extent_width, extent_key_part, 0},
    {"indexer.q_norm", "self_attn.indexer.q_layernorm", extent_indexer_key, NULL, RULE_PLUS_ONE},
    {"indexer.k_norm", "self_attn.indexer.k_layernorm", extent_indexer_key, NULL, RULE_PLUS_ONE},
    {0},
};

static const tensor_rule recurrent_tensors[] = {DELTA_INPUT_TENSORS, DELTA_RULE_TENSORS, {0}};
static const tensor_rule dense_tensors[] = {DECODER_FFN_MATRICES, {0}};
static const tensor_rule expert_tensors[] = {HYBRID_EXPERT_TENSORS, {0}};

static const tensor_rule layer_tensors[] = {
    {NGRAM_TABLE, "ple.ple_embedding.ngram_embedding", extent_ngram_head, extent_ngram_rows,
     RULE_UNNUMBERED | RULE_SHARDED},
    {NGRAM_TABLE ".scale", "ple.ple_embedding.ngram_embedding.weight_scale", extent_ngram_scale, NULL,
     RULE_UNNUMBERED | RULE_WHOLE_NAMES | RULE_OPTIONAL},
    {"ple_key", "ple.key_proj", extent_ngram_heads, extent_ngram_streams, 0},
    {"ple_value", "ple.value_proj", extent_ngram_heads, extent_width, 0},
    {"ple_norm_key", "ple.norm_key", extent_ngram_streams, NULL, RULE_PLUS_ONE},
    {"ple_norm_query", "ple.norm_query", extent_ngram_streams, NULL, RULE_PLUS_ONE},
    {"ple_norm_conv", "ple.norm_conv", extent_ngram_streams, NULL, RULE_PLUS_ONE},
    {"ple_conv1d", "ple.conv1d", extent_ngram_taps, extent_ngram_streams, 0},
    GATE_TENSORS("hc_attn", "attn_hyper_connection"),
    GATE_TENSORS("hc_ffn", "mlp_hyper_connection"),
    {0},
};

static const tensor_rule mtp_tensors[] = {
    {"nextn.enorm", "pre_fc_norm_embedding", extent_width, NULL, RULE_PLUS_ONE},
    {"nextn.hnorm", "pre_fc_norm_hidden", extent_all_streams, NULL, RULE_PLUS_ONE},
    {"nextn.eh_proj", "fc_embedding fc_hidden", extent_two_widths, extent_width, RULE_SIDE_BY_SIDE},
    READ_GATE_TENSORS("nextn.hc_head", "hyper_connection_mixer"),
    {0},
};

static void emit_layer(builder *b) {
    if (builder_layer(b)->has_ngrams)
        emit_ngrams(b);
    emit_read_streams(b, "hc_attn");
    if (builder_layer(b)->mixer == &delta_mixer)
        emit_delta(b, DELTA_INPUTS, "ssm_out", SLOT_BRANCH);
    else
        emit_attention_into(b, SEPARATE_OR_FUSED_QKV, "attn_output", SLOT_BRANCH);
    emit_write_streams(b);
    emit_read_streams(b, "hc_ffn");
    emit_ffn_into(b, ACTIVATION_SILU, SLOT_BRANCH);
    emit_write_streams(b);
}

#define QWEN4_FAMILY                                                                                         \
    DECODER_BASICS, .architecture = "qwen4exp", .own_config = own_config, .activations = "silu swish",       \
                    .assumed = "indexer_kv_heads=1 attention_bias=false", .finish_config = finish_config,    \
                    .start_metadata = start_metadata, .rope_halves = true, .rope_sections = {11, 11, 10},    \
                    .has_streams = true, .has_indexer = true, .mtp_tensors = mtp_tensors,                    \
                    .recurrent_mixer = &delta_mixer, .gated_attention = true, .gguf_only = true,             \
                    .source_towers = "visual", .source_mtp = "mtp.", .tensors = tensors,                     \
                    .layer_tensors = layer_tensors, .attention_tensors = attention_tensors,                  \
                    .recurrent_tensors = recurrent_tensors, .emit_layer = emit_layer

const family qwen4_family = {
    QWEN4_FAMILY,
    .model_types = "qwen4 qwen4_text",
    .dense_tensors = dense_tensors,
};

const family qwen4_moe_family = {
    QWEN4_FAMILY,
    .model_types = "qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text",
    .expert_config = qwen3_next_experts,
    .expert_tensors = expert_tensors,
};
