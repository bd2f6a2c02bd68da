/* The one way to generate: submit requests, read the events of their replies, cancel them. The server, the
 * command line, the library, and a contract's suites and benchmarks all go through here. */
#pragma once

#include "chat/parser.h"
#include "session/request.h"

typedef enum reply_status {
    REPLY_RUNNING,
    REPLY_CANCELLING, /* its last event is still to be read */
    REPLY_CANCELLED,
    REPLY_FINISHED,
} reply_status;

/* One reply, as far as it has been read. */
typedef struct session_reply {
    reply_status status;
    finish_reason finish; /* once it has finished */
    /* Its parts are the reply's reasoning, text and tool calls. After a raw prompt, all of it is text. */
    reply_parser parser;
    token_counts counts;
    int reasoning_tokens;
    double first_seconds, last_seconds;    /* from the submission to its first token and latest event; or 0 */
    size_t reported_parts, reported_bytes; /* the parts that have ended, and the bytes of the next */
    size_t grammar_bytes;                  /* the most so far, which is on the current account */
    bool part_begun;
} session_reply;

/* What one part of a reply has gained. */
typedef struct part_growth {
    const reply_part *part;
    size_t index;
    meta_string text; /* may be empty */
    bool begins, ends;
} part_growth;

typedef ARRAY(part_growth) growth_list;

/* What it points to lasts until the submission is next used. */
typedef struct session_event {
    int index; /* of the reply, in the order of submission; -1 if there was no event */
    const session_reply *reply;
    engine_event raw; /* with the text as the model wrote it */
    growth_list growth;
} session_event;

typedef enum submit_step {
    SUBMIT_ENCODING,
    SUBMIT_CHECKING_LENGTH,
    SUBMIT_COMPILING_GRAMMAR,
    SUBMIT_QUEUEING,
} submit_step;

/* Replies that one thread reads together. A zeroed one is empty. */
typedef struct submission {
    ARRAY(session_reply) replies;
    ARRAY(generation *) generations; /* one a reply; NULL once it is cancelled */
    int unfinished;                  /* the replies whose last event is still to be read */
    token_list prompt;               /* of the latest request */
    submit_step step;                /* the one that it reached, or failed at */
    reply_plan *plan;
    uint64_t *dry_breakers;
    bool is_chat;
    growth_list growth;
    uint64_t group; /* the engine shares its slots between submissions */
    engine *engine;
    ARRAY(image_source *) undecoded; /* retained: the images that the engine may yet ask for */
} submission;

/* Adds a request's choices to the replies. A submission takes one conversation, or any number of raw prompts
 * that want the same of their replies, so that one compiled grammar serves them all. */
bool session_submit(const session *run, const session_request *request, submission *into, error *err);

/* Waits up to `timeout` seconds for the next event of any reply. Each reply's last has the kind EVENT_END.
 * An image that the engine needs is decoded here, however long that takes.
 * Fails if a reply does; the submission is then good only for submission_free(). */
bool session_read(submission *self, double timeout, session_event *out, error *err);

/* Stops the replies that still run. Each then gives its last event, with what its parser had held back. */
void session_cancel(submission *self);

/* Passes each event to the handler, until all replies have ended or the handler fails. An interrupt
 * (report_cancelled()) cancels them, which is no failure. The handler may be NULL, and may cancel too. */
typedef bool event_handler(void *context, const session_event *event, error *err);
bool session_read_all(submission *self, event_handler *handle, void *context, error *err);

/* Cancels whatever still runs, and leaves it empty. */
void submission_free(submission *self);
