/* The gated delta rule. Prefill and decode take the same steps, a row at a time. A task is one key head of
 * one segment, with the value heads that read it, so the whole op needs one barrier. */
#pragma once

#include "backend/cpu/matmul.h"

typedef struct delta_job {
    const delta_op *spec;
    const float *constants; /* what delta_prepare() wrote */
    uint8_t *states;        /* this layer's part of state 0 */
    size_t state_stride;
    const float *in;
    int in_width;
    float *out;
    float *scratch; /* delta_scratch_floats() a worker */
} delta_job;

size_t delta_scratch_floats(const delta_op *spec);
size_t delta_constant_floats(const delta_op *spec);
/* Rearranges the convolution's weights for vector loads. `constants` must be zeroed. */
void delta_prepare(const delta_op *spec, float *constants);
void delta_run(const cpu_context *cpu, const delta_job *job, const batch *work);
