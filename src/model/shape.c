/* A model's shape: its limits, and its form in GGUF metadata. */
#include "model/family.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/rope.h"

#define KEY_TOKEN_TYPES "tokenizer.ggml.token_type_count"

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

bool shape_complete(model_shape *s, error *err) {
    if (!check_range("the number of layers", s->layers, MODEL_MAX_LAYERS, err) ||
        !check_range("the hidden size", s->width, MODEL_MAX_WIDTH, err) ||
        !check_range("the number of heads", s->heads, MODEL_MAX_WIDTH, err))
        return false;
    s->ffn_width = s->ffn_width ? s->ffn_width : 4 * s->width;
    s->kv_heads = s->kv_heads ? s->kv_heads : s->heads;
    s->head_size = s->head_size ? s->head_size : s->width / s->heads;
    if (!check_range("the FFN's size", s->ffn_width, MODEL_MAX_WIDTH, err) ||
        !check_range("the head size", s->head_size, MODEL_MAX_HEAD_SIZE, err) ||
        !check_range("the size of all heads", (int64_t)s->heads * s->head_size, MODEL_MAX_WIDTH, err) ||
        !check_range("the vocabulary size", s->vocabulary, MODEL_MAX_VOCABULARY, err) ||
        !check_range("the context length", s->context, MODEL_MAX_CONTEXT, err))
        return false;
    if (s->heads % s->kv_heads)
        return fail(err, "%d heads cannot share %d key-value heads evenly", s->heads, s->kv_heads);
    if (!(s->epsilon >= 0 && s->epsilon <= 1))
        return fail(err, "the norms' epsilon is %g, but must be from 0 to 1", s->epsilon);
    if (s->family->encoder && !check_range("the number of token types", s->token_types, UINT8_MAX, err))
        return false;
    return (!s->family->expert_config || complete_experts(s, err)) &&
           (!s->family->uses_rope || rope_complete(&s->rope, s->head_size, err));
}

typedef enum key_use {
    ALWAYS,
    WITH_RMS_NORM,
    WITH_LAYER_NORM,
    WITH_ROPE,
    WITH_SCALING,
    WITH_YARN,
    WITH_WINDOW,
    WITH_EXPERTS,
} key_use;

/* A key under the architecture's name. */
typedef struct shape_key {
    const char *name;
    size_t offset;
    meta_type type;
    key_use use;
    bool required;
} shape_key;

static const shape_key keys[] = {
    {"block_count", SHAPE_FIELD(layers), META_U32, ALWAYS, true},
    {"context_length", SHAPE_FIELD(context), META_U32, ALWAYS, true},
    {"embedding_length", SHAPE_FIELD(width), META_U32, ALWAYS, true},
    {"feed_forward_length", SHAPE_FIELD(ffn_width), META_U32, ALWAYS, true},
    {"attention.head_count", SHAPE_FIELD(heads), META_U32, ALWAYS, true},
    {"attention.head_count_kv", SHAPE_FIELD(kv_heads), META_U32, ALWAYS, false},
    {"attention.value_length", SHAPE_FIELD(head_size), META_U32, ALWAYS, false},
    {"attention.key_length", SHAPE_FIELD(head_size), META_U32, ALWAYS, false},
    {"attention.layer_norm_rms_epsilon", SHAPE_FIELD(epsilon), META_F32, WITH_RMS_NORM, true},
    {"attention.layer_norm_epsilon", SHAPE_FIELD(epsilon), META_F32, WITH_LAYER_NORM, true},
    {"attention.sliding_window", SHAPE_FIELD(window), META_U32, WITH_WINDOW, false},
    {"expert_count", SHAPE_FIELD(experts), META_U32, WITH_EXPERTS, true},
    {"expert_used_count", SHAPE_FIELD(experts_used), META_U32, WITH_EXPERTS, true},
    {"expert_feed_forward_length", SHAPE_FIELD(expert_width), META_U32, WITH_EXPERTS, false},
    {"expert_weights_norm", SHAPE_FIELD(shares_among_used), META_BOOL, WITH_EXPERTS, false},
    {"rope.dimension_count", SHAPE_FIELD(rope.dims), META_U32, WITH_ROPE, false},
    {"rope.freq_base", SHAPE_FIELD(rope.base), META_F32, WITH_ROPE, false},
    {"rope.scaling.factor", SHAPE_FIELD(rope.factor), META_F32, WITH_SCALING, false},
    {"rope.scaling.original_context_length", SHAPE_FIELD(rope.original_context), META_U32, WITH_YARN, false},
    {"rope.scaling.yarn_beta_fast", SHAPE_FIELD(rope.beta_fast), META_F32, WITH_YARN, false},
    {"rope.scaling.yarn_beta_slow", SHAPE_FIELD(rope.beta_slow), META_F32, WITH_YARN, false},
    {"rope.scaling.yarn_attn_factor", SHAPE_FIELD(rope.attention_factor), META_F32, WITH_YARN, false},
    {"rope.scaling.yarn_exact_ramp", SHAPE_FIELD(rope.exact_ramp), META_BOOL, WITH_YARN, false},
};

static bool is_used(const model_shape *s, key_use use) {
    const bool used[] = {
        [ALWAYS] = true,
        [WITH_RMS_NORM] = !s->family->centered_norms,
        [WITH_LAYER_NORM] = s->family->centered_norms,
        [WITH_ROPE] = s->family->uses_rope,
        [WITH_SCALING] = s->rope.scaling == ROPE_LINEAR || s->rope.scaling == ROPE_YARN,
        [WITH_YARN] = s->rope.scaling == ROPE_YARN,
        [WITH_EXPERTS] = s->family->expert_config != NULL,
        [WITH_WINDOW] = memchr(s->windowed, 1, sizeof s->windowed) != NULL,
    };
    return used[use];
}

typedef char key_text[128];

static const char *full_key(const model_shape *s, const char *name, key_text out) {
    snprintf(out, sizeof(key_text), "%s.%s", s->family->architecture, name);
    return out;
}

static void write_pooling(const model_shape *s, metadata *meta) {
    key_text key;
    if (s->family->encoder) {
        meta_set_bool(meta, full_key(s, "attention.causal", key), false);
        meta_set_u32(meta, KEY_TOKEN_TYPES, (uint32_t)s->token_types);
    }
    if (s->pooling) {
        meta_set_u32(meta, full_key(s, "pooling_type", key), s->pooling);
        meta_set_bool(meta, full_key(s, "pooling_normalize", key), s->normalizes);
    }
}

void shape_to_metadata(const model_shape *s, metadata *meta) {
    key_text key;
    meta_set_string(meta, "general.architecture", s->family->architecture);
    for (const shape_key *row = keys; row < keys + COUNT_OF(keys); row++)
        if (is_used(s, row->use))
            meta_set(meta, &(meta_entry){.key = full_key(s, row->name, key),
                                         .type = row->type,
                                         .count = 1,
                                         .values = (const char *)s + row->offset});
    meta_set_u32(meta, full_key(s, "vocab_size", key), (uint32_t)s->vocabulary);
    write_pooling(s, meta);
    if (is_used(s, WITH_SCALING))
        meta_set_string(meta, full_key(s, "rope.scaling.type", key), rope_scaling_name(s->rope.scaling));
    /* llama.cpp reads only this form of the attention factor: its ratio to YaRN's usual one. */
    if (is_used(s, WITH_YARN))
        meta_set_f32(meta, full_key(s, "rope.scaling.attn_factor", key),
                     s->rope.attention_factor / (float)yarn_magnitude(s->rope.factor, 1));
    if (is_used(s, WITH_WINDOW))
        meta_set_array(meta, full_key(s, "attention.sliding_window_pattern", key), META_BOOL, s->windowed,
                       (size_t)s->layers);
}

static bool read_key(model_shape *s, const metadata *meta, const shape_key *row, error *err) {
    key_text key;
    if (!meta_find(meta, full_key(s, row->name, key)))
        return !row->required || fail(err, "the key %s is missing; convert the model again", key);
    void *field = (char *)s + row->offset;
    int64_t whole;
    double real;
    if (row->type == META_U32 && meta_get_int(meta, key, &whole) && whole >= 0 && whole <= INT_MAX)
        *(int *)field = (int)whole;
    else if (row->type == META_F32 && meta_get_real(meta, key, &real) && fabs(real) < 1e30)
        *(float *)field = (float)real;
    else if (row->type != META_BOOL || !meta_get_bool(meta, key, field))
        return fail(err, "the key %s has the wrong type or is out of range; convert the model again", key);
    return true;
}

/* The keys that decide which others count. */
static bool read_switches(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    const meta_entry *pattern =
        meta_find_array(meta, full_key(s, "attention.sliding_window_pattern", key), META_BOOL);
    for (size_t i = 0; pattern && i < MIN(pattern->count, sizeof s->windowed); i++)
        s->windowed[i] = ((const uint8_t *)pattern->values)[i] != 0;
    /* A factor without a type is linear. Files older than both keys have rope.scale_linear. */
    const char *scaling = meta_get_string(meta, full_key(s, "rope.scaling.type", key));
    static const shape_key old_factor = {"rope.scale_linear", SHAPE_FIELD(rope.factor), META_F32, ALWAYS,
                                         false};
    if (!rope_scaling_from_name(scaling ? scaling : "linear", &s->rope.scaling, err) ||
        !read_key(s, meta, &old_factor, err))
        return false;
    return s->rope.scaling != ROPE_LLAMA3 || fail(err, "GGUF has no rope scaling type 'llama3'");
}

static bool read_pooling(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    bool encoder = s->family->encoder, causal = !encoder;
    meta_get_bool(meta, full_key(s, "attention.causal", key), &causal);
    if (causal == encoder)
        return fail(err, "%s is only supported as %s", key, encoder ? "false" : "true");
    int64_t kind = POOLING_NONE, types = 0;
    meta_get_int(meta, full_key(s, "pooling_type", key), &kind);
    if (kind < POOLING_NONE || kind > (s->family->classifier_tensors ? POOLING_RANK : POOLING_LAST))
        return fail(err, "%s is %lld, which is not supported for this architecture", key, (long long)kind);
    s->pooling = encoder && !kind ? POOLING_MEAN : (pooling)kind;
    s->normalizes = true; /* llama.cpp's files don't say, and its server always does */
    meta_get_bool(meta, full_key(s, "pooling_normalize", key), &s->normalizes);
    meta_get_int(meta, KEY_TOKEN_TYPES, &types);
    s->token_types = (int)MIN(MAX(types, 0), INT_MAX);
    return true;
}

static bool read_shape(model_shape *s, const metadata *meta, error *err) {
    const char *name = meta_get_string(meta, "general.architecture");
    if (!name)
        return fail(err, "the key general.architecture is missing, so this is not a model");
    key_text key;
    int64_t experts = 0;
    snprintf(key, sizeof key, "%.80s.expert_count", name);
    meta_get_int(meta, key, &experts);
    *s = (model_shape){.family = family_for_architecture(name, experts > 0, err),
                       .vocabulary = 1,
                       .shares_among_used = true,
                       .rope.base = 10000};
    if (!s->family || !read_switches(s, meta, err) || !read_pooling(s, meta, err))
        return false;
    for (const shape_key *row = keys; row < keys + COUNT_OF(keys); row++)
        if (is_used(s, row->use) && !read_key(s, meta, row, err))
            return false;
    if (!s->rope.original_context)
        s->rope.original_context = s->context;
    double ratio;
    if (s->rope.attention_factor == 0 &&
        meta_get_real(meta, full_key(s, "rope.scaling.attn_factor", key), &ratio))
        s->rope.attention_factor = (float)fmin(
            fmax(ratio * (s->rope.scaling == ROPE_YARN ? yarn_magnitude(s->rope.factor, 1) : 1), -1), 1e30);
    return shape_complete(s, err);
}

bool shape_from_metadata(model_shape *shape, const metadata *meta, const char *path, error *err) {
    return read_shape(shape, meta, err) || fail_in(err, "%s", path);
}
