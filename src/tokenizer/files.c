#include "tokenizer/files.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"

static const char *const vocabulary_files[] = {
    "tokenizer.json", "tokenizer.model", "vocab.json",  "merges.txt",
    "vocab.txt",      "tiktoken.model",  "tekken.json", NULL};
static const char *const settings_files[] = {"tokenizer_config.json", "special_tokens_map.json", NULL};

static bool has_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    return folder && snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path &&
           file_exists(path);
}

static bool has_any(const char *folder, const char *const *names) {
    while (*names && !has_file(folder, *names))
        names++;
    return *names != NULL;
}

static bool is_among(const char *name, const char *const *names) {
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

bool tokenizer_has_vocabulary(const char *folder) {
    return has_any(folder, vocabulary_files);
}

bool tokenizer_has_settings(const char *folder) {
    return has_any(folder, settings_files);
}

static bool adapter_replaces(const char *adapter, const char *name) {
    if (is_among(name, vocabulary_files))
        return tokenizer_has_vocabulary(adapter);
    if (is_among(name, settings_files))
        return tokenizer_has_settings(adapter);
    if (strcmp(name, "added_tokens.json") == 0)
        return tokenizer_has_vocabulary(adapter) || has_file(adapter, name);
    return strcmp(name, "generation_config.json") == 0 && has_file(adapter, name);
}

const char *tokenizer_folder_of(tokenizer_folders folders, const char *name) {
    return adapter_replaces(folders.adapter, name) ? folders.adapter : folders.model;
}
