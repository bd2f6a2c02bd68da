#include "engine/speculative/ngram_draft.h"

#include <stdlib.h>

#include "base/util.h"

/* Equal prompts match at any length, but their replies often differ. */
#define CORPUS_DOUBT 0.8f

enum {
    CHAINS = 1 << 12,
    CANDIDATES = 64, /* how many of the latest occurrences of a pair are compared */
    LEAST_MATCH = 2,
    LONGEST_COMPARED = 32,
};

static const struct {
    int length;
    float chance;
} classes[NGRAM_CLASSES] = {{LEAST_MATCH, 0.2f}, {3, 0.3f}, {4, 0.45f}, {6, 0.6f}, {10, 0.8f}, {20, 0.92f}};

static int class_of(int length) {
    int index = NGRAM_CLASSES - 1;
    while (index && classes[index].length > length)
        index--;
    return index;
}

void ngram_draft_free(ngram_draft *l) {
    free(l->latest);
    free(l->earlier);
}

static int32_t *chain_before(const ngram_draft *l, const int32_t *tokens, int position) {
    uint64_t pair = (uint64_t)(uint32_t)tokens[position - 2] << 32 | (uint32_t)tokens[position - 1];
    return &l->latest[mix64(pair) % CHAINS];
}

static void search(ngram_draft *l, const int32_t *tokens, int size) {
    l->length = 0;
    l->in_corpus = false;
    if (size <= LEAST_MATCH)
        return;
    for (l->indexed = MAX(l->indexed, LEAST_MATCH); l->indexed < size; l->indexed++) {
        int32_t *chain = chain_before(l, tokens, l->indexed);
        l->earlier[l->indexed] = *chain;
        *chain = l->indexed;
    }
    int at = *chain_before(l, tokens, size);
    for (int left = CANDIDATES; at && left; left--, at = l->earlier[at]) {
        int length = 0;
        while (length < MIN(at, LONGEST_COMPARED) && tokens[at - 1 - length] == tokens[size - 1 - length])
            length++;
        if (length >= LEAST_MATCH && length > l->length) {
            l->source = at;
            l->length = length;
        }
    }
    if (!l->corpus || l->length == LONGEST_COMPARED)
        return;
    corpus_match other = ngram_corpus_find(l->corpus, l->owner, tokens, size, LONGEST_COMPARED);
    if (other.length > l->length) {
        l->source = other.end;
        l->length = other.length;
        l->in_corpus = true;
    }
}

/* A token of the text that matched. It is negative for an image, and where an earlier request ended. */
static int32_t source_token(const ngram_draft *l, const int32_t *tokens, int place) {
    return l->in_corpus ? ngram_corpus_token(l->corpus, l->owner, place) : tokens[place];
}

static bool catch_up(ngram_draft *l, const int32_t *tokens, int size, int longest) {
    if (!l->seen) {
        l->latest = calloc(CHAINS, sizeof *l->latest);
        l->earlier = calloc((size_t)longest, sizeof *l->earlier);
        l->seen = size;
        if (l->latest && l->earlier)
            search(l, tokens, size);
    }
    if (!l->latest || !l->earlier)
        return false;
    for (; l->seen < size; l->seen++) {
        bool hit = l->length && source_token(l, tokens, l->source) == tokens[l->seen];
        if (l->length)
            acceptance_rate_add(&l->by_length[l->in_corpus][class_of(l->length)], hit);
        l->source++;
        l->length++;
        if (!hit)
            search(l, tokens, l->seen + 1);
    }
    return true;
}

int ngram_draft_propose(ngram_draft *l, const int32_t *tokens, int size, int longest, int most,
                        int32_t *draft, float *chances) {
    if (!catch_up(l, tokens, size, longest) || !l->length)
        return 0;
    for (int count = 0; count < most; count++) {
        int from = l->source + count, index = class_of(l->length + count);
        draft[count] = l->in_corpus || from < size ? source_token(l, tokens, from) : draft[from - size];
        if (draft[count] < 0)
            return count;
        float prior = classes[index].chance * (l->in_corpus ? CORPUS_DOUBT : 1);
        chances[count] = acceptance_rate_estimate(&l->by_length[l->in_corpus][index], prior);
    }
    return most;
}
