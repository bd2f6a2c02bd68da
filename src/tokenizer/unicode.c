#include "tokenizer/unicode.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum {
    LONGEST_DECOMPOSITION = 4,
    /* Nothing below this character combines with what precedes it. */
    FIRST_COMBINING = 0x300,
    /* An old Hangul vowel that some versions of utf8proc delete when it follows a syllable. */
    HANGUL_O_YAE = 0x11a7,
};

typedef ARRAY(int32_t) code_list;

static bool in_categories(int32_t code, utf8proc_category_t first, utf8proc_category_t last) {
    return code >= 0 && utf8proc_category(code) >= first && utf8proc_category(code) <= last;
}

bool unicode_is_space(int32_t code) {
    return (code >= '\t' && code <= '\r') || code == 0x85 ||
           in_categories(code, UTF8PROC_CATEGORY_ZS, UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(int32_t code) {
    return in_categories(code, UTF8PROC_CATEGORY_LU, UTF8PROC_CATEGORY_NL) ||
           in_categories(code, UTF8PROC_CATEGORY_PC, UTF8PROC_CATEGORY_PC) || code == 0x200c ||
           code == 0x200d;
}

bool unicode_is_punctuation(int32_t code) {
    /* ASCII's symbols count too. */
    return in_categories(code, UTF8PROC_CATEGORY_PC,
                         code < 0x80 ? UTF8PROC_CATEGORY_SO : UTF8PROC_CATEGORY_PO);
}

size_t unicode_decode_last(const char *text, size_t size, int32_t *code) {
    size_t length = 1;
    while (length < size && length < 4 && (text[size - length] & 0xc0) == 0x80)
        length++;
    if (utf8_decode(text + size - length, length, code) == length)
        return length;
    *code = UTF8_INVALID;
    return 1;
}

static int combining_class(int32_t code) {
    return utf8proc_get_property(code)->combining_class;
}

/* A stable counting sort. utf8proc's own ordering takes quadratic time on a long run of marks. */
static bool sort_marks(int32_t *marks, size_t count) {
    int32_t *copy = malloc(count * sizeof *copy);
    if (!copy)
        return false;
    memcpy(copy, marks, count * sizeof *copy);
    size_t starts[257] = {0};
    for (size_t i = 0; i < count; i++)
        starts[combining_class(copy[i]) + 1]++;
    for (size_t i = 1; i < 256; i++)
        starts[i] += starts[i - 1];
    for (size_t i = 0; i < count; i++)
        marks[starts[combining_class(copy[i])]++] = copy[i];
    free(copy);
    return true;
}

static bool order_marks(code_list *codes) {
    for (size_t start = 0, end; start < codes->count; start = end + 1) {
        for (end = start; end < codes->count && combining_class(codes->items[end]);)
            end++;
        if (end - start > 1 && !sort_marks(codes->items + start, end - start))
            return false;
    }
    return true;
}

/* Appends the pending code points in the normal form, and empties the list. */
static void flush(buffer *out, code_list *codes, normal_form form) {
    if (!order_marks(codes))
        out->failed = true;
    utf8proc_ssize_t count = (utf8proc_ssize_t)codes->count;
    if (form == FORM_NFC && count > 1)
        count = utf8proc_normalize_utf32(codes->items, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    for (utf8proc_ssize_t i = 0; i < count; i++)
        utf8_append(out, codes->items[i]);
    codes->count = 0;
}

static bool decompose(code_list *codes, int32_t code) {
    if (!array_reserve(codes, codes->count + LONGEST_DECOMPOSITION))
        return false;
    utf8proc_ssize_t count = utf8proc_decompose_char(code, codes->items + codes->count, LONGEST_DECOMPOSITION,
                                                     UTF8PROC_DECOMPOSE, NULL);
    if (count < 0 || count > LONGEST_DECOMPOSITION)
        return false;
    codes->count += (size_t)count;
    return true;
}

/* The length of the ASCII prefix that normalizing cannot change. A combining mark may change the last letter.
 */
static size_t settled_prefix(const char *text, size_t size) {
    size_t length = 0;
    while (length < size && (uint8_t)text[length] < 0x80)
        length++;
    return length && length < size ? length - 1 : length;
}

void unicode_normalize(buffer *out, const char *text, size_t size, normal_form form) {
    code_list codes = {0};
    for (size_t at = 0, length; at < size && !out->failed; at += length) {
        int32_t code = UTF8_INVALID;
        length = settled_prefix(text + at, size - at);
        if (!length)
            length = utf8_decode(text + at, size - at, &code);
        if (code < FIRST_COMBINING || code == HANGUL_O_YAE)
            flush(out, &codes, form);
        if (code < 0)
            buffer_append(out, text + at, length);
        else if (!decompose(&codes, code))
            out->failed = true;
    }
    flush(out, &codes, form);
    free(codes.items);
}

void unicode_append_lower(buffer *out, int32_t code) {
    enum {
        DOTTED_CAPITAL_I = 0x130,
        COMBINING_DOT = 0x307
    };
    utf8_append(out, utf8proc_tolower(code));
    /* This is the only letter whose lower case is two characters. */
    if (code == DOTTED_CAPITAL_I)
        utf8_append(out, COMBINING_DOT);
}
