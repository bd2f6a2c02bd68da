/* What the files of Ollama's API share. */
#pragma once

#include "server/dialect.h"
#include "server/embeddings.h"

bool ollama_read_chat(const json_t *body, api_request *out, problem *why);
bool ollama_read_generate(const json_t *body, api_request *out, problem *why);
/* Seconds, or a duration as Go writes it, such as "1h30m". Negative means for ever. */
bool ollama_read_keep_alive(const json_t *body, double *seconds, problem *why);
/* Whether a request has nothing to answer, and so only asks to load its model or to unload it. */
bool ollama_is_empty(const dialect *api, const json_t *body);
/* The reply to such a request. */
json_t *ollama_empty_reply(const dialect *api, const char *model_name, const char *reason);

/* /api/embed, and the older /api/embeddings. Both may change the body. */
bool ollama_embed(const pooled_call *call);
bool ollama_embed_one(const pooled_call *call);

/* For the routes that generate nothing: it has only the form of an error. */
extern const dialect ollama_errors;
