/* The RoPE settings in a config.json. transformers 4 writes rope_theta and rope_scaling; 5 gathers both in
 * rope_parameters. */
#include "model/config.h"

#include <math.h>

#include "base/util.h"
#include "model/rope.h"
#include "model/words.h"

#define FIELD(field) offsetof(rope_settings, field)

static const json_t *parameters_for(const json_t *config, const char *layer_type) {
    const json_t *all = json_member(config, "rope_parameters"), *own = json_member(all, layer_type);
    return own ? own : all;
}

const json_t *config_rope_scaling(const json_t *config) {
    const json_t *scaling = json_member(config, "rope_scaling");
    bool is_empty = json_is_object(scaling) && !json_object_size(scaling);
    return scaling && !is_empty ? scaling : parameters_for(config, "full_attention");
}

static bool read_yarn(rope_settings *r, const json_t *scaling, error *err) {
    const config_key keys[] = {
        {"beta_fast", FIELD(beta_fast), KEY_REAL, 0},
        {"beta_slow", FIELD(beta_slow), KEY_REAL, 0},
        {0},
    };
    r->exact_ramp = json_is_false(json_member(scaling, "truncate"));
    double part = json_number_value(json_member(scaling, "mscale"));
    double all = json_number_value(json_member(scaling, "mscale_all_dim"));
    if (r->attention_factor == 0 && part > 0 && all > 0)
        r->attention_factor = (float)(yarn_magnitude(r->factor, part) / yarn_magnitude(r->factor, all));
    return config_read_keys(r, scaling, keys, err);
}

static bool read_scaling(rope_settings *r, const json_t *scaling, int context, error *err) {
    if (scaling && !json_is_object(scaling))
        return fail(err, "rope_scaling and rope_parameters must be objects");
    const char *kind = json_member_string(scaling, "rope_type");
    kind = kind ? kind : json_member_string(scaling, "type");
    if (kind && strcmp(kind, "dynamic") == 0)
        r->dynamic_after = context;
    if (!kind || has_word("default dynamic mrope", kind))
        return true;
    if (json_member(scaling, "long_factor") && has_word("su yarn", kind))
        kind = "longrope"; /* its earlier names */
    if (!rope_scaling_from_name(kind, &r->scaling, err))
        return false;
    bool enlarges = r->scaling == ROPE_YARN || r->scaling == ROPE_LONG;
    bool needs_factor = r->scaling == ROPE_LINEAR || r->scaling == ROPE_LLAMA3;
    const config_key keys[] = {
        {"factor", FIELD(factor), KEY_REAL, needs_factor ? KEY_REQUIRED : 0},
        {r->original_context ? "" : "original_max_position_embeddings", FIELD(original_context), KEY_INT,
         r->original_context ? r->original_context : context},
        {"low_freq_factor", FIELD(low_factor), KEY_REAL, 1},
        {"high_freq_factor", FIELD(high_factor), KEY_REAL, 4},
        {enlarges ? "attention_factor" : "", FIELD(attention_factor), KEY_REAL, 0},
        {0},
    };
    if (!config_read_keys(r, scaling, keys, err))
        return false;
    if (enlarges && r->factor == 0 && r->original_context)
        r->factor = (float)context / (float)r->original_context;
    if (r->scaling == ROPE_LONG && r->attention_factor == 0 && r->factor > 1)
        r->attention_factor = (float)sqrt(1 + log((double)r->factor) / log(r->original_context));
    return r->scaling != ROPE_YARN || read_yarn(r, scaling, err);
}

static bool read_basics(rope_settings *r, const json_t *place, error *err) {
    const config_key keys[] = {
        {"rope_theta", FIELD(base), KEY_REAL, r->base},
        {"partial_rotary_factor", FIELD(fraction), KEY_REAL, r->fraction},
        {0},
    };
    return config_read_keys(r, place, keys, err);
}

bool config_read_rope_settings(rope_settings *r, const json_t *object, int context, error *err) {
    return read_basics(r, object, err) && read_scaling(r, object, context, err);
}

static bool read_sections(model_shape *shape, const json_t *scaling, error *err) {
    const json_t *list = json_member(scaling, "mrope_section");
    for (size_t axis = 0; axis < ROPE_AXES; axis++) {
        const json_t *given = json_array_get(list, axis);
        json_int_t pairs = list ? json_integer_value(given) : shape->family->rope_sections[axis];
        if ((list && !json_is_integer(given)) || pairs < 0 || pairs > MODEL_MAX_PAIRS)
            return fail(err, "mrope_section must list three numbers of pairs");
        shape->rope.sections[axis] = (int)pairs;
    }
    return true;
}

static bool read_local(model_shape *shape, const json_t *config, error *err) {
    rope_settings *r = &shape->local_rope;
    const json_t *own = json_member(json_member(config, "rope_parameters"), "sliding_attention");
    return config_read_rope_settings(r, own, shape->context, err) &&
           ((r->scaling == ROPE_PLAIN && !r->dynamic_after && (r->fraction == 0 || r->fraction == 1)) ||
            fail(err, "the rope of sliding_attention is only supported as default, over whole heads"));
}

bool config_read_rope(model_shape *shape, const json_t *config, error *err) {
    const family *fam = shape->family;
    rope_settings *r = &shape->rope;
    const json_t *scaling = config_rope_scaling(config);
    bool may_be_partial = r->fraction > 0; /* transformers ignores the factor in families without a default */
    r->base = r->base > 0 ? r->base : 10000;
    /* Unless each type of layer has its own settings, this key beside them overrides the one among them. */
    const config_key outer[] = {
        {"original_max_position_embeddings", FIELD(original_context), KEY_INT, r->original_context}, {0}};
    if (fam->windows != WINDOWS_PERIODIC && !config_read_keys(r, config, outer, err))
        return false;
    if (!read_basics(r, config, err) || !read_basics(r, parameters_for(config, "full_attention"), err) ||
        !config_read_rope_settings(r, scaling, shape->context, err))
        return false;
    if (!may_be_partial && r->scaling != ROPE_PROPORTIONAL && r->fraction != 0 && r->fraction != 1)
        return fail(err, "partial_rotary_factor is only supported as 1");
    return (!fam->rope_sections[0] || read_sections(shape, scaling, err)) &&
           (fam->windows != WINDOWS_PERIODIC || read_local(shape, config, err));
}

bool config_read_long_rope(model_shape *shape, const json_t *config, error *err) {
    static const char *const names[] = {"short_factor", "long_factor"};
    size_t pairs = (size_t)shape->rope.dims / 2;
    for (size_t i = 0; shape->rope.scaling == ROPE_LONG && i < COUNT_OF(names); i++) {
        const json_t *list = json_member(config_rope_scaling(config), names[i]);
        for (size_t pair = 0; pair < pairs; pair++) {
            double divisor = json_number_value(json_array_get(list, pair));
            if (json_array_size(list) != pairs || divisor < 1e-6 || divisor > 1e15)
                return fail(err, "%s must list %zu positive numbers", names[i], pairs);
            shape->long_rope[i][pair] = (float)divisor;
        }
    }
    return true;
}
