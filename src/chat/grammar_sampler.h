/* Follows one sequence through its plan, and says which tokens may come next. Its state depends only on the
 * tokens so far, so it is untouched by preemption. */
#pragma once

#include "chat/plan.h"

/* Used by one thread at a time. */
typedef struct reply_guide reply_guide;

reply_guide *reply_guide_create(reply_plan *plan, error *err);
void reply_guide_free(reply_guide *guide);

/* Whether reply_guide_restrict() is needed. Takes NULL. */
bool reply_guide_restricts(const reply_guide *guide);
/* Copies `count` logits, with -infinity for each token that may not come next. This and the next fail with
 * ERROR_USAGE if the grammar is too ambiguous or takes too much time. */
bool reply_guide_restrict(reply_guide *guide, const float *logits, int count, float *out, error *err);
bool reply_guide_accept(reply_guide *guide, int32_t token, error *err);

/* Whether nothing more can follow. */
bool reply_guide_is_complete(const reply_guide *guide);

typedef enum stop_rule {
    STOPS_APPLY,
    STOPS_WAIT,    /* the latest text may turn out to be a marker */
    STOPS_IGNORED, /* in the thinking, a call or a JSON answer */
} stop_rule;

stop_rule reply_guide_stop_rule(const reply_guide *guide);
