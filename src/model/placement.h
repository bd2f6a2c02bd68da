/* Where a model's layers, weights and KV cache go on this machine. No weights are read. */
#pragma once

#include "backend/devices.h"
#include "backend/offloaded_ops.h"
#include "model/model.h"

/* What it points to lives until the model is closed. */
typedef struct placement {
    model *model;
    program_options kind;    /* without the layers and the context */
    backend_options options; /* with the context that was settled on */
    /* The GPU takes the last layers, and with them the output matrix and sampling. 0 for none. */
    int gpu_layers;
    error no_gpu; /* then why, unless none was wanted; ERROR_NOT_FOUND if there is none */

    /* Of those layers: */
    gpu_device gpu;
    const program *prog;
    offload_totals host; /* their matrices that stay in host memory */
    gpu_plan plan;
    gpu_needs needs;
    size_t room; /* that they were allowed */
} placement;

/* Fails only if the options are wrong, or demand of a GPU what it cannot do. */
bool placement_plan(placement *out, model *m, const backend_options *options, program_options kind,
                    error *err);

/* A context that was left to us shrinks this far before weights leave the GPU. */
int placement_least_context(const model *m);

static inline int placement_cpu_layers(const placement *p) {
    return p->model->end - p->model->first - p->gpu_layers;
}

/* With the expert cache, but without what the GPU does with memory to spare. */
static inline size_t placement_gpu_bytes(const placement *p) {
    return p->gpu_layers ? p->needs.bytes + p->plan.expert_slots * p->needs.slot_bytes : 0;
}

enum {
    PLACEMENT_TEXT_SIZE = 512,
};

/* One line for people, about a plan that has layers on the GPU. */
const char *placement_describe(const placement *p, char out[PLACEMENT_TEXT_SIZE]);
