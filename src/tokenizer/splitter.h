/* The pre-tokenizers of byte-level BPE: patterns that cut a text into words before any merging. */
#pragma once

#include <stddef.h>

#include "base/error.h"

enum {
    SPLIT_STAGES = 6,
};

/* What `tokenizers` has built into its ByteLevel, Digits and Punctuation steps. */
#define PATTERN_BYTE_LEVEL                                                                                   \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define PATTERN_DIGIT "\\p{N}"
#define PATTERN_PUNCTUATION "[\\p{P}$+<=>^`|~]+"
/* After ByteLevel each byte is a character, and Latin-1's superscripts and fractions count as digits. */
#define PATTERN_DIGIT_BYTES "[0-9\\xb2\\xb3\\xb9\\xbc-\\xbe]+"

typedef struct pre_tokenizer {
    const char *name;    /* the value of tokenizer.ggml.pre that we write */
    const char *aliases; /* others that mean the same, with spaces between */
    /* Each pattern splits the previous one's output at both ends of every match. Spelled as in
     * tokenizer.json. */
    const char *patterns[SPLIT_STAGES];
    /* The defaults for a GGUF that has this pre-tokenizer and lacks these keys. */
    bool ignore_merges, add_bos, add_separator;
    bool only_read;  /* never chosen on import, because an older name has the same patterns */
    int byte_stages; /* this many last patterns follow the ByteLevel step, and so match bytes */
} pre_tokenizer;

/* Both are NULL for one that we don't know. Unused patterns are NULL. */
const pre_tokenizer *pre_tokenizer_named(const char *name);
const pre_tokenizer *pre_tokenizer_matching(const pre_tokenizer *wanted);

typedef struct splitter splitter;
typedef void word_sink(void *context, const char *word, size_t size);

splitter *splitter_create(const pre_tokenizer *pre, error *err);
void splitter_free(splitter *split);
/* Calls `sink` for each word of a valid UTF-8 text. Safe from many threads; false if memory runs out. */
bool splitter_run(const splitter *split, const char *text, size_t size, word_sink *sink, void *context);
