#include "jinja/str.h"

#include "base/utf8.h"
#include "base/util.h"

enum {
    BYTES_PER_STEP = 32,  /* when they are copied or compared in bulk */
    SCANNED_PER_STEP = 8, /* when they are walked one character at a time */
};

static void write_bytes(interpreter *interp, block *b, const char *text, size_t size, const char *mask,
                        bool masked) {
    char *end = (char *)b->slots + b->used;
    interpreter_spend(interp, 1 + size / BYTES_PER_STEP);
    memcpy(end, text, size);
    if (mask)
        memcpy(end + b->capacity, mask, size);
    else
        memset(end + b->capacity, masked, size);
    b->used += size;
}

static void require_room(interpreter *interp, bool fits) {
    if (!fits)
        interpreter_fail(interp, "a text grows past %d MiB; shorten the conversation or fix the template",
                         TEMPLATE_TEXT_LIMIT >> 20);
}

/* Without a `mask`, every byte gets `masked`. */
static void append(interpreter *interp, value *s, const char *text, size_t size, const char *mask,
                   bool masked) {
    if (!size)
        return;
    require_room(interp, size <= TEMPLATE_TEXT_LIMIT - s->count);
    block *b = s->owner;
    if (!b || s->text + s->count != (char *)b->slots + b->used || b->capacity - b->used < size) {
        b = interpreter_allocate(interp, s->count + s->count / 2 + size + 16, true);
        write_bytes(interp, b, s->text, s->count, str_mask(*s), false);
        s->owner = b;
        s->text = (char *)b->slots;
    }
    write_bytes(interp, b, text, size, mask, masked);
    s->count += size;
}

void str_append(interpreter *interp, value *s, value more) {
    if (s->count)
        append(interp, s, more.text, more.count, str_mask(more), false);
    else
        *s = more;
    s->markup = false;
}

void str_append_bytes(interpreter *interp, value *s, const char *text, size_t size, bool masked) {
    append(interp, s, text, size, NULL, masked);
}

void str_append_word(interpreter *interp, value *s, const char *word) {
    str_append(interp, s, value_literal(word));
}

void str_take_scratch(interpreter *interp, value *s, bool masked) {
    if (interp->scratch.failed)
        interpreter_fail_memory(interp);
    str_append_bytes(interp, s, interp->scratch.data, interp->scratch.size, masked);
    buffer_truncate(&interp->scratch, 0);
}

value str_repeat(interpreter *interp, value s, int64_t times) {
    value out = value_literal("");
    require_room(interp, !s.count || times <= (int64_t)(TEMPLATE_TEXT_LIMIT / s.count));
    for (; s.count && times > 0; times /= 2) {
        if (times % 2)
            str_append(interp, &out, s);
        if (times > 1)
            str_append(interp, &s, s);
    }
    return out;
}

static bool is_continuation(char byte) {
    return (byte & 0xc0) == 0x80;
}

size_t str_next(value s, size_t at) {
    do
        at++;
    while (at < s.count && is_continuation(s.text[at]));
    return at;
}

size_t str_previous(value s, size_t at) {
    do
        at--;
    while (at > 0 && is_continuation(s.text[at]));
    return at;
}

int32_t str_code(value s, size_t at) {
    int32_t code;
    utf8_decode(s.text + at, s.count - at, &code);
    return code < 0 ? UTF8_REPLACEMENT : code;
}

bool str_is_space(int32_t code) {
    if (code < 0x80)
        return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
    return code == 0x85 || code == 0xa0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200a) ||
           code == 0x2028 || code == 0x2029 || code == 0x202f || code == 0x205f || code == 0x3000;
}

size_t str_length(interpreter *interp, value s) {
    size_t length = 0;
    interpreter_spend(interp, s.count / SCANNED_PER_STEP);
    for (size_t at = 0; at < s.count; at = str_next(s, at))
        length++;
    return length;
}

size_t str_offset(interpreter *interp, value s, size_t characters) {
    size_t at = 0;
    for (; characters && at < s.count; characters--)
        at = str_next(s, at);
    interpreter_spend(interp, at / SCANNED_PER_STEP);
    return at;
}

int str_compare(interpreter *interp, value a, value b) {
    size_t common = MIN(a.count, b.count);
    interpreter_spend(interp, common / BYTES_PER_STEP);
    int order = memcmp(a.text, b.text, common);
    return order ? order : (a.count > b.count) - (a.count < b.count);
}

size_t str_find(interpreter *interp, value s, value part, size_t from) {
    const char *found =
        part.count ? memmem(s.text + from, s.count - from, part.text, part.count) : s.text + from;
    size_t at = found ? (size_t)(found - s.text) : STR_NOT_FOUND;
    interpreter_spend(interp, 1 + ((found ? at + part.count : s.count) - from) / BYTES_PER_STEP);
    return at;
}

size_t str_find_last(interpreter *interp, value s, value part) {
    for (size_t end = s.count + 1; end-- > part.count;)
        if (value_equal(interp, str_slice(s, end - part.count, end), part))
            return end - part.count;
    return STR_NOT_FOUND;
}

static bool is_stripped(interpreter *interp, value s, size_t at, value characters) {
    interpreter_spend(interp, 1);
    if (!value_is_given(characters))
        return str_is_space(str_code(s, at));
    return str_find(interp, value_need_string(interp, characters), str_slice(s, at, str_next(s, at)), 0) !=
           STR_NOT_FOUND;
}

value str_strip(interpreter *interp, value s, value characters, str_sides sides) {
    while ((sides & SIDE_LEFT) && s.count && is_stripped(interp, s, 0, characters))
        s = str_slice(s, str_next(s, 0), s.count);
    while ((sides & SIDE_RIGHT) && s.count && is_stripped(interp, s, str_previous(s, s.count), characters))
        s.count = str_previous(s, s.count);
    return s;
}

/* The first or the last white space character, or STR_NOT_FOUND. */
static size_t find_space(interpreter *interp, value s, bool from_right) {
    for (size_t i = 0; i < s.count; i++) {
        size_t at = from_right ? s.count - 1 - i : i;
        interpreter_spend(interp, 1);
        if (str_is_space(str_code(s, at)))
            return at;
    }
    return STR_NOT_FOUND;
}

value str_split(interpreter *interp, value s, value separator, int64_t limit, bool from_right) {
    bool at_spaces = !value_is_given(separator);
    if (!at_spaces && !value_need_string(interp, separator).count)
        interpreter_fail(interp, "can't split at an empty separator");
    value parts = value_empty(VALUE_LIST);
    for (;;) {
        if (at_spaces)
            s = str_strip(interp, s, separator, from_right ? SIDE_RIGHT : SIDE_LEFT);
        size_t at = parts.count == (uint64_t)limit ? STR_NOT_FOUND
                    : at_spaces                    ? find_space(interp, s, from_right)
                    : from_right                   ? str_find_last(interp, s, separator)
                                                   : str_find(interp, s, separator, 0);
        if (at == STR_NOT_FOUND)
            break;
        value before = str_slice(s, 0, at);
        value after = str_slice(s, at_spaces ? str_next(s, at) : at + separator.count, s.count);
        list_push(interp, &parts, from_right ? after : before);
        s = from_right ? before : after;
    }
    if (s.count || !at_spaces)
        list_push(interp, &parts, s);
    return from_right ? list_reverse(interp, parts) : parts;
}

static bool is_line_end(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

value str_split_lines(interpreter *interp, value s, bool keep_ends) {
    value lines = value_empty(VALUE_LIST);
    size_t start = 0;
    interpreter_spend(interp, s.count / SCANNED_PER_STEP);
    for (size_t at = 0, next; at < s.count; at = next) {
        next = str_next(s, at);
        if (!is_line_end(str_code(s, at)))
            continue;
        next += s.text[at] == '\r' && next < s.count && s.text[next] == '\n';
        list_push(interp, &lines, str_slice(s, start, keep_ends ? next : at));
        start = next;
    }
    if (start < s.count)
        list_push(interp, &lines, str_slice(s, start, s.count));
    return lines;
}

value str_join(interpreter *interp, value separator, value strings) {
    value out = value_literal("");
    interpreter_spend(interp, strings.count);
    for (size_t i = 0; i < strings.count; i++) {
        if (i)
            str_append(interp, &out, separator);
        str_append(interp, &out, value_need_string(interp, strings.items[i]));
    }
    return out;
}

value str_replace(interpreter *interp, value s, value old, value replacement, int64_t limit) {
    value out = value_literal("");
    size_t copied = 0;
    for (size_t from = 0, done = 0; from <= s.count && done != (uint64_t)limit; done++) {
        size_t at = str_find(interp, s, old, from);
        if (at == STR_NOT_FOUND)
            break;
        str_append(interp, &out, str_slice(s, copied, at));
        str_append(interp, &out, replacement);
        copied = at + old.count;
        from = old.count ? copied : str_next(s, at);
    }
    str_append(interp, &out, str_slice(s, copied, s.count));
    return out;
}

value str_pad(interpreter *interp, value s, int64_t width, value fill, str_sides sides) {
    int64_t missing = MAX(width, 0) - (int64_t)str_length(interp, s);
    if (missing <= 0)
        return s;
    int64_t left = sides == SIDE_BOTH   ? missing / 2 + (missing & width & 1)
                   : sides == SIDE_LEFT ? missing
                                        : 0;
    value out = str_repeat(interp, fill, left);
    str_append(interp, &out, s);
    str_append(interp, &out, str_repeat(interp, fill, missing - left));
    return out;
}

value str_escape(interpreter *interp, value s) {
    static const char special[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (s.markup)
        return s;
    value out = value_literal("");
    for (size_t at = 0; at < s.count; at++) {
        const char *found = memchr(special, s.text[at], COUNT_OF(entities));
        const char *text = found ? entities[found - special] : s.text + at;
        str_append_bytes(interp, &out, text, found ? strlen(text) : 1, str_is_masked(s, at));
    }
    out.markup = true;
    return out;
}
