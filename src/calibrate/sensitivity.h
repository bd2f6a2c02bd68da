/* How the whole model's KL depends on each matrix, from one backward pass.
 *
 * A random gradient of the logits, whose covariance is their Fisher information, goes back through the source
 * model. An error E in a matrix then costs a token half the square of g' E x, where x is the matrix's input
 * and g the gradient of its output. That gives how much each token counts in the matrix's Hessian, the
 * curvature of its outputs, and with a sample of its rows rounded to every type, what each type would cost.
 */
#pragma once

#include "calibrate/curvature.h"
#include "calibrate/resume.h"
#include "calibrate/sublayers.h"

typedef struct tensor_sensitivity {
    double costs[TYPE_LIMIT]; /* the KL of a model in which only this tensor has each type; 0 for floats */
    double fitted,
        held_out;        /* in proportion to its cost on those tokens, and on the corpus's held-out ones */
    float longest_input; /* the largest Euclidean length of one */
    /* For the first of the weights that share an input, or of the routed ones: the weight of each fitted
     * token.
     */
    float *token_weights;
    row_feedback feedback;
} tensor_sensitivity;

/* A zeroed one is empty. */
typedef struct sensitivity {
    tensor_sensitivity *tensors; /* one for each of the source's */
    bool has_costs;
    bool has_held_out;
    /* On the host. The embedding is rounded before the head's inputs are known, so this is its Hessian,
     * damped already. If it is the head too, it weighs both uses. */
    float *embedding;
    device_arena mem;
} sensitivity;

typedef struct sensitivity_job {
    const cut_model *model;
    calibration_text text;
    const bool *counts; /* which held-out tokens may be measured */
    bool wants_costs;
    resume_store *store;
    const digest *key; /* depends on the text */
} sensitivity_job;

/* Free `out` whether this succeeds or not. */
bool sensitivity_run(sensitivity *out, const sensitivity_job *job, error *err);
void sensitivity_free(sensitivity *s);

/* Opens a Hessian that is the embedding's. */
bool sensitivity_open_embedding(const sensitivity *s, const cut_model *m, hessian *H, error *err);
/* Whether a weight's rows make up for each other's errors. */
bool sensitivity_feeds_rows(const cut_model *m, const sublayer *s, int weight);
