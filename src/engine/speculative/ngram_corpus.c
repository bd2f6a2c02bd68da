/* A chain may lead to entries that were overwritten, so every candidate is compared, with its owner. */
#include "engine/speculative/ngram_corpus.h"

#include <stdlib.h>

#include "base/util.h"

enum {
    CHAINS = CORPUS_TOKENS / 2,
    KEY_TOKENS = 3,
    CANDIDATES = 16,
    MOST_FROM_ONE = CORPUS_TOKENS / 8, /* so that one long request does not push all others out */
};

typedef struct corpus_entry {
    uint64_t owner; /* 0 between two requests */
    int32_t token;
    int32_t earlier; /* in its chain; 0 ends that */
} corpus_entry;

void ngram_corpus_free(ngram_corpus *self) {
    free(self->entries);
    free(self->latest);
    *self = (ngram_corpus){0};
}

static int32_t *chain_before(const ngram_corpus *self, uint64_t owner, const int32_t *tokens, int position) {
    uint64_t hash = mix64(owner);
    for (int i = position - KEY_TOKENS; i < position; i++)
        hash = mix64(hash + (uint32_t)tokens[i]);
    return &self->latest[hash % CHAINS];
}

static void append(ngram_corpus *self, corpus_entry entry) {
    self->entries[self->next] = entry;
    self->next = (self->next + 1) % CORPUS_TOKENS;
}

void ngram_corpus_add(ngram_corpus *self, uint64_t owner, const int32_t *tokens, int count) {
    if (!self->entries) {
        self->entries = calloc(CORPUS_TOKENS, sizeof *self->entries);
        self->latest = calloc(CHAINS, sizeof *self->latest);
    }
    if (!self->entries || !self->latest) {
        ngram_corpus_free(self);
        return;
    }
    int first = MAX(count - MOST_FROM_ONE, 0);
    for (int i = first; i < count; i++) {
        corpus_entry entry = {owner, tokens[i], 0};
        if (i >= first + KEY_TOKENS) {
            int32_t *chain = chain_before(self, owner, tokens, i);
            entry.earlier = *chain;
            *chain = self->next;
        }
        append(self, entry);
    }
    append(self, (corpus_entry){0});
}

int32_t ngram_corpus_token(const ngram_corpus *self, uint64_t owner, int place) {
    const corpus_entry *entry = &self->entries[(unsigned)place % CORPUS_TOKENS];
    return entry->owner == owner ? entry->token : -1;
}

corpus_match ngram_corpus_find(const ngram_corpus *self, uint64_t owner, const int32_t *tokens, int size,
                               int longest) {
    corpus_match best = {0};
    int at = self->entries && size >= KEY_TOKENS ? *chain_before(self, owner, tokens, size) : 0;
    for (int left = CANDIDATES; at && left; left--, at = self->entries[at].earlier) {
        int length = 0;
        while (length < MIN(size, longest) && tokens[size - 1 - length] >= 0 &&
               ngram_corpus_token(self, owner, at - 1 - length) == tokens[size - 1 - length])
            length++;
        if (length >= KEY_TOKENS && length > best.length && ngram_corpus_token(self, owner, at) >= 0)
            best = (corpus_match){at, length};
    }
    return best;
}
