/* Rounding a whole model, a sublayer at a time. Each matrix is fed by the already rounded ones before it, and
 * aims at the source model's outputs, so it also undoes what it can of their errors. */
#pragma once

#include "calibrate/sensitivity.h"
#include "format/imatrix.h"

/* A zeroed one is closed. */
typedef struct rounded_model {
    weight_set weights;
    bool *is_fitted;     /* for each of the source's tensors: whether the text had a say in its blocks */
    activations teacher; /* what reaches the source's head, for all the text */
    float *divergences;  /* from the source, for each held-out row */
    float *plain;        /* likewise for the same types, rounded as baseline.h describes */
    imatrix importance;  /* of that rounding */
    device_arena mem;
} rounded_model;

typedef struct sequential_job {
    const cut_model *model;
    calibration_text text;
    const sensitivity *measured;
    const tensor *planned;   /* the type of each of the source's tensors */
    uint32_t *expert_tokens; /* zeroed, [layer][expert]: receives the fitted tokens that went to each */
    resume_store *store;
    digest key; /* depends on the text and the types */
} sequential_job;

/* Close `out` whether this succeeds or not. */
bool sequential_round(rounded_model *out, const sequential_job *job, error *err);
void rounded_model_close(rounded_model *r);
