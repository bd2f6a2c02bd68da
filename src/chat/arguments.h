/* Reads a call's arguments as they arrive, in any syntax, and writes them as one JSON object. */
#pragma once

#include "base/json.h"
#include "chat/syntax.h"

typedef enum argument_place {
    AT_MEMBER, /* where tagged arguments have a key, or end */
    AT_VALUE,
    IN_VALUE,
    IN_BARE_STRING,
    AFTER_VALUE,
} argument_place;

/* Set the first two fields and zero the rest. */
typedef struct argument_reader {
    const call_syntax *syntax;
    const json_t *schema;
    argument_place place;
    unsigned types; /* of the value that is being read */
    size_t depth;
    bool in_string, escaped; /* within JSON */
    bool finished;
} argument_reader;

/* Takes what it can from `in`. What it appends depends only on the text, never on where that was cut. */
void arguments_read(argument_reader *reader, unread *in, buffer *out);
