/* A second model that proposes tokens: a smaller one, or the model's own multi-token-prediction head. It sees
 * every batch and uses the model's page and state numbers, so the caches serve it without knowing of it. */
#pragma once

#include "engine/sequence.h"

typedef struct drafter drafter;

drafter *drafter_create(const engine_model *parts, error *err);
/* NULL is fine. */
void drafter_destroy(drafter *self);

/* Of one drafted token; 0 before any was timed. */
double drafter_step_seconds(const drafter *self);

/* Fills in the drafts of the planned sequences that ask for it. A state that can't be wound back needs a
 * backup. */
bool drafter_draft(drafter *self, sequence *list, error *err);
/* Runs the batch that the model was just given. `result` is the model's, and is read only for a head. */
bool drafter_follow(drafter *self, const sequence *list, const batch *work, const batch_result *result,
                    error *err);
/* Tells a head the model's hidden rows for the `valid` positions from `position`, once their tokens are
 * taken.
 */
void drafter_remember(const drafter *self, sequence *seq, const float *hidden, int position, int valid);
