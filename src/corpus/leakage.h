/* Whether evaluation text was also calibrated on. A calibrated file records a hash of each span of its
 * calibration text; sliding over the evaluation text then finds any shared run of two spans' length. Hashes
 * of short spans, in order, find the passages that are shorter than that. */
#pragma once

#include "engine/passes.h"
#include "format/imatrix.h"

#define LEAKAGE_KEY "ingot.calibration.spans"
#define LEAKAGE_SHORT_KEY "ingot.calibration.short_spans"

enum {
    LEAKAGE_SPAN = 32, /* tokens */
    LEAKAGE_SHORT_SPAN = 8,
    LEAKAGE_LEAST_LENGTH = 2 * LEAKAGE_SHORT_SPAN, /* a shorter passage could be in both texts by chance */
};

/* Sets the keys of a calibrated file or of an importance matrix, which take 3 bytes for each 4 tokens. */
void leakage_record(metadata *meta, const int32_t *tokens, size_t count);
void leakage_record_imatrix(metadata *meta, const int32_t *tokens, size_t count);

/* Sets leaked[i] to how many predicted tokens of passage i lie in a span that `meta` records. A span that the
 * passages hold three times or more is boilerplate, such as a system prompt, and does not count. A short
 * passage counts whole if all its short spans are recorded one after another. */
bool leakage_count(const metadata *meta, const passage *list, size_t count, int *leaked, error *err);
