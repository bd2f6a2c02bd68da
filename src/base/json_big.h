/* Integers past 64 bits. Jansson has no type for them, so each is parsed as the nearest real, and its digits
 * are kept beside it. They follow the value through json_incref() and json_copy() of its container, but not
 * through json_deep_copy(), and json_equal() does not see them. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* The digits, after a '-' if it is negative, or NULL for any other value. They last as long as the value. */
const char *json_big_digits(const json_t *value);

/* Makes a real stand for the integer that `digits` spells. False if memory ran out. */
bool json_big_set(json_t *real, const char *digits);

/* Orders two decimal integers without leading zeros, as strcmp() orders strings. */
int compare_decimal_integers(const char *a, const char *b);

/* Whether the value was written as an integer, of any size. */
static inline bool json_is_any_integer(const json_t *value) {
    return json_is_integer(value) || json_big_digits(value);
}
