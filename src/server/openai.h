/* What OpenAI's chat and text completions have in common. */
#pragma once

#include "server/dialect.h"

/* The names that an endpoint gives its replies. */
typedef struct openai_names {
    const char *id_prefix;
    const char *whole, *chunk; /* the values of "object" */
} openai_names;

/* Sampling, stop strings, "stream" and the cache salt, which the other dialects spell the same way. */
bool openai_read_sampling(const json_t *body, const char *stop_field, api_request *out, problem *why);
/* Reads those, `n` and the constraint, and refuses what neither endpoint can honour. */
bool openai_read_common(const json_t *body, api_request *out, problem *why);

/* These two take over the JSON that they are given. */
void openai_write_whole(buffer *out, const openai_names *names, const reply_header *header, json_t *choices);
void openai_write_chunk(buffer *out, const openai_names *names, const reply_header *header, json_t *choice);
void openai_write_end(buffer *out, const openai_names *names, const reply_header *header, const problem *why);

/* NULL until the choice has ended. */
const char *openai_finish_reason(const reply_piece *piece);
json_t *openai_logprob(float logprob);
/* A token's text or, if that is not UTF-8 by itself, "bytes:\xe2\x80". */
json_t *openai_token_name(const tokenizer *tok, int32_t token);
