/* One word out of a fixed few, as a flag or an option names it. */
#pragma once

#include "base/error.h"

/* The index of `word` among "a|b|c", which ends at a space. Otherwise -1, with ERROR_USAGE. */
int choice_find(const char *choices, const char *word, error *err);
