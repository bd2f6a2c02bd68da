/* A tokenizer on its way from Hugging Face files to metadata, and the readers that fill it. */
#pragma once

#include "base/json.h"
#include "tokenizer/index.h"
#include "tokenizer/keys.h"
#include "tokenizer/splitter.h"

typedef struct draft_token {
    meta_string text; /* `data` is NULL for an id that no file gives a token */
    float score;
    token_kind kind;
    uint8_t matching; /* MATCH_* */
    bool declared;    /* a file said outright whether it is special */
} draft_token;

typedef struct draft {
    metadata *meta;    /* readers set the keys that only their model has */
    const char *model; /* MODEL_* */
    ARRAY(draft_token) tokens;
    ARRAY(meta_string) merges; /* "LEFT RIGHT" */
    token_index index;         /* as of the last draft_index() */
    int32_t bos, eos, unknown; /* where the reader knows them */
    bool add_bos, add_eos;
    bool framing_known; /* tokenizer.json said what goes around a text, so the settings don't */
    arena mem;
} draft;

/* Puts a token at an id. Returns it, until the next call, or NULL. */
draft_token *draft_set(draft *d, int64_t id, meta_string text, token_kind kind, error *err);
/* Lets draft_find() see the tokens set so far. */
bool draft_index(draft *d, error *err);
/* TOKEN_NONE also for a NULL text. */
int32_t draft_find(const draft *d, meta_string text);
/* Sets and indexes the tokens of an object that maps texts to ids. */
bool draft_set_vocabulary(draft *d, json_t *vocabulary, error *err);
/* Sets an added token from an object with "content", "special" and the matching flags. */
bool draft_declare(draft *d, int64_t id, const json_t *added, error *err);
/* Both halves and their sum must be indexed tokens. */
bool draft_add_merge(draft *d, meta_string left, meta_string right, error *err);
bool draft_add_merge_line(draft *d, meta_string line, error *err);
void draft_use_byte_level(draft *d, const pre_tokenizer *pre, bool ignore_merges, bool nfc);
void draft_use_wordpiece(draft *d, bool lowercase, bool strip_accents);
void draft_free(draft *d);

/* The text of a string value; NULL for any other. */
static inline meta_string json_meta_string(const json_t *value) {
    return (meta_string){json_string_value(value), json_string_length(value)};
}

/* The files beside a tokenizer. One that is absent is NULL. */
typedef struct folder_settings {
    json_t *tokenizer_config, *special_tokens_map, *added_tokens, *config, *generation_config;
} folder_settings;

/* One reader a format. Their errors name the file. */
bool read_tokenizer_json(draft *d, const char *path, error *err);
bool read_sentencepiece_model(draft *d, const char *path, const folder_settings *settings, error *err);
bool read_vocab_and_merges(draft *d, const char *vocab_path, const char *merges_path,
                           const folder_settings *settings, error *err);
bool read_wordpiece_list(draft *d, const char *path, const folder_settings *settings, error *err);
