/* The tokenizer's endpoints. They take vLLM's field names and llama.cpp's, and answer in both. Each returns
 * NULL with *why filled, or NULL alone when memory runs out. */
#pragma once

#include "server/problem.h"
#include "session/session.h"

json_t *tokens_encode(const session *run, const json_t *body, problem *why);
json_t *tokens_decode(const session *run, const json_t *body, problem *why);
/* The special tokens' texts, which lm-eval asks for. */
json_t *tokens_describe(const session *run, const json_t *body, problem *why);

/* Appends token ids given as a JSON array; `field` names it in a refusal. */
bool tokens_read_ids(const json_t *ids, const char *field, const tokenizer *tok, token_list *out,
                     problem *why);
