#include "convert/embedding_settings.h"

#include <stdio.h>

#include "base/file.h"
#include "base/report.h"
#include "base/util.h"
#include "chat/pair_template.h"
#include "convert/score_head.h"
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
    return true;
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

/* The files of a folder. sentence-transformers reads none of the others in one without modules.json. */
typedef struct module_files {
    settings_file modules, transformer, whole, tokenizer_config;
    settings_file second; /* the settings of the module after the Transformer: Pooling, or LogitScore */
} module_files;

/* *out is NULL if there is none. */
static bool find_prompt(const settings_file *file, const char **out, error *err) {
    const char *name = json_member_string(file->value, "default_prompt_name");
    const char *prompt = name ? json_member_string(json_member(file->value, "prompts"), name) : NULL;
    *out = prompt && *prompt ? prompt : NULL;
    return !name || prompt ||
           fail(err, "%s: default_prompt_name is '%.100s', which prompts does not list", file->path, name);
}

static bool wants_template(const module_files *files) {
    return json_member(json_member(files->transformer.value, "modality_config"), "message");
}

static bool store_prompt(metadata *meta, const module_files *files, const char *prompt, error *err) {
    if (wants_template(files))
        return fail(err,
                    "%s: modality_config puts each text through the chat template, which is not supported; "
                    "remove its \"message\" entry and have the client send rendered texts",
                    files->transformer.path);
    if (!prompt)
        return true;
    if (!files->second.value || json_is_false(json_member(files->second.value, "include_prompt")))
        return fail(err,
                    "%s: a default prompt is only supported if it is pooled with the text (include_prompt)",
                    files->whole.path);
    meta_set_string(meta, EMBEDDING_PROMPT_KEY, prompt);
    return true;
}

/* Takes the one processing setting that we implement out of the file's value, and returns it. */
static bool take_generation_prompt(json_t *transformer) {
    json_t *processing = json_member(transformer, "processing_kwargs"),
           *chat = json_member(processing, "chat_template");
    bool wanted = json_is_true(json_member(chat, "add_generation_prompt"));
    json_object_del(chat, "add_generation_prompt");
    if (!json_object_size(chat))
        json_object_del(processing, "chat_template");
    return wanted;
}

static bool store_pair_template(source *src, const module_files *files, const char *prompt, error *err) {
    bool add_generation_prompt = take_generation_prompt(files->transformer.value);
    bool is_plain = json_member(files->transformer.value, "modality_config") && !wants_template(files);
    error why = {.kind = ERROR_NOT_FOUND, .message = "modality_config has no message entry"};
    if (!is_plain && pair_template_import(&src->meta, prompt, add_generation_prompt, &why))
        return true;
    if (why.kind != ERROR_NOT_FOUND || wants_template(files) || prompt)
        return fail(err, "%s: the reranker's prompt can't be made: %s", src->origin.path, why.message);
    if (src->tensors.count)
        log_line(LOG_WARN,
                 "%s: %s, so a client must send the model's prompt as part of the query and the documents",
                 src->origin.path, why.message);
    return true;
}

static bool reranks_by_decoder(const source *src) {
    char key[128];
    int64_t kind = POOLING_NONE;
    snprintf(key, sizeof key, "%s.pooling_type", src->family->architecture);
    meta_get_int(&src->meta, key, &kind);
    return kind == POOLING_RANK && !src->family->bidirectional;
}

static bool read_files(module_files *files, const char *folder, arena *mem, error *err) {
    if (!read_optional(&files->modules, folder, "modules.json", mem, err))
        return false;
    const char *second = json_member_string(json_array_get(files->modules.value, 1), "path");
    if (second &&
        !read_optional(&files->second, folder, arena_printf(mem, "%s/config.json", second), mem, err))
        return false;
    if (second && !files->second.value)
        return fail(err, "%s: is missing, though modules.json lists it; download it", files->second.path);
    return !files->modules.value ||
           (read_optional(&files->transformer, folder, "sentence_bert_config.json", mem, err) &&
            read_optional(&files->whole, folder, "config_sentence_transformers.json", mem, err) &&
            read_optional(&files->tokenizer_config, folder, "tokenizer_config.json", mem, err));
}

bool embedding_settings_import(source *src, error *err) {
    arena mem = {0};
    module_files files = {0};
    const char *prompt;
    bool ok = read_files(&files, src->origin.path, &mem, err) && find_prompt(&files.whole, &prompt, err) &&
              (reranks_by_decoder(src) ? store_pair_template(src, &files, prompt, err) &&
                                             score_head_build(src, files.second.value, err)
                                       : store_prompt(&src->meta, &files, prompt, err)) &&
              check_transformer(&files.transformer, err) && store_dimensions(&src->meta, &files.whole, err);
    store_max_tokens(&src->meta, files.transformer.value, files.tokenizer_config.value);
    json_decref(files.modules.value);
    json_decref(files.transformer.value);
    json_decref(files.whole.value);
    json_decref(files.tokenizer_config.value);
    json_decref(files.second.value);
    arena_free(&mem);
    return ok;
}
