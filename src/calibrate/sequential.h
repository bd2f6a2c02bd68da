/* Rounding a whole model, a sublayer at a time. Each matrix is fed by the already rounded ones before it, and
 * aims at the source model's outputs, so it also undoes what it can of their errors. */
#pragma once

#include "calibrate/divergence.h"
#include "calibrate/hessian.h"
#include "convert/convert.h"
#include "corpus/sequences.h"

/* It starts as zeros. */
typedef struct sequential_verdict {
    kl_sums calibrated;      /* KL from the source on the held-out sequences */
    kl_sums plain;           /* the same types, each weight rounded by itself */
    uint32_t *expert_tokens; /* the caller's, [layer][expert]: the fitted tokens that went to each */
} sequential_verdict;

/* Puts every tensor of a block type into the output's started writer. `embedding` is the survey's. */
bool sequential_run(const cut_model *m, calibration_text text, hessian *embedding, conversion_output *out,
                    sequential_verdict *verdict, pool *workers, error *err);
