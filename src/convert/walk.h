/* One parallel pass over a source, a few rows at a time, so that memory does not grow with the model. */
#pragma once

#include "base/pool.h"
#include "convert/provenance.h"

/* Whole rows of one tensor, and of one expert. */
typedef struct row_chunk {
    size_t tensor; /* its index in the source */
    size_t first, count;
    const float *values; /* all finite; NULL for a type that holds no real numbers */
    bool exceeds_half;   /* some value is too large for an f16 */
} row_chunk;

/* Called from several threads at once; `worker` is as in pool.h. */
typedef bool chunk_visitor(void *context, const row_chunk *chunk, int worker, error *err);

/* Visits every row once, shows progress, and stops at an error or an interrupt. NaN or infinity in a tensor
 * is an error. Meanwhile it completes the hashes of `inputs`. */
bool walk_source(const source *src, provenance *inputs, pool *workers, chunk_visitor *visit, void *context,
                 error *err);
