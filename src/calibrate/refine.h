/* Distillation of a rounded model's continuous numbers: a factor on each block's scales, and the norms'
 * weights. Adam lowers the whole model's KL from the source on the fitted text, as in MLX's DWQ. The codes
 * stay. */
#pragma once

#include "calibrate/sequential.h"

typedef struct refine_job {
    const cut_model *model;
    calibration_text text;
    const bool *counts; /* which held-out tokens may be measured */
} refine_job;

/* Keeps the result only if it has the lower KL on the held-out text of every kind. The model then has tuned
 * norms, and its `divergences` are the new ones. */
bool refine(rounded_model *r, const refine_job *job, bool *was_kept, error *err);
/* The source's tensor that a tuned norm stands in for. */
size_t refine_norm_tensor(const cut_model *m, const tuned_norm *tuned);
