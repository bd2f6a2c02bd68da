/* The JSON files beside a Hugging Face tokenizer, with the precedence that transformers gives them. */
#pragma once

#include "base/json.h"
#include "tokenizer/files.h"

/* A file that is absent is NULL. */
typedef struct folder_settings {
    json_t *tokenizer_config, *special_tokens_map, *added_tokens, *config, *generation_config;
    json_t *sentence_config; /* sentence-transformers' sentence_bert_config.json */
} folder_settings;

/* Free `out` whether this succeeds or not. */
bool settings_read(folder_settings *out, tokenizer_folders folders, error *err);
void settings_free(folder_settings *settings);

/* A key of tokenizer_config.json or special_tokens_map.json. JSON's null is returned as it is. */
const json_t *settings_of_tokenizer(const folder_settings *settings, const char *key);
/* A key of config.json, or of its text_config. */
const json_t *settings_of_model(const folder_settings *settings, const char *key);

/* Whether the tokenizer's class is NAMETokenizer. Without a class, the model's type decides. */
bool settings_name_class(const folder_settings *settings, const char *name);
/* Whether it is BertTokenizer, under any of its names. */
bool settings_name_bert(const folder_settings *settings);
