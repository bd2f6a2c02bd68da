/* The scale tensors that llama.cpp's converter writes beside NVFP4 and FP8 matrices. */
#pragma once

#include "model/model.h"

/* A tensor's name without "blk.N." */
const char *name_within_layer(const char *name);
/* Whether a `.scale` beside the tensor of this name, which ends in ".weight", would be applied. */
bool scales_may_accompany(const char *weight_name);
/* Gives each matrix that has a `.scale` its `scales`. `known` has a flag for each tensor of the file: scales
 * count only beside a matrix that is known, and are then marked as known themselves. */
bool scales_attach(model *m, bool *known, error *err);
