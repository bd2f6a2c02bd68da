/* Characters as bytes: UTF-8, and the escapes of JSON strings. Surrogates match nothing. */
#pragma once

#include "grammar/term.h"

typedef enum char_phase {
    /* Before a character. */
    CHAR_UTF8,
    CHAR_JSON,       /* printable ASCII is written as itself, as names and enums should be */
    CHAR_JSON_LOOSE, /* any character may be written as \uXXXX */
    /* After a backslash. */
    CHAR_ESCAPE,
    CHAR_ESCAPE_LOOSE,
    /* With this many digits to go, of a number within the range: UTF-8's of 6 bits, and hexadecimal ones. */
    CHAR_TRAIL_1,
    CHAR_TRAIL_2,
    CHAR_TRAIL_3,
    CHAR_HEX_1,
    CHAR_HEX_2,
    CHAR_HEX_3,
    CHAR_HEX_4,
} char_phase;

/* One character of the range, from a phase before a character. */
term term_char(term_store *store, char_phase phase, code_range range);
/* A text of valid UTF-8 as a JSON string, quotes included. */
term term_json_string(term_store *store, meta_string text);

void char_first(term_store *store, char_phase phase, code_range range, byte_set *first);
term char_derive(term_store *store, char_phase phase, code_range range, uint8_t byte);
