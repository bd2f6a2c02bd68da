/* The fast Walsh-Hadamard transform, in Sylvester's order. */
#pragma once

#include "backend/program.h"

/* In place, and then times `scale`. `count` is a power of two, from 32 up. */
void hadamard_transform(float *values, int count, float scale);
/* Gives the block of a row's rotation that begins at `first`. */
void hadamard_rotate_block(const hadamard *how, const float *row, int first, float *out);
/* Takes a stored row of a table back to the model's own basis, in place. */
void hadamard_restore(const hadamard *how, float *row, int width);
