/* The CUDA backend. It lives in a module that is loaded on first use, so the program also runs without CUDA.
 */
#pragma once

#include "backend/backend.h"

#define CUDA_MODULE_FILE "libingot-cuda.so"
#define CUDA_MODULE_SYMBOL "ingot_cuda_module"
/* The module shares private structs with the program, so the two must come from one build. */
#define CUDA_MODULE_STAMP                                                                                    \
    {                                                                                                        \
        INGOT_VERSION, {                                                                                     \
            sizeof(op), sizeof(batch), sizeof(backend), sizeof(backend_options)                              \
        }                                                                                                    \
    }

typedef struct gpu_report {
    char name[64];
    int capability; /* 90 for 9.0 */
    size_t free_bytes, total_bytes;
} gpu_report;

/* In each call, `options->context` is set. */
typedef struct cuda_module {
    struct {
        char version[32];
        size_t sizes[4];
    } stamp;
    /* Describes the first visible GPU, or fails if it is of no use. */
    bool (*inspect)(gpu_report *report, error *err);
    /* The device memory that a backend needs, with `options->cache_tokens` of cache or else one whole
     * context. Fails if the program or the options ask for what the kernels cannot do. No weights are read.
     */
    bool (*measure)(const program *prog, const backend_options *options, size_t *bytes, error *err);
    /* The program must outlive the backend. Under `options->cpu_moe`, `experts` is a CPU backend, with as
     * many rows, for just the program's OP_EXPERTS, each after its norm; else NULL. It is taken over even on
     * failure. */
    backend *(*create)(const program *prog, const backend_options *options, backend *experts, error *err);
} cuda_module;

/* NULL if there is no driver (ERROR_NOT_FOUND) or no fitting module. It stays loaded. */
const cuda_module *cuda_module_load(error *err);
