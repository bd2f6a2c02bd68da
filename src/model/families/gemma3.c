/* Gemma 3's text model, and EmbeddingGemma, which is the same with attention in both directions. */
#include "model/families/gemma.h"

#include <math.h>

#include "model/config.h"

static const config_key own_config[] = {
    GEMMA_CONFIG,
    {"vocab_size", SHAPE_FIELD(vocabulary), KEY_INT, 262208},
    {"sliding_window", SHAPE_FIELD(window), KEY_INT_OR_NULL, 4096},
    {0},
};

bool gemma_check_config(const json_t *config, error *err) {
    const json_t *both_ways = json_member(config, "use_bidirectional_attention");
    const char *where = json_string_value(both_ways);
    if (json_is_true(both_ways) || (where && strcmp(where, "vision") != 0))
        return fail(err, "use_bidirectional_attention is not supported for text");
    return !json_member(config, "attn_logit_softcapping") ||
           fail(err, "attn_logit_softcapping is only supported as null");
}

static bool finish_config(model_shape *shape, const json_t *config, error *err) {
    static const config_key keys[] = {{"query_pre_attn_scalar", 0, KEY_REAL, 256}, {0}};
    float scalar;
    if (!(shape->family->bidirectional || gemma_check_config(config, err)) ||
        !config_read_keys(&scalar, config, keys, err))
        return false;
    if (scalar < 1e-6f)
        return fail(err, "query_pre_attn_scalar must be positive");
    shape->attention_scale = 1 / sqrtf(scalar);
    return true;
}

/* llama.cpp's files don't hold the scale. Only the 27B model has an unusual one, and is known by its depth.
 */
static void finish_metadata(model_shape *shape) {
    shape->side_width = shape->shared_kv_layer_count = 0; /* these keys are Gemma 4's */
    if (shape->attention_scale == 0 && shape->layers == 62 && shape->width)
        shape->attention_scale = sqrtf((float)shape->heads / (float)shape->width);
}

static const tensor_rule layer_tensors[] = {GEMMA_LAYER_TENSORS(RULE_PLUS_ONE, 0), {0}};

void emit_gemma_attention(builder *b, const char *projections) {
    emit_norm(b, "attn_norm");
    emit_attention_into(b, projections, "attn_output", SLOT_BRANCH);
    add_norm(b, "post_attention_norm", SLOT_BRANCH, SLOT_RESIDUAL);
}

void emit_gemma_ffn(builder *b) {
    emit_norm(b, "ffn_norm");
    emit_dense_into(b, ACTIVATION_GELU_TANH, SLOT_BRANCH);
}

static void emit_layer(builder *b) {
    emit_gemma_attention(b, SEPARATE_OR_FUSED_QKV);
    emit_gemma_ffn(b);
    add_norm(b, "post_ffw_norm", SLOT_BRANCH, SLOT_RESIDUAL);
}

const family gemma3_family = {
    GEMMA_FAMILY,
    .architecture = "gemma3",
    .model_types = "gemma3 gemma3_text",
    .own_config = own_config,
    .finish_config = finish_config,
    .finish_metadata = finish_metadata,
    .tensors = decoder_tensors_plus_one,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};

const family embedding_gemma_family = {
    GEMMA_FAMILY,
    .architecture = "gemma-embedding",
    .model_types = "gemma3_text",
    .model_switch = "use_bidirectional_attention",
    .own_config = own_config,
    .assumed = "attn_logit_softcapping=none",
    .finish_config = finish_config,
    .finish_metadata = finish_metadata,
    .bidirectional = true,
    .tensors = decoder_tensors_plus_one,
    .layer_tensors = layer_tensors,
    .emit_layer = emit_layer,
};
