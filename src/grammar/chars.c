#include "grammar/chars.h"

#include <string.h>

#include "base/utf8.h"
#include "base/util.h"
#include "grammar/digits.h"

static const char escape_letters[] = "\"\\/bfnrt", escape_codes[] = "\"\\/\b\f\n\r\t";
static const char hex_digits[] = "0123456789abcdefABCDEF";

static code_range clip(code_range range, int32_t first, int32_t last) {
    return (code_range){MAX(range.first, first), MIN(range.last, last)};
}

static bool holds(code_range range, int32_t code) {
    return range.first <= code && code <= range.last;
}

static code_range trim_surrogates(code_range range) {
    const code_range surrogates = {SURROGATE_FIRST, SURROGATE_LAST};
    return (code_range){holds(surrogates, range.first) ? SURROGATE_LAST + 1 : range.first,
                        holds(surrogates, range.last) ? SURROGATE_FIRST - 1 : range.last};
}

static term make(term_store *store, char_phase phase, code_range range) {
    if (range.first > range.last)
        return TERM_DEAD;
    return term_make(store,
                     (term_node){.kind = KIND_CHAR, .index = phase, .min = range.first, .max = range.last});
}

term term_char(term_store *store, char_phase phase, code_range range) {
    return make(store, phase, trim_surrogates(range));
}

static bool needs_escape(int32_t code) {
    return code < ' ' || code == '"' || code == '\\';
}

static bool may_escape(code_range range) {
    return range.first < ' ' || range.last > '~' || holds(range, '"') || holds(range, '\\') ||
           holds(range, '/');
}

term term_json_string(term_store *store, meta_string text) {
    term rest = term_byte(store, '"');
    for (size_t end = text.size; end && rest;) {
        size_t at = end - 1;
        while (at && (text.data[at] & 0xc0) == 0x80)
            at--;
        int32_t code;
        utf8_decode(text.data + at, end - at, &code);
        code_range one = {code, code};
        rest = term_then(store, may_escape(one) ? make(store, CHAR_JSON, one) : term_byte(store, (char)code),
                         rest);
        end = at;
    }
    return term_then(store, term_byte(store, '"'), rest);
}

/* The low `bits` bits of those numbers in the range whose higher bits are `digit`. */
static code_range below_digit(code_range range, int32_t digit, int bits) {
    int32_t base = digit << bits;
    range = clip(range, base, base + (1 << bits) - 1);
    return (code_range){range.first - base, range.last - base};
}

/* `lowest` is the phase that has one digit to go, and `left` digits follow this one. */
static term after_digit(term_store *store, code_range range, int32_t digit, char_phase lowest, int left) {
    range = below_digit(range, digit, left * (lowest == CHAR_HEX_1 ? 4 : 6));
    return left ? make(store, lowest + left - 1, range) : range.first <= range.last ? TERM_EMPTY : TERM_DEAD;
}

static term after_lead(term_store *store, code_range range, uint8_t byte) {
    if (byte < 0x80)
        return holds(range, byte) ? TERM_EMPTY : TERM_DEAD;
    if (byte < 0xc0 || byte > 0xf4)
        return TERM_DEAD;
    if (byte < 0xe0)
        return after_digit(store, clip(range, 0x80, 0x7ff), byte & 0x1f, CHAR_TRAIL_1, 1);
    if (byte >= 0xf0)
        return after_digit(store, clip(range, 0x10000, CODE_LAST), byte & 0x07, CHAR_TRAIL_1, 3);
    range = clip(range, 0x800, byte == 0xed ? SURROGATE_FIRST - 1 : 0xffff);
    return after_digit(store, range, byte & 0x0f, CHAR_TRAIL_1, 2);
}

/* `range` holds offsets from U+10000, and only its pairs whose high halves are in `highs` are added. */
static void add_pairs(term_store *store, code_range range, code_range highs) {
    code_range lows = below_digit(range, highs.first, 10);
    highs = (code_range){SURROGATE_FIRST + highs.first, SURROGATE_FIRST + highs.last};
    lows = (code_range){SURROGATE_LOW + lows.first, SURROGATE_LOW + lows.last};
    choice_add(store, TERM_SEQUENCE(store, make(store, CHAR_HEX_4, highs), term_literal(store, "\\u", 2),
                                    make(store, CHAR_HEX_4, lows)));
}

static term after_u(term_store *store, code_range range, bool loose) {
    size_t begun = choice_begin(store);
    if (!loose)
        choice_add(store, make(store, CHAR_HEX_4, clip(range, 0, ' ' - 1)));
    choice_add(store, make(store, CHAR_HEX_4, clip(range, loose ? 0 : '~' + 1, SURROGATE_FIRST - 1)));
    choice_add(store, make(store, CHAR_HEX_4, clip(range, SURROGATE_LAST + 1, 0xffff)));
    if (range.last > 0xffff) {
        range = (code_range){MAX(range.first - 0x10000, 0), range.last - 0x10000};
        int32_t first = range.first >> 10, last = range.last >> 10;
        add_pairs(store, range, (code_range){first, first});
        add_pairs(store, range, (code_range){first + 1, last - 1});
        add_pairs(store, range, (code_range){last, last});
    }
    return choice_end(store, begun);
}

term char_derive(term_store *store, char_phase phase, code_range range, uint8_t byte) {
    if (phase >= CHAR_HEX_1) {
        const char *text = (const char *)&byte;
        int32_t digit = read_hex(&text, text + 1, 1);
        return digit < 0 ? TERM_DEAD : after_digit(store, range, digit, CHAR_HEX_1, (int)phase - CHAR_HEX_1);
    }
    if (phase >= CHAR_TRAIL_1)
        return (byte & 0xc0) == 0x80
                   ? after_digit(store, range, byte & 0x3f, CHAR_TRAIL_1, (int)phase - CHAR_TRAIL_1)
                   : TERM_DEAD;
    if (phase >= CHAR_ESCAPE) {
        const char *letter = byte ? strchr(escape_letters, byte) : NULL;
        if (letter)
            return holds(range, escape_codes[letter - escape_letters]) ? TERM_EMPTY : TERM_DEAD;
        return byte == 'u' ? after_u(store, range, phase == CHAR_ESCAPE_LOOSE) : TERM_DEAD;
    }
    if (phase == CHAR_UTF8 || !needs_escape(byte))
        return after_lead(store, range, byte);
    if (byte != '\\' || (phase == CHAR_JSON && !may_escape(range)))
        return TERM_DEAD;
    return make(store, phase == CHAR_JSON ? CHAR_ESCAPE : CHAR_ESCAPE_LOOSE, trim_surrogates(range));
}

static int lead_byte(int32_t code) {
    return code < 0x800 ? 0xc0 | code >> 6 : code < 0x10000 ? 0xe0 | code >> 12 : 0xf0 | code >> 18;
}

static void add_range(byte_set *first, code_range bytes) {
    byte_set_add(first, bytes.first, bytes.last);
}

static void add_starts(char_phase phase, code_range range, byte_set *first) {
    if (range.last >= 0x80)
        byte_set_add(first, lead_byte(MAX(range.first, 0x80)), lead_byte(range.last));
    if (phase == CHAR_UTF8) {
        add_range(first, clip(range, 0, 0x7f));
        return;
    }
    add_range(first, clip(range, ' ', '"' - 1));
    add_range(first, clip(range, '"' + 1, 0x7f));
    if (phase == CHAR_JSON_LOOSE || may_escape(range))
        byte_set_add(first, '\\', '\\');
}

static void add_survivors(term_store *store, char_phase phase, code_range range, const char *bytes,
                          byte_set *first) {
    for (; *bytes; bytes++)
        if (char_derive(store, phase, range, (uint8_t)*bytes))
            byte_set_add(first, *bytes, *bytes);
}

void char_first(term_store *store, char_phase phase, code_range range, byte_set *first) {
    if (phase >= CHAR_HEX_1) {
        add_survivors(store, phase, range, hex_digits, first);
    } else if (phase >= CHAR_TRAIL_1) {
        int bits = 6 * ((int)phase - CHAR_TRAIL_1);
        byte_set_add(first, 0x80 | range.first >> bits, 0x80 | range.last >> bits);
    } else if (phase >= CHAR_ESCAPE) {
        add_survivors(store, phase, range, escape_letters, first);
        add_survivors(store, phase, range, "u", first);
    } else {
        add_starts(phase, trim_surrogates(range), first);
    }
}
