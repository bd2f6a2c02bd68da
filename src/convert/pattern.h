/* Regular expressions over tensor names. */
#pragma once

#include "base/error.h"

typedef struct pattern pattern;

/* A malformed one is ERROR_USAGE. */
pattern *pattern_compile(const char *text, error *err);
void pattern_free(pattern *compiled);
/* Whether it matches anywhere in the name. Not for two threads at once. */
bool pattern_finds(const pattern *compiled, const char *name);
