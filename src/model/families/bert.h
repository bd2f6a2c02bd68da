/* What BERT, RoBERTa and MPNet have in common. */
#pragma once

#include "model/builder.h"

extern const config_key bert_config[];
extern const tensor_rule roberta_classifier_tensors[];
/* A family's keys put the padding token's id in `skipped_positions`. The first position has the row after it.
 */
bool roberta_finish_config(model_shape *shape, const json_t *config, error *err);
void emit_bert_layer(builder *b);

#define BERT_ASSUMED "is_decoder=false add_cross_attention=false position_embedding_type=absolute"
#define BERT_UNUSED ".position_ids pooler.dense.weight pooler.dense.bias"
#define BERT_FAMILY                                                                                          \
    .config = bert_config, .activations = "gelu", .centered_norms = true, .encoder = true,                   \
    .bidirectional = true, .source_layers = "encoder.layer."
#define ROBERTA_FAMILY                                                                                       \
    BERT_FAMILY, .finish_config = roberta_finish_config, .classifier_tensors = roberta_classifier_tensors,   \
                 .source_unused = BERT_UNUSED                                                                \
                 " lm_head.bias lm_head.dense.weight lm_head.dense.bias lm_head.decoder.weight "             \
                 "lm_head.decoder.bias lm_head.layer_norm.weight lm_head.layer_norm.bias"

// clang-format off
#define BERT_FFN_TENSORS \
    {"ffn_up", "intermediate.dense", extent_width, extent_ffn, RULE_BIAS}, \
    {"ffn_down", "output.dense", extent_ffn, extent_width, RULE_BIAS}, \
    {"layer_output_norm", "output.LayerNorm", extent_width, NULL, RULE_BIAS}
// clang-format on
