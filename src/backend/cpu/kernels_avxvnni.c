#include "backend/cpu/vector/x86.h"

#include "backend/cpu/vector/table.h"

const kernels kernels_avxvnni = VECTOR_KERNELS;
