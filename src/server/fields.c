#include "server/fields.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* Some languages write 5 as 5.0. */
static bool is_whole(const json_t *value) {
    return json_is_number(value) && json_number_value(value) == floor(json_number_value(value));
}

bool field_bool(const json_t *object, const char *name, bool *out, problem *why) {
    const json_t *value = json_member(object, name);
    if (!value)
        return true;
    *out = json_is_true(value);
    return json_is_boolean(value) || refuse_field(why, name, "must be true or false");
}

bool field_real(const json_t *object, const char *name, double min, double max, float *out, problem *why) {
    const json_t *value = json_member(object, name);
    if (!value)
        return true;
    double number = json_number_value(value);
    if (!json_is_number(value) || number < min || number > max)
        return refuse_field(why, name, "must be a number from %g to %g", min, max);
    *out = (float)number;
    return true;
}

bool field_int(const json_t *object, const char *name, int min, int max, int *out, problem *why) {
    const json_t *value = json_member(object, name);
    if (!value)
        return true;
    double number = MIN(json_number_value(value), INT_MAX);
    if (is_whole(value) && number >= min && number <= max) {
        *out = (int)number;
        return true;
    }
    if (max == INT_MAX)
        return refuse_field(why, name, "must be a whole number, at least %d", min);
    return refuse_field(why, name, "must be a whole number from %d to %d", min, max);
}

bool field_limit(const json_t *object, const char *name, int min, int *out, problem *why) {
    if (json_number_value(json_member(object, name)) != -1)
        return field_int(object, name, min, INT_MAX, out, why);
    *out = INT_MAX;
    return true;
}

bool field_seed(const json_t *object, const char *name, uint64_t *out, problem *why) {
    const json_t *value = json_member(object, name);
    double number = json_number_value(value);
    if (!value || number == -1)
        return true;
    const char *digits = json_big_digits(value);
    bool overflows = digits && (number < 0 || compare_decimal_integers(digits, "18446744073709551615") > 0);
    if (!is_whole(value) || number < -0x1p63 || number > 0x1p64 || overflows)
        return refuse_field(why, name, "must be a whole number that fits in 64 bits");
    if (json_is_integer(value))
        *out = (uint64_t)json_integer_value(value);
    else if (digits)
        *out = strtoull(digits, NULL, 10);
    else if (number < 0)
        *out = (uint64_t)(int64_t)number;
    else
        *out = number < 0x1p64 ? (uint64_t)number : UINT64_MAX;
    return true;
}

bool field_string(const json_t *object, const char *name, const char **out, problem *why) {
    const json_t *value = json_member(object, name);
    if (!value)
        return true;
    if (!json_is_string(value) || strlen(json_string_value(value)) != json_string_length(value))
        return refuse_field(why, name, "must be a string without U+0000");
    *out = json_string_value(value);
    return true;
}

bool field_needed(const json_t *object, const char *name, const char **out, problem *why) {
    *out = NULL;
    return field_string(object, name, out, why) && (*out || refuse_field(why, name, "is missing"));
}

bool field_text(const json_t *object, const char *name, meta_string *out, problem *why) {
    const json_t *value = json_member(object, name);
    if (json_is_string(value))
        *out = (meta_string){json_string_value(value), json_string_length(value)};
    return !value || json_is_string(value) || refuse_field(why, name, "must be a string");
}

bool field_is(const json_t *object, const char *name, const char *value) {
    const char *own = json_member_string(object, name);
    return own && strcmp(own, value) == 0;
}

bool field_object(const json_t *object, const char *name, const json_t **out, problem *why) {
    const json_t *value = json_member(object, name);
    if (!value)
        return true;
    *out = value;
    return json_is_object(value) || refuse_field(why, name, "must be an object");
}

static bool is_harmless(const json_t *value, const unsupported_field *field) {
    buffer text = {0};
    if (json_is_number(value))
        buffer_printf(&text, "%g", json_number_value(value));
    else
        json_write(&text, value, 0);
    bool found = false;
    for (size_t i = 0; i < COUNT_OF(field->harmless) && field->harmless[i]; i++)
        found = found || strcmp(buffer_text(&text), field->harmless[i]) == 0;
    buffer_free(&text);
    return found;
}

bool fields_check_unsupported(const json_t *object, const unsupported_field *table, problem *why) {
    for (const unsupported_field *field = table; field->name; field++) {
        const json_t *value = json_member(object, field->name);
        if (!value || is_harmless(value, field))
            continue;
        refuse_field(why, field->name, "is not supported and would change the answer; leave it out");
        why->code = "unsupported_parameter";
        return false;
    }
    return true;
}
