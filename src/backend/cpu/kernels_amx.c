#include "backend/cpu/vector/x86.h"

#include "backend/cpu/vector/table.h"

const kernels kernels_amx = VECTOR_KERNELS;
