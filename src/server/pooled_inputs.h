/* What embedding and reranking requests share: their inputs, how those may be cut, and running them. */
#pragma once

#include "server/embeddings.h"

enum {
    MAX_INPUTS = 2048,
};

/* A request's inputs, and then their results. */
typedef struct input_set {
    const pooled_call *call;
    const char *field;
    size_t limit;      /* the tokens that a longer input is cut to; SIZE_MAX if it is refused instead */
    bool cuts_start;   /* rather than the end */
    token_list tokens; /* of all inputs, end to end */
    size_t start;      /* of the one that is being read */
    ARRAY(embedder_input) inputs;
    float *results;
} input_set;

/* Reads the request's fields about truncation. Free the set whether this succeeds or not. */
bool inputs_open(input_set *set, const pooled_call *call, const char *field);
void inputs_free(input_set *set);

bool inputs_encode(const input_set *set, meta_string text, encode_options how, token_list *out);
/* Cuts the tokens from `first` on down to `keep`, not counting the last `spared`, which stay. */
void inputs_cut(const input_set *set, token_list *tokens, size_t first, size_t spared, size_t keep);
/* Fails unless the limit leaves room for a text beside the `fixed` tokens that the model adds. */
bool inputs_check_room(const input_set *set, size_t fixed);
/* Makes one input of the tokens that were added since the last. See embedder_input for `second_text`. */
bool inputs_end(input_set *set, size_t second_text);

/* The inputs may wait for a long time, and their tokens are far smaller than their JSON. */
bool inputs_drop_body(const input_set *set);
bool inputs_run(input_set *set);

/* A reply is an object whose last member is the list of results. */
void inputs_begin_reply(const input_set *set, const char *list_name);
bool inputs_end_reply(const input_set *set, const char *closing);
