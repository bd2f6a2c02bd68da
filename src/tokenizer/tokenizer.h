/* Text to token ids and back. A tokenizer is stored as GGUF metadata; Hugging Face files are imported to
 * that. */
#pragma once

#include "format/metadata.h"
#include "tokenizer/files.h"

/* Never changes once loaded, so any number of threads may share it. */
typedef struct tokenizer tokenizer;

/* Release with free(list.items). */
typedef ARRAY(int32_t) token_list;

enum {
    TOKEN_NONE = -1,
};

/* Numbered as GGUF numbers them. */
typedef enum token_kind {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,      /* <unk>; treated as a control token */
    TOKEN_CONTROL,      /* `special: true`, such as <|im_start|> */
    TOKEN_USER_DEFINED, /* added but not special, such as <think> */
    TOKEN_UNUSED,       /* padding of the vocabulary: it has no bytes */
    TOKEN_BYTE,         /* <0x0A> */
} token_kind;

/* Sets the tokenizer.ggml.* and ingot.tokenizer.* keys from a Hugging Face folder. The vocabulary is padded
 * to `vocab_size`, and a larger one is an error; 0 leaves it as it is. */
bool tokenizer_import(metadata *meta, const char *folder, size_t vocab_size, error *err);
/* The same for a model with an adapter. If the model is a GGUF, `meta` holds its keys: the adapter's
 * tokenizer replaces the one in there, whose end tokens still end a reply. */
bool tokenizer_import_folders(metadata *meta, tokenizer_folders folders, size_t vocab_size, error *err);

/* Copies what it needs from `meta`, which is not trusted. The caller adds the file's name to an error. */
tokenizer *tokenizer_load(const metadata *meta, error *err);
void tokenizer_free(tokenizer *tok);

typedef struct encode_options {
    bool add_special;   /* add BOS and EOS if the model asks for them; never a second BOS */
    bool parse_special; /* a control token spelled in the text becomes that token */
    /* NULL, or a flag for each byte of the text: a control token that overlaps a flagged byte stays text. */
    const uint8_t *literal;
} encode_options;

/* Appends the tokens of a text, which need not be valid UTF-8. */
bool tokenizer_encode(const tokenizer *tok, const char *text, size_t size, encode_options options,
                      token_list *out, error *err);

size_t tokenizer_size(const tokenizer *tok);
/* These three take any id: one outside the vocabulary is TOKEN_UNUSED, has no bytes and ends nothing. */
token_kind tokenizer_kind(const tokenizer *tok, int32_t id);
/* The bytes that a token stands for in the middle of a text, which may be part of a character. For a control
 * token, its name. They last as long as the tokenizer. */
meta_string tokenizer_bytes(const tokenizer *tok, int32_t id);
/* Whether generation stops at this token. */
bool tokenizer_is_end(const tokenizer *tok, int32_t id);

/* TOKEN_NONE if the model has none. */
int32_t tokenizer_bos(const tokenizer *tok);
int32_t tokenizer_eos(const tokenizer *tok);
/* Whether `add_special` puts BOS first, and EOS last. */
bool tokenizer_adds_bos(const tokenizer *tok);
bool tokenizer_adds_eos(const tokenizer *tok);
/* Whether a second EOS stands between the texts of a pair, as RoBERTa has it. */
bool tokenizer_adds_separator(const tokenizer *tok);
/* The token with exactly these bytes, or TOKEN_NONE. */
int32_t tokenizer_find(const tokenizer *tok, const char *text, size_t size);

/* Turns tokens into valid UTF-8 as they come. Set the fields that you need and zero the rest. */
typedef struct token_decoder {
    const tokenizer *tok;
    bool show_control; /* control tokens give their names instead of nothing */
    bool at_start;     /* the tokens begin a text: drop the space that encoding puts before the first word */
    uint8_t held_size;
    char held[3]; /* the beginning of an unfinished character */
} token_decoder;

/* Appends the characters that this token completes. Bytes that can't be UTF-8 become U+FFFD. */
void token_decoder_push(token_decoder *decoder, int32_t id, buffer *out);
/* Appends U+FFFD if a character was left unfinished. */
void token_decoder_finish(token_decoder *decoder, buffer *out);

/* Appends the text of a whole sequence. */
void tokenizer_decode(const tokenizer *tok, const int32_t *ids, size_t count, bool show_control, buffer *out);
