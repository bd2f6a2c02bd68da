/* Rounding a matrix to a block type so that its outputs change least: GPTQ's error feedback, with the scales
 * searched as it goes. */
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
bool round_matrix(const source_tensor *t, size_t matrix, correction change, hessian *cost, tensor_type type,
                  void *blocks, pool *workers, error *err);

/* The same for one of a sublayer's weights, which the result replaces. */
bool round_into_sublayer(sublayer_run *run, int weight, correction change, hessian *cost, tensor_type type,
                         pool *workers, error *err);

/* Rounds SEARCH_ROWS rows to each of the types, and sets what the metric charges for each. */
bool round_sample(const float *rows, hessian *cost, const tensor_type *types, size_t count, double *losses,
                  pool *workers, error *err);
