/* An API dialect maps its JSON onto one internal request, and the pieces of one reply back onto its JSON. */
#pragma once

#include <time.h>

#include "base/arena.h"
#include "server/line_limits.h"
#include "server/problem.h"
#include "session/infill.h"
#include "session/submission.h"

/* It may point into the request's JSON, which outlives it. */
typedef struct api_request {
    const json_t *body;
    const session *run;
    size_t vocabulary; /* the model's, to check token ids against */

    /* Either a conversation... */
    json_t *messages;     /* owned; as a chat template takes them */
    image_inputs images;  /* owned; the messages hold their marks */
    bool in_earlier_turn; /* while the messages are read: the client can no longer take this one back */
    json_t *open_calls;   /* likewise, in Ollama's API: the calls that no result has answered yet */
    chat_input chat;      /* the rest of the template's input */
    /* ...or raw prompts, each a string or an array of token ids. */
    json_t *prompts;     /* owned */
    bool echo;           /* a choice starts with its prompt */
    infill_input infill; /* if it has a suffix, each prompt is the prefix of a gap to fill */
    line_limits lines;   /* for a single choice */

    reply_options wanted;    /* its tools and `allowed` are owned */
    bool has_budget;         /* it gave a thinking budget, be it -1 */
    json_t *kept;            /* owned: an array of values that the rest points into */
    json_t *call_fields;     /* owned, or NULL: by a tool's name, what a dialect says in each call of it */
    json_t *tools_by_name;   /* owned */
    json_t *described_tools; /* owned: by name, the definitions that the messages have shown so far */
    engine_request settings; /* all but the prompt */
    const meta_string *breakers; /* for DRY; NULL for the usual ones */
    size_t breaker_count;
    int choices; /* for each prompt */
    bool stream, stream_usage;
    arena mem;
} api_request;

typedef struct scored_token {
    int32_t token;
    float logprob;                 /* NaN for the first token of a prompt */
    size_t offset;                 /* of its text in the choice's, in characters */
    uint32_t first_top, top_count; /* in its piece's `alternatives` */
} scored_token;

/* What one choice has gained since its last piece. Without streaming, a choice is one piece. */
typedef struct reply_piece {
    int choice;
    bool first, last;
    finish_reason finish;       /* if it is the last */
    int stop_index;             /* with FINISH_STOP_STRING */
    buffer text;                /* after a raw prompt */
    const reply_parser *parser; /* in a conversation: its parts are the whole choice so far */
    growth_list growth;         /* and, in a stream, this is what is new in them */
    ARRAY(scored_token) tokens; /* if log probabilities were asked for */
    ARRAY(token_logprob) alternatives;
} reply_piece;

typedef struct reply_header {
    const struct dialect *api;
    const api_request *request;
    const tokenizer *tok;
    const char *model;
    char id[25]; /* random hex digits */
    time_t created;
    double arrived, started, first_token; /* system_seconds(): the request, its model being ready, or 0 */
    token_counts usage; /* as of a choice's first piece, and of the end; each prompt counts once */
    int reasoning_tokens;
    const reply_piece *choices;
    int events_sent; /* for a dialect that numbers them */
} reply_header;

typedef struct dialect {
    /* `out` comes with the session, the vocabulary, the model's sampling defaults, a fresh seed and one
     * choice. */
    bool (*read)(const json_t *body, api_request *out, problem *why);
    void (*write_whole)(buffer *out, const reply_header *header, const reply_piece *choices, int count);
    void (*write_piece)(buffer *out, reply_header *header, const reply_piece *piece);
    /* Ends a stream. `why` is NULL unless it broke off. */
    void (*write_end)(buffer *out, reply_header *header, const problem *why);
    problem_writer *write_problem;
    /* Keeps a silent stream open. NULL for a comment line. */
    void (*write_waiting)(buffer *out, reply_header *header);
    /* The "object" of a reply that counts a prompt's tokens, or NULL. */
    const char *count_object;
    const char *stream_type; /* its Content-Type; NULL for server-sent events */
} dialect;

extern const dialect openai_chat, openai_completions, openai_responses, anthropic_messages, ollama_chat,
    ollama_generate, editor_infill;
