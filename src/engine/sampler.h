/* From a request's sampling settings to what backend/sample.h takes. */
#pragma once

#include "backend/backend.h"
#include "engine/request.h"

/* Scratch space, so that sampling allocates nothing. */
typedef struct sampler {
    int vocabulary;
    float *scratch; /* for sample_as_requested() */
    logit_edit *edits;
    int32_t *edit_numbers; /* for each token, its edit's index plus 1; all zero between calls */
    token_list end_tokens; /* which min_tokens holds back */
} sampler;

/* A sequence so far: its prompt, then what was generated, then the part of a draft that is assumed. */
typedef struct history {
    const int32_t *tokens;
    int prompt_size, size;
    const int32_t *draft;
    int draft_size;
} history;

static inline int32_t history_token(history past, int at) {
    return at < past.size ? past.tokens[at] : past.draft[at - past.size];
}

/* ERROR_USAGE, naming the value that is out of range. */
bool sampling_check(const sampling *how, int vocabulary, error *err);
/* Whether penalties or biases change the logits, so that a backend cannot sample by itself. */
bool sampling_adjusts(const sampling *how);
bool sampling_stops_at(const sampling *how, int32_t token);
/* How to sample the generated token with this index. */
sample_params sampling_at(const sampling *how, int index);

bool sampler_init(sampler *s, int vocabulary, error *err);
bool sampler_find_end_tokens(sampler *s, const tokenizer *tok, error *err);
void sampler_free(sampler *s);
/* Fills `edits` for the next token, and returns how many. */
int sampler_list_edits(sampler *s, const sampling *how, history past);
/* Samples the generated token with this index on the host: sample_as_requested(), and XTC. */
int32_t sampler_sample(sampler *s, const sampling *how, int index, const sample_request *request,
                       const float *logits, token_scores *scores);
