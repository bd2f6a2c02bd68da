/* JSON in and out. Values are Jansson's; parsing and printing go through here, because real input holds what
 * Jansson refuses:
 *   an integer past 64 bits       is a real that keeps its digits, and is printed with them (json_big.h)
 *   \u0000                        is kept, in keys too (see json_keys.h)
 *   a lone surrogate              becomes U+FFFD
 *   NaN, Infinity (files only)    become the string "NaN" and the largest finite real */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/json_big.h"
#include "base/json_keys.h"

enum {
    JSON_DEPTH_LIMIT = 128,
    JSON_FILE_LIMIT = 256 << 20,
};

/* `name` says in messages what the text is. A bad text is ERROR_USAGE. The value's memory is charged to
 * the current account. */
json_t *json_parse(const char *text, size_t size, const char *name, error *err);
/* Reads a file as file_read_text() does; "-" is standard input. */
json_t *json_read_file(const char *path, error *err);
/* The same, for a file that must hold an object. */
json_t *json_read_object(const char *path, error *err);

/* Appends compact JSON, or with `indent` above 0 one member a line. Reals are printed as Python does. */
void json_write(buffer *out, const json_t *value, int indent);
/* Appends a quoted string; `ascii` escapes everything past U+007E. Bad UTF-8 becomes U+FFFD. */
void json_write_string(buffer *out, const char *text, size_t size, bool ascii);
/* Appends Python's repr() of a float: the shortest digits that read back the same. */
void json_write_real(buffer *out, double value);

/* A string value from bytes that need not be valid UTF-8. */
json_t *json_text(const char *text, size_t size);
/* The same from a C string; JSON's null for NULL. */
json_t *json_text_of(const char *text);

/* Returns the array with the item added, taking over both. It is NULL if either is or if memory runs out, so
 * a loop that builds an array needs no checks. */
static inline json_t *json_appended(json_t *array, json_t *item) {
    if (json_array_append_new(array, item) == 0)
        return array;
    json_decref(array);
    return NULL;
}

/* The same for an object, in place. The key need not be valid UTF-8. */
static inline void json_put(json_t **object, const char *key, json_t *value) {
    if (json_object_set_new_nocheck(*object, key, value) != 0) {
        json_decref(*object);
        *object = NULL;
    }
}

/* A member, or NULL if it is absent or null, or if `object` is no object. */
static inline json_t *json_member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

/* A string member, or NULL. */
static inline const char *json_member_string(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

/* A numeric member, or 0. */
static inline double json_member_number(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}
