/* A tokenizer on its way from Hugging Face files to metadata, and the readers that fill it. */
#pragma once

#include "base/json.h"
#include "tokenizer/index.h"
#include "tokenizer/keys.h"
#include "tokenizer/settings.h"
#include "tokenizer/splitter.h"

typedef struct draft_token {
    meta_string text; /* `data` is NULL for an id that no file gives a token */
    float score;
    token_kind kind;
    uint8_t matching; /* MATCH_* */
    bool declared;    /* a file gave its `special` flag */
} draft_token;

typedef struct draft {
    metadata *meta;    /* readers set the keys that only their model has */
    const char *model; /* MODEL_* */
    ARRAY(draft_token) tokens;
    ARRAY(meta_string) merges; /* "LEFT RIGHT" */
    token_index index;         /* as of the last draft_index() */
    int32_t bos, eos, unknown; /* where the reader knows them */
    bool add_bos, add_eos;
    bool add_separator; /* a pair has a second EOS between its texts */
    bool framing_known; /* a post-processor decides on BOS and EOS, so add_bos_token is ignored */
    arena mem;
} draft;

/* Puts a token at an id. The result is valid until the next call, and NULL on failure. */
draft_token *draft_set(draft *d, int64_t id, meta_string text, token_kind kind, error *err);
/* Lets draft_find() see the tokens set so far. */
bool draft_index(draft *d, error *err);
/* TOKEN_NONE also for a NULL text. */
int32_t draft_find(const draft *d, meta_string text);
/* Sets and indexes the tokens of an object that maps texts to ids. */
bool draft_set_vocabulary(draft *d, json_t *vocabulary, error *err);
/* Sets an added token from an object with "content", "special" and the matching flags. */
bool draft_declare(draft *d, int64_t id, const json_t *added, error *err);
/* Both halves and their concatenation must be indexed tokens. */
bool draft_add_merge(draft *d, meta_string left, meta_string right, error *err);
bool draft_add_merge_line(draft *d, meta_string line, error *err);
void draft_use_byte_level(draft *d, const pre_tokenizer *pre, bool ignore_merges, bool nfc);
void draft_use_wordpiece(draft *d, bool lowercase, bool strip_accents, bool split_ideographs);
void draft_free(draft *d);

/* Appends the bytes of a text in standard base64. False if it is something else. */
bool draft_decode_base64(buffer *out, meta_string text);

/* Calls `read_line` for each line of a text file. Errors name the file. */
typedef bool line_reader(draft *d, meta_string line, error *err);
bool draft_read_lines(draft *d, const char *path, line_reader *read_line, error *err);
/* Fails, for a file that does not say how a text is split. */
bool draft_unknown_class(const char *path, error *err);

/* The text of a string value; NULL for any other. */
static inline meta_string json_meta_string(const json_t *value) {
    return (meta_string){json_string_value(value), json_string_length(value)};
}

/* BERT's tokenizer class builds its normalizer from tokenizer_config.json, whatever tokenizer.json says. */
void draft_use_bert_settings(draft *d, const folder_settings *settings);
/* XLM-RoBERTa's likewise keeps only the vocabulary and the character map of that file. */
void draft_use_xlm_roberta_settings(draft *d, const folder_settings *settings);

/* There is one reader for each format. Their errors name the file. */
bool read_tokenizer_json(draft *d, const char *path, error *err);
bool read_sentencepiece_model(draft *d, const char *path, const folder_settings *settings, error *err);
bool read_vocab_and_merges(draft *d, const char *vocab_path, const char *merges_path,
                           const folder_settings *settings, error *err);
bool read_tiktoken(draft *d, const char *path, const folder_settings *settings, error *err);
bool read_tekken(draft *d, const char *path, error *err);
bool read_wordpiece_list(draft *d, const char *path, const folder_settings *settings, error *err);
