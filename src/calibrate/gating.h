/* A gated FFN's activation, computed by a backend so that it has the bits that the model will have. */
#pragma once

#include "backend/backend.h"

enum {
    GATING_ROWS = 256, /* the most in one call */
};

/* A zeroed one is closed, and an open one must not move. */
typedef struct gating {
    op gate;
    program prog;
    backend *compute;
} gating;

/* For rows of `width` values. Close it whether this succeeds or not. */
bool gating_open(gating *g, activation function, int width, error *err);
void gating_close(gating *g);

/* gates = function(gates) * ups */
bool gating_apply(gating *g, float *gates, const float *ups, size_t rows, error *err);
