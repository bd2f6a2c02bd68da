/* What calibration has to beat: plain rounding under an importance matrix of the same text. As in
 * llama-imatrix, that leaves out the embedding and the output matrix. */
#pragma once

#include "base/pool.h"
#include "convert/source.h"
#include "format/imatrix.h"

/* Writes the blocks of a whole tensor. `importance` may be NULL, or lack the tensor. */
bool baseline_encode(const source_tensor *t, const imatrix *importance, tensor_type type, void *blocks,
                     pool *workers, error *err);
/* Writes a whole tensor as f16 or bf16, but stops with *lossless false at the first value that this changes.
 */
bool baseline_narrow(const source_tensor *t, tensor_type type, void *blocks, bool *lossless, pool *workers,
                     error *err);
