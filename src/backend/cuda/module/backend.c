/* The module's entry points, and the backend's life. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/module/arrays.h"
#include "backend/cuda/module/state.h"

enum {
    DEFAULT_ROWS = 2048,
    STREAMED_EXPERT_ROWS = 4096, /* each step of a prompt pays for all of them to cross the bus */
    LEAST_SHARED_KB = 99,        /* that a block can have, on any card that we support */
    KERNEL_VERSION = 4,          /* part of the numerical profile */
};

/* For cuBLAS, graphs, kernels that load on first use and the staging of weights. */
#define RESERVED_BYTES ((size_t)512 << 20)

/* The most that the driver takes for a process: a fixed part, and a stack for each thread that can run. */
#define DRIVER_BYTES ((size_t)288 << 20)
#define THREAD_STACK_BYTES 1024

static atomic_size_t held_by_backends;

bool device_finish(cuda_backend *self, error *err) {
    note(self, cudaGetLastError());
    if (note(self, cudaStreamSynchronize(self->device.stream)))
        return true;
    if (self->status == cudaErrorMemoryAllocation)
        return fail_as(err, ERROR_MEMORY, "the GPU is out of memory; lower --pool-tokens or --gpu-layers");
    return fail(err, "the GPU failed: %s; start ingot again", cudaGetErrorString(self->status));
}

static bool move(backend *base, void *to, const void *from, size_t bytes, error *err) {
    device_copy((cuda_backend *)base, to, from, bytes);
    return device_finish((cuda_backend *)base, err);
}

/* Does not wait, since a batch may be running. */
static bool move_on_device(backend *base, void *to, const void *from, size_t bytes, error *err) {
    cuda_backend *self = (cuda_backend *)base;
    device_copy(self, to, from, bytes);
    return self->status == cudaSuccess || device_finish(self, err);
}

static uint8_t *page_at(backend *base, int page) {
    return ((cuda_backend *)base)->pages + (size_t)page * base->page_bytes;
}

static bool copy_page(backend *base, int to, int from, error *err) {
    return move_on_device(base, page_at(base, to), page_at(base, from), base->page_bytes, err);
}

static bool read_page(backend *base, int page, int filled, void *bytes, error *err) {
    const cuda_backend *self = (cuda_backend *)base;
    if (!move(base, bytes, page_at(base, page), base->page_bytes, err))
        return false;
    cache_clear_page(&self->layout, self->prog, bytes, filled);
    return true;
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    return move(base, page_at(base, page), bytes, base->page_bytes, err);
}

static uint8_t *state_at(backend *base, int state) {
    return ((cuda_backend *)base)->states + (size_t)state * base->state_bytes;
}

static bool copy_state(backend *base, int to, int from, error *err) {
    return move_on_device(base, state_at(base, to), state_at(base, from), base->state_bytes, err);
}

static bool read_state(backend *base, int state, int position, void *bytes, error *err) {
    const cuda_backend *self = (cuda_backend *)base;
    if (!move(base, bytes, state_at(base, state), base->state_bytes, err))
        return false;
    cache_clear_state(&self->layout, self->prog, bytes, position);
    return true;
}

static bool write_state(backend *base, int state, const void *bytes, error *err) {
    return move(base, state_at(base, state), bytes, base->state_bytes, err);
}

static void destroy(backend *base) {
    cuda_backend *self = (cuda_backend *)base;
    unload_queue(self);
    offload_destroy(self->offload);
    pool_destroy(self->ngrams.readers);
    held_by_backends -= self->base.device_bytes ? self->held_bytes : 0;
    if (self->blas)
        cublasDestroy(self->blas);
    for (int i = 0; i < self->on_device.count; i++)
        cudaFree(self->on_device.items[i]);
    for (int i = 0; i < self->on_host.count; i++)
        cudaFreeHost(self->on_host.items[i]);
    if (self->device.stream)
        cudaStreamDestroy(self->device.stream);
    free(self->steps);
    free(self);
}

static const backend_calls calls = {
    .run = cuda_run,
    .copy_page = copy_page,
    .read_page = read_page,
    .write_page = write_page,
    .copy_state = copy_state,
    .read_state = read_state,
    .write_state = write_state,
    .submit = cuda_submit,
    .collect = cuda_collect,
    .overlaps = true,
    .measure_ceilings = cuda_measure_ceilings,
    .destroy = destroy,
};

static int attribute(enum cudaDeviceAttr which) {
    int value = 0;
    cudaDeviceGetAttribute(&value, which, 0);
    return value;
}

/* INGOT_CUDA_SHARED_KB=99 makes any card run the kernels as a consumer card does, for testing. */
static void limit_shared_memory(gpu *on) {
    const char *text = getenv("INGOT_CUDA_SHARED_KB");
    long kilobytes = text ? strtol(text, NULL, 10) : 0;
    if (kilobytes < LEAST_SHARED_KB || kilobytes >= on->block_shared >> 10)
        return;
    on->processor_shared -= on->block_shared - (int)(kilobytes << 10);
    on->block_shared = (int)(kilobytes << 10);
    on->has_warpgroups = false;
}

static bool inspect(gpu_report *report, error *err) {
    struct cudaDeviceProp properties;
    cudaError_t status = cudaGetDeviceProperties(&properties, 0);
    if (status == cudaSuccess)
        status = cudaMemGetInfo(&report->free_bytes, &report->total_bytes);
    if (status != cudaSuccess)
        return fail_as(err, status == cudaErrorNoDevice ? ERROR_NOT_FOUND : ERROR_FAILED,
                       "no GPU can be used: %s; use --device cpu", cudaGetErrorString(status));
    snprintf(report->name, sizeof report->name, "%.63s", properties.name);
    report->capability = properties.major * 10 + properties.minor;
    size_t threads = (size_t)properties.multiProcessorCount * properties.maxThreadsPerMultiProcessor;
    report->held_bytes = MIN(report->total_bytes - report->free_bytes,
                             DRIVER_BYTES + threads * THREAD_STACK_BYTES + held_by_backends);
    if (kernels_architecture())
        return true;
    cudaGetLastError();
    return fail(err, "this build has no code for the %s (sm_%d); %s", report->name, report->capability,
                report->capability < 80 ? "it takes sm_80 or newer, so use --device cpu"
                                        : "add it to CMAKE_CUDA_ARCHITECTURES and build again");
}

static int usual_rows(const program *prog, const bool *offloaded) {
    for (int i = 0; offloaded && i < prog->op_count; i++)
        if (offloaded[i] && prog->ops[i].kind == OP_EXPERTS)
            return STREAMED_EXPERT_ROWS;
    return DEFAULT_ROWS;
}

static backend limits_for(const program *prog, const backend_options *options, const bool *offloaded) {
    backend base = gpu_limits(prog, options, usual_rows(prog, offloaded));
    base.calls = &calls;
    base.same_bits = options->exact;
    base.takes_requests = base.takes_ranges = true;
    return base;
}

static void count_bytes(cuda_backend *self, const backend_options *options, gpu_needs *needs) {
    backend *base = &self->base;
    *needs = (gpu_needs){0};
    self->counting = true;
    load_steps(self);
    load_work_buffers(self);
    if (self->offload)
        offload_count(self, needs);
    self->counting = false;
    gpu_count_cache(base, options, needs);
    needs->bytes = base->weight_bytes + self->work_bytes + needs->cache_bytes + RESERVED_BYTES;
}

/* A backend that has counted what it needs, and holds nothing on the device. */
static cuda_backend *count_needs(const program *prog, const backend_options *options, const bool *offloaded,
                                 gpu_needs *needs, error *err) {
    if (!gpu_check_options(prog, options, err))
        return NULL;
    gpu on = {
        .processors = attribute(cudaDevAttrMultiProcessorCount),
        .block_shared = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .processor_shared = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .overlaps = kernels_architecture() >= 90,
        .has_warpgroups = kernels_have_warpgroups(),
    };
    limit_shared_memory(&on);
    if (!check_program(prog, err))
        return NULL;
    cuda_backend *self = calloc(1, sizeof *self);
    step *steps = calloc((size_t)prog->op_count, sizeof *steps);
    if (!self || !steps) {
        free(self);
        free(steps);
        fail_memory(err);
        return NULL;
    }
    self->base = limits_for(prog, options, offloaded);
    self->prog = prog;
    self->steps = steps;
    self->exact = options->exact;
    self->cache = prog->bidirectional ? CACHE_F16 : options->cache;
    self->device = on;
    if (offloaded && !offload_create(self, offloaded)) {
        destroy(&self->base);
        fail_memory(err);
        return NULL;
    }
    count_bytes(self, options, needs);
    return self;
}

static bool measure(const program *prog, const backend_options *options, const bool *offloaded,
                    gpu_needs *needs, error *err) {
    cuda_backend *self = count_needs(prog, options, offloaded, needs, err);
    if (self)
        destroy(&self->base);
    return self != NULL;
}

/* Spare memory goes to f16 copies of the weights, if they take at most a third of it. */
static void load(cuda_backend *self, const backend_options *options, size_t spare) {
    backend *base = &self->base;
    self->keeps_unpacked = self->unpacked_bytes && self->unpacked_bytes <= spare / 3;
    if (self->keeps_unpacked)
        spare -= self->unpacked_bytes;
    self->spare_bytes = gpu_grow_cache(base, options, spare);
    note(self, cudaStreamCreateWithFlags(&self->device.stream, cudaStreamNonBlocking));
    self->weights = device_buffer(self, base->weight_bytes);
    self->pages = device_buffer(self, (size_t)base->page_count * base->page_bytes);
    self->states = device_buffer(self, (size_t)base->state_count * base->state_bytes);
    if (self->status != cudaSuccess)
        return;
    load_steps(self);
    load_work_buffers(self);
    load_queue(self);
    if (self->keeps_unpacked)
        load_unpacked(self);
}

bool start_blas(cuda_backend *self, error *err) {
    cublasStatus_t status = cublasCreate(&self->blas);
    if (status == CUBLAS_STATUS_SUCCESS)
        status = cublasSetStream(self->blas, self->device.stream);
    if (status == CUBLAS_STATUS_SUCCESS)
        status = cublasSetMathMode(self->blas, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
    return status == CUBLAS_STATUS_SUCCESS ||
           fail(err, "cuBLAS did not start: %s; --exact runs without it", cublasGetStatusString(status));
}

/* wgmma is faster than unpacking a matrix for cuBLAS at each use. */
static bool wants_blas(const cuda_backend *self) {
    return !self->exact && (self->keeps_unpacked || !self->device.has_warpgroups);
}

/* Under --exact, offloading changes no bit. */
static void describe(cuda_backend *self, const gpu_report *card) {
    backend *base = &self->base;
    snprintf(base->profile, sizeof base->profile, "cuda %d sm_%d %s %s%s%s", KERNEL_VERSION, card->capability,
             self->exact ? "exact" : "fast", type_name(cache_tensor_type(self->cache)),
             self->has_rings ? " rings" : "", self->offload && !self->exact ? " offload" : "");
    size_t length = (size_t)snprintf(base->description, sizeof base->description, "%s%s", card->name,
                                     self->exact ? ", exact" : "");
    if (self->offload)
        offload_describe(self, base->description + length, sizeof base->description - length);
}

static backend *create(const program *prog, const backend_options *options, const gpu_plan *plan,
                       host_weights *host, error *err) {
    gpu_report card;
    gpu_needs needs;
    cuda_backend *self =
        inspect(&card, err) ? count_needs(prog, options, plan->offloaded, &needs, err) : NULL;
    if (!self) {
        if (host)
            host->destroy(host);
        return NULL;
    }
    if (host)
        offload_adopt(self, host);
    gpu_add_states(&self->base, options, plan);
    load(self, options, plan->spare_bytes);
    if (!device_finish(self, err) || (host && !offload_load(self, plan->expert_slots, err)) ||
        (wants_blas(self) && !start_blas(self, err))) {
        destroy(&self->base);
        return NULL;
    }
    describe(self, &card);
    self->base.device_bytes = needs.bytes + plan->expert_slots * needs.slot_bytes;
    self->held_bytes += RESERVED_BYTES;
    held_by_backends += self->held_bytes;
    return &self->base;
}

__attribute__((visibility("default"))) const gpu_module ingot_gpu_module = {.stamp = GPU_MODULE_STAMP,
                                                                            .inspect = inspect,
                                                                            .measure = measure,
                                                                            .create = create,
                                                                            .open_arrays = cuda_open_arrays};
