/* What the person who runs a model chose for the requests that do not say. */
#pragma once

#include <limits.h>
#include <math.h>

#include "chat/options.h"
#include "engine/request.h"

/* Start from REQUEST_DEFAULTS_UNSET. NaN and INT_MIN leave a value as the model has it. */
typedef struct request_defaults {
    double temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
    double dry_multiplier, dry_base, xtc_probability, xtc_threshold;
    int top_k, dry_allowed_length;
    int repetition_window, dry_window; /* as llama.cpp counts: -1 for all tokens, and 0 for none */
    int max_tokens;                    /* -1: no limit */
    int64_t seed;                      /* -1: a fresh one */

    reply_options thinking;  /* only its effort, switch and budget count */
    const json_t *variables; /* for the chat template, or NULL */
} request_defaults;

#define REQUEST_DEFAULTS_UNSET                                                                               \
    {                                                                                                        \
        .temperature = NAN, .top_p = NAN, .min_p = NAN, .repetition_penalty = NAN, .presence_penalty = NAN,  \
        .frequency_penalty = NAN, .dry_multiplier = NAN, .dry_base = NAN, .xtc_probability = NAN,            \
        .xtc_threshold = NAN, .top_k = INT_MIN, .dry_allowed_length = INT_MIN, .repetition_window = INT_MIN, \
        .dry_window = INT_MIN, .max_tokens = INT_MIN, .seed = -1                                             \
    }

/* Sets the sampling and the length, before a request is read. */
void request_defaults_apply(const request_defaults *chosen, engine_request *settings);
/* Takes the two windows as llama.cpp and Ollama count them. INT_MIN changes nothing. */
void sampling_set_windows(sampling *how, int repetition_window, int dry_window);

/* Fills in the thinking, after a request was read. `has_budget` says whether that gave one, -1 included.
 * Returns a new object with the default variables and the request's own, or NULL if memory ran out. */
json_t *request_defaults_complete(const request_defaults *chosen, reply_options *wanted, bool has_budget,
                                  const json_t *variables);
