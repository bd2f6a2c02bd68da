/* Metadata values as JSON, for reports. */
#pragma once

#include "base/json.h"
#include "format/metadata.h"

/* "u32" or "string[]"; returns `out`. */
char *meta_entry_type(const meta_entry *entry, char out[16]);
/* One element. A number that JSON can't hold (NaN, or a u64 past 2^63) becomes a string. */
json_t *meta_element_json(const meta_entry *entry, size_t index);
/* A scalar, or an array of the first `most` elements. NULL when memory runs out. */
json_t *meta_value_json(const meta_entry *entry, size_t most);
/* An object of the whole values of the keys that are wanted. */
json_t *meta_select_json(const metadata *meta, bool (*wanted)(const char *key));
