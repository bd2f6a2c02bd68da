#include "backend/cpu/vector/arm.h"

#include "backend/cpu/vector/table.h"

const kernels kernels_i8mm = VECTOR_KERNELS;
