#include "format/metadata_json.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

char *meta_entry_type(const meta_entry *entry, char out[16]) {
    snprintf(out, 16, "%s%s", meta_type_name(entry->type), entry->is_array ? "[]" : "");
    return out;
}

/* The shortest decimal that reads back as the same f32: 1e-05 rather than 9.999999747378752e-06. */
static double as_typed(float value) {
    char text[32];
    for (int digits = 1; digits < 9; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == value)
            return strtod(text, NULL);
    }
    return value;
}

static json_t *real_json(double value) {
    return isfinite(value) ? json_real(value)
                           : json_string(isnan(value) ? "nan"
                                         : value < 0  ? "-inf"
                                                      : "inf");
}

json_t *meta_element_json(const meta_entry *entry, size_t index) {
    const void *value = (const char *)entry->values + index * meta_type_size(entry->type);
    int64_t whole = 0;
    switch (entry->type) {
    case META_STRING:
        return json_text(((const meta_string *)value)->data, ((const meta_string *)value)->size);
    case META_BOOL:
        return json_boolean(*(const uint8_t *)value);
    case META_F32:
        return real_json(as_typed(*(const float *)value));
    case META_F64:
        return real_json(*(const double *)value);
    default:
        if (entry->type == META_U64 && *(const uint64_t *)value > INT64_MAX)
            return json_sprintf("%" PRIu64, *(const uint64_t *)value);
        meta_int_at(entry, index, &whole);
        return json_integer(whole);
    }
}

json_t *meta_value_json(const meta_entry *entry, size_t most) {
    if (!entry->is_array)
        return meta_element_json(entry, 0);
    json_t *values = json_array();
    for (size_t i = 0; i < entry->count && i < most; i++)
        values = json_appended(values, meta_element_json(entry, i));
    return values;
}

json_t *meta_select_json(const metadata *meta, bool (*wanted)(const char *key)) {
    json_t *object = json_object();
    for (size_t i = 0; i < meta->entries.count; i++) {
        const meta_entry *entry = &meta->entries.items[i];
        if (wanted(entry->key))
            json_put(&object, entry->key, meta_value_json(entry, SIZE_MAX));
    }
    return object;
}
