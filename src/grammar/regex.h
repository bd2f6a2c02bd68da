/* ECMAScript regular expressions, read as with the `u` flag, to automata. */
#pragma once

#include "grammar/dfa.h"

typedef enum regex_scope {
    REGEX_WHOLE,    /* the texts that match from end to end */
    REGEX_ANYWHERE, /* the texts that contain a match, as in JSON Schema */
} regex_scope;

const dfa *regex_compile(dfa_allocator alloc, const char *pattern, size_t size, regex_scope scope,
                         error *err);

/* The rest is shared by regex_parse.c and regex.c only. */

typedef enum regex_kind {
    REGEX_SET,
    REGEX_SEQUENCE,
    REGEX_CHOICE,
    REGEX_REPEAT,
    REGEX_BEGIN,
    REGEX_END,
    REGEX_AHEAD,
    REGEX_NOT_AHEAD,
} regex_kind;

typedef struct regex_node {
    regex_kind kind;
    struct regex_node *child, *previous; /* children are listed from the last to the first */
    uint32_t min, max;
    const code_range *ranges;
    size_t range_count;
} regex_node;

/* The result is a choice of sequences. If the budget is spent, *err may be left as it was. */
regex_node *regex_parse(dfa_allocator alloc, const char *pattern, size_t size, error *err);
