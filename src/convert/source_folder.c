#include "convert/source_folder.h"

#include <stdio.h>
#include <string.h>

#include "base/util.h"
#include "chat/chat_template.h"
#include "model/model.h"
#include "tokenizer/keys.h"
#include "tokenizer/tokenizer.h"

static const char *const settings_files[] = {
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.txt",
    "modules.json",
};

/* Matches a checkpoint's tensors with a family's. */
typedef struct binder {
    source *src;
    const json_t *config;
    const model_shape *shape;
    bool *used; /* for each of the checkpoint's tensors */
} binder;

static const safe_tensor *find_stored(const binder *b, const tensor_spec *spec) {
    for (size_t i = 0; i < COUNT_OF(spec->sources); i++) {
        const safe_tensor *t =
            spec->sources[i] ? safetensors_find(&b->src->checkpoint, spec->sources[i]) : NULL;
        if (t)
            return t;
    }
    return NULL;
}

static const safe_tensor *find_stored_as(const binder *b, const char *gguf_name) {
    for (size_t i = 0; i < b->src->specs.count; i++)
        if (strcmp(b->src->specs.items[i].name, gguf_name) == 0)
            return find_stored(b, &b->src->specs.items[i]);
    return NULL;
}

static bool same_bytes(const safe_tensor *a, const safe_tensor *b) {
    char ours[1 << 15], theirs[sizeof ours];
    uint64_t size = a->value_count * a->value_size;
    bool same = a->value_count == b->value_count && strcmp(a->dtype, b->dtype) == 0;
    for (uint64_t at = 0; same && at < size; at += sizeof ours) {
        size_t step = MIN(sizeof ours, size - at);
        same = file_read_at(a->file, a->offset + at, ours, step, NULL) &&
               file_read_at(b->file, b->offset + at, theirs, step, NULL) && memcmp(ours, theirs, step) == 0;
    }
    return same;
}

/* A tied model's one matrix may be saved under either name, or twice. Two that differ are both kept, as
 * transformers keeps them. */
static const safe_tensor *choose_stored(const binder *b, const tensor_spec *spec) {
    const safe_tensor *t = find_stored(b, spec);
    if (t)
        b->used[t - b->src->checkpoint.tensors.items] = true;
    if (b->shape->tied && !t && strcmp(spec->name, "token_embd.weight") == 0)
        return find_stored_as(b, "output.weight");
    if (b->shape->tied && t && strcmp(spec->name, "output.weight") == 0) {
        const safe_tensor *embedding = find_stored_as(b, "token_embd.weight");
        return embedding && !same_bytes(embedding, t) ? t : NULL;
    }
    return t;
}

/* Leaves out->values NULL for an optional tensor that is absent. */
static bool bind_matrix(const binder *b, const tensor_spec *spec, stored_matrix *out, error *err) {
    const safe_tensor *stored = choose_stored(b, spec);
    if (!stored)
        return spec->optional ||
               fail(err, "%s: the weights lack tensor %s, which config.json calls for; download both again",
                    b->src->origin.path, spec->sources[0]);
    if (!stored_matrix_bind(out, &b->src->checkpoint, stored, spec->transposed, b->config, err))
        return false;
    if (out->columns != spec->dims[0] || out->rows != spec->dims[1])
        return fail(err,
                    "%s: tensor %s is %zu by %zu but config.json makes it %zu by %zu; download both again",
                    stored->file->path, stored->name, out->rows, out->columns, (size_t)spec->dims[1],
                    (size_t)spec->dims[0]);
    return true;
}

/* The spec with `middle` for the '#' in its sources; and unless `keeps_rest`, for what follows as well. */
static bool fill_mark(const binder *b, const tensor_spec *spec, const char *middle, bool keeps_rest,
                      tensor_spec *out, error *err) {
    *out = *spec;
    for (size_t i = 0; i < COUNT_OF(spec->sources); i++) {
        const char *name = spec->sources[i];
        if (!name)
            continue;
        int mark = (int)strcspn(name, "#");
        out->sources[i] =
            arena_printf(&b->src->mem, "%.*s%s%s", mark, name, middle, keeps_rest ? name + mark + 1 : "");
        if (!out->sources[i])
            return fail_memory(err);
    }
    return true;
}

/* One tensor holds every expert's matrix, with gate and up together. As in transformers, the matrices count
 * as transposed only if they don't fit otherwise. */
static bool bind_stacked(const binder *b, const tensor_spec *spec, const safe_tensor *stored,
                         stored_matrix *experts, error *err) {
    size_t columns = spec->dims[0], rows = spec->dims[1], count = spec->dims[2];
    size_t all_rows = spec->flags & (RULE_FIRST_HALF | RULE_SECOND_HALF) ? 2 * rows : rows;
    bool transposed = stored->shape[1] != all_rows;
    if (stored->dim_count != 3 || stored->shape[0] != count || stored->shape[1 + transposed] != all_rows ||
        stored->shape[2 - transposed] != columns)
        return fail(err,
                    "%s: tensor %s is not %zu by %zu by %zu, as config.json makes it; download both again",
                    stored->file->path, stored->name, count, all_rows, columns);
    stored_matrix whole;
    if (!stored_matrix_bind(&whole, &b->src->checkpoint, stored, transposed, b->config, err))
        return false;
    for (size_t expert = 0; expert < count; expert++) {
        stored_matrix *part = &experts[expert];
        *part = whole;
        part->rows = rows;
        part->columns = columns;
        part->top = expert * stored->shape[1];
        *(transposed ? &part->left : &part->top) += spec->flags & RULE_SECOND_HALF ? rows : 0;
    }
    return true;
}

static bool bind_numbered(const binder *b, const tensor_spec *spec, stored_matrix *experts, error *err) {
    for (size_t expert = 0; expert < spec->dims[2]; expert++) {
        char number[24];
        snprintf(number, sizeof number, "%zu", expert);
        tensor_spec one;
        if (!fill_mark(b, spec, number, true, &one, err) || !bind_matrix(b, &one, &experts[expert], err))
            return false;
    }
    return true;
}

static bool bind_experts(const binder *b, source_tensor *t, error *err) {
    stored_matrix *experts = ARENA_NEW(&b->src->mem, stored_matrix, t->spec->dims[2]);
    if (!experts)
        return fail_memory(err);
    tensor_spec all;
    bool is_half = t->spec->flags & (RULE_FIRST_HALF | RULE_SECOND_HALF);
    if (!fill_mark(b, t->spec, is_half ? "gate_up_proj" : "down_proj", false, &all, err))
        return false;
    const safe_tensor *stacked = choose_stored(b, &all);
    if (!(stacked ? bind_stacked(b, t->spec, stacked, experts, err)
                  : bind_numbered(b, t->spec, experts, err)))
        return false;
    t->experts = experts;
    t->matrix = experts[0];
    return true;
}

static bool bind_spec(const binder *b, const tensor_spec *spec, error *err) {
    source_tensor t = {.info = {spec->name, TYPE_F32, spec->dim_count, .data = spec->generated},
                       .spec = spec};
    memcpy(t.info.dims, spec->dims, sizeof t.info.dims);
    if (!spec->generated &&
        !(spec->dim_count == 3 ? bind_experts(b, &t, err) : bind_matrix(b, spec, &t.matrix, err)))
        return false;
    bool absent = spec->idle || (!spec->generated && !t.matrix.values);
    return absent || array_push(&b->src->tensors, t) || fail_memory(err);
}

static bool bind_tensors(source *src, const json_t *config, const model_shape *shape, error *err) {
    binder b = {src, config, shape, ARENA_NEW(&src->mem, bool, src->checkpoint.tensors.count)};
    if (!b.used)
        return fail_memory(err);
    if (!shape_list_tensors(shape, &src->mem, &src->specs, err))
        return false;
    for (size_t i = 0; i < src->specs.count; i++)
        if (!bind_spec(&b, &src->specs.items[i], err))
            return false;
    for (size_t i = 0; i < src->checkpoint.tensors.count; i++) {
        const safe_tensor *t = &src->checkpoint.tensors.items[i];
        if (!b.used[i] && !checkpoint_is_scale(t->name) && !family_ignores_source(shape->family, t->name))
            return fail(err,
                        "%s: tensor %s has no place in the %s model that config.json describes; "
                        "check that the two belong together",
                        t->file->path, t->name, shape->family->architecture);
    }
    return true;
}

static bool set_sampling_defaults(metadata *meta, const json_t *settings, const char *path, error *err) {
    static const struct {
        const char *theirs, *ours;
        meta_type type;
    } keys[] = {
        {"temperature", "general.sampling.temp", META_F32},
        {"top_k", "general.sampling.top_k", META_I32},
        {"top_p", "general.sampling.top_p", META_F32},
        {"min_p", "general.sampling.min_p", META_F32},
        {"repetition_penalty", "general.sampling.penalty_repeat", META_F32},
    };
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = json_member(settings, keys[i].theirs);
        if (!value)
            continue;
        double number = MAX(json_number_value(value), 0); /* some models switch top_k off with -1 */
        if (!json_is_number(value) || number > INT32_MAX)
            return fail(err, "%s: %s must be a number of ordinary size, without quotes", path,
                        keys[i].theirs);
        if (keys[i].type == META_I32)
            meta_set_scalar(meta, keys[i].ours, META_I32, &(int32_t){(int32_t)number});
        else
            meta_set_f32(meta, keys[i].ours, (float)number);
    }
    if (json_is_false(json_member(settings, "do_sample")))
        meta_set_f32(meta, "general.sampling.temp", 0);
    return true;
}

static bool set_suppressed(source *src, const json_t *settings, const char *path, error *err) {
    const json_t *list = json_member(settings, "suppress_tokens");
    size_t count = json_array_size(list);
    int32_t *ids = ARENA_NEW(&src->mem, int32_t, count);
    if (!ids)
        return fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        json_int_t id = json_integer_value(json_array_get(list, i));
        if (!json_is_integer(json_array_get(list, i)) || id < 0 || id > INT32_MAX)
            return fail(err, "%s: suppress_tokens must list the ids of tokens", path);
        ids[i] = (int32_t)id;
    }
    if (count)
        meta_set_array(&src->meta, MODEL_SUPPRESSED_KEY, META_I32, ids, count);
    return true;
}

static bool import_sampling(source *src, error *err) {
    const char *path = arena_printf(&src->mem, "%s/generation_config.json", src->origin.path);
    if (!path || !file_exists(path))
        return path || fail_memory(err);
    json_t *settings = json_read_object(path, err);
    bool ok = settings && set_sampling_defaults(&src->meta, settings, path, err) &&
              set_suppressed(src, settings, path, err);
    json_decref(settings);
    return ok;
}

static bool gather_metadata(source *src, const model_shape *shape, error *err) {
    const char *name = source_name(&src->origin, &src->mem);
    if (!name)
        return fail_memory(err);
    shape_to_metadata(shape, &src->meta);
    src->pooled = shape->pooling != POOLING_NONE;
    src->gguf_only = shape->family->gguf_only;
    meta_set_string(&src->meta, "general.type", "model");
    meta_set_string(&src->meta, "general.name", name);
    if (!import_sampling(src, err) ||
        !tokenizer_import(&src->meta, src->origin.path, (size_t)shape->vocabulary, err))
        return false;
    if (shape->family->needs_bos)
        meta_set_bool(&src->meta, KEY_ADD_BOS, true);
    return chat_template_import(&src->meta, src->origin.path, err);
}

static bool list_files(source *src, error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < src->checkpoint.file_count; i++)
        ok = array_push(&src->files, src->checkpoint.files[i].path);
    for (size_t i = 0; ok && i < COUNT_OF(settings_files); i++) {
        const char *path = arena_printf(&src->mem, "%s/%s", src->origin.path, settings_files[i]);
        ok = path && (!file_exists(path) || array_push(&src->files, path));
    }
    return ok || fail_memory(err);
}

static void explain_no_config(const char *folder, arena *mem, error *err) {
    const char *adapter = arena_printf(mem, "%s/adapter_config.json", folder);
    if (adapter && file_exists(adapter))
        fail(err, "%s: is an adapter, not a model; give its base model, and this folder as --lora", folder);
    else
        fail(err, "%s: has no config.json; give a Hugging Face model's folder or a GGUF file", folder);
}

static json_t *read_config(const char *folder, model_shape *shape, error *err) {
    arena mem = {0};
    const char *path = arena_printf(&mem, "%s/config.json", folder);
    json_t *config = NULL;
    if (!path)
        fail_memory(err);
    else if (!file_exists(path))
        explain_no_config(folder, &mem, err);
    else
        config = json_read_object(path, err);
    if (config &&
        !(shape_from_config(shape, config, path, err) && checkpoint_check_config(config, path, err))) {
        json_decref(config);
        config = NULL;
    }
    arena_free(&mem);
    return config;
}

bool source_check_folder(const char *folder, error *err) {
    model_shape shape;
    json_t *config = read_config(folder, &shape, err);
    bool ok = config != NULL;
    json_decref(config);
    return ok;
}

/* transformers saves a model without its predictor, whatever the config says. */
static bool open_weights(source *src, model_shape *shape, error *err) {
    if (!safetensors_open_folder(&src->checkpoint, src->origin.path, err))
        return false;
    shape->mtp_layers = 0;
    for (size_t i = 0; i < src->checkpoint.tensors.count; i++)
        shape->mtp_layers |= family_source_is_mtp(shape->family, src->checkpoint.tensors.items[i].name);
    return true;
}

bool source_load_folder(source *src, error *err) {
    model_shape shape;
    json_t *config = read_config(src->origin.path, &shape, err);
    bool ok = config && shape_read_modules(&shape, src->origin.path, err) && open_weights(src, &shape, err) &&
              bind_tensors(src, config, &shape, err) && gather_metadata(src, &shape, err) &&
              list_files(src, err);
    json_decref(config);
    return ok;
}
