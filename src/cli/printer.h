/* Prints a reply to the terminal as it arrives. */
#pragma once

#include <stdio.h>

#include "session/submission.h"

/* Start with a zeroed one. */
typedef struct printer {
    FILE *open_line; /* the stream whose last line has no newline yet, or NULL */
} printer;

/* An event_handler for a printer. The reasoning goes to stderr, so that a pipe gets only the answer. Each
 * part ends with a newline. */
bool printer_take(void *context, const session_event *event, error *err);
/* For a reply that failed, so that the error starts on a line of its own. */
bool printer_end_line(printer *out, error *err);
/* The line of counts and speeds that follows a reply. */
void printer_log_speed(const session_reply *reply);
