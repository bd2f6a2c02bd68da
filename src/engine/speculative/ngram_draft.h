/* N-gram drafts, also called prompt lookup: the tokens that followed the longest earlier match of the
 * sequence's end, in itself or in an earlier request. Every guess is scored, drafted or not, so the
 * acceptance rates follow the text at no cost.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "engine/speculative/acceptance_rate.h"
#include "engine/speculative/ngram_corpus.h"

enum {
    NGRAM_CLASSES = 6, /* of matches, by length */
};

/* A zeroed one is ready. */
typedef struct ngram_draft {
    int32_t *latest, *earlier; /* chains of the positions that follow each pair of tokens; 0 ends one */
    int seen, indexed;         /* tokens */
    int source, length;        /* the match ends before `source`; its length is 0 if there is none */
    bool in_corpus;            /* rather than in the sequence */
    acceptance_rate by_length[2][NGRAM_CLASSES]; /* by `in_corpus` first */
    const ngram_corpus *corpus;                  /* its user may set these two */
    uint64_t owner;
} ngram_draft;

void ngram_draft_free(ngram_draft *l);
/* Writes up to `most` tokens that may follow, each with its chance if those before it are right, and returns
 * how many. Between calls the tokens only grow, to at most `longest`. */
int ngram_draft_propose(ngram_draft *l, const int32_t *tokens, int size, int longest, int most,
                        int32_t *draft, float *chances);
