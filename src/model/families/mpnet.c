/* MPNet: RoBERTa without token types, and with one relative position bias that all layers share. */
#include "model/families/bert.h"
#include "model/mixers/relative_bias.h"

static const config_key own_config[] = {
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 30527},
    {"", SHAPE_FIELD(token_types), KEY_INT, 1},
    {"", SHAPE_FIELD(skipped_positions), KEY_INT, 1}, /* whatever pad_token_id says */
    {0},
};

static tensor_axis extent_heads(extent_site at) {
    return axis_of(at.shape->heads);
}

static tensor_axis extent_buckets(extent_site at) {
    (void)at;
    return axis_of(RELATIVE_BUCKETS);
}

static const tensor_rule tensors[] = {
    {"token_embd", "embeddings.word_embeddings", extent_width, extent_vocabulary, 0},
    {"position_embd", "embeddings.position_embeddings", extent_width, extent_context, 0},
    {"token_embd_norm", "embeddings.LayerNorm", extent_width, NULL, RULE_BIAS},
    {"attn_rel_b", "encoder.relative_attention_bias", extent_heads, extent_buckets, 0},
    {0},
};

static const tensor_rule layer_tensors[] = {
    {"attn_q", "attention.attn.q", extent_width, extent_queries, RULE_BIAS},
    {"attn_k", "attention.attn.k", extent_width, extent_keys, RULE_BIAS},
    {"attn_v", "attention.attn.v", extent_width, extent_keys, RULE_BIAS},
    {"attn_output", "attention.attn.o", extent_queries, extent_width, RULE_BIAS},
    {"attn_output_norm", "attention.LayerNorm", extent_width, NULL, RULE_BIAS},
    BERT_FFN_TENSORS,
    {0},
};

static void emit_layer(builder *b) {
    emit_bert_layer(b);
    add_relative_bias(b, "attn_rel_b");
}

const family mpnet_family = {
    ROBERTA_FAMILY,
    .architecture = "mpnet",
    .model_types = "mpnet",
    .own_config = own_config,
    .assumed = "relative_attention_num_buckets=32",
    .source_root = "mpnet.",
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};
