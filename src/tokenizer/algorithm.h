/* The inside of a tokenizer, and what each algorithm (one file apiece) provides. */
#pragma once

#include <stdatomic.h>

#include "tokenizer/added.h"
#include "tokenizer/charsmap.h"
#include "tokenizer/index.h"
#include "tokenizer/keys.h"
#include "tokenizer/splitter.h"

/* Which stretches of text between added tokens get a space in front. */
typedef enum space_prefix {
    PREFIX_NONE,
    PREFIX_EACH,    /* all: SentencePiece's own rule */
    PREFIX_MISSING, /* those that have none */
    PREFIX_FIRST,   /* the one that begins the text, if it has none */
} space_prefix;

typedef struct bpe_model {
    const struct merge_rule *rules; /* a hash table of pairs; NULL where scores decide instead */
    size_t rule_mask;
    int32_t byte_tokens[256];
    bool by_character;     /* merging starts from characters instead of bytes */
    bool ignore_merges;    /* a word that is in the vocabulary is that token */
    atomic_uchar *reached; /* a cache, by id: whether merging the token's own bytes gives the token */
} bpe_model;

typedef struct unigram_model {
    charsmap map;
    double unknown_score;
    uint8_t longest[256]; /* the size of the longest piece that begins with each byte */
    bool strip_right, squeeze_spaces;
    bool split_words; /* at white space, which is dropped */
} unigram_model;

struct tokenizer {
    const struct algorithm *algorithm;
    arena mem;
    size_t size;
    meta_string *bytes; /* this and the next two are indexed by token id */
    uint8_t *kinds;
    bool *ends;
    token_index by_bytes;
    added_set raw_added, normalized_added;
    int32_t bos, eos, unknown;
    bool add_bos, add_eos, add_separator;
    space_prefix prefix;

    const float *scores; /* by id; NULL where merges decide */
    bpe_model bpe;
    unigram_model unigram;
    splitter *split;
    const uint8_t *joined; /* 256 by 256: whether some token holds these two bytes side by side */
    bool nfc, split_at_spaces, lowercase, strip_accents, split_ideographs;
    bool lowercase_first; /* before the algorithm's own normalizer */
};

/* The state of one call of tokenizer_encode(). */
typedef struct encoder {
    const tokenizer *tok;
    token_list *out;
    bool failed; /* memory ran out */
    buffer normalized, scratch;
    ARRAY(struct symbol) symbols;
    ARRAY(uint64_t) tournament;
    token_list last_pieces; /* Unigram: for each offset in a word, the piece that ends the best path there */
} encoder;

static inline void encoder_emit(encoder *enc, int32_t id) {
    if (id != TOKEN_NONE && !array_push(enc->out, id))
        enc->failed = true;
}

typedef struct algorithm {
    const char *name; /* the value of tokenizer.ggml.model */
    /* Appends the bytes that a normal token's stored spelling stands for. */
    void (*unspell)(buffer *out, meta_string spelling);
    /* Runs once the vocabulary is in place. The metadata overrides the ids and flags that it sets. */
    bool (*load)(tokenizer *tok, const metadata *meta, const token_index *by_spelling, error *err);
    /* Both take a text that is not empty. `first` says that nothing came before it. */
    void (*normalize)(const tokenizer *tok, meta_string text, buffer *out);
    void (*encode)(encoder *enc, meta_string normalized, bool first);
} algorithm;

extern const algorithm byte_level_algorithm, sentencepiece_algorithm, ranked_pieces_algorithm,
    wordpiece_algorithm, unigram_algorithm;

/* Appends the normalized form of a text that is not empty. */
void tokenizer_normalize(const tokenizer *tok, meta_string text, buffer *out);

/* Appends the text with a space for each SPACE_MARK. */
void unmark_spaces(buffer *out, meta_string text);
/* Appends bytes as a byte-level vocabulary spells them. */
void byte_level_spell(buffer *out, meta_string bytes);

/* What the two algorithms of SentencePiece share. `usual` is the prefix of a file that names no scheme. */
bool pieces_load_prefix(tokenizer *tok, const metadata *meta, space_prefix usual, error *err);
bool pieces_load_scores(tokenizer *tok, const metadata *meta, error *err);
/* Whether Metaspace puts a space before a stretch of text that begins with none. */
static inline bool pieces_want_prefix(const tokenizer *tok, bool first) {
    return tok->prefix == PREFIX_MISSING || (tok->prefix == PREFIX_FIRST && first);
}

/* Byte-pair merging, which two algorithms share. The array of "LEFT RIGHT" under `merges_key` orders the
 * merges; if that is NULL, the scores of their results do. */
bool bpe_load(tokenizer *tok, const metadata *meta, const char *merges_key, const token_index *by_spelling,
              error *err);
void bpe_encode_word(encoder *enc, const char *word, size_t size);
