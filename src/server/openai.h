/* What OpenAI's chat and text completions have in common. */
#pragma once

#include "server/dialect.h"

/* The names that an endpoint gives its replies. */
typedef struct openai_names {
    const char *id_prefix;
    const char *whole, *chunk; /* the values of "object" */
    /* Appends a piece's log probabilities as text: as Jansson's values they would take 15 times the memory.
     */
    void (*write_logprobs)(buffer *out, const tokenizer *tok, const reply_piece *piece);
} openai_names;

/* Sampling, stop strings, "stream" and the cache salt, which the other dialects spell the same way. */
bool openai_read_sampling(const json_t *body, const char *stop_field, api_request *out, problem *why);
/* Reads those, `n` and the constraint, and refuses what neither endpoint can honour. */
bool openai_read_common(const json_t *body, api_request *out, problem *why);
/* "logprobs" as a switch, and "top_logprobs". */
bool openai_read_logprobs(const json_t *body, api_request *out, problem *why);
/* Makes each prompt the prefix of a gap that ends at `suffix`. Call it after the sampling. */
bool openai_fill_middle(meta_string suffix, const char *field, api_request *out, problem *why);

/* Gives a choice's members, all but "logprobs". */
typedef json_t *openai_choice_maker(const reply_header *header, const reply_piece *piece);
void openai_write_whole(buffer *out, const openai_names *names, const reply_header *header,
                        const reply_piece *choices, int count, openai_choice_maker *make);
/* Takes over `choice`, and adds the log probabilities of `scored`, which may be NULL. */
void openai_write_chunk(buffer *out, const openai_names *names, const reply_header *header, json_t *choice,
                        const reply_piece *scored);
void openai_write_end(buffer *out, const openai_names *names, const reply_header *header, const problem *why);

/* NULL until the choice has ended. */
const char *openai_finish_reason(const reply_piece *piece);
void openai_write_logprob(buffer *out, float logprob);
/* Appends a JSON string: a token's text or, if that is not UTF-8 by itself, "bytes:\xe2\x80". */
void openai_write_token(buffer *out, const tokenizer *tok, int32_t token);
/* Appends an array of a piece's tokens, each with its log probability, its bytes and its alternatives. */
void openai_write_scored_tokens(buffer *out, const tokenizer *tok, const reply_piece *piece);
