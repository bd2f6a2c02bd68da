/* GPT-2: learned positions, layer norms, and matrices stored as Conv1D weights. */
#include "model/builder.h"

static const config_key config[] = {
    {"n_layer num_hidden_layers", SHAPE_FIELD(layers), KEY_INT, 12},
    {"n_embd hidden_size", SHAPE_FIELD(width), KEY_INT, 768},
    {"n_inner", SHAPE_FIELD(ffn_width), KEY_INT, 0},
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 50257},
    {"n_positions max_position_embeddings n_ctx", SHAPE_FIELD(context), KEY_INT, 1024},
    {"n_head num_attention_heads", SHAPE_FIELD(heads), KEY_INT, 12},
    {"layer_norm_epsilon", SHAPE_FIELD(epsilon), KEY_REAL, 1e-5},
    {"tie_word_embeddings", SHAPE_FIELD(tied), KEY_BOOL, true},
    {0},
};

static const tensor_rule tensors[] = {
    {"token_embd", "wte", extent_width, extent_vocabulary, 0},
    {"position_embd", "wpe", extent_width, extent_context, 0},
    {"output_norm", "ln_f", extent_width, NULL, RULE_BIAS},
    {"output", "lm_head", extent_width, extent_vocabulary, RULE_UNLESS_TIED},
    {0},
};

static const tensor_rule layer_tensors[] = {
    {"attn_norm", "ln_1", extent_width, NULL, RULE_BIAS},
    {"attn_qkv", "attn.c_attn", extent_width, extent_qkv, RULE_BIAS | RULE_TRANSPOSED},
    {"attn_output", "attn.c_proj", extent_queries, extent_width, RULE_BIAS | RULE_TRANSPOSED},
    {"ffn_norm", "ln_2", extent_width, NULL, RULE_BIAS},
    {"ffn_up", "mlp.c_fc", extent_width, extent_ffn, RULE_BIAS | RULE_TRANSPOSED},
    {"ffn_down", "mlp.c_proj", extent_ffn, extent_width, RULE_BIAS | RULE_TRANSPOSED},
    {0},
};

static void emit_layer(builder *b) {
    emit_norm(b, "attn_norm");
    emit_attention(b, "attn_qkv", "attn_output");
    emit_norm(b, "ffn_norm");
    emit_ffn(b, ACTIVATION_GELU_TANH);
}

const family gpt2_family = {
    .architecture = "gpt2",
    .model_types = "gpt2",
    .config = config,
    .activations = "gelu_new gelu_pytorch_tanh gelu_fast",
    .activation_keys = "activation_function",
    .assumed = "scale_attn_weights=true scale_attn_by_inverse_layer_idx=false add_cross_attention=false",
    .centered_norms = true,
    .source_root = "transformer.",
    .source_layers = "h.",
    .source_unused = ".attn.bias .attn.masked_bias",
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};
