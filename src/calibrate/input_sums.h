/* The sums of a matrix's squared inputs, of which an importance matrix is made. */
#pragma once

#include "format/imatrix.h"
#include "format/tensor.h"

/* Doubles, because an f32 sum stops growing after some millions of tokens. A zeroed one is closed. */
typedef struct input_sums {
    double *squares; /* [expert][column] */
    uint64_t *rows;  /* [expert] */
} input_sums;

/* False when memory runs out. */
bool input_sums_open(input_sums *sums, const tensor *weight, arena *mem);
/* `expert` is 0 for a plain matrix. */
void input_sums_add(const input_sums *sums, const tensor *weight, int expert, const float *row);
/* Adds them to an importance matrix, as imatrix_add() does. */
imatrix_entry *input_sums_store(const input_sums *sums, const tensor *weight, imatrix *out);
