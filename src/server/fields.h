/* Reading the fields of a request's JSON. One that is absent or null leaves *out as it was; one of the wrong
 * type or out of range is a 400 that names it. */
#pragma once

#include <stdint.h>

#include "base/json.h"
#include "format/metadata.h"
#include "server/problem.h"

bool field_bool(const json_t *object, const char *name, bool *out, problem *why);
bool field_real(const json_t *object, const char *name, double min, double max, float *out, problem *why);
/* With a `max` of INT_MAX, anything larger becomes that. */
bool field_int(const json_t *object, const char *name, int min, int max, int *out, problem *why);
/* At least `min`, or -1 for no limit (INT_MAX), as clients of llama.cpp and LM Studio write it. */
bool field_limit(const json_t *object, const char *name, int min, int *out, problem *why);
/* A whole number of 64 bits, signed or not. -1 counts as absent: llama.cpp and vLLM take it for "any". */
bool field_seed(const json_t *object, const char *name, uint64_t *out, problem *why);
/* A string without a NUL, which would let two different ones compare equal. */
bool field_string(const json_t *object, const char *name, const char **out, problem *why);
/* The same, for one that must be there. */
bool field_needed(const json_t *object, const char *name, const char **out, problem *why);
/* Any string. */
bool field_text(const json_t *object, const char *name, meta_string *out, problem *why);
bool field_object(const json_t *object, const char *name, const json_t **out, problem *why);
/* Whether the field is this string. */
bool field_is(const json_t *object, const char *name, const char *value);

/* A field that would change the answer and is not honoured. A table ends with a zeroed row. */
typedef struct unsupported_field {
    const char *name;
    const char *harmless[2]; /* values, as compact JSON, that ask for nothing */
} unsupported_field;

bool fields_check_unsupported(const json_t *object, const unsupported_field *table, problem *why);
