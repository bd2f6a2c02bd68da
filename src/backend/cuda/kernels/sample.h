/* Sampling (sample.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

void launch_sample(const gpu *on, const sample_params *rules, const float *logits, int rows, int vocabulary,
                   int32_t *sampled);

/* All but the first three may be in pinned host memory, also what the requests point to. */
typedef struct requested_samples {
    const sample_params *rules;
    float *logits;    /* are edited and masked in place */
    float *originals; /* scratch: one for each of `edits` */
    const sample_request *requests;
    const logit_edit *edits; /* within which each request's lie */
    int32_t *sampled;
    token_scores *scores;
    int rows, vocabulary;
} requested_samples;

void launch_requested_samples(const gpu *on, const requested_samples *work);

END_C
