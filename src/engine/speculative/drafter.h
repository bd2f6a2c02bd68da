/* A second model that proposes tokens: a smaller one, or the model's own multi-token prediction (MTP) head.
 * It runs every batch and uses the main model's page and state numbers, so prefix caching covers its KV cache
 * too. */
#pragma once

#include "engine/sequence.h"

typedef struct drafter drafter;

drafter *drafter_create(const engine_model *parts, error *err);
/* NULL is fine. */
void drafter_destroy(drafter *self);

/* The time that drafting one token takes; 0 before any was timed. */
double drafter_step_seconds(const drafter *self);

static inline bool drafter_is_asked(const sequence *seq, int index) {
    return seq->rows && seq->model_draft.asked && index < seq->draft_count;
}

/* Samples token number `index` of each planned draft that asks for it. */
bool drafter_draft(drafter *self, sequence *list, int index, error *err);
/* After a sequence's draft: takes the drafter's part of the state back from the backup, if there is one. */
bool drafter_undo(drafter *self, const sequence *seq, error *err);
/* Runs the batch that the model was just given. `result` is the model's, and is read only for a head. */
bool drafter_follow(drafter *self, const sequence *list, const batch *work, const batch_result *result,
                    error *err);
/* Tells a head the model's hidden rows for the `valid` positions from `position`, once their tokens are
 * taken.
 */
void drafter_remember(const drafter *self, sequence *seq, const float *hidden, int position, int valid);
