/* Follows one sequence through its plan, and says which tokens may come next. Its state depends only on the
 * tokens so far, so it is untouched by preemption. */
#pragma once

#include "chat/plan.h"

/* Used by one thread at a time. */
typedef struct grammar_sampler grammar_sampler;

grammar_sampler *grammar_sampler_create(reply_plan *plan, error *err);
void grammar_sampler_free(grammar_sampler *sampler);
/* Its own memory so far. Takes NULL. */
size_t grammar_sampler_bytes(const grammar_sampler *sampler);

/* Whether grammar_sampler_mask() is needed. Takes NULL. */
bool grammar_sampler_restricts(const grammar_sampler *sampler);
/* One bit for each of the tokenizer's tokens: whether it may come next. It is kept until a token is accepted.
 * This and the next fail with ERROR_USAGE if the grammar is too ambiguous or takes too much time. */
const uint64_t *grammar_sampler_mask(grammar_sampler *sampler, error *err);
bool grammar_sampler_accept(grammar_sampler *sampler, int32_t token, error *err);

/* Writes the mask that would follow each token of a draft, one after another, and returns how many it could
 * make. A mask from here does not hold if the sampler, once it gets there, is closing the thinking. */
int grammar_sampler_masks_ahead(grammar_sampler *sampler, const int32_t *draft, int count, uint64_t *masks);
/* Whether the thinking has spent its budget, and is not closed yet. Takes NULL. */
bool grammar_sampler_is_closing(const grammar_sampler *sampler);
/* Writes up to `most` tokens that spell the text which must come next, and returns how many. Takes NULL. */
int grammar_sampler_forced_tokens(grammar_sampler *sampler, int32_t *tokens, int most);

/* Whether nothing more can follow. */
bool grammar_sampler_is_complete(const grammar_sampler *sampler);

typedef enum stop_rule {
    STOPS_APPLY,
    STOPS_WAIT,    /* the latest text may turn out to be a marker */
    STOPS_IGNORED, /* in the thinking, a call or a JSON answer */
} stop_rule;

stop_rule grammar_sampler_stop_rule(const grammar_sampler *sampler);
