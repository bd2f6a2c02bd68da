/* From a Hugging Face config.json to a model's shape. */
#include "model/family.h"

#include <limits.h>

#include "base/util.h"
#include "model/rope.h"
#include "model/words.h"

static bool read_key(model_shape *shape, const json_t *object, const config_key *key, error *err) {
    const json_t *value = NULL;
    char name[WORD_SIZE] = "";
    for (const char *names = key->names; !value && next_word(&names, name);)
        value = json_member(object, name);
    if (!value && key->fallback == KEY_REQUIRED)
        return fail(err, "%s is missing; take config.json from the model's own repository", key->names);
    void *field = (char *)shape + key->offset;
    double number = value ? json_number_value(value) : key->fallback;
    if (key->kind == KEY_BOOL) {
        *(bool *)field = value ? json_is_true(value) : number != 0;
        return !value || json_is_boolean(value) || fail(err, "%s must be true or false", name);
    }
    bool whole = key->kind == KEY_INT;
    if (value && !(json_is_number(value) && number >= 0 && number <= (whole ? INT_MAX : 1e30) &&
                   (!whole || number == (int)number)))
        return fail(err, "%s must be a %snumber, neither negative nor huge", name, whole ? "whole " : "");
    if (whole)
        *(int *)field = (int)number;
    else
        *(float *)field = (float)number;
    return true;
}

static bool read_keys(model_shape *shape, const json_t *object, const config_key *keys, error *err) {
    for (; keys && keys->names; keys++)
        if (!read_key(shape, object, keys, err))
            return false;
    return true;
}

/* A config that asks for what we don't implement would otherwise give wrong answers silently. */
static bool check_assumptions(const family *fam, const json_t *config, error *err) {
    const char *function = json_member_string(config, "hidden_act");
    function = function ? function : json_member_string(config, "activation_function");
    if (function && !has_word(fam->activations, function))
        return fail(err, "the activation '%.80s' is not supported; this family runs: %s", function,
                    fam->activations);
    char key[WORD_SIZE];
    for (const char *list = fam->assumed; next_word(&list, key);) {
        char *expected = key + strcspn(key, "=");
        *expected++ = 0;
        const json_t *value = json_member(config, key);
        if (value && json_is_true(value) != (strcmp(expected, "true") == 0))
            return fail(err, "%s is only supported as %s", key, expected);
    }
    return true;
}

static bool read_yarn(model_shape *shape, const json_t *scaling, error *err) {
    const config_key keys[] = {
        {"beta_fast", SHAPE_FIELD(rope.beta_fast), KEY_REAL, 0},
        {"beta_slow", SHAPE_FIELD(rope.beta_slow), KEY_REAL, 0},
        {"attention_factor", SHAPE_FIELD(rope.attention_factor), KEY_REAL, 0},
        {0},
    };
    if (!read_keys(shape, scaling, keys, err))
        return false;
    rope_settings *r = &shape->rope;
    r->exact_ramp = json_is_false(json_member(scaling, "truncate"));
    if (r->factor == 0 && r->original_context)
        r->factor = (float)shape->context / (float)r->original_context;
    double part = json_number_value(json_member(scaling, "mscale"));
    double all = json_number_value(json_member(scaling, "mscale_all_dim"));
    if (r->attention_factor == 0 && part > 0 && all > 0)
        r->attention_factor = (float)(yarn_magnitude(r->factor, part) / yarn_magnitude(r->factor, all));
    return true;
}

/* transformers 4 writes rope_theta and rope_scaling; 5 gathers both in rope_parameters. */
static bool read_rope(model_shape *shape, const json_t *config, error *err) {
    const json_t *parameters = json_member(config, "rope_parameters");
    const json_t *scaling = json_member(config, "rope_scaling");
    scaling = scaling ? scaling : parameters;
    if (scaling && !json_is_object(scaling))
        return fail(err, "rope_scaling and rope_parameters must be objects");
    const json_t *places[] = {config, parameters, scaling};
    shape->rope.base = shape->rope.base > 0 ? shape->rope.base : 10000;
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const config_key base = {"rope_theta", SHAPE_FIELD(rope.base), KEY_REAL, shape->rope.base};
        const json_t *partial = json_member(places[i], "partial_rotary_factor");
        if (partial && json_number_value(partial) != 1)
            return fail(err, "partial_rotary_factor is only supported as 1");
        if (!read_key(shape, places[i], &base, err))
            return false;
    }
    const char *kind = json_member_string(scaling, "rope_type");
    kind = kind ? kind : json_member_string(scaling, "type");
    /* Dynamic scaling starts only past the model's own context. */
    if (!kind || has_word("default dynamic", kind))
        return true;
    if (!rope_scaling_from_name(kind, &shape->rope.scaling, err))
        return false;
    bool yarn = shape->rope.scaling == ROPE_YARN;
    const config_key keys[] = {
        {"factor", SHAPE_FIELD(rope.factor), KEY_REAL, yarn ? 0 : KEY_REQUIRED},
        {"original_max_position_embeddings", SHAPE_FIELD(rope.original_context), KEY_INT, shape->context},
        {"low_freq_factor", SHAPE_FIELD(rope.low_factor), KEY_REAL, 1},
        {"high_freq_factor", SHAPE_FIELD(rope.high_factor), KEY_REAL, 4},
        {0},
    };
    return read_keys(shape, scaling, keys, err) && (!yarn || read_yarn(shape, scaling, err));
}

static bool read_windows(model_shape *shape, const json_t *config, error *err) {
    static const config_key window = {"sliding_window", SHAPE_FIELD(window), KEY_INT, 0};
    bool switched = shape->family->windows == WINDOWS_SWITCHED;
    if (shape->family->windows == WINDOWS_NEVER ||
        (switched && !json_is_true(json_member(config, "use_sliding_window"))))
        return true;
    if (!read_key(shape, config, &window, err))
        return false;
    const json_t *types = json_member(config, "layer_types");
    json_int_t first = switched ? json_integer_value(json_member(config, "max_window_layers")) : 0;
    for (int layer = 0; layer < shape->layers; layer++) {
        const char *type = json_string_value(json_array_get(types, (size_t)layer));
        if (types && (!type || !has_word("full_attention sliding_attention", type)))
            return fail(err, "layer_types must give full_attention or sliding_attention for layer %d", layer);
        shape->windowed[layer] = shape->window && (type ? type[0] == 's' : layer >= first);
    }
    return true;
}

/* As in sentence-transformers, an encoder whose folder says nothing more gives the mean of its rows. */
static bool read_task(model_shape *shape, const json_t *config, error *err) {
    const char *name = json_string_value(json_array_get(json_member(config, "architectures"), 0));
    bool ranks = shape->family->classifier_tensors && name && strstr(name, "ForSequenceClassification");
    shape->pooling = ranks ? POOLING_RANK : shape->family->encoder ? POOLING_MEAN : POOLING_NONE;
    if (ranks && json_object_size(json_member(config, "id2label")) != 1)
        return fail(err, "a classifier is only supported with one label, as a cross-encoder has");
    if (!shape->family->encoder && json_is_false(json_member(config, "is_causal")))
        return fail(err, "is_causal is only supported as true");
    return true;
}

static bool read_shape(model_shape *shape, const json_t *config, error *err) {
    const char *type = json_member_string(config, "model_type");
    if (!type)
        return fail(err, "model_type is missing; take config.json from the model's own repository");
    const family *fam = family_for_model_type(type, err);
    *shape = (model_shape){.family = fam};
    return fam && check_assumptions(fam, config, err) && read_keys(shape, config, fam->config, err) &&
           read_keys(shape, config, fam->expert_config, err) &&
           (!fam->uses_rope || read_rope(shape, config, err)) && shape_complete(shape, err) &&
           read_windows(shape, config, err) && read_task(shape, config, err);
}

bool shape_from_config(model_shape *shape, const json_t *config, const char *path, error *err) {
    return read_shape(shape, config, err) || fail_in(err, "%s", path);
}
