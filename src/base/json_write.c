#include "base/json.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

void json_write_real(buffer *out, double value) {
    if (!isfinite(value)) {
        buffer_puts(out, isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
        return;
    }
    char text[40];
    int low = 0, high = 16; /* digits after the first */
    while (low < high) {
        int middle = (low + high) / 2;
        snprintf(text, sizeof text, "%.*e", middle, value);
        if (strtod(text, NULL) == value)
            high = middle;
        else
            low = middle + 1;
    }
    snprintf(text, sizeof text, "%.*e", low, value);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16)
        buffer_puts(out, text);
    else
        buffer_printf(out, "%.*f", low > exponent ? low - exponent : 1, value);
}

static void write_escape(buffer *out, int32_t code) {
    static const char plain[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = code > 0 && code < 0x80 ? strchr(plain, code) : NULL;
    if (found)
        buffer_printf(out, "\\%c", letters[found - plain]);
    else if (code < 0x10000)
        buffer_printf(out, "\\u%04x", (unsigned)code);
    else
        buffer_printf(out, "\\u%04x\\u%04x", 0xd7c0 + ((unsigned)code >> 10), 0xdc00 + (code & 0x3ffu));
}

void json_write_string(buffer *out, const char *text, size_t size, bool ascii) {
    buffer_putc(out, '"');
    size_t copied = 0;
    for (size_t at = 0, length; at < size; at += length) {
        int32_t code;
        length = utf8_decode(text + at, size - at, &code);
        if (code >= 0x20 && code != '"' && code != '\\' && (!ascii || code < 0x7f))
            continue;
        buffer_append(out, text + copied, at - copied);
        write_escape(out, code < 0 ? UTF8_REPLACEMENT : code);
        copied = at + length;
    }
    if (copied < size)
        buffer_append(out, text + copied, size - copied);
    buffer_putc(out, '"');
}

static void new_line(buffer *out, int indent, int depth) {
    if (indent > 0)
        buffer_printf(out, "\n%*s", indent * depth, "");
}

static void write_value(buffer *out, const json_t *value, int indent, int depth);

static void write_members(buffer *out, const json_t *value, int indent, int depth) {
    bool is_object = json_is_object(value);
    size_t count = is_object ? json_object_size(value) : json_array_size(value);
    void *entry = json_object_iter((json_t *)value);
    buffer_putc(out, is_object ? '{' : '[');
    for (size_t i = 0; i < count; i++, entry = json_object_iter_next((json_t *)value, entry)) {
        if (i)
            buffer_putc(out, ',');
        new_line(out, indent, depth + 1);
        if (is_object) {
            json_write_string(out, json_object_iter_key(entry), json_object_iter_key_len(entry), false);
            buffer_puts(out, indent > 0 ? ": " : ":");
        }
        write_value(out, is_object ? json_object_iter_value(entry) : json_array_get(value, i), indent,
                    depth + 1);
    }
    if (count)
        new_line(out, indent, depth);
    buffer_putc(out, is_object ? '}' : ']');
}

static void write_value(buffer *out, const json_t *value, int indent, int depth) {
    if (json_is_object(value) || json_is_array(value))
        write_members(out, value, indent, depth);
    else if (json_is_string(value))
        json_write_string(out, json_string_value(value), json_string_length(value), false);
    else if (json_is_integer(value))
        buffer_printf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    else if (json_big_digits(value))
        buffer_puts(out, json_big_digits(value));
    else if (json_is_real(value))
        json_write_real(out, json_real_value(value));
    else
        buffer_puts(out, json_is_true(value) ? "true" : json_is_false(value) ? "false" : "null");
}

void json_write(buffer *out, const json_t *value, int indent) {
    out->failed = out->failed || !value; /* NULL is what Jansson's builders return without memory */
    write_value(out, value, indent, 0);
}

json_t *json_text(const char *text, size_t size) {
    buffer repaired = {0};
    utf8_append_repaired(&repaired, text, size, true);
    json_t *value = repaired.failed ? NULL : json_stringn_nocheck(buffer_text(&repaired), repaired.size);
    buffer_free(&repaired);
    return value;
}

json_t *json_text_of(const char *text) {
    return text ? json_text(text, strlen(text)) : json_null();
}
