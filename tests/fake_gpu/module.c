/* Stands in for the driver and the CUDA module, so that placement and faults are tested without a GPU. The
 * CPU does the work. FAKE_GPU_BYTES is the free memory, of which each layer needs a byte for each cached
 * token. With FAKE_GPU_WEIGHTS, each op that multiplies needs that many bytes too, or each of its experts
 * does. A batch that starts at FAKE_GPU_FAULT_AT or later fails. Batches overlap as on a real GPU. */
#include <stdio.h>
#include <stdlib.h>

#include "../unit/overlapping.h"
#include "backend/devices.h"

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
        layers += prog->ops[i].kind == OP_ATTENTION || prog->ops[i].kind == OP_DELTA;
    return layers;
}

static bool measure(const program *prog, const backend_options *options, const bool *offloaded,
                    gpu_needs *needs, error *err) {
    (void)err;
    size_t tokens = (size_t)(options->cache_tokens ? options->cache_tokens : options->context);
    size_t each = getenv("FAKE_GPU_WEIGHTS") ? (size_t)setting("FAKE_GPU_WEIGHTS") : 0;
    *needs = (gpu_needs){.cache_bytes = (size_t)layers_of(prog) * tokens};
    needs->bytes = needs->cache_bytes;
    for (int i = 0; i < prog->op_count; i++) {
        const op *o = &prog->ops[i];
        if (offloaded && offloaded[i])
            needs->slot_bytes += o->kind == OP_EXPERTS ? each : 0;
        else if (o->kind == OP_EXPERTS)
            needs->bytes += each * o->experts.down->dims[2];
        else if (o->kind == OP_FFN || o->kind == OP_MATMUL)
            needs->bytes += each;
    }
    return true;
}

static bool run(backend *self, const batch *work, batch_result *result, error *err) {
    if (work->segments[0].position >= setting("FAKE_GPU_FAULT_AT"))
        return fail(err, "the fake GPU failed");
    return cpu_calls->run(self, work, result, err);
}

static backend *create(const program *prog, const backend_options *options, const gpu_plan *plan,
                       host_weights *host, error *err) {
    gpu_needs needs;
    measure(prog, options, plan->offloaded, &needs, err);
    if (host)
        host->destroy(host);
    static backend_calls calls;
    backend *self = backend_create_on_host(prog, options, err);
    if (!self)
        return NULL;
    cpu_calls = self->calls;
    calls = *cpu_calls;
    calls.run = run;
    self->calls = &calls;
    self->device_bytes = needs.bytes;
    self->takes_ranges = false;
    self->same_bits = options->exact;
    snprintf(self->profile, sizeof self->profile, "fake layers=%d", layers_of(prog));
    return plan->offloaded || !prog->has_head ? self : overlapping_create(self, prog->vocabulary, err);
}

__attribute__((visibility("default"))) const gpu_module ingot_gpu_module = {
    .stamp = GPU_MODULE_STAMP, .inspect = inspect, .measure = measure, .create = create};
