/* A model's shape in GGUF metadata. */
#include "model/family.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "model/mixers/compressed.h"
#include "model/mixers/latent.h"
#include "model/modules.h"
#include "model/ngrams.h"
#include "model/rope.h"
#include "model/unsupported.h"

#define KEY_TOKEN_TYPES "tokenizer.ggml.token_type_count"
#define KEY_FFN "feed_forward_length"
#define KEY_HEADS "attention.head_count"
#define KEY_YARN_FACTOR "rope.scaling.yarn_attn_factor"
#define KEY_KV_HEADS "attention.head_count_kv"
#define KEY_WINDOWED "attention.sliding_window_pattern"
#define KEY_RECURRENT "attention.recurrent_layers"
#define KEY_SELECTS "attention.indexer.types"
#define KEY_POOLS "attention.compress_ratios"
#define KEY_NGRAM_LAYERS "ple.layers"
#define KEY_INTERVAL "full_attention_interval"
#define KEY_SECTIONS "rope.dimension_sections"

static const char *const silu_limit_keys[] = {"swiglu_clamp_exp", "swiglu_clamp_shexp"};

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
    WITH_RECURRENT,
    WITH_DEEPSTACK,
    WITH_MTP,
    WITH_MULTIPLIERS,
    WITH_ATTENTION_SCALE,
    WITH_OWN_SHARED_WIDTH,
    WITH_LOGIT_MULTIPLIER,
    WITH_LOGIT_CAP,
    WITH_QUERY_GROWTH,
    WITH_ROPE_IN_WINDOWS,
    WITH_PLAIN_HEADS,
    WITH_ROUTING,
    WITH_LATENT,
    WITH_INDEXER,
    WITH_COMPRESSION,
    WITH_STREAMS,
    WITH_GATED_STREAMS,
    WITH_MIXED_STREAMS,
    WITH_NGRAMS,
} key_use;

/* A key under the architecture's name. */
typedef struct shape_key {
    const char *name;
    size_t offset;
    meta_type type;
    key_use use;
    enum {
        OPTIONAL,
        REQUIRED,
        READ_APART
    } reading; /* the last has code of its own below */
} shape_key;

static const shape_key keys[] = {
    {"block_count", SHAPE_FIELD(layers), META_U32, ALWAYS, REQUIRED},
    {"context_length", SHAPE_FIELD(context), META_U32, ALWAYS, REQUIRED},
    {"embedding_length", SHAPE_FIELD(width), META_U32, ALWAYS, REQUIRED},
    {KEY_HEADS, SHAPE_FIELD(heads), META_U32, ALWAYS, READ_APART},
    {"attention.value_length", SHAPE_FIELD(head_size), META_U32, WITH_PLAIN_HEADS, OPTIONAL},
    {"attention.key_length", SHAPE_FIELD(head_size), META_U32, WITH_PLAIN_HEADS, OPTIONAL},
    {"attention.key_length_mla", SHAPE_FIELD(head_size), META_U32, WITH_LATENT, REQUIRED},
    {"attention.value_length_mla", SHAPE_FIELD(latent.value_size), META_U32, WITH_LATENT, REQUIRED},
    {"attention.kv_lora_rank", SHAPE_FIELD(latent.rank), META_U32, WITH_LATENT, REQUIRED},
    {"attention.q_lora_rank", SHAPE_FIELD(latent.query_rank), META_U32, WITH_LATENT, OPTIONAL},
    {"rope.scaling.yarn_log_multiplier", SHAPE_FIELD(latent.log_multiplier), META_F32, WITH_LATENT, OPTIONAL},
    {"attention.indexer.head_count", SHAPE_FIELD(latent.indexer_heads), META_U32, WITH_INDEXER, REQUIRED},
    {"attention.indexer.key_length", SHAPE_FIELD(latent.indexer_size), META_U32, WITH_INDEXER, REQUIRED},
    {"attention.indexer.top_k", SHAPE_FIELD(latent.top_k), META_U32, WITH_INDEXER, REQUIRED},
    {"attention.layer_norm_rms_epsilon", SHAPE_FIELD(epsilon), META_F32, WITH_RMS_NORM, REQUIRED},
    {"attention.layer_norm_epsilon", SHAPE_FIELD(epsilon), META_F32, WITH_LAYER_NORM, REQUIRED},
    {"attention.sliding_window", SHAPE_FIELD(window), META_U32, WITH_WINDOW, OPTIONAL},
    {"attention.sliding_window", SHAPE_FIELD(window), META_U32, WITH_ROPE_IN_WINDOWS, REQUIRED},
    {"attention.value_length_swa", SHAPE_FIELD(local_head_size), META_U32, WITH_LOCAL, OPTIONAL},
    {"attention.key_length_swa", SHAPE_FIELD(local_head_size), META_U32, WITH_LOCAL, OPTIONAL},
    {"attention.scale", SHAPE_FIELD(attention_scale), META_F32, WITH_ATTENTION_SCALE, OPTIONAL},
    {"embedding_scale", SHAPE_FIELD(embedding_scale), META_F32, WITH_MULTIPLIERS, OPTIONAL},
    {"residual_scale", SHAPE_FIELD(residual_scale), META_F32, WITH_MULTIPLIERS, OPTIONAL},
    {"logit_scale", SHAPE_FIELD(logit_divisor), META_F32, WITH_MULTIPLIERS, REQUIRED},
    {"logit_scale", SHAPE_FIELD(logit_multiplier), META_F32, WITH_LOGIT_MULTIPLIER, REQUIRED},
    {"attention.temperature_scale", SHAPE_FIELD(query_growth), META_F32, WITH_QUERY_GROWTH, OPTIONAL},
    {"attention.shared_kv_layers", SHAPE_FIELD(shared_kv_layer_count), META_U32, WITH_LOCAL, OPTIONAL},
    {"embedding_length_per_layer_input", SHAPE_FIELD(side_width), META_U32, WITH_LOCAL, OPTIONAL},
    {"final_logit_softcapping", SHAPE_FIELD(logit_cap), META_F32, WITH_LOGIT_CAP, OPTIONAL},
    {"rope.dimension_count_swa", SHAPE_FIELD(local_rope.dims), META_U32, WITH_LOCAL, OPTIONAL},
    {"rope.freq_base_swa", SHAPE_FIELD(local_rope.base), META_F32, WITH_LOCAL, OPTIONAL},
    {"ssm.conv_kernel", SHAPE_FIELD(recurrent.taps), META_U32, WITH_RECURRENT, REQUIRED},
    {"ssm.state_size", SHAPE_FIELD(recurrent.head_size), META_U32, WITH_RECURRENT, REQUIRED},
    {"ssm.group_count", SHAPE_FIELD(recurrent.key_heads), META_U32, WITH_RECURRENT, REQUIRED},
    {"ssm.time_step_rank", SHAPE_FIELD(recurrent.value_heads), META_U32, WITH_RECURRENT, REQUIRED},
    {"ssm.sigmoid_gate", SHAPE_FIELD(recurrent.sigmoid_gate), META_BOOL, WITH_GATED_STREAMS, OPTIONAL},
    {"hyper_connection.count", SHAPE_FIELD(streams.count), META_U32, WITH_STREAMS, REQUIRED},
    {"hyper_connection.low_rank", SHAPE_FIELD(streams.rank), META_U32, WITH_GATED_STREAMS, REQUIRED},
    {"hyper_connection.sinkhorn_iterations", SHAPE_FIELD(streams.iterations), META_U32, WITH_MIXED_STREAMS,
     REQUIRED},
    {"hyper_connection.epsilon", SHAPE_FIELD(streams.epsilon), META_F32, WITH_MIXED_STREAMS, REQUIRED},
    {"attention.q_lora_rank", SHAPE_FIELD(latent.query_rank), META_U32, WITH_COMPRESSION, REQUIRED},
    {"attention.sliding_window", SHAPE_FIELD(window), META_U32, WITH_COMPRESSION, REQUIRED},
    {"attention.output_group_count", SHAPE_FIELD(compressed.groups), META_U32, WITH_COMPRESSION, REQUIRED},
    {"attention.output_lora_rank", SHAPE_FIELD(compressed.output_rank), META_U32, WITH_COMPRESSION, REQUIRED},
    {"attention.compress_rope_freq_base", SHAPE_FIELD(compressed.rope_base), META_F32, WITH_COMPRESSION,
     REQUIRED},
    {"hash_layer_count", SHAPE_FIELD(routing.hashed_layers), META_U32, WITH_COMPRESSION, REQUIRED},
    {"ple.ngram_size", SHAPE_FIELD(ngrams.hash.size), META_U32, WITH_NGRAMS, REQUIRED},
    {"ple.heads_per_ngram", SHAPE_FIELD(ngrams.hash.heads_each), META_U32, WITH_NGRAMS, REQUIRED},
    {"ple.eos_token_id", SHAPE_FIELD(ngrams.hash.boundary), META_U32, WITH_NGRAMS, REQUIRED},
    {"ple.conv_kernel", SHAPE_FIELD(ngrams.taps), META_U32, WITH_NGRAMS, REQUIRED},
    {"embedding_length_per_layer_input", SHAPE_FIELD(ngrams.head_size), META_U32, WITH_NGRAMS, REQUIRED},
    {"n_deepstack_layers", SHAPE_FIELD(deepstack), META_U32, WITH_DEEPSTACK, OPTIONAL},
    {"nextn_predict_layers", SHAPE_FIELD(mtp_layers), META_U32, WITH_MTP, OPTIONAL},
    {"expert_shared_feed_forward_length", SHAPE_FIELD(ffn_width), META_U32, WITH_SHARED_EXPERT, OPTIONAL},
    {"expert_shared_feed_forward_length", SHAPE_FIELD(shared_expert_width), META_U32, WITH_OWN_SHARED_WIDTH,
     OPTIONAL},
    {"expert_count", SHAPE_FIELD(experts), META_U32, WITH_EXPERTS, REQUIRED},
    {"expert_used_count", SHAPE_FIELD(experts_used), META_U32, WITH_EXPERTS, REQUIRED},
    {"expert_feed_forward_length", SHAPE_FIELD(expert_width), META_U32, WITH_EXPERTS, OPTIONAL},
    {"expert_weights_norm", SHAPE_FIELD(shares_among_used), META_BOOL, WITH_EXPERTS, OPTIONAL},
    {"expert_gating_func", SHAPE_FIELD(routing.gating), META_U32, WITH_ROUTING, OPTIONAL},
    {"expert_weights_scale", SHAPE_FIELD(routing.scale), META_F32, WITH_ROUTING, OPTIONAL},
    {"expert_shared_count", SHAPE_FIELD(routing.shared_experts), META_U32, WITH_ROUTING, OPTIONAL},
    {"leading_dense_block_count", SHAPE_FIELD(routing.dense_layers), META_U32, WITH_ROUTING, OPTIONAL},
    {"expert_group_count", SHAPE_FIELD(routing.groups), META_U32, WITH_ROUTING, OPTIONAL},
    {"expert_group_used_count", SHAPE_FIELD(routing.groups_used), META_U32, WITH_ROUTING, OPTIONAL},
    {"rope.dimension_count", SHAPE_FIELD(rope.dims), META_U32, WITH_ROPE, OPTIONAL},
    {"rope.freq_base", SHAPE_FIELD(rope.base), META_F32, WITH_ROPE, OPTIONAL},
    {"rope.freq_base_swa", SHAPE_FIELD(rope.base), META_F32, WITH_ROPE_IN_WINDOWS, OPTIONAL},
    {"rope.scaling.factor", SHAPE_FIELD(rope.factor), META_F32, WITH_SCALING, OPTIONAL},
    {"rope.scaling.original_context_length", SHAPE_FIELD(rope.original_context), META_U32,
     WITH_ORIGINAL_CONTEXT, OPTIONAL},
    {"rope.scaling.dynamic_after", SHAPE_FIELD(rope.dynamic_after), META_U32, WITH_DYNAMIC_ROPE, OPTIONAL},
    {"rope.scaling.yarn_beta_fast", SHAPE_FIELD(rope.beta_fast), META_F32, WITH_YARN, OPTIONAL},
    {"rope.scaling.yarn_beta_slow", SHAPE_FIELD(rope.beta_slow), META_F32, WITH_YARN, OPTIONAL},
    {KEY_YARN_FACTOR, SHAPE_FIELD(rope.attention_factor), META_F32, WITH_YARN, READ_APART},
    {"rope.scaling.yarn_exact_ramp", SHAPE_FIELD(rope.exact_ramp), META_BOOL, WITH_YARN, OPTIONAL},
};

static bool has_windows(const model_shape *s) {
    for (int layer = 0; layer < MIN(s->layers, MODEL_MAX_LAYERS); layer++)
        if (s->layer_specs[layer].window)
            return true;
    return false;
}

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
        [WITH_WINDOW] = has_windows(s),
        [WITH_SHARED_EXPERT] = s->family->expert_config && s->family->recurrent_mixer,
        [WITH_ORIGINAL_CONTEXT] =
            s->rope.scaling == ROPE_YARN || s->rope.scaling == ROPE_LONG || s->query_growth != 0,
        [WITH_LOCAL] = s->family->windows == WINDOWS_PERIODIC,
        [WITH_RECURRENT] = s->family->recurrent_mixer != NULL,
        [WITH_DEEPSTACK] = s->family->has_deepstack,
        [WITH_MTP] = s->mtp_layers > 0,
        [WITH_MULTIPLIERS] = s->family->has_multipliers,
        [WITH_ATTENTION_SCALE] = s->family->has_multipliers || s->family->windows == WINDOWS_PERIODIC,
        [WITH_OWN_SHARED_WIDTH] = s->family->has_multipliers && s->family->expert_config,
        [WITH_LOGIT_MULTIPLIER] = s->family->has_logit_multiplier,
        [WITH_LOGIT_CAP] = s->family->has_logit_multiplier || s->family->windows == WINDOWS_PERIODIC,
        [WITH_QUERY_GROWTH] = s->family->has_query_growth,
        [WITH_ROPE_IN_WINDOWS] = s->family->windows == WINDOWS_WITH_ROPE,
        [WITH_PLAIN_HEADS] = s->family->mixer != &latent_mixer,
        [WITH_ROUTING] = s->family->has_routing_shape,
        [WITH_INDEXER] = s->family->has_indexer,
        [WITH_COMPRESSION] = s->family->mixer == &compressed_mixer,
        [WITH_STREAMS] = s->family->has_streams,
        [WITH_GATED_STREAMS] = s->family->has_streams && !s->family->mixes_streams,
        [WITH_MIXED_STREAMS] = s->family->mixes_streams,
        [WITH_NGRAMS] = s->ngrams.hash.size != 0,
        [WITH_LATENT] = s->family->mixer == &latent_mixer,
    };
    return used[use];
}

/* Some keys are read whatever the shape holds so far, since only their presence says that they apply. */
static bool is_read(const model_shape *s, key_use use) {
    return use == WITH_WINDOW || use == WITH_ORIGINAL_CONTEXT || use == WITH_MTP ||
           use == WITH_DYNAMIC_ROPE || (use == WITH_SCALING && s->rope.scaling == ROPE_LONG) ||
           is_used(s, use);
}

typedef char key_text[128];

static const char *full_key(const model_shape *s, const char *name, key_text out) {
    snprintf(out, sizeof(key_text), "%s.%s", s->family->architecture, name);
    return out;
}

/* Latent attention with a log_multiplier has YaRN's factor in its own scale instead. */
static double usual_magnitude(const model_shape *s) {
    return s->rope.scaling == ROPE_YARN && s->latent.log_multiplier == 0 ? yarn_magnitude(s->rope.factor, 1)
                                                                         : 1;
}

static void write_pooling(const model_shape *s, metadata *meta) {
    key_text key;
    if (s->family->bidirectional)
        meta_set_bool(meta, full_key(s, "attention.causal", key), false);
    if (s->family->encoder)
        meta_set_u32(meta, KEY_TOKEN_TYPES, (uint32_t)s->token_types);
    modules_to_metadata(s, meta);
    if (s->pooling) {
        meta_set_u32(meta, full_key(s, "pooling_type", key), s->pooling);
        meta_set_bool(meta, full_key(s, "pooling_normalize", key), s->normalizes);
    }
}

/* One number if the layers agree, else one a layer. `offset` is in layer_spec. */
static void write_by_layer(const model_shape *s, metadata *meta, const char *name, size_t offset) {
    key_text key;
    int32_t sizes[MODEL_MAX_LAYERS] = {0};
    bool agree = true;
    for (int layer = 0; layer < s->layers; layer++) {
        memcpy(&sizes[layer], (const char *)&s->layer_specs[layer] + offset, sizeof *sizes);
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
    write_by_layer(s, meta, KEY_FFN, offsetof(layer_spec, ffn_width));
    write_by_layer(s, meta, KEY_KV_HEADS, offsetof(layer_spec, kv_heads));
    uint8_t windowed[MODEL_MAX_LAYERS + 1], recurrent[MODEL_MAX_LAYERS + 1], selects[MODEL_MAX_LAYERS + 1];
    int32_t pools[MODEL_MAX_LAYERS + 1];
    for (int layer = 0; layer <= s->layers; layer++) {
        windowed[layer] = s->layer_specs[layer].window > 0;
        recurrent[layer] = s->layer_specs[layer].mixer != &attention_mixer;
        selects[layer] = !s->layer_specs[layer].shares_selection;
        pools[layer] = recurrent[layer] ? s->layer_specs[layer].compress_ratio : s->latent.pool;
    }
    if (is_used(s, WITH_COMPRESSION))
        meta_set_f32(meta, full_key(s, silu_limit_keys[0], key), SILU_LIMIT);
    if (s->latent.pool || is_used(s, WITH_COMPRESSION))
        meta_set_array(meta, full_key(s, KEY_POOLS, key), META_I32, pools, blocks);
    else if (is_used(s, WITH_INDEXER))
        meta_set_array(meta, full_key(s, KEY_SELECTS, key), META_BOOL, selects, (size_t)s->layers);
    if (is_used(s, WITH_WINDOW))
        meta_set_array(meta, full_key(s, KEY_WINDOWED, key), META_BOOL, windowed, blocks);
    if (is_used(s, WITH_RECURRENT)) {
        meta_set_array(meta, full_key(s, KEY_RECURRENT, key), META_BOOL, recurrent, blocks);
        uint32_t interval = 1;
        for (int layer = 0; layer < s->layers && recurrent[layer]; layer++)
            interval++;
        meta_set_u32(meta, full_key(s, KEY_INTERVAL, key), interval);
        meta_set_u32(meta, full_key(s, "ssm.inner_size", key),
                     (uint32_t)(s->recurrent.value_heads * s->recurrent.head_size));
    }
}

static void write_ngrams(const model_shape *s, metadata *meta) {
    key_text key;
    ngram_hash hash = s->ngrams.hash;
    ngram_list lists[NGRAM_LISTS];
    ngram_lists(&hash, lists);
    meta_set_array(meta, full_key(s, KEY_NGRAM_LAYERS, key), META_I32, &s->ngrams.layer, 1);
    for (const ngram_list *list = lists; list < lists + NGRAM_LISTS; list++)
        meta_set_array(meta, full_key(s, list->key, key), META_U64, list->values, list->count);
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
    if (is_used(s, WITH_LATENT)) { /* the sizes of what is cached */
        meta_set_u32(meta, full_key(s, "attention.key_length", key),
                     (uint32_t)(s->latent.rank + s->rope.dims));
        meta_set_u32(meta, full_key(s, "attention.value_length", key), (uint32_t)s->latent.rank);
    }
    write_layers(s, meta);
    write_pooling(s, meta);
    if (is_used(s, WITH_NGRAMS))
        write_ngrams(s, meta);
    if (s->family->rope_sections[0])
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

/* A size, or a list of equal ones. */
static bool read_size(const meta_entry *entry, int *out, error *err) {
    int64_t first, other;
    if (!meta_int_at(entry, 0, &first) || first < 0 || first > INT_MAX)
        return fail_key(entry->key, err);
    for (size_t i = 1; meta_int_at(entry, i, &other); i++)
        if (other != first)
            return fail(err, "the key %s differs from layer to layer, which is not supported", entry->key);
    *out = (int)first;
    return true;
}

/* Leaves the field alone if the key is absent. */
static bool read_value(const model_shape *s, const metadata *meta, const char *name, meta_type type,
                       void *field, error *err) {
    key_text key;
    const meta_entry *entry = meta_find(meta, full_key(s, name, key));
    double real;
    if (!entry)
        return true;
    if (type == META_U32)
        return read_size(entry, field, err);
    if (type == META_BOOL)
        return meta_get_bool(meta, key, field) || fail_key(key, err);
    if (!meta_get_real(meta, key, &real) || !(fabs(real) < 1e30))
        return fail_key(key, err);
    *(float *)field = (float)real;
    return true;
}

static bool require_key(const model_shape *s, const metadata *meta, const char *name, error *err) {
    key_text key;
    return meta_find(meta, full_key(s, name, key)) ||
           fail(err, "the key %s is missing; convert the model again", key);
}

static bool read_table(model_shape *s, const metadata *meta, error *err) {
    for (const shape_key *row = keys; row < keys + COUNT_OF(keys); row++)
        if (row->reading != READ_APART && is_read(s, row->use) &&
            ((row->reading == REQUIRED && !require_key(s, meta, row->name, err)) ||
             !read_value(s, meta, row->name, row->type, (char *)s + row->offset, err)))
            return false;
    int value_size = s->head_size;
    if (is_used(s, WITH_PLAIN_HEADS) &&
        !read_value(s, meta, "attention.value_length", META_U32, &value_size, err))
        return false;
    return value_size == s->head_size ||
           fail(err, "attention.value_length is only supported as equal to attention.key_length");
}

/* A layer's element of a list of numbers or flags, or the one value that holds for all layers. */
static bool read_element(const meta_entry *entry, int layer, int *out, error *err) {
    size_t index = entry->is_array ? (size_t)layer : 0;
    int64_t value = -1;
    if (entry->type == META_BOOL && index < entry->count)
        value = ((const uint8_t *)entry->values)[index];
    else
        meta_int_at(entry, index, &value);
    *out = (int)value;
    return (value >= 0 && value <= INT_MAX) || fail_key(entry->key, err);
}

/* Gives the mixer and window of `kind` to the layers that `list` flags. Without a list, to all but the last
 * layer of each period: a period of 0 takes all layers, and one of 1 none. */
static bool mark_layers(model_shape *s, const meta_entry *list, int period, layer_spec kind, error *err) {
    for (int layer = 0; layer < s->layers; layer++) {
        int marked = !period || (layer + 1) % period;
        if (list && !read_element(list, layer, &marked, err))
            return false;
        if (marked)
            s->layer_specs[layer] = kind;
    }
    return true;
}

static bool read_layer_kinds(model_shape *s, const metadata *meta, error *err) {
    const family *fam = s->family;
    key_text key;
    if (fam->recurrent_mixer) {
        int interval = 4;
        return read_value(s, meta, KEY_INTERVAL, META_U32, &interval, err) &&
               mark_layers(s, meta_find(meta, full_key(s, KEY_RECURRENT, key)), interval,
                           (layer_spec){.mixer = fam->recurrent_mixer}, err);
    }
    /* The pattern is either a list or a period. */
    const meta_entry *pattern = meta_find(meta, full_key(s, KEY_WINDOWED, key));
    int period = fam->windows == WINDOWS_PERIODIC      ? 6
                 : fam->windows == WINDOWS_WITH_ROPE   ? 4
                 : fam->windows == WINDOWS_ALTERNATING ? 2
                                                       : fam->windows != WINDOWS_EVERYWHERE;
    return (!pattern || pattern->is_array || read_size(pattern, &period, err)) &&
           mark_layers(s, pattern && pattern->is_array ? pattern : NULL, period,
                       (layer_spec){.window = s->window}, err);
}

/* A size that may be listed by layer. `offset` is in layer_spec, and `usual` gets the first that is not 0. */
static bool read_by_layer(model_shape *s, const metadata *meta, const char *name, size_t offset, int *usual,
                          error *err) {
    key_text key;
    const meta_entry *entry = meta_find(meta, full_key(s, name, key));
    for (int layer = 0; entry && layer < s->layers; layer++) {
        int size;
        if (!read_element(entry, layer, &size, err))
            return false;
        memcpy((char *)&s->layer_specs[layer] + offset, &size, sizeof size);
        *usual = *usual ? *usual : size;
    }
    return true;
}

/* Every layer with attention must have the same. */
static bool read_pool(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    if (!require_key(s, meta, KEY_POOLS, err))
        return false;
    const meta_entry *list = meta_find(meta, full_key(s, KEY_POOLS, key));
    s->latent.pool = 1; /* for a model whose layers are all recurrent */
    for (int layer = 0, seen = 0, pool; layer < s->layers; layer++) {
        if (s->layer_specs[layer].mixer)
            continue;
        if (!read_element(list, layer, &pool, err))
            return false;
        if (seen++ && pool != s->latent.pool)
            return fail(err, "the key %s differs from layer to layer, which is not supported", key);
        s->latent.pool = pool;
    }
    return true;
}

static bool check_silu_limits(const model_shape *s, const metadata *meta, error *err) {
    key_text key;
    for (size_t i = 0; i < COUNT_OF(silu_limit_keys); i++) {
        const meta_entry *entry = meta_find(meta, full_key(s, silu_limit_keys[i], key));
        for (size_t layer = 0; entry && layer < entry->count; layer++) {
            float limit = 0;
            if (entry->type == META_F32)
                memcpy(&limit, (const char *)entry->values + layer * sizeof limit, sizeof limit);
            if (limit != SILU_LIMIT)
                return fail(err, "the key %s is only supported as %g", key, SILU_LIMIT);
        }
    }
    return require_key(s, meta, silu_limit_keys[0], err);
}

static bool read_indexers(model_shape *s, const metadata *meta, error *err) {
    if (is_used(s, WITH_COMPRESSION))
        return require_key(s, meta, KEY_POOLS, err) && check_silu_limits(s, meta, err) &&
               read_by_layer(s, meta, KEY_POOLS, offsetof(layer_spec, compress_ratio), &(int){0}, err);
    if (s->family->has_indexer && !is_used(s, WITH_LATENT))
        return read_pool(s, meta, err);
    key_text key;
    const meta_entry *list = s->family->has_indexer ? meta_find(meta, full_key(s, KEY_SELECTS, key)) : NULL;
    /* The first files of GLM-5.2 have no list, and only their context tells them from GLM-5's. */
    if (s->family->has_indexer && !list && s->context >= 1 << 20)
        return require_key(s, meta, KEY_SELECTS, err);
    for (int layer = 0, selects; list && layer < s->layers; layer++) {
        if (!read_element(list, layer, &selects, err))
            return false;
        s->layer_specs[layer].shares_selection = !selects;
    }
    return true;
}

static bool read_layers(model_shape *s, const metadata *meta, error *err) {
    s->layers -= s->mtp_layers;
    /* A shared expert's width, if the file has given one, takes the place of the FFN's. */
    return shape_check_size("the number of layers", s->layers, MODEL_MAX_LAYERS, err) &&
           read_layer_kinds(s, meta, err) && read_indexers(s, meta, err) &&
           require_key(s, meta, KEY_HEADS, err) &&
           read_by_layer(s, meta, KEY_HEADS, offsetof(layer_spec, heads), &s->heads, err) &&
           read_by_layer(s, meta, KEY_KV_HEADS, offsetof(layer_spec, kv_heads), &s->kv_heads, err) &&
           (s->ffn_width ||
            read_by_layer(s, meta, KEY_FFN, offsetof(layer_spec, ffn_width), &s->ffn_width, err));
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

/* This key decides whether the n-grams' other keys are read. */
static bool read_ngram_layer(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    const meta_entry *list = meta_find(meta, full_key(s, KEY_NGRAM_LAYERS, key));
    if (!is_used(s, WITH_GATED_STREAMS) || !list || !list->count)
        return true;
    s->ngrams.hash.size = 1;
    return (list->count == 1 ||
            fail(err, "the key %s lists several layers, but only one is supported", key)) &&
           read_size(list, &s->ngrams.layer, err);
}

static bool read_ngram_lists(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    ngram_list lists[NGRAM_LISTS];
    ngram_lists(&s->ngrams.hash, lists);
    for (const ngram_list *list = lists; list < lists + NGRAM_LISTS; list++) {
        const meta_entry *entry = meta_find(meta, full_key(s, list->key, key));
        for (size_t i = 0; i < list->count; i++) {
            int64_t value;
            if (!entry || !meta_int_at(entry, i, &value) || value < 0)
                return fail_key(key, err);
            list->values[i] = (uint64_t)value;
        }
    }
    return true;
}

/* The type of RoPE scaling decides which other keys are read. */
static bool read_scaling(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    /* A factor without a type is linear. Files older than both keys have rope.scale_linear. */
    const char *scaling = meta_get_string(meta, full_key(s, "rope.scaling.type", key));
    if (!rope_scaling_from_name(scaling ? scaling : "linear", &s->rope.scaling, err) ||
        !read_value(s, meta, "rope.scale_linear", META_F32, &s->rope.factor, err))
        return false;
    return s->rope.scaling < ROPE_LLAMA3 || fail(err, "GGUF has no rope scaling type '%s'", scaling);
}

/* As in llama.cpp, attn_factor multiplies the usual attention factor, and yarn_attn_factor changes nothing:
 * its converter also fills that key from a config's `attn_factor`, which transformers ignores. Our own files
 * keep the product there, free of the ratio's rounding error. Where llama.cpp reads yarn_log_multiplier as a
 * config's mscale_all_dim, that divides it. */
static bool read_rope_extras(model_shape *s, const metadata *meta, error *err) {
    float ratio = 1, stated = 0, all_dims = 0;
    bool truncates = !s->rope.exact_ramp;
    if (!read_value(s, meta, "rope.scaling.attn_factor", META_F32, &ratio, err) ||
        !read_value(s, meta, KEY_YARN_FACTOR, META_F32, &stated, err) ||
        !read_value(s, meta, "rope.scaling.yarn_truncate", META_BOOL, &truncates, err) ||
        (s->family->has_query_growth &&
         !read_value(s, meta, "rope.scaling.yarn_log_multiplier", META_F32, &all_dims, err)))
        return false;
    if (s->rope.scaling == ROPE_YARN && all_dims > 0)
        ratio /= (float)yarn_magnitude(s->rope.factor, all_dims);
    double product = fmin(fmax(ratio * usual_magnitude(s), -1), 1e30);
    s->rope.attention_factor = fabs(stated - product) < 1e-6 * product ? stated : (float)product;
    s->rope.exact_ramp = !truncates;
    if (!s->rope.original_context)
        s->rope.original_context = s->context;
    return true;
}

static bool read_pooling(model_shape *s, const metadata *meta, error *err) {
    key_text key;
    bool encoder = s->family->bidirectional, causal = !encoder;
    int kind = POOLING_NONE;
    int64_t types = 0;
    if (!read_value(s, meta, "attention.causal", META_BOOL, &causal, err) ||
        !read_value(s, meta, "pooling_type", META_U32, &kind, err))
        return false;
    if (causal == encoder)
        return fail(err, "%s is only supported as %s", full_key(s, "attention.causal", key),
                    encoder ? "false" : "true");
    if (kind > (s->family->classifier_tensors ? POOLING_RANK : POOLING_LAST))
        return fail(err, "%s is %d, which is not supported for this architecture",
                    full_key(s, "pooling_type", key), kind);
    s->pooling = encoder && !kind ? POOLING_MEAN : (pooling)kind;
    s->normalizes = true; /* llama.cpp's files don't say, and its server always does */
    meta_get_bool(meta, full_key(s, "pooling_normalize", key), &s->normalizes);
    meta_get_int(meta, KEY_TOKEN_TYPES, &types);
    s->token_types = (int)MIN(MAX(types, 0), INT_MAX);
    return modules_from_metadata(s, meta, err);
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
                       .local_rope.base = 10000};
    if (s->family && s->family->start_metadata)
        s->family->start_metadata(s);
    if (!s->family || !unsupported_check_keys(meta, s->family, err) || !read_scaling(s, meta, err) ||
        !read_pooling(s, meta, err) || !read_ngram_layer(s, meta, err) || !read_table(s, meta, err) ||
        !read_layers(s, meta, err) || !read_sections(s, meta, err) || !read_rope_extras(s, meta, err))
        return false;
    if (s->family->finish_metadata)
        s->family->finish_metadata(s);
    return shape_complete(s, err) && (!is_used(s, WITH_NGRAMS) || read_ngram_lists(s, meta, err));
}

bool shape_from_metadata(model_shape *shape, const metadata *meta, const char *path, error *err) {
    return read_shape(shape, meta, err) || fail_in(err, "%s", path);
}
