/* From sentence-transformers' modules.json, and the files that it names, to what follows a model's last
 * layer. */
#include "model/modules.h"

#include <stdio.h>
#include <string.h>

#include "base/file.h"
#include "base/util.h"
#include "model/config.h"

const char *const dense_folders[] = {"2_Dense", "3_Dense"};

static tensor_axis extent_dense_2(extent_site at) {
    return axis_of(at.shape->dense[0].outputs);
}

static tensor_axis extent_dense_3(extent_site at) {
    return axis_of(at.shape->dense[1].outputs);
}

const tensor_rule dense_tensors[] = {
    {"dense_2", "2_Dense/linear", extent_width, extent_dense_2, RULE_OPTIONAL_BIAS},
    {"dense_3", "3_Dense/linear", extent_dense_2, extent_dense_3, RULE_OPTIONAL_BIAS},
    {0},
};

static tensor_axis extent_scores(extent_site at) {
    return axis_of(at.shape->score_rows);
}

const tensor_rule decoder_classifier_tensors[] = {
    {"cls.output", "score", extent_width, extent_scores, 0},
    {0},
};

static int dense_inputs(const model_shape *shape, int index) {
    return index ? shape->dense[index - 1].outputs : shape->width;
}

typedef char key_text[128];

static const char *dense_key(const model_shape *shape, int index, const char *ending, key_text out) {
    snprintf(out, sizeof(key_text), "%s.dense_%d_%s", shape->family->architecture, index + 2, ending);
    return out;
}

void modules_to_metadata(const model_shape *shape, metadata *meta) {
    key_text key;
    /* llama.cpp counts the classifier's rows by these. */
    static const meta_string labels[] = {{"yes", 3}, {"no", 2}};
    snprintf(key, sizeof key, "%s.classifier.output_labels", shape->family->architecture);
    if (shape->pooling == POOLING_RANK && !shape->family->bidirectional)
        meta_set_array(meta, key, META_STRING, labels, COUNT_OF(labels));
    for (int i = 0; i < MODEL_MAX_DENSE && shape->dense[i].outputs; i++) {
        meta_set_u32(meta, dense_key(shape, i, "feat_in", key), (uint32_t)dense_inputs(shape, i));
        meta_set_u32(meta, dense_key(shape, i, "feat_out", key), (uint32_t)shape->dense[i].outputs);
        if (shape->dense[i].has_tanh)
            meta_set_bool(meta, dense_key(shape, i, "tanh", key), true);
    }
}

bool modules_from_metadata(model_shape *shape, const metadata *meta, error *err) {
    key_text key;
    int64_t outputs;
    bool embeds = shape->pooling && shape->pooling != POOLING_RANK;
    shape->score_rows = 2;
    for (int i = 0;
         embeds && i < MODEL_MAX_DENSE && meta_get_int(meta, dense_key(shape, i, "feat_out", key), &outputs);
         i++) {
        if (!shape_check_size(key, outputs, MODEL_MAX_WIDTH, err))
            return false;
        shape->dense[i].outputs = (int)outputs;
        meta_get_bool(meta, dense_key(shape, i, "tanh", key), &shape->dense[i].has_tanh);
    }
    return true;
}

/* A mode is a name in `pooling_mode` or, in older files, a flag of its own. */
static const struct {
    const char *name, *flag;
    pooling kind;
} modes[] = {
    {"mean", "pooling_mode_mean_tokens", POOLING_MEAN},
    {"cls", "pooling_mode_cls_token", POOLING_FIRST},
    {"lasttoken", "pooling_mode_lasttoken", POOLING_LAST},
    {"max", "pooling_mode_max_tokens", POOLING_NONE},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", POOLING_NONE},
    {"weightedmean", "pooling_mode_weightedmean_tokens", POOLING_NONE},
};

/* POOLING_NONE unless exactly one mode is chosen, and is one of ours. */
static pooling chosen_mode(const json_t *settings) {
    const json_t *named = json_member(settings, "pooling_mode");
    const char *name = json_string_value(json_array_size(named) == 1 ? json_array_get(named, 0) : named);
    pooling kind = POOLING_NONE;
    int chosen = 0;
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        if (named ? name && strcmp(name, modes[i].name) == 0
                  : json_is_true(json_member(settings, modes[i].flag))) {
            kind = modes[i].kind;
            chosen++;
        }
    }
    return chosen == 1 ? kind : POOLING_NONE;
}

static bool read_pooling(model_shape *shape, const char *folder, const char *module, arena *mem, error *err) {
    if (!module || !*module || *module == '.' || strchr(module, '/'))
        return fail(err, "%s/modules.json: the Pooling module's path must name a folder beside it", folder);
    const char *path = arena_printf(mem, "%s/%s/config.json", folder, module);
    json_t *settings = path || fail_memory(err) ? json_read_object(path, err) : NULL;
    if (!settings)
        return false;
    shape->pooling = chosen_mode(settings);
    json_decref(settings);
    return shape->pooling || fail(err, "%s: the pooling must be just one of mean, cls and lasttoken", path);
}

static bool use_dense(model_shape *shape, int index, const json_t *settings, error *err) {
    static const char *const places[] = {"module_input_name", "module_output_name"};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        const char *place = json_member_string(settings, places[i]);
        if (place && strcmp(place, "sentence_embedding") != 0)
            return fail(err, "%s is only supported as sentence_embedding", places[i]);
    }
    if (json_is_true(json_member(settings, "use_residual")))
        return fail(err, "use_residual is only supported as false");
    const char *function = json_member_string(settings, "activation_function");
    bool has_tanh = !function || file_has_ending(function, ".Tanh");
    if (!has_tanh && !file_has_ending(function, ".Identity"))
        return fail(err, "the activation '%.80s' is not supported, only Tanh and Identity", function);
    static const config_key keys[] = {
        {"in_features", 0, KEY_INT, KEY_REQUIRED}, {"out_features", sizeof(int), KEY_INT, KEY_REQUIRED}, {0}};
    int sizes[2];
    if (!config_read_keys(sizes, settings, keys, err))
        return false;
    if (sizes[0] != dense_inputs(shape, index))
        return fail(err, "in_features must be %d, as the module before it gives", dense_inputs(shape, index));
    shape->dense[index] = (dense_shape){sizes[1], has_tanh};
    return shape_check_size("out_features", sizes[1], MODEL_MAX_WIDTH, err);
}

static bool read_dense(model_shape *shape, int index, const char *folder, arena *mem, error *err) {
    const char *path = arena_printf(mem, "%s/%s/config.json", folder, dense_folders[index]);
    json_t *settings = path || fail_memory(err) ? json_read_object(path, err) : NULL;
    bool ok = settings && (use_dense(shape, index, settings, err) || fail_in(err, "%s", path));
    json_decref(settings);
    return ok;
}

/* `path` is NULL, or where the module must lie. */
static bool is_module(const json_t *list, size_t index, const char *type, const char *path) {
    const json_t *module = json_array_get(list, index);
    const char *given = json_member_string(module, "type"), *where = json_member_string(module, "path");
    return given && file_has_ending(given, type) && (!path || (where && strcmp(where, path) == 0));
}

/* Reads what follows the Transformer of an embedding model, and moves *at past it. */
static bool read_embedding_modules(model_shape *shape, const json_t *list, size_t *at, const char *folder,
                                   arena *mem, error *err) {
    if (!read_pooling(shape, folder, json_member_string(json_array_get(list, (*at)++), "path"), mem, err))
        return false;
    for (int i = 0; i < MODEL_MAX_DENSE && is_module(list, *at, ".Dense", dense_folders[i]); i++, ++*at)
        if (!read_dense(shape, i, folder, mem, err))
            return false;
    shape->normalizes = is_module(list, *at, ".Normalize", NULL);
    *at += shape->normalizes;
    shape->tied = true; /* a decoder that is pooled needs no head, and is mostly saved without one */
    return true;
}

static bool read_modules(model_shape *shape, const json_t *list, const char *folder, arena *mem, error *err) {
    if (!json_array_size(list))
        return fail(err, "%s/modules.json: must be a list of modules; download it again", folder);
    size_t at = is_module(list, 0, ".Transformer", NULL);
    bool is_open = at && shape->pooling != POOLING_RANK;
    if (is_open && is_module(list, at, ".Pooling", NULL)) {
        if (!read_embedding_modules(shape, list, &at, folder, mem, err))
            return false;
    } else if (is_open && shape->family->classifier_tensors == decoder_classifier_tensors &&
               is_module(list, at, ".LogitScore", LOGIT_SCORE_FOLDER)) {
        shape->pooling = POOLING_RANK;
        at++;
    }
    const char *type = json_member_string(json_array_get(list, at), "type");
    return at == json_array_size(list) || fail(err,
                                               "%s/modules.json: the module '%.100s' is not supported here; "
                                               "docs/embeddings.md lists those that are",
                                               folder, type ? type : "");
}

bool shape_read_modules(model_shape *shape, const char *folder, error *err) {
    arena mem = {0};
    const char *path = arena_printf(&mem, "%s/modules.json", folder);
    bool ok = path || fail_memory(err);
    if (ok && file_exists(path)) {
        json_t *list = json_read_file(path, err);
        ok = list && read_modules(shape, list, folder, &mem, err);
        json_decref(list);
    }
    arena_free(&mem);
    return ok;
}
