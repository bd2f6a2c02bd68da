/* What each type would cost a matrix, estimated on a sample of its rows. */
#pragma once

#include "calibrate/gptq.h"
#include "calibrate/sublayers.h"

/* Sums over some samples. */
typedef struct type_losses {
    double losses[TYPE_LIMIT]; /* of e H e' over each row's error e, with H a mean over the tokens */
    double norms;              /* of the rows' squared lengths */
} type_losses;

/* CPU kernels round an input to 8 bits in blocks as long as the weights' own, which buries small values that
 * share a block with an outlier. The mean squared error of each column, on the host: in small blocks, then in
 * super-blocks. NULL if memory runs out. */
float *costs_of_narrowing(device_arena *mem, matrix_view inputs, const float *weights);

/* For matrices of the weights from `first` up to `end`, which have one input. */
typedef struct costs_job {
    const sublayer_run *run;
    int first, end;
    size_t matrix;
    hessian *H;         /* damped */
    double scale;       /* of H */
    const float *noise; /* from costs_of_narrowing(), or NULL */
} costs_job;

/* Adds to `out`, which has one for each of the run's weights. */
void costs_sample(const costs_job *job, type_losses *out);
/* The same for a weight that is rounded without a Hessian, whose H is taken to be the identity. */
void costs_sample_plainly(const sublayer_run *run, int weight, type_losses *out);
