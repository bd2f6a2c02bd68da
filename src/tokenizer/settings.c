#include "tokenizer/settings.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/util.h"

static bool find_file(tokenizer_folders folders, const char *name, char path[PATH_MAX]) {
    const char *folder = tokenizer_folder_of(folders, name);
    return folder && snprintf(path, PATH_MAX, "%s/%s", folder, name) < PATH_MAX && file_exists(path);
}

static bool read_optional(tokenizer_folders folders, const char *name, json_t **out, error *err) {
    char path[PATH_MAX];
    return !find_file(folders, name, path) || (*out = json_read_object(path, err));
}

/* sentence-transformers passes these to the tokenizer's constructor, so they override its own settings. */
static bool read_sentence_config(folder_settings *s, tokenizer_folders folders, error *err) {
    static const char *const names[] = {"tokenizer_args", "processor_kwargs"};
    char path[PATH_MAX];
    if (find_file(folders, "modules.json", path) &&
        !read_optional(folders, "sentence_bert_config.json", &s->sentence_config, err))
        return false;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_t *overrides = json_member(s->sentence_config, names[i]);
        if (!json_is_object(overrides))
            continue;
        if (!s->tokenizer_config)
            s->tokenizer_config = json_object();
        if (json_object_update(s->tokenizer_config, overrides) != 0)
            return fail_memory(err);
    }
    return true;
}

bool settings_read(folder_settings *out, tokenizer_folders folders, error *err) {
    *out = (folder_settings){0};
    return read_optional(folders, "tokenizer_config.json", &out->tokenizer_config, err) &&
           read_optional(folders, "special_tokens_map.json", &out->special_tokens_map, err) &&
           read_optional(folders, "added_tokens.json", &out->added_tokens, err) &&
           read_optional(folders, "config.json", &out->config, err) &&
           read_optional(folders, "generation_config.json", &out->generation_config, err) &&
           read_sentence_config(out, folders, err);
}

void settings_free(folder_settings *settings) {
    json_decref(settings->tokenizer_config);
    json_decref(settings->special_tokens_map);
    json_decref(settings->added_tokens);
    json_decref(settings->config);
    json_decref(settings->generation_config);
    json_decref(settings->sentence_config);
    *settings = (folder_settings){0};
}

/* The map wins in folders from before tokenizer_config.json listed the added tokens. */
const json_t *settings_of_tokenizer(const folder_settings *settings, const char *key) {
    const json_t *configured = json_object_get(settings->tokenizer_config, key);
    const json_t *mapped = json_member(settings->special_tokens_map, key);
    bool map_wins = !configured || !json_member(settings->tokenizer_config, "added_tokens_decoder");
    return mapped && map_wins ? mapped : configured;
}

const json_t *settings_of_model(const folder_settings *settings, const char *key) {
    const json_t *value = json_member(settings->config, key);
    return value ? value : json_member(json_member(settings->config, "text_config"), key);
}

bool settings_name_class(const folder_settings *settings, const char *name) {
    const char *given = json_member_string(settings->tokenizer_config, "tokenizer_class");
    if (given)
        return strncmp(given, name, strlen(name)) == 0 && strncmp(given + strlen(name), "Tokenizer", 9) == 0;
    given = json_member_string(settings->config, "model_type");
    return given && strcasecmp(strcmp(given, "xlm-roberta") == 0 ? "xlmroberta" : given, name) == 0;
}

bool settings_name_bert(const folder_settings *settings) {
    static const char *const names[] = {"Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (settings_name_class(settings, names[i]))
            return true;
    return false;
}
