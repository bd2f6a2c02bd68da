/* What each type would cost each matrix, in KL.
 *
 * One matrix at a time is rounded to a probe type, and a few tokens go on from there through the rest of the
 * source model. That measures the KL of a unit of the matrix's error; rounding a sample of its rows to every
 * type then tells how many units each one leaves. All probes advance together, so the model is read once. */
#pragma once

#include "calibrate/hessian.h"
#include "calibrate/resume.h"
#include "calibrate/sublayers.h"
#include "corpus/sequences.h"

/* The KL of a model in which only this tensor has each type; 0 for the float types. */
typedef double type_costs[TYPE_LIMIT];

/* A zeroed one is empty. */
typedef struct sensitivity {
    type_costs *costs; /* one for each of the source's tensors */
    bool complete;     /* otherwise only the embedding was measured */
    /* For each tensor, its cost on held-out tokens over its cost on fitted ones. NULL if none were measured.
     */
    double *held_out_factors;
    /* The embedding is rounded before the head's inputs are known. If it is the head too, this weighs both
     * uses. */
    hessian embedding;
} sensitivity;

/* Whether a type can be searched, and its blocks fit the rows of this matrix. */
bool sensitivity_tries(const tensor *t, tensor_type type);

/* How much of a text is measured on. */
typedef struct sensitivity_sample {
    int sequences;               /* that give the Hessians */
    int pieces, held_out_pieces; /* that each probe runs on */
    int probe_tokens;            /* in all of those */
} sensitivity_sample;

sensitivity_sample sensitivity_sample_of(calibration_text text);

typedef struct sensitivity_job {
    const cut_model *model;
    calibration_text text;
    const bool *counts; /* which held-out tokens may be measured */
    bool complete;
    pool *workers;
    resume_store *store;
    const digest *key; /* depends on the text */
} sensitivity_job;

/* Free `out` whether this succeeds or not. */
bool sensitivity_run(sensitivity *out, const sensitivity_job *job, error *err);
void sensitivity_free(sensitivity *s);
