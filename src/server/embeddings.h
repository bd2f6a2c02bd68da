/* The endpoints of models that give embeddings or scores. */
#pragma once

#include "server/problem.h"
#include "session/session.h"

typedef struct pooled_call {
    const session *run;
    const char *model;
    const json_t *body;
    cancel_token wait; /* when it runs out, it has filled *why */
    buffer *reply;
    problem *why;
    /* NULL, or called with wait.context once the body is no longer needed. It refunds the whole account. */
    void (*drop_body)(void *context);
} pooled_call;

/* OpenAI's /v1/embeddings. */
bool embeddings_answer(const pooled_call *call);
/* Reranking, as Cohere, Jina, vLLM, llama.cpp and Text Embeddings Inference have it. */
bool rerank_answer(const pooled_call *call);
