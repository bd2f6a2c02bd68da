/* The answers to Ollama's paths, for the table in routes.c. */
#pragma once

#include "server/routes.h"

bool ollama_answer_generation(call *self);
bool ollama_answer_embed(call *self);
bool ollama_answer_embeddings(call *self);
bool ollama_answer_tags(call *self);
bool ollama_answer_ps(call *self);
bool ollama_answer_show(call *self);
bool ollama_answer_pull(call *self);
bool ollama_answer_version(call *self);
