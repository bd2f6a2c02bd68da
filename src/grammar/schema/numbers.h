/* JSON numbers within limits, as automata over their digits. */
#pragma once

#include "base/json.h"
#include "grammar/dfa.h"

enum {
    NUMBER_LENGTH_LIMIT = 80, /* enough for an integer of 256 bits */
    NUMBER_EXACT_DIGITS = 15, /* what a double always keeps */
    STEP_UNITS_LIMIT = 10000,
};

/* A multiple of units / 10^decimals; any number if `units` is 0. */
typedef struct number_step {
    uint32_t units, decimals;
} number_step;

/* A minimum or a maximum. */
typedef struct number_limit {
    long double value;
    const char *digits; /* of an integer past 64 bits, which `value` may round; otherwise NULL */
} number_limit;

/* It may point into the JSON. */
number_limit limit_of(const json_t *number);
/* Negative, zero or positive, as strcmp(). */
int limit_compare(number_limit a, number_limit b);
/* Where a strict limit lies: the nearest number below or above it that a reader can tell from it. */
number_limit limit_exclude(dfa_allocator alloc, number_limit limit, bool upper);

static inline number_limit limit_lower(number_limit a, number_limit b) {
    return limit_compare(a, b) < 0 ? a : b;
}

static inline number_limit limit_higher(number_limit a, number_limit b) {
    return limit_compare(a, b) > 0 ? a : b;
}

/* False if the step is not positive or has too many digits. */
bool step_from_number(long double value, number_step *step);
/* The least common multiple. */
number_step step_combine(number_step a, number_step b);

/* These do not check a number's syntax, so intersect them with it. */
const dfa *numbers_within(dfa_allocator alloc, number_limit limit, bool upper);
const dfa *numbers_in_step(dfa_allocator alloc, number_step step, bool with_exponents);
