/* A model's shape: its limits, and what follows from it. */
#include "base/util.h"
#include "model/family.h"
#include "model/mixers/indexer.h"
#include "model/ngrams.h"
#include "model/rope.h"
#include "model/streams.h"

bool shape_check_size(const char *what, int64_t value, int most, error *err) {
    if (value < 1 || value > most)
        return fail(err, "%s is %lld, but must be from 1 to %d", what, (long long)value, most);
    return true;
}

static void default_to(int *size, int fallback) {
    *size = *size ? *size : fallback;
}

static bool complete_routing(model_shape *s, error *err) {
    routing_shape *r = &s->routing;
    if (r->gating > GATING_SIGMOID && r->gating != GATING_SQRT_SOFTPLUS)
        return fail(err,
                    "the experts' gating function %d is not supported; softmax, sigmoid and sqrtsoftplus are",
                    r->gating);
    r->hashed_layers = MIN(r->hashed_layers, s->layers);
    if (!(r->scale >= 0 && r->scale <= 1e6f))
        return fail(err, "the routing weights' scale is %g, but must be from 0 to 1e6", r->scale);
    if (r->shared_experts && !shape_check_size("the number of shared experts", r->shared_experts,
                                               MODEL_MAX_WIDTH / s->expert_width, err))
        return false;
    if (r->groups <= 1) {
        r->groups = r->groups_used = 0;
        return true;
    }
    int size = s->experts / r->groups;
    if (size < 2 || s->experts % r->groups)
        return fail(err, "%d experts cannot form %d equal groups of two or more", s->experts, r->groups);
    return shape_check_size("the number of expert groups a token", r->groups_used, r->groups, err) &&
           shape_check_size("the number of experts a token", s->experts_used, r->groups_used * size, err);
}

static bool complete_experts(model_shape *s, error *err) {
    default_to(&s->expert_width, s->ffn_width);
    return shape_check_size("the number of experts", s->experts, EXPERTS_MAX, err) &&
           shape_check_size("the number of experts a token", s->experts_used,
                            MIN(s->experts, EXPERTS_MAX_USED), err) &&
           shape_check_size("an expert's size", s->expert_width, MODEL_MAX_WIDTH, err) &&
           complete_routing(s, err) &&
           (!s->shared_expert_width ||
            shape_check_size("the shared expert's size", s->shared_expert_width, MODEL_MAX_WIDTH, err));
}

/* What only some models have, and is 0 in the others. */
static bool check_extras(const model_shape *s, error *err) {
    if (s->mtp_layers > (s->family->mtp_tensors != NULL))
        return fail(err, "%d layers for multi-token prediction are not supported", s->mtp_layers);
    if (!(s->attention_scale >= 0 && s->logit_cap >= 0))
        return fail(err, "the attention's scale and the logits' cap cannot be negative");
    if (s->query_growth != 0 && !(s->query_growth > 0 && s->query_growth <= 1e3f && s->rope.original_context))
        return fail(err,
                    "the attention's temperature scale is %g, but must be from 0 to 1000, with an original "
                    "context above 0",
                    s->query_growth);
    return (!s->window || shape_check_size("the sliding window", s->window, MODEL_MAX_CONTEXT, err)) &&
           (!s->deepstack ||
            shape_check_size("the number of deepstack layers", s->deepstack, s->layers, err)) &&
           (!s->side_width || shape_check_size("the size of a layer's own input", s->side_width,
                                               MODEL_MAX_WIDTH / s->layers, err)) &&
           (!s->shared_kv_layer_count || shape_check_size("the number of layers that share a cache",
                                                          s->shared_kv_layer_count, s->layers, err));
}

static bool complete_multiplier(const char *what, float *value, error *err) {
    *value = *value == 0 ? 1 : *value;
    return (*value >= 1e-6f && *value <= 1e6f) ||
           fail(err, "%s is %g, but must be from 1e-6 to 1e6", what, *value);
}

static bool find_kv_source(model_shape *s, int index, error *err) {
    layer_spec *layer = &s->layer_specs[index];
    int first_shared = s->layers - s->shared_kv_layer_count;
    int source = index >= first_shared && index < s->layers ? first_shared - 1 : index;
    while (source >= 0 && s->layer_specs[source].window != layer->window)
        source--;
    layer->kv_source_layer = source;
    if (source < 0)
        return fail(err, "layer %d shares a cache, but no earlier layer of its kind has one", index);
    const layer_spec *owner = &s->layer_specs[source];
    return (owner->heads == layer->heads && owner->kv_heads == layer->kv_heads) ||
           fail(err, "layer %d shares the cache of layer %d, but has other numbers of heads", index, source);
}

static bool complete_layer(model_shape *s, int index, error *err) {
    const family *fam = s->family;
    layer_spec *layer = &s->layer_specs[index];
    bool is_local = layer->window && fam->windows == WINDOWS_PERIODIC;
    layer->mixer = layer->mixer ? layer->mixer : fam->mixer ? fam->mixer : &attention_mixer;
    default_to(&layer->heads, s->heads);
    default_to(&layer->kv_heads, s->kv_heads ? s->kv_heads : layer->heads);
    default_to(&layer->ffn_width, s->ffn_width);
    layer->head_size = is_local ? s->local_head_size : s->head_size;
    bool rotates = fam->uses_rope && (!fam->nope_period || (index + 1) % fam->nope_period);
    rotates = rotates && (layer->window || fam->windows != WINDOWS_WITH_ROPE);
    layer->rope = !rotates ? LAYER_ROPE_NONE : is_local ? LAYER_ROPE_LOCAL : LAYER_ROPE_MAIN;
    layer->has_experts = fam->expert_config && index >= s->routing.dense_layers;
    layer->has_ngrams = s->ngrams.hash.size && index == s->ngrams.layer;
    return shape_check_size("the FFN's size", layer->ffn_width, MODEL_MAX_WIDTH, err) &&
           layer->mixer->check(s, layer, err) && find_kv_source(s, index, err);
}

static bool complete_ropes(model_shape *s, error *err) {
    if (!s->family->uses_rope)
        return true;
    return rope_complete(&s->rope, s->head_size, err) &&
           (s->family->windows != WINDOWS_PERIODIC ||
            (shape_check_size("the head size", s->local_head_size, MODEL_MAX_HEAD_SIZE, err) &&
             rope_complete(&s->local_rope, s->local_head_size, err)));
}

bool shape_complete(model_shape *s, error *err) {
    const family *fam = s->family;
    if (!shape_check_size("the number of layers", s->layers, MODEL_MAX_LAYERS, err) ||
        !shape_check_size("the hidden size", s->width, MODEL_MAX_WIDTH, err) ||
        !shape_check_size("the number of heads", s->heads, MODEL_MAX_WIDTH, err) ||
        !shape_check_size("the vocabulary size", s->vocabulary, MODEL_MAX_VOCABULARY, err) ||
        !shape_check_size("the context length", s->context, MODEL_MAX_CONTEXT, err) ||
        (fam->encoder && !shape_check_size("the number of token types", s->token_types, UINT8_MAX, err)) ||
        !check_extras(s, err) || !complete_multiplier("the embedding's scale", &s->embedding_scale, err) ||
        !complete_multiplier("the residual's scale", &s->residual_scale, err) ||
        !complete_multiplier("the logits' scale", &s->logit_divisor, err) ||
        !complete_multiplier("the logits' scale", &s->logit_multiplier, err))
        return false;
    if (!(s->epsilon >= 0 && s->epsilon <= 1))
        return fail(err, "the norms' epsilon is %g, but must be from 0 to 1", s->epsilon);
    default_to(&s->ffn_width, 4 * s->width);
    default_to(&s->head_size, s->width / s->heads);
    default_to(&s->local_head_size, s->head_size);
    s->sees_images = fam->rope_sections[0] && !fam->has_streams;
    for (int index = 0; index <= s->layers; index++)
        if (!complete_layer(s, index, err))
            return false;
    /* A file describes its recurrent layers even if it has none. */
    return (!fam->recurrent_mixer || fam->recurrent_mixer->check(s, s->layer_specs, err)) &&
           complete_ropes(s, err) && (!fam->has_indexer || indexer_check(s, err)) &&
           (!fam->has_streams || (streams_check(s, err) && ngrams_check(s, err))) &&
           (!fam->expert_config || complete_experts(s, err));
}
