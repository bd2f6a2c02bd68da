/* A reply on its way to the terminal. */
#pragma once

#include "chat/parser.h"
#include "engine/engine.h"

typedef struct printer {
    reply_parser parser;
    size_t part, offset; /* the next byte to print */
} printer;

/* Prints what the parser has gained. The thinking goes to stderr, so that a pipe gets only the answer. Each
 * part ends with a newline. */
bool printer_flush(printer *out, bool last, error *err);
/* The line of counts and speeds that follows a reply. */
void printer_log_speed(const engine_event *last, double first_seconds);
