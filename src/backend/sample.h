/* Sampling a token. Every backend follows this one definition:
 *
 * 0. If token 0's logit is NaN, give SAMPLE_DAMAGED: a NaN in the residual reaches every logit.
 * 1. With temperature 0, take the largest logit; on a tie, the lowest token.
 * 2. Let s = (logit - largest logit) / temperature. Each filter is a threshold on s, so equal logits stay
 *    or go together: top_k keeps the k largest; top_p then keeps the fewest that hold that share of the
 *    remaining exp(s); min_p keeps exp(s) >= min_p.
 * 3. Take the kept token with the largest s + gumbel_noise(key, token); on a tie, the lowest.
 *
 * Step 3 is the Gumbel-max trick: it samples the softmax exactly, needs neither a sort nor a running sum, and
 * depends on no earlier sample. */
#pragma once

#include <math.h>
#include <string.h>

#include "backend/constants.h"
#include "base/util.h"

#define GUMBEL_LIMIT 16.7f /* above every gumbel_noise() */
/* Millions of tokens this far below the largest logit add less than a rounding error to the mass. */
#define SAMPLE_NEGLIGIBLE (-32.f)

/* In a batch that `carries_tokens`, this stands for what the batch before it sampled for an output. */
HOST_AND_DEVICE int32_t carried_token(int output) {
    return -1 - output;
}

HOST_AND_DEVICE int carried_output(int32_t token) {
    return -1 - token;
}

/* Uniform, and strictly between 0 and 1. */
HOST_AND_DEVICE float sample_uniform(uint64_t key, int32_t token) {
    return ((float)(mix64(key + 0x9e3779b97f4a7c15u * (uint64_t)token) >> 41) + 0.5f) * 0x1p-23f;
}

HOST_AND_DEVICE float gumbel_noise(uint64_t key, int32_t token) {
    return -logf(-logf(sample_uniform(key, token)));
}

/* An upper limit on gumbel_noise() that needs no logarithm: the noise is at most -log(1 - unit). */
HOST_AND_DEVICE float gumbel_ceiling(uint64_t key, int32_t token) {
    float rest = 1 - sample_uniform(key, token);
    uint32_t bits;
    memcpy(&bits, &rest, sizeof bits);
    return 0.6932f * (float)(127 - (int)(bits >> 23)) + 0.01f;
}

/* `scratch` holds `count` floats. A logit of -infinity, or a later NaN, is never sampled, unless all are. */
int32_t sample_token(const sample_params *how, const float *logits, int count, float *scratch);

HOST_AND_DEVICE float edited_logit(float logit, logit_edit edit) {
    logit += edit.bias;
    return (logit > 0 ? logit / edit.repetition : logit * edit.repetition) - edit.penalty;
}

/* Samples from the logits as the request's edits and mask leave them. Scores are of the logits as they came.
 * `scratch` holds 2 * `count` floats. */
int32_t sample_as_requested(const sample_params *how, const sample_request *request, const float *logits,
                            int count, float *scratch, token_scores *scores);
/* The log probability of `token`, and the `top_count` most likely tokens that have any. */
void sample_score(const float *logits, int count, int32_t token, int top_count, token_scores *out);
