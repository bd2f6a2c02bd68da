/* Rounding a whole model, a sublayer at a time. Each matrix is fed by the already rounded ones before it, and
 * aims at the source model's outputs, so it also undoes what it can of their errors. */
#pragma once

#include "calibrate/divergence.h"
#include "calibrate/hessian.h"
#include "calibrate/resume.h"
#include "convert/convert.h"
#include "corpus/sequences.h"

/* KL from the source on the held-out tokens of one kind. */
typedef struct kind_verdict {
    kl_sums calibrated;
    kl_sums plain;  /* the same types, rounded as baseline.h describes */
    kl_sums excess; /* the first less the second, token by token */
} kind_verdict;

/* It starts as zeros. */
typedef struct sequential_verdict {
    kind_verdict kinds[TEXT_KINDS];
    imatrix importance;      /* of the plain rounding; the caller frees it */
    uint32_t *expert_tokens; /* the caller's, [layer][expert]: the fitted tokens that went to each */
} sequential_verdict;

typedef struct sequential_job {
    const cut_model *model;
    calibration_text text;
    const bool *counts;          /* for each held-out token: whether its prediction is measured */
    hessian *embedding;          /* see sensitivity.h */
    const tensor *planned;       /* the type of each of the source's tensors */
    sequential_verdict *verdict; /* complete once the last tensor has been given */
    pool *workers;
    resume_store *store;
    digest key; /* depends on the text, the types and `embedding` */
} sequential_job;

typedef struct sequential_pass sequential_pass;

sequential_pass *sequential_open(const sequential_job *job, error *err);
void sequential_close(sequential_pass *r);
/* Gives the matrices that have a block type one by one, as a tensor_source does. */
bool sequential_next(sequential_pass *r, encoded_tensor *out, error *err);
