/* Reading and writing UTF-8. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum {
    UTF8_REPLACEMENT = 0xfffd,
    UTF8_INVALID = -1,
    UTF8_INCOMPLETE = -2, /* a valid beginning, cut off by the end of the text */
};

/* Decodes the character at the start of a non-empty text and returns its length. On bad bytes *code is
 * negative and the length is that of the part which one U+FFFD replaces, as in Python and Rust. */
size_t utf8_decode(const char *text, size_t size, int32_t *code);
void utf8_append(buffer *out, int32_t code);
/* The length of the longest valid prefix. */
size_t utf8_valid_prefix(const char *text, size_t size);
/* Appends the text with bad bytes replaced, and returns how much of it was used: all of it if `last`,
 * otherwise all but an unfinished final character. */
size_t utf8_append_repaired(buffer *out, const char *text, size_t size, bool last);

/* The bytes of the control character that a text begins with, or 0. Terminals obey U+0080 to U+009F too. */
static inline size_t utf8_control_size(const char *text, size_t size) {
    const unsigned char *bytes = (const unsigned char *)text;
    if (size > 1 && bytes[0] == 0xc2 && (bytes[1] & 0xe0) == 0x80)
        return 2;
    return size && (bytes[0] < 0x20 || bytes[0] == 0x7f);
}
