/* From a row of logits to a token and its log probabilities. */
#pragma once

#include "backend/backend.h"
#include "engine/request.h"

/* Scratch space, so that sampling allocates nothing. */
typedef struct sampler {
    int vocabulary;
    float *adjusted, *scratch;
    int32_t *counts; /* all zero between calls */
} sampler;

/* A sequence so far: its prompt, then what was generated. */
typedef struct history {
    const int32_t *tokens;
    int prompt_size, size;
} history;

/* ERROR_USAGE, naming the value that is out of range. */
bool sampling_check(const sampling *how, int vocabulary, error *err);
/* Whether penalties or biases change the logits, so that a backend cannot sample by itself. */
bool sampling_adjusts(const sampling *how);
/* How to sample the generated token with this index. */
sample_params sampling_at(const sampling *how, int index);

bool sampler_init(sampler *s, int vocabulary, error *err);
void sampler_free(sampler *s);
int32_t sampler_pick(sampler *s, const sampling *how, history past, const float *logits);
/* Fills in the log probability of event->token, and the `top_count` most likely tokens. */
void sampler_score(const sampler *s, const float *logits, int top_count, engine_event *event);
