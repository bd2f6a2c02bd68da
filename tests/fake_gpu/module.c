/* Stands in for the driver and the CUDA module, so that placement and faults are tested without a GPU. The
 * CPU does the work. FAKE_GPU_BYTES is the free memory, of which each layer needs a byte for each cached
 * token; a batch that starts at FAKE_GPU_FAULT_AT or later fails. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"

static const backend_calls *cpu_calls;

static long setting(const char *name) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : INT32_MAX;
}

static bool inspect(gpu_report *report, error *err) {
    (void)err;
    *report = (gpu_report){.name = "fake GPU", .free_bytes = (size_t)setting("FAKE_GPU_BYTES")};
    return true;
}

static int layers_of(const program *prog) {
    int layers = 0;
    for (int i = 0; i < prog->op_count; i++)
        layers += prog->ops[i].kind == OP_ATTENTION;
    return layers;
}

static bool measure(const program *prog, const backend_options *options, size_t *bytes, error *err) {
    (void)err;
    *bytes =
        (size_t)layers_of(prog) * (size_t)(options->cache_tokens ? options->cache_tokens : options->context);
    return true;
}

static bool run(backend *self, const batch *work, batch_result *result, error *err) {
    if (work->segments[0].position >= setting("FAKE_GPU_FAULT_AT"))
        return fail(err, "the fake GPU failed");
    return cpu_calls->run(self, work, result, err);
}

static backend *create(const program *prog, const backend_options *options, backend *experts, error *err) {
    backend_destroy(experts);
    static backend_calls calls;
    backend *self = cpu_backend_create(prog, options, err);
    if (!self)
        return NULL;
    cpu_calls = self->calls;
    calls = *cpu_calls;
    calls.run = run;
    self->calls = &calls;
    snprintf(self->profile, sizeof self->profile, "fake layers=%d", layers_of(prog));
    return self;
}

__attribute__((visibility("default"))) const cuda_module ingot_cuda_module = {
    .stamp = CUDA_MODULE_STAMP, .inspect = inspect, .measure = measure, .create = create};
