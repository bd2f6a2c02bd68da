/* One trip through the steps. */
#pragma once

#include "backend/cuda/module/state.h"

/* cuBLAS reads several times the bytes, so it wins only with more rows than these. */
enum {
    PACKED_ROWS = 64,         /* against f16 weights that were kept */
    PACKED_ROWS_UNKEPT = 128, /* against unpacking them first */
};

typedef struct pass {
    cuda_backend *self;
    batch_shape shape;
    batch_tables tables;
    const batch *tapped;    /* the batch, if it has a tap */
    const step *next, *end; /* the steps still to run */
    int rows;               /* 0 ends the pass */
    int cpu_ops;            /* of the experts on the CPU, those that have run */
    float *values[SLOT_COUNT];
    bool has_operand[SLOT_COUNT];
    norm_job deferred; /* if it has an input: a norm that the next step's product may take over */
} pass;

/* steps.c */

void launch_steps(cuda_backend *self, const batch *work, const batch_shape *shape);

/* products.c */

void run_matmul(pass *p, const step *s);
void run_ffn(pass *p, const step *s);
/* May also take the shared expert that follows. */
void run_experts(pass *p, const step *s);
