/* From a Hugging Face config.json to a model's shape. */
#include "model/config.h"

#include <limits.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/words.h"

static bool read_key(void *fields, const json_t *object, const config_key *key, error *err) {
    const json_t *value = NULL;
    char name[WORD_SIZE] = "";
    for (const char *names = key->names; !value && next_word(&names, name);)
        value = json_member(object, name);
    if (!value && key->fallback == KEY_REQUIRED)
        return fail(err, "%s is missing; take config.json from the model's own repository", key->names);
    void *field = (char *)fields + key->offset;
    bool cleared = key->kind == KEY_INT_OR_NULL && json_is_null(json_object_get(object, name));
    double number = value || cleared ? json_number_value(value) : key->fallback;
    if (key->kind == KEY_BOOL) {
        *(bool *)field = value ? json_is_true(value) : number != 0;
        return !value || json_is_boolean(value) || fail(err, "%s must be true or false", name);
    }
    bool whole = key->kind != KEY_REAL;
    if (value && !(json_is_number(value) && number >= 0 && number <= (whole ? INT_MAX : 1e30) &&
                   (!whole || number == (int)number)))
        return fail(err, "%s must be a %snumber, neither negative nor huge", name, whole ? "whole " : "");
    if (whole)
        *(int *)field = (int)number;
    else
        *(float *)field = (float)number;
    return true;
}

bool config_read_keys(void *fields, const json_t *object, const config_key *keys, error *err) {
    for (; keys && keys->names; keys++)
        if (!read_key(fields, object, keys, err))
            return false;
    return true;
}

static bool has_field(const config_key *keys, size_t offset) {
    while (keys && keys->names && keys->offset != offset)
        keys++;
    return keys && keys->names;
}

static bool read_family_keys(model_shape *shape, const json_t *config, error *err) {
    const family *fam = shape->family;
    for (const config_key *key = fam->config; key->names; key++)
        if (!has_field(fam->own_config, key->offset) && !has_field(fam->expert_config, key->offset) &&
            !read_key(shape, config, key, err))
            return false;
    return config_read_keys(shape, config, fam->own_config, err) &&
           config_read_keys(shape, config, fam->expert_config, err);
}

/* `expected` is a word of a family's `assumed`. */
static bool has_value(const json_t *value, const char *expected) {
    if (json_is_string(value))
        return strcmp(json_string_value(value), expected) == 0;
    if (strcmp(expected, "none") == 0)
        return json_is_array(value) && !json_array_size(value);
    double number = strcmp(expected, "true") == 0 ? 1 : strtod(expected, NULL);
    return json_is_boolean(value) ? json_is_true(value) == number
                                  : json_is_number(value) && json_number_value(value) == number;
}

/* A config that asks for what we don't implement would otherwise give wrong answers silently. */
static bool check_assumptions(const family *fam, const json_t *config, error *err) {
    char key[WORD_SIZE];
    for (const char *list = fam->activation_keys ? fam->activation_keys : "hidden_act";
         next_word(&list, key);) {
        const char *function = json_member_string(config, key);
        if (function && !has_word(fam->activations, function))
            return fail(err, "the activation '%.80s' is not supported; this family runs: %s", function,
                        fam->activations);
    }
    for (const char *list = fam->assumed; next_word(&list, key);) {
        char *expected = key + strcspn(key, "=");
        *expected++ = 0;
        const json_t *value = json_member(config, key);
        if (value && !has_value(value, expected))
            return fail(err, "%s is only supported as %s", key, expected);
    }
    return fam->reads_layer_configs || !json_object_size(json_member(config, "per_layer_config")) ||
           fail(err, "per_layer_config is not supported for this model_type");
}

/* Gives the mixer and window of `kind` to the layers that `layer_types` calls `type`. Without that list, to
 * those from `first` on, but not the last of each `period`. */
static bool mark_layers(model_shape *shape, const json_t *config, const char *type, int first, int period,
                        layer_spec kind, error *err) {
    const json_t *types = json_member(config, "layer_types");
    for (int layer = 0; layer < shape->layers; layer++) {
        const char *listed = json_string_value(json_array_get(types, (size_t)layer));
        bool is_type = listed && strcmp(listed, type) == 0;
        bool attends =
            listed &&
            (strcmp(listed, attention_mixer.layer_type) == 0 ||
             (shape->family->has_indexer &&
              has_word("indexed_attention qwen_sparse_attention deepseek_sparse_attention", listed)));
        if (types && !is_type && !attends)
            return fail(err, "layer_types must give full_attention or %s for layer %d", type, layer);
        if (types ? is_type : layer >= first && (!period || (layer + 1) % period))
            shape->layer_specs[layer] = kind;
    }
    return true;
}

static bool read_count(const json_t *config, const char *name, int fallback, int *out, error *err) {
    return read_key(out, config, &(config_key){name, 0, KEY_INT, fallback}, err);
}

static bool read_layer_kinds(model_shape *shape, const json_t *config, error *err) {
    window_style style = shape->family->windows;
    const mixer *recurrent = shape->family->recurrent_mixer;
    int first = 0, period = style == WINDOWS_ALTERNATING ? 2 : 0;
    if (!shape_check_size("the number of layers", shape->layers, MODEL_MAX_LAYERS, err))
        return false;
    if (recurrent)
        return read_count(config, "full_attention_interval", 4, &period, err) &&
               mark_layers(shape, config, recurrent->layer_type, 0, period, (layer_spec){.mixer = recurrent},
                           err);
    if (style == WINDOWS_SWITCHED && !json_is_true(json_member(config, "use_sliding_window")))
        shape->window = 0;
    return !shape->window ||
           ((style != WINDOWS_SWITCHED || read_count(config, "max_window_layers", 28, &first, err)) &&
            (style != WINDOWS_PERIODIC || read_count(config, "sliding_window_pattern", 6, &period, err)) &&
            mark_layers(shape, config, "sliding_attention", first, period,
                        (layer_spec){.window = shape->window}, err));
}

/* What a config with a `text_config` says outside it. */
static void read_wrapper(model_shape *shape, const json_t *wrapper) {
    shape->tied = shape->tied || json_is_true(json_member(wrapper, "tie_word_embeddings"));
    const json_t *tower = json_member(wrapper, "vision_config");
    const json_t *taps = json_member(tower, "deepstack_visual_indexes");
    if (shape->family->has_deepstack && tower)
        shape->deepstack = taps ? (int)MIN(json_array_size(taps), INT_MAX) : 3;
}

/* As in sentence-transformers, an encoder whose folder says nothing more gives the mean of its rows. */
static bool read_task(model_shape *shape, const json_t *config, error *err) {
    const char *name = json_string_value(json_array_get(json_member(config, "architectures"), 0));
    bool ranks = shape->family->classifier_tensors && name && strstr(name, "ForSequenceClassification");
    shape->pooling = ranks ? POOLING_RANK : shape->family->bidirectional ? POOLING_MEAN : POOLING_NONE;
    shape->score_rows = ranks;
    shape->tied = shape->tied || ranks; /* a classifier takes the place of the LM head */
    if (ranks && json_object_size(json_member(config, "id2label")) != 1)
        return fail(err, "a classifier is only supported with one label, as a cross-encoder has");
    if (!shape->family->bidirectional && json_is_false(json_member(config, "is_causal")))
        return fail(err, "is_causal is only supported as true");
    return true;
}

static bool read_shape(model_shape *shape, const json_t *whole, error *err) {
    const char *type = json_member_string(whole, "model_type");
    if (!type)
        return fail(err, "model_type is missing; take config.json from the model's own repository");
    const json_t *inner = json_member(whole, "text_config");
    const family *fam = family_for_model_type(type, inner ? inner : whole, err);
    const json_t *config = inner && fam && fam->source_towers ? inner : whole;
    *shape = (model_shape){.family = fam};
    if (!fam || !check_assumptions(fam, config, err) || !read_family_keys(shape, config, err))
        return false;
    if (config != whole)
        read_wrapper(shape, whole);
    return read_layer_kinds(shape, config, err) &&
           (!fam->uses_rope || config_read_rope(shape, config, err)) &&
           (!fam->finish_config || fam->finish_config(shape, config, err)) && shape_complete(shape, err) &&
           config_read_long_rope(shape, config, err) && read_task(shape, config, err);
}

bool shape_from_config(model_shape *shape, const json_t *config, const char *path, error *err) {
    return read_shape(shape, config, err) || fail_in(err, "%s", path);
}
