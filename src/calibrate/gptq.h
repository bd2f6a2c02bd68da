/* Rounding a matrix to a block type so that its outputs change least, by GPTQ (Frantar et al., "GPTQ:
 * Accurate Post-Training Quantization for Generative Pre-trained Transformers", 2022). Columns are quantized
 * one at a time, and the remaining ones make up for each error. Unlike the paper, it searches each group's
 * scale as it goes. hessian.h has H, its damping and its Cholesky factor, and curvature.h the same for rows.
 */
#pragma once

#include "calibrate/curvature.h"
#include "calibrate/tape.h"

typedef struct gptq_job {
    const tape *owner; /* whose weights the tensor may be among */
    const tensor *weight;
    size_t matrix; /* 0, or an expert */
    /* Damped. If it has a drift, that has been regressed, and corrects W before it is rounded. */
    hessian *H;
    bool drift_of_inputs;         /* W += W drift, rather than W += drift */
    const row_feedback *feedback; /* or NULL */
    tensor_type type;             /* one that quant_grid() knows */
} gptq_job;

/* Writes the matrix's blocks to host memory. */
bool gptq_quantize(const gptq_job *job, void *blocks, error *err);

/* Whether a type can be searched, and its blocks fit rows of this length. */
bool gptq_fits(tensor_type type, size_t columns);
/* Rounds some rows to every such type. losses[type] is then NULL, or in `mem`, e H e' for each row's error e.
 */
bool gptq_try_types(matrix_view rows, hessian *H, device_arena *mem, const float *losses[TYPE_LIMIT],
                    error *err);
