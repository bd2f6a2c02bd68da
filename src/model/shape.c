/* A model's shape: its limits, and what follows from it. */
#include "model/family.h"

#include <string.h>

#include "base/util.h"
#include "model/rope.h"

layer_shape shape_of_layer(const model_shape *s, int layer) {
    bool windowed = s->windowed[layer],
         shared_kv = layer >= s->layers - s->shared_kv_layer_count && layer < s->layers;
    int kv_source_layer = shared_kv ? s->layers - s->shared_kv_layer_count - 1 : layer;
    while (kv_source_layer >= 0 && s->windowed[kv_source_layer] != windowed)
        kv_source_layer--;
    return (layer_shape){
        .kv_heads = windowed ? s->local.kv_heads : s->kv_heads,
        .head_size = windowed ? s->local.head_size : s->head_size,
        .ffn_width = shared_kv ? s->shared_kv_ffn_width : s->ffn_width,
        .window = windowed ? s->window : 0,
        .recurrent = s->recurrent[layer],
        .kv_source_layer = kv_source_layer,
    };
}

static bool check_range(const char *what, int64_t value, int most, error *err) {
    if (value < 1 || value > most)
        return fail(err, "%s is %lld, but must be from 1 to %d", what, (long long)value, most);
    return true;
}

static bool complete_experts(model_shape *s, error *err) {
    s->expert_width = s->expert_width ? s->expert_width : s->ffn_width;
    return check_range("the number of experts", s->experts, EXPERTS_MAX, err) &&
           check_range("the number of experts a token", s->experts_used, MIN(s->experts, EXPERTS_MAX_USED),
                       err) &&
           check_range("an expert's size", s->expert_width, MODEL_MAX_WIDTH, err);
}

static bool check_heads(const model_shape *s, int kv_heads, int head_size, error *err) {
    return check_range("the head size", head_size, MODEL_MAX_HEAD_SIZE, err) &&
           check_range("the size of all heads", (int64_t)s->heads * head_size, MODEL_MAX_WIDTH, err) &&
           (s->heads % kv_heads == 0 ||
            fail(err, "%d heads cannot share %d key-value heads evenly", s->heads, kv_heads));
}

static bool complete_attention(model_shape *s, error *err) {
    s->kv_heads = s->kv_heads ? s->kv_heads : s->heads;
    s->head_size = s->head_size ? s->head_size : s->width / s->heads;
    if (!check_heads(s, s->kv_heads, s->head_size, err) ||
        (s->family->uses_rope && !rope_complete(&s->rope, s->head_size, err)))
        return false;
    if (!s->window)
        memset(s->windowed, 0, sizeof s->windowed);
    attention_shape *local = &s->local;
    if (s->family->windows != WINDOWS_PERIODIC) {
        *local = (attention_shape){s->kv_heads, s->head_size, s->rope};
        return true;
    }
    local->kv_heads = local->kv_heads ? local->kv_heads : s->kv_heads;
    local->head_size = local->head_size ? local->head_size : s->head_size;
    return check_heads(s, local->kv_heads, local->head_size, err) &&
           rope_complete(&local->rope, local->head_size, err);
}

static bool check_delta(const delta_shape *d, error *err) {
    return check_range("the size of a linear-attention head", d->head_size, DELTA_MAX_HEAD_SIZE, err) &&
           check_range("the length of the convolution", d->taps, DELTA_MAX_TAPS, err) &&
           check_range("the number of linear value heads", d->value_heads, MODEL_MAX_WIDTH / d->head_size,
                       err) &&
           check_range("the number of linear key heads", d->key_heads, d->value_heads, err) &&
           (d->value_heads % d->key_heads == 0 ||
            fail(err, "%d linear value heads cannot share %d key heads evenly", d->value_heads,
                 d->key_heads));
}

/* What only some models have, and is 0 in the others. */
static bool check_extras(const model_shape *s, error *err) {
    if (s->mtp_layers > (s->family->mtp_tensors != NULL))
        return fail(err, "%d layers for multi-token prediction are not supported", s->mtp_layers);
    if (!(s->attention_scale >= 0 && s->logit_cap >= 0))
        return fail(err, "the attention's scale and the logits' cap cannot be negative");
    if ((s->deepstack && !check_range("the number of deepstack layers", s->deepstack, s->layers, err)) ||
        (s->side_width &&
         !check_range("the size of a layer's own input", s->side_width, MODEL_MAX_WIDTH / s->layers, err)) ||
        (s->shared_kv_layer_count &&
         !check_range("the number of layers that share a cache", s->shared_kv_layer_count, s->layers, err)))
        return false;
    for (int layer = s->layers - s->shared_kv_layer_count; layer < s->layers; layer++)
        if (shape_of_layer(s, layer).kv_source_layer < 0)
            return fail(err, "layer %d shares a cache, but no earlier layer of its kind has one", layer);
    return true;
}

bool shape_complete(model_shape *s, error *err) {
    const family *fam = s->family;
    if (!check_range("the number of layers", s->layers, MODEL_MAX_LAYERS, err) ||
        !check_range("the hidden size", s->width, MODEL_MAX_WIDTH, err) ||
        !check_range("the number of heads", s->heads, MODEL_MAX_WIDTH, err))
        return false;
    s->ffn_width = s->ffn_width ? s->ffn_width : 4 * s->width;
    s->shared_kv_ffn_width = s->shared_kv_ffn_width ? s->shared_kv_ffn_width : s->ffn_width;
    s->sees_images = fam->rope_sections[0] != 0;
    if (!check_range("the FFN's size", MAX(s->ffn_width, s->shared_kv_ffn_width), MODEL_MAX_WIDTH, err) ||
        !check_range("the vocabulary size", s->vocabulary, MODEL_MAX_VOCABULARY, err) ||
        !check_range("the context length", s->context, MODEL_MAX_CONTEXT, err) ||
        (s->window && !check_range("the sliding window", s->window, MODEL_MAX_CONTEXT, err)))
        return false;
    if (!(s->epsilon >= 0 && s->epsilon <= 1))
        return fail(err, "the norms' epsilon is %g, but must be from 0 to 1", s->epsilon);
    if (fam->encoder && !check_range("the number of token types", s->token_types, UINT8_MAX, err))
        return false;
    return complete_attention(s, err) && (!fam->expert_config || complete_experts(s, err)) &&
           (!fam->has_delta || check_delta(&s->delta, err)) && check_extras(s, err);
}
