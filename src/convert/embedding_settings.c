#include "convert/embedding_settings.h"

#include "base/file.h"
#include "base/util.h"
#include "model/pooler.h"

typedef struct settings_file {
    const char *path;
    json_t *value; /* NULL if there is no such file */
} settings_file;

static bool read_optional(settings_file *out, const char *folder, const char *name, arena *mem, error *err) {
    out->path = name ? arena_printf(mem, "%s/%s", folder, name) : NULL;
    if (!out->path)
        return fail_memory(err);
    return !file_exists(out->path) || (out->value = json_read_file(out->path, err));
}

static bool check_transformer(const settings_file *file, error *err) {
    static const char *const overrides[] = {"config_args", "config_kwargs", "processing_kwargs",
                                            "query_expansion"};
    for (size_t i = 0; i < COUNT_OF(overrides); i++) {
        const json_t *given = json_member(file->value, overrides[i]);
        if (json_object_size(given) > (json_object_get(given, "trust_remote_code") != NULL))
            return fail(err, "%s: %s is not supported; save the model without it", file->path, overrides[i]);
    }
    return !json_member(json_member(file->value, "modality_config"), "message") ||
           fail(err,
                "%s: modality_config puts each text through the chat template, which is not supported; "
                "remove its \"message\" entry and have the client send rendered texts",
                file->path);
}

static bool store_dimensions(metadata *meta, const settings_file *file, error *err) {
    const json_t *given = json_member(file->value, "truncate_dim");
    json_int_t count = json_integer_value(given);
    if (given && (count < 1 || count > INT32_MAX))
        return fail(err, "%s: truncate_dim must be a positive integer, without quotes", file->path);
    if (given)
        meta_set_u32(meta, EMBEDDING_DIMENSIONS_KEY, (uint32_t)count);
    return true;
}

/* The order is that of sentence-transformers. A tokenizer without a limit has a huge one. */
static void store_max_tokens(metadata *meta, const json_t *transformer, const json_t *tokenizer_config) {
    const json_t *const places[] = {
        json_member(json_member(transformer, "processor_kwargs"), "model_max_length"),
        json_member(json_member(transformer, "tokenizer_args"), "model_max_length"),
        json_member(transformer, "max_seq_length"),
        json_member(tokenizer_config, "model_max_length"),
    };
    const json_t *given = NULL;
    for (size_t i = 0; !given && i < COUNT_OF(places); i++)
        given = places[i];
    double count = json_number_value(given);
    if (count >= 1 && count <= MODEL_MAX_CONTEXT)
        meta_set_u32(meta, EMBEDDING_MAX_TOKENS_KEY, (uint32_t)count);
}

static bool store_prompt(metadata *meta, const settings_file *file, const settings_file *pooling_file,
                         error *err) {
    const char *name = json_member_string(file->value, "default_prompt_name");
    if (!name)
        return true;
    const char *prompt = json_member_string(json_member(file->value, "prompts"), name);
    if (!prompt)
        return fail(err, "%s: default_prompt_name is '%.100s', which prompts does not list", file->path,
                    name);
    if (!*prompt)
        return true;
    if (!pooling_file->value || json_is_false(json_member(pooling_file->value, "include_prompt")))
        return fail(err,
                    "%s: a default prompt is only supported if it is pooled with the text (include_prompt)",
                    file->path);
    meta_set_string(meta, EMBEDDING_PROMPT_KEY, prompt);
    return true;
}

/* sentence-transformers reads none of these files in a folder without modules.json. */
bool embedding_settings_import(metadata *meta, const char *folder, error *err) {
    arena mem = {0};
    settings_file modules = {0}, transformer = {0}, whole = {0}, pooling_file = {0}, tokenizer_config = {0};
    bool ok = read_optional(&modules, folder, "modules.json", &mem, err);
    const char *pooling_folder = json_member_string(json_array_get(modules.value, 1), "path");
    if (ok && pooling_folder)
        ok = read_optional(&pooling_file, folder, arena_printf(&mem, "%s/config.json", pooling_folder), &mem,
                           err);
    if (ok && modules.value)
        ok = read_optional(&transformer, folder, "sentence_bert_config.json", &mem, err) &&
             read_optional(&whole, folder, "config_sentence_transformers.json", &mem, err) &&
             read_optional(&tokenizer_config, folder, "tokenizer_config.json", &mem, err) &&
             check_transformer(&transformer, err) && store_dimensions(meta, &whole, err) &&
             store_prompt(meta, &whole, &pooling_file, err);
    store_max_tokens(meta, transformer.value, tokenizer_config.value);
    json_decref(tokenizer_config.value);
    json_decref(modules.value);
    json_decref(transformer.value);
    json_decref(whole.value);
    json_decref(pooling_file.value);
    arena_free(&mem);
    return ok;
}
