/* Nomic-BERT: an encoder with RoPE and a gated FFN. A config may use Nomic's keys or those of transformers.
 */
#include "model/builder.h"

static const config_key config[] = {
    {"num_hidden_layers n_layer", SHAPE_FIELD(layers), KEY_INT, 12},
    {"hidden_size n_embd", SHAPE_FIELD(width), KEY_INT, 768},
    {"intermediate_size n_inner", SHAPE_FIELD(ffn_width), KEY_INT, 0},
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 30528},
    {"max_trained_positions max_position_embeddings", SHAPE_FIELD(context), KEY_INT, 2048},
    {"num_attention_heads n_head", SHAPE_FIELD(heads), KEY_INT, 12},
    {"head_dim", SHAPE_FIELD(head_size), KEY_INT, 0},
    {"layer_norm_eps layer_norm_epsilon", SHAPE_FIELD(epsilon), KEY_REAL, 1e-12},
    {"type_vocab_size", SHAPE_FIELD(token_types), KEY_INT, 2},
    {"rotary_emb_base", SHAPE_FIELD(rope.base), KEY_REAL, 1000},
    {0},
};

/* In Nomic's own code, this key turns on dynamic NTK scaling past the trained length. */
static bool finish_config(model_shape *shape, const json_t *whole, error *err) {
    (void)err;
    if (json_member(whole, "rotary_scaling_factor"))
        shape->rope.dynamic_after = shape->context;
    return true;
}

static const tensor_rule tensors[] = {
    {"token_embd", "embeddings.word_embeddings", extent_width, extent_vocabulary, 0},
    {"token_types", "embeddings.token_type_embeddings", extent_width, extent_token_types, 0},
    {"token_embd_norm", "emb_ln", extent_width, NULL, RULE_BIAS},
    {0},
};

static const tensor_rule layer_tensors[] = {
    {"attn_qkv", "attn.Wqkv", extent_width, extent_qkv, 0},
    {"attn_output", "attn.out_proj", extent_queries, extent_width, 0},
    {"attn_output_norm", "norm1", extent_width, NULL, RULE_BIAS},
    {"ffn_up", "mlp.fc11", extent_width, extent_ffn, 0},
    {"ffn_gate", "mlp.fc12", extent_width, extent_ffn, 0},
    {"ffn_down", "mlp.fc2", extent_ffn, extent_width, 0},
    {"layer_output_norm", "norm2", extent_width, NULL, RULE_BIAS},
    {0},
};

static void emit_layer(builder *b) {
    emit_attention(b, "attn_qkv", "attn_output");
    emit_norm(b, "attn_output_norm");
    emit_ffn(b, ACTIVATION_SILU);
    emit_norm(b, "layer_output_norm");
}

const family nomic_bert_family = {
    .architecture = "nomic-bert",
    .model_types = "nomic_bert",
    .config = config,
    .activations = "silu swiglu",
    .activation_keys = "hidden_act activation_function",
    .assumed =
        "causal=false prenorm=false parallel_block=false use_rms_norm=false rotary_emb_interleaved=false "
        "rotary_emb_fraction=1 rotary_emb_scale_base=none",
    .finish_config = finish_config,
    .centered_norms = true,
    .uses_rope = true,
    .rope_halves = true,
    .bidirectional = true,
    .encoder = true,
    .source_root = "nomic_bert.",
    .source_layers = "encoder.layers.",
    .source_unused = "pooler.dense.weight pooler.dense.bias",
    .tensors = tensors,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};
