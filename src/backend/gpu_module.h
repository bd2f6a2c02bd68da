/* What a GPU backend exports. It lives in a module that is loaded on first use, so that the program also runs
 * where the driver is missing. */
#pragma once

#include "backend/backend.h"
#include "backend/offload/host_weights.h"

#define GPU_MODULE_SYMBOL "ingot_gpu_module"
#ifdef __APPLE__
#define VULKAN_LOADER "libvulkan.1.dylib"
#else
#define VULKAN_LOADER "libvulkan.so.1"
#endif
/* A module shares private structs with the program, so the two must come from one build. */
#define GPU_MODULE_STAMP                                                                                     \
    {                                                                                                        \
        INGOT_VERSION, {                                                                                     \
            sizeof(op), sizeof(batch), sizeof(backend), sizeof(backend_options), sizeof(host_weights)        \
        }                                                                                                    \
    }

typedef struct gpu_report {
    char name[64];
    int capability; /* 90 for 9.0 */
    size_t free_bytes, total_bytes;
    size_t held_bytes;       /* the most that this process holds already, the driver's own memory included */
    const char *passed_over; /* NULL, or why DEVICE_AUTO does not take it */
    /* Only Vulkan's. */
    const char *lacks; /* NULL, or what keeps it from being used at all */
    bool has_matrices;
} gpu_report;

/* The device memory that a backend cannot do without. */
typedef struct gpu_needs {
    size_t bytes;
    size_t cache_bytes; /* the part of it that is KV cache and states */
    size_t state_bytes; /* what one more state would add */
    size_t slot_bytes;  /* what one more cached expert in each offloaded layer would add */
} gpu_needs;

typedef struct gpu_plan {
    const bool *offloaded; /* NULL, or one an op: whether its matrices stay in host memory */
    int expert_slots;      /* experts of each offloaded layer that the GPU caches */
    int more_states;       /* than it needs */
    size_t spare_bytes;    /* that the backend may use beyond all these */
} gpu_plan;

/* In each call, `options->context` is set. */
typedef struct gpu_module {
    struct {
        char version[32];
        size_t sizes[5];
    } stamp;
    /* Describes the first visible GPU, or fails if it is of no use. */
    bool (*inspect)(gpu_report *report, error *err);
    /* Counts `options->cache_tokens` of cache, or else one whole context. Fails if the program or the options
     * ask for what the kernels cannot do. No weights are read. */
    bool (*measure)(const program *prog, const backend_options *options, const bool *offloaded,
                    gpu_needs *needs, error *err);
    /* The program must outlive the backend. `host` holds the offloaded ops' matrices, if there are any, and
     * is taken over even on failure. */
    backend *(*create)(const program *prog, const backend_options *options, const gpu_plan *plan,
                       host_weights *host, error *err);
    /* NULL, or gives what calibration runs on: see arrays.h. */
    struct array_device *(*open_arrays)(error *err);
    /* May be NULL. Describes any of the machine's devices, usable or not; false past the last. */
    bool (*list)(int index, gpu_report *report);
} gpu_module;
