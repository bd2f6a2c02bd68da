/* Drafts of the text that a grammar forces. The model may still spell it with other tokens, above all at its
 * end, where a token can run on into what follows. Every guess is scored, drafted or not. */
#pragma once

#include "chat/grammar_sampler.h"
#include "engine/engine.h"
#include "engine/speculative/acceptance_rate.h"

/* A zeroed one is ready. */
typedef struct forced_draft {
    int32_t guessed[ENGINE_MAX_DRAFT + 1]; /* the last guess, */
    int start, count;                      /* for these positions */
    acceptance_rate rates[2];              /* of a guess's last token, and of the others */
} forced_draft;

/* Writes up to `most` tokens that may follow, each with its chance if those before it are right, and returns
 * how many. `grammar` has accepted the tokens, or is NULL. */
int forced_draft_propose(forced_draft *self, grammar_sampler *grammar, const int32_t *tokens, int size,
                         int most, int32_t *draft, float *chances);
