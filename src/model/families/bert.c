/* BERT: an encoder with learned positions. With a classifier it is a cross-encoder. RoBERTa and XLM-RoBERTa
 * differ in where their positions begin, and a GGUF holds them as BERT. */
#include "model/families/bert.h"

const config_key bert_config[] = {
    {"num_hidden_layers", SHAPE_FIELD(layers), KEY_INT, 12},
    {"hidden_size", SHAPE_FIELD(width), KEY_INT, 768},
    {"intermediate_size", SHAPE_FIELD(ffn_width), KEY_INT, 3072},
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 30522},
    {"max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 512},
    {"num_attention_heads", SHAPE_FIELD(heads), KEY_INT, 12},
    {"layer_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-12},
    {"type_vocab_size", SHAPE_FIELD(token_types), KEY_INT, 2},
    {0},
};

static const config_key roberta_config[] = {
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 50265},
    {"pad_token_id", SHAPE_FIELD(skipped_positions), KEY_INT, 1},
    {0},
};

bool roberta_finish_config(model_shape *shape, const json_t *config, error *err) {
    (void)config;
    if (shape->skipped_positions >= shape->context)
        return fail(err,
                    "max_position_embeddings must be above pad_token_id, after which the positions begin");
    shape->context -= ++shape->skipped_positions;
    return true;
}

static const tensor_rule tensors[] = {
    {"token_embd", "embeddings.word_embeddings", extent_width, extent_vocabulary, 0},
    {"token_types", "embeddings.token_type_embeddings", extent_width, extent_token_types, 0},
    {"position_embd", "embeddings.position_embeddings", extent_width, extent_context, 0},
    {"token_embd_norm", "embeddings.LayerNorm", extent_width, NULL, RULE_BIAS},
    {0},
};

static const tensor_rule classifier_tensors[] = {
    {"cls", "pooler.dense", extent_width, extent_width, RULE_BIAS},
    {"cls.output", "classifier", extent_width, extent_one, RULE_BIAS},
    {0},
};

const tensor_rule roberta_classifier_tensors[] = {
    {"cls", "classifier.dense", extent_width, extent_width, RULE_BIAS},
    {"cls.output", "classifier.out_proj", extent_width, extent_one, RULE_BIAS},
    {0},
};

static const tensor_rule layer_tensors[] = {
    {"attn_q", "attention.self.query", extent_width, extent_queries, RULE_BIAS},
    {"attn_k", "attention.self.key", extent_width, extent_keys, RULE_BIAS},
    {"attn_v", "attention.self.value", extent_width, extent_keys, RULE_BIAS},
    {"attn_output", "attention.output.dense", extent_queries, extent_width, RULE_BIAS},
    {"attn_output_norm", "attention.output.LayerNorm", extent_width, NULL, RULE_BIAS},
    BERT_FFN_TENSORS,
    {0},
};

void emit_bert_layer(builder *b) {
    emit_attention(b, SEPARATE_OR_FUSED_QKV, "attn_output");
    emit_norm(b, "attn_output_norm");
    emit_ffn(b, ACTIVATION_GELU_ERF);
    emit_norm(b, "layer_output_norm");
}

const family bert_family = {
    BERT_FAMILY,
    .architecture = "bert",
    .model_types = "bert",
    .assumed = BERT_ASSUMED,
    .source_root = "bert.",
    .source_unused = BERT_UNUSED,
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .classifier_tensors = classifier_tensors,
    .emit_layer = emit_bert_layer,
};

const family roberta_family = {
    ROBERTA_FAMILY,
    .architecture = "bert",
    .model_types = "roberta xlm-roberta",
    .own_config = roberta_config,
    .assumed = BERT_ASSUMED,
    .source_root = "roberta.",
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_bert_layer,
};
