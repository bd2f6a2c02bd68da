/* A GGUF may hold several matrices that have the same input as one, each above the next. */
#pragma once

#include "model/model.h"

/* Replaces the specs of matrices that the file has fused, and of their biases, by those of the fused tensors.
 * New names go in `mem`. */
bool fusions_apply(const gguf *file, tensor_specs *specs, arena *mem, error *err);
