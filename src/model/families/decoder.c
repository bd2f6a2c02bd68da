#include "model/families/decoder.h"

#include "model/builder.h"

const config_key decoder_config[] = {
    {"num_hidden_layers", SHAPE_FIELD(layers), KEY_INT, KEY_REQUIRED},
    {"hidden_size", SHAPE_FIELD(width), KEY_INT, KEY_REQUIRED},
    {"intermediate_size", SHAPE_FIELD(ffn_width), KEY_INT, KEY_REQUIRED},
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, KEY_REQUIRED},
    {"max_position_embeddings max_sequence_length", SHAPE_FIELD(context), KEY_INT, 2048},
    {"num_attention_heads", SHAPE_FIELD(heads), KEY_INT, KEY_REQUIRED},
    {"num_key_value_heads", SHAPE_FIELD(kv_heads), KEY_INT, 0},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT, 0},
    {"rms_norm_eps", SHAPE_FIELD(epsilon), KEY_REAL, 1e-6},
    {"tie_word_embeddings", SHAPE_FIELD(tied), KEY_BOOL, false},
    {0},
};

const tensor_rule decoder_tensors[] = {
    {"token_embd", "embed_tokens", extent_width, extent_vocabulary, 0},
    {"output_norm", "norm", extent_width, NULL, 0},
    {"output", "lm_head", extent_width, extent_vocabulary, RULE_UNLESS_TIED},
    {0},
};

const tensor_rule decoder_tensors_plus_one[] = {
    {"token_embd", "embed_tokens", extent_width, extent_vocabulary, 0},
    {"output_norm", "norm", extent_width, NULL, RULE_PLUS_ONE},
    {"output", "lm_head", extent_width, extent_vocabulary, RULE_UNLESS_TIED},
    {0},
};

void emit_decoder_layer(builder *b) {
    emit_norm(b, "attn_norm");
    emit_attention(b, SEPARATE_OR_FUSED_QKV, "attn_output");
    emit_norm(b, "ffn_norm");
    emit_ffn(b, ACTIVATION_SILU);
}
