/* Rounding a matrix to a block type so that its outputs change least, by GPTQ (Frantar et al., "GPTQ:
 * Accurate Post-Training Quantization for Generative Pre-trained Transformers", 2022). Columns are quantized
 * one at a time, and the remaining ones make up for each error. Unlike the paper, it searches each group's
 * scale as it goes. hessian.h has H, its damping and its Cholesky factor. */
#pragma once

#include "calibrate/hessian.h"
#include "calibrate/sublayers.h"
#include "quant/search.h"

/* A change to make to a matrix W before it is rounded. A zeroed one changes nothing. */
typedef struct correction {
    float *values;
    bool of_inputs; /* W += W values, rather than W += values */
} correction;

/* Writes the blocks of one of a tensor's matrices: 0, or an expert's. The type is one that quant_grid()
 * knows. */
bool gptq_quantize(const source_tensor *t, size_t matrix, correction change, hessian *H, tensor_type type,
                   void *blocks, pool *workers, error *err);

/* The same for one of a sublayer's weights, which the result replaces. */
bool gptq_quantize_in_place(sublayer_run *run, int weight, correction change, hessian *H, tensor_type type,
                            pool *workers, error *err);

/* Rounds SEARCH_ROWS rows to each of the types, and sets each type's loss: the sum of e H e' over the rows'
 * errors e. */
bool gptq_try_types(const float *rows, hessian *H, const tensor_type *types, size_t count, double *losses,
                    pool *workers, error *err);
