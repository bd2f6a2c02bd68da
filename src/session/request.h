/* A request as a user means it: a conversation or a text, and what the reply should be like. */
#pragma once

#include "session/session.h"

/* Start from session_request_defaults(). It owns nothing. */
typedef struct session_request {
    /* The prompt is the first of these three that is given. The messages have the shape of OpenAI's chat
     * completions, and the rest of `chat` but for its tools and special tokens goes to the template. */
    chat_input chat;
    meta_string text;
    const token_list *tokens;

    image_inputs *images;    /* NULL, or those whose marks the messages hold or whose spans the tokens do */
    reply_options wanted;    /* tools, a constraint and thinking */
    engine_request settings; /* all but the prompt, the images and the plan */
    const meta_string *breakers; /* for DRY; NULL for the usual ones */
    size_t breaker_count;
    int choices; /* replies to sample */
} session_request;

/* One reply with the model's sampling defaults, a fresh seed and no limit on its length, unless the session's
 * owner chose otherwise. */
session_request session_request_defaults(const session *run);
/* The same at temperature 0. */
session_request session_request_greedy(const session *run, int max_tokens);

/* Sets the stop strings. `storage` and the words must last until the request is submitted. */
void session_request_set_stops(session_request *request, meta_string storage[REQUEST_MAX_STOPS],
                               const char *const *words, size_t count);
/* Appends a plain message to a JSON array. Bad UTF-8 becomes U+FFFD. */
bool session_add_message(json_t *messages, const char *role, const char *content, size_t size, error *err);

/* Appends the prompt's tokens, and sets the spans of its images and where it leaves the reply.
 *
 * A conversation is normalised and rendered. Control tokens that a message spells stay text, and BOS comes
 * only from the template. In a raw text they become those tokens, and BOS is added if the model asks for one.
 * An empty text gives the token that starts a document. */
bool session_encode(const session *run, const session_request *request, token_list *out,
                    reply_setting *setting, error *err);
