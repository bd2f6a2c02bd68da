/* Reads a call's arguments as they arrive, in any syntax, and writes them as one JSON object. */
#pragma once

#include "chat/plan.h"

/* How far a JSON text has got. */
typedef struct json_position {
    size_t depth;
    bool in_string, escaped;
} json_position;

/* A zeroed one is ready for arguments_begin(). */
typedef struct argument_reader {
    const reply_plan *plan;
    bool finished;
    bool failed; /* memory ran out */
    json_position json;
    /* With bare keys. */
    buffer brackets; /* those that are open */
    bool at_key, in_quotes;
    /* With tagged arguments. */
    struct matcher *schemas;
    ARRAY(struct reading) readings;
    uint32_t json_arguments;
} argument_reader;

/* `tool` is an index into the plan's tools. */
void arguments_begin(argument_reader *reader, const reply_plan *plan, size_t tool);
/* Takes what it can from `in`. What it appends depends only on the text, never on where that was cut. */
void arguments_read(argument_reader *reader, unread *in, buffer *out);
void arguments_free(argument_reader *reader);

/* The rest is shared by arguments.c and arguments_tagged.c only. */

void arguments_read_tagged(argument_reader *reader, unread *in, buffer *out);
void arguments_free_readings(argument_reader *reader);
/* Copies one byte of JSON, and keeps track of strings and brackets. */
void arguments_copy_json(json_position *position, unread *in, buffer *out);
/* Copies one character of a raw string as JSON has it. */
void arguments_copy_character(unread *in, buffer *out);
/* The length of the number or constant that the text could start with. */
size_t arguments_word_size(unread in);
/* JSON's spelling of one of Python's constants; any other word as it is. */
meta_string arguments_json_word(meta_string word);
