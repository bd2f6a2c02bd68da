/* A form of launch_single() for a product that no kernel looks past (single.cu). */
#pragma once

#include "backend/cuda/kernels/product.h"

BEGIN_C

/* Lets the next kernel start at once, so that it has its weights when this short one ends. That kernel must
 * wait before it reads anything that the batch has written, the operand included. */
void launch_single_early(const gpu *on, const product *work);

END_C
