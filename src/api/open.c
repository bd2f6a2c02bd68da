/* Opening a model, and what an open one says of itself. */
#include <stdlib.h>
#include <string.h>

#include "api/shared.h"
#include "base/choice.h"
#include "base/spelling.h"
#include "base/util.h"
#include "convert/resolve.h"
#include "server/fields.h"

/* `wanted.draft_path` is still the name that the caller gave. */
static bool open_session(ingot_model *handle, const char *quant, session_options wanted, error *err) {
    int threads = wanted.backend.threads;
    if (threads < 0 || wanted.backend.context < 0)
        return fail_as(err, ERROR_USAGE, "threads and context must be 0 or more");
    char *path = resolve_model(handle->name, quant, threads, err);
    bool drafts = wanted.draft_path && !wanted.no_speculation;
    handle->draft_path = path && drafts ? resolve_model(wanted.draft_path, NULL, threads, err) : NULL;
    wanted.draft_path = handle->draft_path;
    handle->run = path && (handle->draft_path || !drafts) ? session_open(path, &wanted, err) : NULL;
    free(path);
    return handle->run;
}

static ingot_model *open_model(const char *name, const char *quant, const session_options *wanted,
                               ingot_error *err) {
    log_hook_install();
    error cause = {0};
    size_t size = strlen(name) + 1;
    ingot_model *handle = calloc(1, sizeof *handle + size);
    if (handle)
        memcpy(handle->name, name, size);
    locale_t before = c_locale_enter();
    bool ok = handle ? open_session(handle, quant, *wanted, &cause) : fail_memory(&cause);
    c_locale_leave(before);
    if (export_error(ok, &cause, err))
        return handle;
    ingot_close(handle);
    return NULL;
}

ingot_model *ingot_open(const char *name, const ingot_options *options, ingot_error *err) {
    ingot_options given = options ? *options : (ingot_options){0};
    session_options wanted = {.backend = {.threads = given.threads, .context = given.context},
                              .engine = {.cache_dir = given.cache_dir},
                              .no_speculation = given.no_speculation,
                              .draft_path = given.draft,
                              .vision.off = true}; /* an ingot_message has no images */
    return open_model(name, given.quant, &wanted, err);
}

static bool check_names(json_t *options, problem *why) {
    static const char *const known[] = {"quant",       "threads",     "context",   "device",
                                        "gpu_layers",  "gpu_memory",  "kv_type",   "exact",
                                        "parallel",    "pool_tokens", "cache_dir", "draft",
                                        "speculation", "mmproj",      "images",    "chat_template_file"};
    const char *name;
    json_t *value;
    json_object_foreach (options, name, value) {
        suggestion state = {.typed = name};
        for (size_t i = 0; i < COUNT_OF(known); i++)
            suggestion_offer(&state, known[i]);
        if (!state.best)
            return refuse_field(why, name, "is not an option");
        if (strcmp(state.best, name) != 0)
            return refuse_field(why, name, "is not an option; did you mean %s?", state.best);
    }
    return true;
}

/* `choices` is "a|b|c", and *out becomes the index of the one that is named. */
static bool read_choice(const json_t *options, const char *name, const char *choices, int *out,
                        problem *why) {
    const char *word = NULL;
    error err;
    if (!field_string(options, name, &word, why))
        return false;
    *out = word ? choice_find(choices, word, &err) : 0;
    return *out >= 0 || refuse_field(why, name, "is wrong: %s", err.message);
}

static bool read_size(const json_t *options, const char *name, uint64_t *out, problem *why) {
    const char *text = NULL;
    error err;
    return field_string(options, name, &text, why) &&
           (!text || parse_size(text, out, &err) || refuse_field(why, name, "is wrong: %s", err.message));
}

static bool read_backend(const json_t *options, backend_options *out, problem *why) {
    int where = 0, cache = 0, layers = -1, pool = 0;
    bool ok = field_int(options, "threads", 0, 1024, &out->threads, why) &&
              field_int(options, "context", 0, MODEL_MAX_CONTEXT, &out->context, why) &&
              read_choice(options, "device", DEVICE_NAMES, &where, why) &&
              read_choice(options, "kv_type", CACHE_TYPE_NAMES, &cache, why) &&
              field_int(options, "gpu_layers", -1, 1 << 20, &layers, why) &&
              read_size(options, "gpu_memory", &out->gpu_memory, why) &&
              field_int(options, "pool_tokens", 0, 1 << 30, &pool, why) &&
              field_bool(options, "exact", &out->exact, why);
    out->device = (device)where;
    out->cache = (cache_type)cache;
    out->gpu_layers = layers > 0 ? layers : layers == 0 ? -1 : 0; /* the backend's 0 means "as many as fit" */
    out->cache_tokens = pool;
    return ok;
}

static bool read_options(json_t *options, const char **quant, session_options *out, problem *why) {
    bool speculation = true, images = true;
    bool ok = check_names(options, why) && read_backend(options, &out->backend, why) &&
              field_string(options, "quant", quant, why) &&
              field_int(options, "parallel", 1, 4096, &out->engine.max_running, why) &&
              field_string(options, "cache_dir", &out->engine.cache_dir, why) &&
              field_string(options, "chat_template_file", &out->template_path, why) &&
              field_string(options, "draft", &out->draft_path, why) &&
              field_bool(options, "speculation", &speculation, why) &&
              field_string(options, "mmproj", &out->vision.path, why) &&
              field_bool(options, "images", &images, why);
    out->no_speculation = !speculation;
    out->vision.off = !images;
    return ok;
}

ingot_model *ingot_open_json(const char *name, const char *options, ingot_error *err) {
    json_t *given = import_object(options ? options : "{}", "the options", err);
    session_options wanted = {.may_embed = true};
    const char *quant = NULL;
    problem why;
    bool ok = given && export_problem(read_options(given, &quant, &wanted, &why), &why, err);
    ingot_model *handle = ok ? open_model(name, quant, &wanted, err) : NULL;
    if (handle)
        handle->options = given;
    else
        json_decref(given);
    return handle;
}

void ingot_close(ingot_model *handle) {
    if (!handle)
        return;
    session_close(handle->run);
    json_decref(handle->options);
    free(handle->draft_path);
    free(handle);
}

const char *ingot_device(const ingot_model *handle) {
    return handle->run->device->description;
}

int ingot_context(const ingot_model *handle) {
    return session_context(handle->run);
}

const char *ingot_version(void) {
    return INGOT_VERSION;
}
