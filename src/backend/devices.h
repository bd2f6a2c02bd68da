/* The table of GPUs. With backend_create_on_host(), it is the only way from other folders to a backend. */
#pragma once

#include "backend/gpu_module.h"

typedef struct gpu_device {
    device kind;
    const gpu_module *module; /* stays loaded; NULL if none could be */
    gpu_report card;
} gpu_device;

static inline bool device_allows_gpu(const backend_options *options) {
    return options->device != DEVICE_CPU && options->gpu_layers >= 0;
}

/* Finds a GPU of this kind, or for DEVICE_AUTO of the first kind that has one. Fails as ERROR_NOT_FOUND if
 * the machine has none. */
bool gpu_open(gpu_device *out, device wanted, error *err);
/* The memory that one more backend may take: what was free at gpu_open(), within the options' limits. */
size_t gpu_room(const gpu_device *gpu, const backend_options *options);
/* The module's `measure`, after refusing what only the CPU implements. */
bool gpu_measure(const gpu_device *gpu, const program *prog, const backend_options *options,
                 const bool *offloaded, gpu_needs *needs, error *err);
/* Loads the plan's offloaded matrices into host memory, and the rest onto the GPU. */
backend *gpu_start(const gpu_device *gpu, const program *prog, const backend_options *options,
                   const gpu_plan *plan, error *err);
/* Plans to put all of a program on the GPU, and fails as ERROR_MEMORY if there is no room for that. */
bool gpu_plan_whole(const gpu_device *gpu, const program *prog, const backend_options *options,
                    gpu_plan *plan, error *err);
