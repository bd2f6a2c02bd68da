/* Sampling (sample.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

/* All but the first three may be in pinned host memory, also what the requests point to. */
typedef struct sample_job {
    const sample_params *rules;
    float *logits;                  /* are edited and masked in place */
    float *originals;               /* scratch: one for each of `edits` */
    const sample_request *requests; /* or NULL */
    const logit_edit *edits;        /* within which each request's lie */
    int32_t *sampled;
    token_scores *scores;
    int vocabulary, stride; /* the logits of a row that count, and all of them */
    int first_row, rows;    /* of all these arrays */
} sample_job;

void launch_sample(const gpu *on, const sample_job *job);
/* Replaces each carried_token() with the sample that it names. */
void launch_carry(const gpu *on, const int32_t *sampled, batch_row *rows, int count);

END_C
