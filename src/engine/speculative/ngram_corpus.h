/* The tokens of the latest requests, for n-gram drafts. Each belongs to an owner, a cache namespace's number,
 * and is never shown to another. */
#pragma once

#include <stdint.h>

enum {
    CORPUS_TOKENS = 1 << 19,
};

/* A zeroed one is empty. */
typedef struct ngram_corpus {
    struct corpus_entry *entries; /* a ring */
    int32_t *latest;              /* chains of the entries that follow each owner's triples of tokens */
    int next;
} ngram_corpus;

typedef struct corpus_match {
    int end, length; /* the length is 0 if there is none */
} corpus_match;

void ngram_corpus_free(ngram_corpus *self);
/* The oldest tokens make room. Without memory it keeps nothing. `owner` is not 0. */
void ngram_corpus_add(ngram_corpus *self, uint64_t owner, const int32_t *tokens, int count);
/* The longest match, of at most `longest`, with the end of these tokens that another token follows. */
corpus_match ngram_corpus_find(const ngram_corpus *self, uint64_t owner, const int32_t *tokens, int size,
                               int longest);
/* For a place at or after a match's end. -1 where a request ended, and for another owner's token. */
int32_t ngram_corpus_token(const ngram_corpus *self, uint64_t owner, int place);
