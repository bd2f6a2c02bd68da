#include "convert/source_settings.h"

#include <string.h>

#include "base/util.h"
#include "chat/chat_template.h"
#include "convert/embedding_settings.h"
#include "convert/supplied_template.h"
#include "model/model.h"
#include "tokenizer/keys.h"
#include "tokenizer/tokenizer.h"

/* A source's identity is the hash of its files in this order. */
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
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "tiktoken.model",
    "tekken.json",
};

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

static bool import_sampling(source *src, const char *folder, error *err) {
    if (!folder)
        return true;
    const char *path = arena_printf(&src->mem, "%s/generation_config.json", folder);
    if (!path || !file_exists(path))
        return path || fail_memory(err);
    json_t *settings = json_read_object(path, err);
    bool ok = settings && set_sampling_defaults(&src->meta, settings, path, err) &&
              set_suppressed(src, settings, path, err);
    json_decref(settings);
    return ok;
}

static bool import_tokenizer(source *src, tokenizer_folders folders, error *err) {
    if (!folders.model && !tokenizer_has_vocabulary(folders.adapter))
        return !tokenizer_has_settings(folders.adapter) ||
               fail(err,
                    "%s: has a tokenizer's settings but no tokenizer.json; copy the base model's there, or "
                    "give the base model as a folder",
                    folders.adapter);
    if (!tokenizer_import_folders(&src->meta, folders, src->vocabulary, err))
        return false;
    if (src->family->needs_bos)
        meta_set_bool(&src->meta, KEY_ADD_BOS, true);
    return true;
}

/* An adapter's templates replace all of the model's. *from is the folder that they came from, or NULL. */
static bool import_templates(metadata *meta, tokenizer_folders folders, const char **from, error *err) {
    metadata own = {0};
    bool ok = !folders.adapter || chat_template_import(&own, folders.adapter, err);
    *from = own.entries.count ? folders.adapter : folders.model;
    for (size_t i = meta->entries.count; own.entries.count && i-- > 0;)
        if (strncmp(meta->entries.items[i].key, CHAT_TEMPLATE_KEY, strlen(CHAT_TEMPLATE_KEY)) == 0)
            meta_remove(meta, meta->entries.items[i].key);
    meta_set_all(meta, &own);
    ok = ok && (own.entries.count || !folders.model || chat_template_import(meta, folders.model, err));
    meta_free(&own);
    return ok;
}

static bool list_files(source *src, tokenizer_folders folders, const char *template_folder, error *err) {
    bool has_json = false;
    for (size_t i = 0; i < COUNT_OF(settings_files); i++) {
        const char *name = settings_files[i];
        bool is_template = strncmp(name, "chat_template.", strlen("chat_template.")) == 0;
        const char *folder = is_template ? template_folder : tokenizer_folder_of(folders, name);
        /* Mistral's folders mostly have both, and tekken.json is then neither read nor downloaded. */
        if (!folder || (has_json && strcmp(name, "tekken.json") == 0))
            continue;
        const char *path = arena_printf(&src->mem, "%s/%s", folder, name);
        path_list *list = folder == folders.model ? &src->files : &src->adapter_files;
        if (!path || (file_exists(path) && !array_push(list, path)))
            return fail_memory(err);
        has_json = has_json || (strcmp(name, "tokenizer.json") == 0 && file_exists(path));
    }
    return true;
}

bool source_import_settings(source *src, error *err) {
    tokenizer_folders folders = {src->file ? NULL : src->origin.path, source_separate_adapter(src)};
    if (!folders.model && !folders.adapter)
        return true;
    const char *template_folder;
    meta_set_string(&src->meta, "general.name", src->name);
    if (!import_sampling(src, tokenizer_folder_of(folders, "generation_config.json"), err) ||
        !import_tokenizer(src, folders, err) || !import_templates(&src->meta, folders, &template_folder, err))
        return false;
    supply_template(&src->meta, folders.model);
    return (!src->pooled || embedding_settings_import(src, err)) &&
           list_files(src, folders, template_folder, err);
}
