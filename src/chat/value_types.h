/* Which types a part of a tool's schema allows. Syntaxes that write strings bare need this to tell the text
 * "5" from the number. */
#pragma once

#include "base/json.h"

enum {
    TYPE_STRING = 1,
    TYPE_NULL = 2,
    TYPE_BOOLEAN = 4,
    TYPE_ARRAY = 8,
    TYPE_OBJECT = 16,
    TYPE_NUMBER = 32,
    TYPE_ANY = 63,
};

/* A set of TYPE_ bits, which may be too large but is never too small. `root` is where $ref points. */
unsigned value_types(const json_t *schema, const json_t *root);

/* Whether such a value is written without quotes. If it may be null, that word is not a string. */
static inline bool types_are_text(unsigned types) {
    return (types & ~(unsigned)TYPE_NULL) == TYPE_STRING;
}
