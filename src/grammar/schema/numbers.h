/* JSON numbers within limits, as automata over their digits. */
#pragma once

#include "grammar/dfa.h"

enum {
    NUMBER_LENGTH_LIMIT = 48,
    NUMBER_EXACT_DIGITS = 15, /* what a double always keeps */
    STEP_UNITS_LIMIT = 10000,
};

/* A multiple of units / 10^decimals; any number if `units` is 0. */
typedef struct number_step {
    uint32_t units, decimals;
} number_step;

/* Where a strict limit lies, as the nearest number that a reader of doubles can tell from it. */
long double number_above(long double limit);
long double number_below(long double limit);

/* False if the step is not positive or has too many digits. */
bool step_from_number(long double value, number_step *step);
/* The least common multiple. */
number_step step_combine(number_step a, number_step b);

/* These take the syntax on trust: intersect them with it. They may leave out spellings with an exponent. */
const dfa *numbers_within(workshop shop, long double limit, bool upper);
const dfa *numbers_in_step(workshop shop, number_step step);
