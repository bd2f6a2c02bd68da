#include "cli/listing.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/spelling.h"
#include "base/utf8.h"
#include "base/util.h"
#include "cli/console.h"

enum {
    SHOWN_BYTES = 72,
    SHOWN_ELEMENTS = 512, /* enough for one a layer */
    SHAPE_TEXT_SIZE = 96,
};

void print_name(const char *name) {
    console_print_untrusted(name, strlen(name));
}

static char *format_shape(const tensor *t, char out[SHAPE_TEXT_SIZE]) {
    out[0] = 0;
    for (int d = 0, used = 0; d < t->dim_count; d++)
        used +=
            snprintf(out + used, SHAPE_TEXT_SIZE - (size_t)used, "%s%" PRIu64, d ? " x " : "", t->dims[d]);
    return out;
}

void print_layout(const tensor *t) {
    char shape[SHAPE_TEXT_SIZE];
    printf("%s %s", type_name(t->type), format_shape(t, shape));
}

void print_tensor(const tensor *t) {
    char shape[SHAPE_TEXT_SIZE], size[16];
    printf("%-7s %18s %10s  ", type_name(t->type), format_shape(t, shape), format_size(t->size, size));
    print_name(t->name);
    putchar('\n');
}

void print_excerpt(json_t *value) {
    buffer text = {0};
    if (value)
        json_write(&text, value, 0);
    size_t shown = utf8_valid_prefix(buffer_text(&text), MIN(text.size, (size_t)SHOWN_BYTES));
    console_print_untrusted(buffer_text(&text), shown);
    if (shown < text.size || !value || text.failed)
        fputs("...", stdout);
    buffer_free(&text);
    json_decref(value);
}

void print_entry(const meta_entry *entry) {
    fputs(meta_type_name(entry->type), stdout);
    if (entry->is_array)
        printf("[%zu]", entry->count);
    putchar(' ');
    print_excerpt(meta_value_json(entry, SHOWN_BYTES));
}

json_t *tensor_json(const tensor *t) {
    if (!t)
        return json_null();
    json_t *shape = json_array();
    for (int d = 0; d < t->dim_count; d++)
        shape = json_appended(shape, json_integer((json_int_t)t->dims[d]));
    return json_pack("{so so ss sI}", "name", json_text_of(t->name), "shape", shape, "type",
                     type_name(t->type), "bytes", (json_int_t)t->size);
}

json_t *entry_json(const meta_entry *entry) {
    char type[16];
    if (!entry)
        return json_null();
    return json_pack("{ss sI so}", "type", meta_entry_type(entry, type), "count", (json_int_t)entry->count,
                     "value", meta_value_json(entry, SHOWN_ELEMENTS));
}
