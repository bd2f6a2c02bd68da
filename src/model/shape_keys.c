/* A model's shape in GGUF metadata. */
#include "model/family.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/rope.h"

#define KEY_TOKEN_TYPES "tokenizer.ggml.token_type_count"
#define KEY_FFN "feed_forward_length"
#define KEY_KV_HEADS "attention.head_count_kv"
#define KEY_WINDOWED "attention.sliding_window_pattern"
#define KEY_RECURRENT "attention.recurrent_layers"
#define KEY_INTERVAL "full_attention_interval"
#define KEY_SECTIONS "rope.dimension_sections"

typedef enum key_use {
    ALWAYS,
    WITH_RMS_NORM,
    WITH_LAYER_NORM,
    WITH_ROPE,
    WITH_SCALING,
    WITH_YARN,
    WITH_DYNAMIC_ROPE,
    WITH_WINDOW,
    WITH_EXPERTS,
    WITH_SHARED_EXPERT,
    WITH_ORIGINAL_CONTEXT,
    WITH_LOCAL,
    WITH_DELTA,
    WITH_DEEPSTACK,
    WITH_MTP,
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
    {"attention.head_count", SHAPE_FIELD(heads), META_U32, ALWAYS, true},
    {"attention.value_length", SHAPE_FIELD(head_size), META_U32, ALWAYS, false},
    {"attention.key_length", SHAPE_FIELD(head_size), META_U32, ALWAYS, false},
    {"attention.layer_norm_rms_epsilon", SHAPE_FIELD(epsilon), META_F32, WITH_RMS_NORM, true},
    {"attention.layer_norm_epsilon", SHAPE_FIELD(epsilon), META_F32, WITH_LAYER_NORM, true},
    {"attention.sliding_window", SHAPE_FIELD(window), META_U32, WITH_WINDOW, false},
    {"attention.value_length_swa", SHAPE_FIELD(local.head_size), META_U32, WITH_LOCAL, false},
    {"attention.key_length_swa", SHAPE_FIELD(local.head_size), META_U32, WITH_LOCAL, false},
    {"attention.scale", SHAPE_FIELD(attention_scale), META_F32, WITH_LOCAL, false},
    {"attention.shared_kv_layers", SHAPE_FIELD(shared_kv_layer_count), META_U32, WITH_LOCAL, false},
    {"embedding_length_per_layer_input", SHAPE_FIELD(side_width), META_U32, WITH_LOCAL, false},
    {"final_logit_softcapping", SHAPE_FIELD(logit_cap), META_F32, WITH_LOCAL, false},
    {"rope.dimension_count_swa", SHAPE_FIELD(local.rope.dims), META_U32, WITH_LOCAL, false},
    {"rope.freq_base_swa", SHAPE_FIELD(local.rope.base), META_F32, WITH_LOCAL, false},
    {"ssm.conv_kernel", SHAPE_FIELD(delta.taps), META_U32, WITH_DELTA, true},
    {"ssm.state_size", SHAPE_FIELD(delta.head_size), META_U32, WITH_DELTA, true},
    {"ssm.group_count", SHAPE_FIELD(delta.key_heads), META_U32, WITH_DELTA, true},
    {"ssm.time_step_rank", SHAPE_FIELD(delta.value_heads), META_U32, WITH_DELTA, true},
    {"n_deepstack_layers", SHAPE_FIELD(deepstack), META_U32, WITH_DEEPSTACK, false},
    {"nextn_predict_layers", SHAPE_FIELD(mtp_layers), META_U32, WITH_MTP, false},
    {"expert_shared_feed_forward_length", SHAPE_FIELD(ffn_width), META_U32, WITH_SHARED_EXPERT, false},
    {"expert_count", SHAPE_FIELD(experts), META_U32, WITH_EXPERTS, true},
    {"expert_used_count", SHAPE_FIELD(experts_used), META_U32, WITH_EXPERTS, true},
    {"expert_feed_forward_length", SHAPE_FIELD(expert_width), META_U32, WITH_EXPERTS, false},
    {"expert_weights_norm", SHAPE_FIELD(shares_among_used), META_BOOL, WITH_EXPERTS, false},
    {"rope.dimension_count", SHAPE_FIELD(rope.dims), META_U32, WITH_ROPE, false},
    {"rope.freq_base", SHAPE_FIELD(rope.base), META_F32, WITH_ROPE, false},
    {"rope.scaling.factor", SHAPE_FIELD(rope.factor), META_F32, WITH_SCALING, false},
    {"rope.scaling.original_context_length", SHAPE_FIELD(rope.original_context), META_U32,
     WITH_ORIGINAL_CONTEXT, false},
    {"rope.scaling.dynamic_after", SHAPE_FIELD(rope.dynamic_after), META_U32, WITH_DYNAMIC_ROPE, false},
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
        [WITH_DYNAMIC_ROPE] = s->rope.dynamic_after > 0,
        [WITH_EXPERTS] = s->family->expert_config != NULL,
        [WITH_WINDOW] = memchr(s->windowed, 1, sizeof s->windowed) != NULL,
        [WITH_SHARED_EXPERT] = s->family->expert_config && s->family->has_delta,
        [WITH_ORIGINAL_CONTEXT] = s->rope.scaling == ROPE_YARN || s->rope.scaling == ROPE_LONG,
        [WITH_LOCAL] = s->family->windows == WINDOWS_PERIODIC,
        [WITH_DELTA] = s->family->has_delta,
        [WITH_DEEPSTACK] = s->family->has_deepstack,
        [WITH_MTP] = s->mtp_layers > 0,
    };
    return used[use];
}

/* Some keys are their own switch. */
static bool is_read(const model_shape *s, key_use use) {
    return use == WITH_WINDOW || use == WITH_ORIGINAL_CONTEXT || use == WITH_MTP ||
           use == WITH_DYNAMIC_ROPE || is_used(s, use);
}

typedef char key_text[128];

static const char *full_key(const model_shape *s, const char *name, key_text out) {
    snprintf(out, sizeof(key_text), "%s.%s", s->family->architecture, name);
    return out;
}

static double usual_magnitude(const model_shape *s) {
    return s->rope.scaling == ROPE_YARN ? yarn_magnitude(s->rope.factor, 1) : 1;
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

/* One number if the layers agree, else one a layer. `offset` is in layer_shape. */
static void write_by_layer(const model_shape *s, metadata *meta, const char *name, size_t offset) {
    key_text key;
    int32_t sizes[MODEL_MAX_LAYERS] = {0};
    bool agree = true;
    for (int layer = 0; layer < s->layers; layer++) {
        layer_shape own = shape_of_layer(s, layer);
        memcpy(&sizes[layer], (const char *)&own + offset, sizeof *sizes);
        agree = agree && sizes[layer] == sizes[0];
    }
    if (agree)
        meta_set_u32(meta, full_key(s, name, key), (uint32_t)sizes[0]);
    else
        meta_set_array(meta, full_key(s, name, key), META_I32, sizes, (size_t)s->layers);
}

static void write_layers(const model_shape *s, metadata *meta) {
    key_text key;
    size_t blocks = (size_t)s->layers + (size_t)s->mtp_layers;
    meta_set_u32(meta, full_key(s, "block_count", key), (uint32_t)blocks);
    write_by_layer(s, meta, KEY_FFN, offsetof(layer_shape, ffn_width));
    write_by_layer(s, meta, KEY_KV_HEADS, offsetof(layer_shape, kv_heads));
    if (is_used(s, WITH_WINDOW))
        meta_set_array(meta, full_key(s, KEY_WINDOWED, key), META_BOOL, s->windowed, blocks);
    if (is_used(s, WITH_DELTA)) {
        meta_set_array(meta, full_key(s, KEY_RECURRENT, key), META_BOOL, s->recurrent, blocks);
        meta_set_u32(meta, full_key(s, KEY_INTERVAL, key), (uint32_t)strlen((const char *)s->recurrent) + 1);
        meta_set_u32(meta, full_key(s, "ssm.inner_size", key),
                     (uint32_t)(s->delta.value_heads * s->delta.head_size));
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
    write_layers(s, meta);
    write_pooling(s, meta);
    if (s->sees_images)
        meta_set_array(meta, full_key(s, KEY_SECTIONS, key), META_I32, s->rope.sections,
                       COUNT_OF(s->rope.sections));
    if (is_used(s, WITH_SCALING))
        meta_set_string(meta, full_key(s, "rope.scaling.type", key), rope_scaling_name(s->rope.scaling));
    /* llama.cpp reads only this form of the attention factor: its ratio to YaRN's usual one. */
    if (is_used(s, WITH_ORIGINAL_CONTEXT))
        meta_set_f32(meta, full_key(s, "rope.scaling.attn_factor", key),
                     s->rope.attention_factor / (float)usual_magnitude(s));
}

static bool fail_key(const char *key, error *err) {
    return fail(err, "the key %s has the wrong type or is out of range; convert the model again", key);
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
        return fail_key(key, err);
    return true;
}

/* A list of flags, or else a period whose last layer is the unmarked one: 0 marks all, and 1 none. */
static void read_marks(const model_shape *s, const metadata *meta, const char *list_name,
                       const char *period_name, int64_t period, uint8_t *marks) {
    key_text key;
    const meta_entry *list = meta_find_array(meta, full_key(s, list_name, key), META_BOOL);
    meta_get_int(meta, full_key(s, period_name, key), &period);
    for (int i = 0; i < s->layers; i++)
        marks[i] = list ? (size_t)i < list->count && ((const uint8_t *)list->values)[i]
                        : period <= 0 || (i + 1) % period;
}

/* A size that may be listed by layer. It is `marked` in the marked layers, and `plain` in the others. */
static bool read_by_layer(const model_shape *s, const metadata *meta, const char *name, const uint8_t *marks,
                          int *plain, int *marked, error *err) {
    key_text key;
    const meta_entry *entry = meta_find(meta, full_key(s, name, key));
    for (int layer = 0; entry && layer < s->layers; layer++) {
        int64_t size;
        int *field = marks[layer] ? marked : plain;
        if (!meta_int_at(entry, entry->is_array ? (size_t)layer : 0, &size) || size < 0 || size > INT_MAX ||
            (*field && size && *field != size))
            return fail_key(key, err);
        *field = size ? (int)size : *field;
    }
    *plain = *plain ? *plain : *marked;
    return true;
}

static bool read_layers(model_shape *s, const metadata *meta, error *err) {
    const family *fam = s->family;
    s->layers -= s->mtp_layers;
    if (s->layers < 1 || s->layers > MODEL_MAX_LAYERS)
        return true; /* shape_complete() says so */
    int period = fam->windows == WINDOWS_PERIODIC ? 6 : fam->windows != WINDOWS_EVERYWHERE;
    read_marks(s, meta, KEY_WINDOWED, KEY_WINDOWED, period, s->windowed);
    if (fam->has_delta)
        read_marks(s, meta, KEY_RECURRENT, KEY_INTERVAL, 4, s->recurrent);
    uint8_t shared_kv[MODEL_MAX_LAYERS];
    for (int layer = 0; layer < s->layers; layer++)
        shared_kv[layer] = layer >= s->layers - s->shared_kv_layer_count;
    return read_by_layer(s, meta, KEY_KV_HEADS, s->windowed, &s->kv_heads, &s->local.kv_heads, err) &&
           (s->ffn_width ||
            read_by_layer(s, meta, KEY_FFN, shared_kv, &s->ffn_width, &s->shared_kv_ffn_width, err));
}

static bool read_sections(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    const meta_entry *entry = meta_find(meta, full_key(s, KEY_SECTIONS, key));
    for (size_t axis = 0; s->family->rope_sections[0] && axis < ROPE_AXES; axis++) {
        int64_t pairs = s->family->rope_sections[axis];
        if (entry && (!meta_int_at(entry, axis, &pairs) || pairs < 0 || pairs > MODEL_MAX_PAIRS))
            return fail_key(key, err);
        s->rope.sections[axis] = (int)pairs;
    }
    return true;
}

/* It decides which other keys count. */
static bool read_scaling(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    /* A factor without a type is linear. Files older than both keys have rope.scale_linear. */
    const char *scaling = meta_get_string(meta, full_key(s, "rope.scaling.type", key));
    static const shape_key old_factor = {"rope.scale_linear", SHAPE_FIELD(rope.factor), META_F32, ALWAYS,
                                         false};
    if (!rope_scaling_from_name(scaling ? scaling : "linear", &s->rope.scaling, err) ||
        !read_key(s, meta, &old_factor, err))
        return false;
    return s->rope.scaling < ROPE_LLAMA3 || fail(err, "GGUF has no rope scaling type '%s'", scaling);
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
                       .rope.base = 10000,
                       .local.rope.base = 10000};
    if (!s->family || !read_scaling(s, meta, err) || !read_pooling(s, meta, err))
        return false;
    for (const shape_key *row = keys; row < keys + COUNT_OF(keys); row++)
        if (is_read(s, row->use) && !read_key(s, meta, row, err))
            return false;
    if (!read_layers(s, meta, err) || !read_sections(s, meta, err))
        return false;
    if (!s->rope.original_context)
        s->rope.original_context = s->context;
    double ratio;
    if (s->rope.attention_factor == 0 &&
        meta_get_real(meta, full_key(s, "rope.scaling.attn_factor", key), &ratio))
        s->rope.attention_factor = (float)fmin(fmax(ratio * usual_magnitude(s), -1), 1e30);
    if (!shape_complete(s, err))
        return false;
    if (s->family->finish_metadata)
        s->family->finish_metadata(s);
    return true;
}

bool shape_from_metadata(model_shape *shape, const metadata *meta, const char *path, error *err) {
    return read_shape(shape, meta, err) || fail_in(err, "%s", path);
}
