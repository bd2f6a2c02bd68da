/* One HTTP request: its prompts are submitted to a session, and their events become a dialect's reply. */
#pragma once

#include "server/dialect.h"

enum {
    REPLY_MAX_CHOICES = 256,
};

typedef struct reply reply;

/* Reads the body and submits every sequence, or none. The body, the model and its name must outlive it. */
reply *reply_start(const dialect *api, const json_t *body, session *run, const char *model_name,
                   problem *why);
/* The tokens that the prompt of a conversation would have. */
bool reply_count_prompt(const dialect *api, const json_t *body, session *run, size_t *count, problem *why);
/* Cancels whatever still runs. NULL is fine. */
void reply_free(reply *self);

/* For a dialect that reports durations: system_seconds() when the request came, if that was before the start.
 */
void reply_set_arrival(reply *self, double seconds);
bool reply_is_streamed(const reply *self);
bool reply_is_complete(const reply *self);
/* Waits up to `timeout` seconds, takes the events that are ready and appends what can be sent now. */
bool reply_advance(reply *self, double timeout, buffer *out, problem *why);
/* Appends something that keeps a silent stream open. */
void reply_keep_alive(reply *self, buffer *out);
/* Appends the end of a stream that can't go on. */
void reply_break_off(reply *self, const problem *why, buffer *out);

/* For the log: the tokens so far, and system_seconds() at the first generated one (0 before it). */
token_counts reply_counts(const reply *self);
double reply_first_token_time(const reply *self);
