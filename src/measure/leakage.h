/* Whether evaluation text was also calibrated on. A calibrated file records a hash of each span of its
 * calibration text; sliding over the evaluation text then finds any shared run of two spans' length. */
#pragma once

#include "format/imatrix.h"
#include "measure/passes.h"

#define LEAKAGE_KEY "ingot.calibration.spans"

enum {
    LEAKAGE_SPAN = 32, /* tokens */
};

/* Sets LEAKAGE_KEY or IMATRIX_SPANS_KEY, which takes 8 bytes for each span of the tokens. */
void leakage_record_as(metadata *meta, const char *key, const int32_t *tokens, size_t count);

static inline void leakage_record(metadata *meta, const int32_t *tokens, size_t count) {
    leakage_record_as(meta, LEAKAGE_KEY, tokens, count);
}

/* Sets leaked[i] to how many predicted tokens of passage i lie in a span that `meta` records. A span that the
 * passages hold three times or more is boilerplate, such as a system prompt, and does not count. */
bool leakage_count(const metadata *meta, const passage *list, size_t count, int *leaked, error *err);
