/* Words as people type them: sizes with a unit, and near misses of a known name. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* "1500", "90M" (10^6), "1.5Gi" (2^30), "24GB"; any letter case. Failures are ERROR_USAGE. */
bool parse_size(const char *text, uint64_t *bytes, error *err);
/* "807.7 MB"; returns `out`. */
char *format_size(uint64_t bytes, char out[16]);

/* Start with {.typed = word} and offer each known name; `best` stays NULL unless one is a likely typo. */
typedef struct suggestion {
    const char *typed, *best;
    int distance;
} suggestion;

void suggestion_offer(suggestion *state, const char *name);
