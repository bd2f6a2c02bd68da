/* Many fixed-length sequences through a backend, without the engine: scoring them, or writing them. Memory
 * does not grow with their number. */
#pragma once

#include "backend/backend.h"

/* Tokens of which the first `prompt` (at least one) are given, and the rest predicted. */
typedef struct passage {
    int32_t *tokens;
    int length, prompt;
} passage;

/* Sets the context, pool, states and outputs for `count` passages of up to `context` tokens. */
void passes_fit_options(int context, size_t count, backend_options *options);

/* The logits at some consecutive positions. */
typedef struct scored_points {
    int count;
    const float *logits, *hidden;
    const int32_t *targets; /* the token that really comes next at each */
} scored_points;

typedef bool point_sink(void *context, const scored_points *some, error *err);

/* Shows the sink, in order, the prediction of every token past each passage's prompt. */
bool passes_score(backend *runner, const passage *list, size_t count, const char *label, point_sink *sink,
                  void *context, error *err);

typedef struct writing_rule {
    const char *label; /* for the progress */
    sample_params how; /* a token depends on this, its passage's index and its position alone */
    /* NULL, or called after each sampled token. It may append tokens to the prompt, or cut the length. */
    void (*after_token)(void *context, passage *p, size_t index);
    void *context;
} writing_rule;

/* Samples tokens onto each passage's prompt until that fills its length. */
bool passes_write(backend *runner, passage *list, size_t count, const writing_rule *rule, error *err);
