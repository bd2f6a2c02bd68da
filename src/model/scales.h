/* The scale tensors that llama.cpp's converter writes beside NVFP4 and FP8 matrices. */
#pragma once

#include "model/model.h"

/* Gives each matrix that has a `.scale` its `scales`. `known` has a flag for each tensor of the file: scales
 * count only beside a matrix that is known, and are then marked as known themselves. */
bool scales_attach(model *m, bool *known, error *err);
