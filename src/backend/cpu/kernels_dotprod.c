#include "backend/cpu/vector/arm.h"

#include "backend/cpu/vector/table.h"

const kernels kernels_dotprod = VECTOR_KERNELS;
