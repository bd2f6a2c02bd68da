/* Rounding routed experts. Each is rounded by itself, on the rows that the router sends it, so memory holds
 * one expert's Hessian however many experts there are. */
#pragma once

#include "calibrate/sensitivity.h"

/* The source model, and the one that is being rounded. */
enum {
    EXACT,
    ROUNDED,
};

typedef struct experts_job {
    sublayer_run *runs[2];
    activations rows[2];
    text_rows fitted;
    const sensitivity *measured;
    const weight_set *out; /* has room for those of the routed weights that are to be rounded */
    const bool *is_fitted; /* for each of the source's tensors: whether it is */
    uint32_t *counts;      /* receives the rows that go to each expert */
} experts_job;

/* The rounded model's own router decides which rows each expert is fitted to. Failures go to the compute. */
void experts_round(const experts_job *job);
