/* Experts for a few rows. */
#pragma once

#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/weights.h"

BEGIN_C

/* A whole mixture of experts after its router, for rows so few that they seldom share an expert (mixture.cu).
 */
typedef struct mixture {
    routing routed; /* without routes, sources and groups */
    /* NULL, or one an expert: where its tiles are among the matrices'. A negative one is left out. */
    const int32_t *slots;
    bool has_shared;
    bool gates_shared; /* by the score that follows a row's others */
    struct {
        packed_matrix gate, up, down;
    } kinds[2]; /* routed and shared */
    activation function;
    const half_bits *operand;
    half_bits *hidden; /* scratch: rows x experts in use x hidden_stride */
    int hidden_stride;
    float *out;
    bool adds;
} mixture;

bool suits_mixture(const gpu *on, const mixture *work);
void launch_mixture(const gpu *on, const mixture *work);

END_C
