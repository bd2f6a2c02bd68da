#include "base/utf8.h"

size_t utf8_decode(const char *text, size_t size, int32_t *code) {
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    *code = lead < 0x80 ? lead : UTF8_INVALID;
    if (lead < 0xc2 || lead > 0xf4)
        return 1;
    size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    int32_t value = lead & (0x7f >> length);
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xbf) {
        if (i == size)
            *code = UTF8_INCOMPLETE;
        if (i == size || bytes[i] < low || bytes[i] > high)
            return i;
        value = value << 6 | (bytes[i] & 0x3f);
    }
    *code = value;
    return length;
}

void utf8_append(buffer *out, int32_t code) {
    if (code < 0 || code > 0x10ffff || (code >= 0xd800 && code < 0xe000))
        code = UTF8_REPLACEMENT;
    int length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    uint8_t bytes[4];
    for (int i = length - 1; i > 0; i--, code >>= 6)
        bytes[i] = 0x80 | (code & 0x3f);
    bytes[0] = (uint8_t)(length == 1 ? code : (0xff00 >> length) | code);
    buffer_append(out, bytes, (size_t)length);
}

size_t utf8_valid_prefix(const char *text, size_t size) {
    size_t at = 0;
    while (at < size) {
        int32_t code;
        size_t length = utf8_decode(text + at, size - at, &code);
        if (code < 0)
            break;
        at += length;
    }
    return at;
}

size_t utf8_append_repaired(buffer *out, const char *text, size_t size, bool last) {
    size_t at = 0;
    while (at < size) {
        size_t valid = utf8_valid_prefix(text + at, size - at);
        buffer_append(out, text + at, valid);
        at += valid;
        if (at == size)
            break;
        int32_t code;
        size_t length = utf8_decode(text + at, size - at, &code);
        if (code == UTF8_INCOMPLETE && !last)
            break;
        utf8_append(out, UTF8_REPLACEMENT);
        at += length;
    }
    return at;
}
