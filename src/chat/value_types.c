#include "chat/value_types.h"

#include <string.h>

#include "base/util.h"

enum {
    VISIT_LIMIT = 256, /* references may loop or multiply */
    VALUES_A_VISIT = 16,
};

static const struct {
    const char *name;
    json_type of_value;
    unsigned bit;
} types[] = {
    {"string", JSON_STRING, TYPE_STRING},   {"null", JSON_NULL, TYPE_NULL},
    {"boolean", JSON_TRUE, TYPE_BOOLEAN},   {"boolean", JSON_FALSE, TYPE_BOOLEAN},
    {"array", JSON_ARRAY, TYPE_ARRAY},      {"object", JSON_OBJECT, TYPE_OBJECT},
    {"integer", JSON_INTEGER, TYPE_NUMBER}, {"number", JSON_REAL, TYPE_NUMBER},
};

static unsigned named_types(const json_t *name) {
    unsigned bits = 0;
    for (size_t i = 0; i < json_array_size(name) && i < COUNT_OF(types); i++)
        bits |= named_types(json_array_get(name, i));
    for (size_t i = 0; i < COUNT_OF(types) && json_is_string(name); i++)
        bits |= strcmp(json_string_value(name), types[i].name) == 0 ? types[i].bit : 0;
    return bits;
}

static unsigned type_of(const json_t *value) {
    size_t i = 0;
    while (i + 1 < COUNT_OF(types) && types[i].of_value != json_typeof(value))
        i++;
    return types[i].bit;
}

/* 0 for a list that is too long to look through. */
static unsigned listed_types(const json_t *values, int *visits) {
    unsigned bits = 0;
    *visits += (int)(json_array_size(values) / VALUES_A_VISIT);
    for (size_t i = 0; i < json_array_size(values) && *visits <= VISIT_LIMIT; i++)
        bits |= type_of(json_array_get(values, i));
    return bits;
}

/* NULL unless it is a plain path from the root. */
static const json_t *follow(const char *reference, const json_t *root) {
    if (!reference || *reference++ != '#')
        return NULL;
    for (size_t size; *reference == '/'; reference += size) {
        size = strcspn(++reference, "/");
        root = json_object_getn(root, reference, size);
    }
    return *reference ? NULL : root;
}

static unsigned allowed(const json_t *schema, const json_t *root, int *visits);

static unsigned allowed_by_any(const json_t *list, const json_t *root, int *visits) {
    unsigned bits = json_array_size(list) ? 0 : TYPE_ANY;
    for (size_t i = 0; i < json_array_size(list) && bits != TYPE_ANY; i++)
        bits |= allowed(json_array_get(list, i), root, visits);
    return bits;
}

static unsigned allowed(const json_t *schema, const json_t *root, int *visits) {
    if (!json_is_object(schema) || ++*visits > VISIT_LIMIT)
        return TYPE_ANY;
    unsigned named = named_types(json_object_get(schema, "type"));
    unsigned listed = listed_types(json_object_get(schema, "enum"), visits);
    const json_t *all = json_object_get(schema, "allOf");
    if (json_object_get(schema, "const"))
        listed = type_of(json_object_get(schema, "const"));
    unsigned bits = (named ? named : TYPE_ANY) & (listed ? listed : TYPE_ANY);
    bits &= allowed(follow(json_member_string(schema, "$ref"), root), root, visits);
    bits &= allowed_by_any(json_object_get(schema, "anyOf"), root, visits);
    bits &= allowed_by_any(json_object_get(schema, "oneOf"), root, visits);
    for (size_t i = 0; i < json_array_size(all) && *visits <= VISIT_LIMIT; i++)
        bits &= allowed(json_array_get(all, i), root, visits);
    return bits;
}

unsigned value_types(const json_t *schema, const json_t *root) {
    int visits = 0;
    return allowed(schema, root, &visits);
}
