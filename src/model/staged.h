/* A model that is larger than memory, on the CPU: each batch loads a few layers, runs them and drops them.
 * The results have the same bits as with the whole model loaded. */
#pragma once

#include "model/model.h"

/* A stage holds at most `weight_bytes` of weights, or the fewest layers that can be cut out. The options must
 * give the context, the pool and the states. The backend has only run() and destroy(). */
backend *staged_create(model *m, const backend_options *options, uint64_t weight_bytes, error *err);
