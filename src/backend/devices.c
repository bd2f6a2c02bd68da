#include "backend/devices.h"

#include <dlfcn.h>
#include <string.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/kernels.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"

typedef struct gpu_kind {
    device kind;
    const char *maker, *toolkit, *compiler; /* for messages */
    const char *driver, *module;            /* shared libraries */
} gpu_kind;

/* In the order that DEVICE_AUTO tries them. */
static const gpu_kind gpu_kinds[] = {
    {DEVICE_CUDA, "NVIDIA", "CUDA", "nvcc", "libcuda.so.1", "libingot-cuda.so"},
    {DEVICE_VULKAN, "Vulkan", "Vulkan", "glslc", VULKAN_LOADER, "libingot-vulkan.so"},
};

backend *backend_create_on_host(const program *prog, const backend_options *options, error *err) {
    return cpu_backend_create(prog, options, err);
}

void backend_normalize_on_host(const norm *how, const float *row, int width, float *out) {
    kernels_for(isa_active())->normalize(row, out, width, how);
}

static const gpu_module *load_module(const gpu_kind *row, error *err) {
    /* Asking for the driver first spares a machine without a GPU the time that loading the module takes. */
    if (!system_open_library(row->driver, RTLD_LAZY | RTLD_LOCAL)) {
        fail_as(err, ERROR_NOT_FOUND, "no %s driver is installed; use --device cpu", row->maker);
        return NULL;
    }
    void *library = system_open_library(row->module, RTLD_NOW | RTLD_LOCAL);
    const gpu_module *module = library ? dlsym(library, GPU_MODULE_SYMBOL) : NULL;
    if (!module) {
        fail(err,
             "cannot load the %s module (%s); build ingot on this machine with %s on the PATH, or use "
             "--device cpu",
             row->toolkit, dlerror(), row->compiler);
        return NULL;
    }
    static const gpu_module expected = {.stamp = GPU_MODULE_STAMP};
    if (memcmp(&module->stamp, &expected.stamp, sizeof expected.stamp) != 0) {
        fail(err, "%s comes from another build of ingot; install both from the same one", row->module);
        return NULL;
    }
    return module;
}

static bool open_kind(gpu_device *out, const gpu_kind *row, device wanted, error *err) {
    *out = (gpu_device){.kind = row->kind, .module = load_module(row, err)};
    if (!out->module || !out->module->inspect(&out->card, err))
        return false;
    return wanted != DEVICE_AUTO || !out->card.passed_over ||
           fail_as(err, ERROR_NOT_FOUND, "the %s is not used unasked, since %s", out->card.name,
                   out->card.passed_over);
}

/* Desktops have Vulkan's loader whatever their hardware, so a build without its module is no fault there. */
static bool is_fault(const gpu_device *tried, const error *why) {
    return why->kind != ERROR_NOT_FOUND && (tried->module || tried->kind != DEVICE_VULKAN);
}

/* Of several failures, it reports the first that is a fault, or else the first. */
bool gpu_open(gpu_device *out, device wanted, error *err) {
    *out = (gpu_device){.kind = DEVICE_CPU};
    error first, why;
    fail_as(&first, ERROR_NOT_FOUND, "no GPU was asked for");
    for (const gpu_kind *row = gpu_kinds; row < gpu_kinds + COUNT_OF(gpu_kinds); row++) {
        gpu_device tried;
        if (wanted != DEVICE_AUTO && wanted != row->kind)
            continue;
        if (open_kind(&tried, row, wanted, &why)) {
            *out = tried;
            return true;
        }
        if (out->kind == DEVICE_CPU || (is_fault(&tried, &why) && !is_fault(out, &first))) {
            *out = tried;
            first = why;
        }
    }
    return fail_as(err, first.kind, "%s", first.message);
}

size_t gpu_room(const gpu_device *gpu, const backend_options *options) {
    uint64_t room = gpu->card.free_bytes, cap = options->gpu_memory;
    if (cap)
        room = MIN(room, cap - MIN(cap, gpu->card.held_bytes));
    return options->gpu_share ? MIN(room, options->gpu_share) : room;
}

bool gpu_measure(const gpu_device *gpu, const program *prog, const backend_options *options,
                 const bool *offloaded, gpu_needs *needs, error *err) {
    return gpu->module->measure(prog, options, offloaded, needs, err);
}

backend *gpu_start(const gpu_device *gpu, const program *prog, const backend_options *options,
                   const gpu_plan *plan, error *err) {
    host_weights *host =
        plan->offloaded ? cpu_host_weights_create(prog, plan->offloaded, options, err) : NULL;
    backend *started = host || !plan->offloaded ? gpu->module->create(prog, options, plan, host, err) : NULL;
    if (started)
        started->device = gpu->kind;
    return started;
}

bool gpu_plan_whole(const gpu_device *gpu, const program *prog, const backend_options *options,
                    gpu_plan *plan, error *err) {
    gpu_needs needs;
    size_t room = gpu_room(gpu, options);
    char sizes[2][16];
    if (!gpu_measure(gpu, prog, options, NULL, &needs, err))
        return false;
    *plan = (gpu_plan){.spare_bytes = room - MIN(room, needs.bytes)};
    return needs.bytes <= room || fail_as(err, ERROR_MEMORY, "it needs %s on the GPU, but %s is free",
                                          format_size(needs.bytes, sizes[0]), format_size(room, sizes[1]));
}
