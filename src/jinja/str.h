/* Python's string operations, on UTF-8 that remembers which bytes came from the request. Positions are in
 * bytes unless a comment says characters. */
#pragma once

#include "jinja/value.h"

#define STR_NOT_FOUND SIZE_MAX

typedef enum str_sides {
    SIDE_LEFT = 1,
    SIDE_RIGHT = 2,
    SIDE_BOTH = 3,
} str_sides;

typedef enum str_casing {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZE,
    CASE_TITLE, /* str.title(): a word is a run of cased letters */
    CASE_WORDS, /* Jinja's title filter: words are set apart by spaces, hyphens and opening brackets */
} str_casing;

/* One byte for each of the string's, or NULL if none is masked. */
static inline const char *str_mask(value s) {
    return s.owner ? s.text + s.owner->capacity : NULL;
}

static inline bool str_is_masked(value s, size_t at) {
    return s.owner && s.text[s.owner->capacity + at];
}

static inline value str_slice(value s, size_t start, size_t end) {
    s.text += start;
    s.count = end - start;
    return s;
}

/* How many bytes of the string an error message shows, for "%.*s". */
static inline int str_shown(value s) {
    return s.count < 600 ? (int)s.count : 600;
}

void str_append(interpreter *interp, value *s, value more);
void str_append_bytes(interpreter *interp, value *s, const char *text, size_t size, bool masked);
void str_append_word(interpreter *interp, value *s, const char *word);
/* Appends what is in interp->scratch, and empties that. */
void str_take_scratch(interpreter *interp, value *s, bool masked);
value str_repeat(interpreter *interp, value s, int64_t times);

/* Where the character after, or before, this position starts. */
size_t str_next(value s, size_t at);
size_t str_previous(value s, size_t at);
int32_t str_code(value s, size_t at);
bool str_is_space(int32_t code);
/* The length in characters. */
size_t str_length(interpreter *interp, value s);
/* The position of a character; the string's size if it has fewer. */
size_t str_offset(interpreter *interp, value s, size_t characters);

int str_compare(interpreter *interp, value a, value b);
size_t str_find(interpreter *interp, value s, value part, size_t from);
size_t str_find_last(interpreter *interp, value s, value part);

/* Without `characters` (absent or None), strips white space. */
value str_strip(interpreter *interp, value s, value characters, str_sides sides);
/* Without `separator`, splits at runs of white space. A negative `limit` is none. */
value str_split(interpreter *interp, value s, value separator, int64_t limit, bool from_right);
value str_split_lines(interpreter *interp, value s, bool keep_ends);
value str_join(interpreter *interp, value separator, value strings);
value str_replace(interpreter *interp, value s, value old, value replacement, int64_t limit);
/* Adds `fill` on the given sides, up to `width` characters. */
value str_pad(interpreter *interp, value s, int64_t width, value fill, str_sides sides);
/* As markup, with HTML's special characters escaped unless it is markup already. */
value str_escape(interpreter *interp, value s);

value str_change_case(interpreter *interp, value s, str_casing casing);
/* Python's islower() or isupper(). */
bool str_has_case(interpreter *interp, value s, str_casing casing);
