/* From sentence-transformers' modules.json, and the files that it names, to a model's pooling. */
#include "model/family.h"

#include <string.h>

#include "base/file.h"
#include "base/util.h"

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

static bool read_modules(model_shape *shape, const json_t *list, const char *folder, arena *mem, error *err) {
    static const char *const order[] = {".Transformer", ".Pooling", ".Normalize"};
    size_t count = json_array_size(list), most = shape->pooling == POOLING_RANK ? 1 : COUNT_OF(order);
    if (!count)
        return fail(err, "%s/modules.json: must be a list of modules; download it again", folder);
    for (size_t i = 0; i < count; i++) {
        const char *type = json_member_string(json_array_get(list, i), "type");
        if (i >= most || !type || !file_has_ending(type, order[i]))
            return fail(err,
                        "%s/modules.json: the module '%.100s' is not supported; choose a model with only "
                        "Transformer, Pooling and Normalize",
                        folder, type ? type : "");
    }
    if (count == 1)
        return true;
    shape->normalizes = count == COUNT_OF(order);
    shape->tied = true; /* a decoder that is pooled needs no head, and is mostly saved without one */
    return read_pooling(shape, folder, json_member_string(json_array_get(list, 1), "path"), mem, err);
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
