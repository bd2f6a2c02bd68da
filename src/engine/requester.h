/* Makes the sample_request of each of a batch's outputs: its penalties, its grammar's mask and the log
 * probabilities that it wants. */
#pragma once

#include "engine/sampler.h"
#include "engine/sequence.h"

/* One sequence's rows in a batch. */
typedef struct inflight_part {
    sequence *seq;
    int position, rows; /* the draft's included */
    int outputs;        /* how many of them give logits, */
    int first_output;   /* from this position on */
    int offset;         /* of those among the batch's outputs */
    int usable_drafts;  /* the draft's tokens whose rows have the masks that they need */
} inflight_part;

typedef struct requester {
    sampler sampler;
    struct pool *mask_workers; /* NULL if the backend keeps the CPU busy */
    sample_request *requests;  /* the latest batch's */
    ARRAY(logit_edit) edits;   /* theirs */
    uint64_t *draft_masks;     /* one an output */
} requester;

typedef struct part_list {
    inflight_part *items;
    int count;
    requester *requester;
} part_list;

bool requester_init(requester *self, const engine_model *parts, error *err);
void requester_free(requester *self);

/* Whether sample_params are not enough. */
bool requester_is_needed(const inflight_part *part);
/* A batch's `make_requests`, for a part_list. All tokens before its rows' must be known by now. A grammar
 * that fails here fails only its sequence. */
const sample_request *requester_make(void *context);
/* For the row of a sequence's last token, or of one in its prompt. The result means nothing if that ends it.
 */
int32_t requester_sample_on_host(requester *self, sequence *seq, int position, const float *logits,
                                 token_scores *scores);
