/* The module's entry points, and the backend's life. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/module/state.h"

enum {
    DEFAULT_ROWS = 2048,
    DEFAULT_EXACT_ROWS = 512,
    DEFAULT_OUTPUTS = 256,
    DEFAULT_STATES = 4,
    LEAST_STATES = 2,
    MOST_CONTEXTS = 256,  /* in a cache whose size was left to us */
    LEAST_SHARED_KB = 99, /* that a block can have, on any card that we support */
    KERNEL_VERSION = 3,   /* part of the numerical profile */
};

/* For cuBLAS, graphs, kernels that load on first use and the staging of weights. */
#define RESERVED_BYTES ((size_t)512 << 20)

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

static uint8_t *page_at(backend *base, int page) {
    return ((cuda_backend *)base)->pages + (size_t)page * base->page_bytes;
}

static bool copy_page(backend *base, int to, int from, error *err) {
    return move(base, page_at(base, to), page_at(base, from), base->page_bytes, err);
}

static bool read_page(backend *base, int page, void *bytes, error *err) {
    return move(base, bytes, page_at(base, page), base->page_bytes, err);
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    return move(base, page_at(base, page), bytes, base->page_bytes, err);
}

static uint8_t *state_at(backend *base, int state) {
    return ((cuda_backend *)base)->states + (size_t)state * base->state_bytes;
}

static bool copy_state(backend *base, int to, int from, error *err) {
    return move(base, state_at(base, to), state_at(base, from), base->state_bytes, err);
}

static bool read_state(backend *base, int state, void *bytes, error *err) {
    return move(base, bytes, state_at(base, state), base->state_bytes, err);
}

static bool write_state(backend *base, int state, const void *bytes, error *err) {
    return move(base, state_at(base, state), bytes, base->state_bytes, err);
}

static void destroy(backend *base) {
    cuda_backend *self = (cuda_backend *)base;
    forget_graphs(self);
    backend_destroy(self->cpu_experts);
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
    if (kernels_architecture())
        return true;
    cudaGetLastError();
    return fail(err, "this build has no code for the %s (sm_%d); %s", report->name, report->capability,
                report->capability < 80 ? "it takes sm_80 or newer, so use --device cpu"
                                        : "add it to CMAKE_CUDA_ARCHITECTURES and build again");
}

/* An encoder takes a sequence whole. */
static backend limits_for(const program *prog, const backend_options *options) {
    int usual_rows = options->exact ? DEFAULT_EXACT_ROWS : DEFAULT_ROWS;
    int rows = options->max_rows ? options->max_rows : usual_rows;
    int outputs = options->max_outputs ? options->max_outputs : DEFAULT_OUTPUTS;
    int64_t tokens = options->cache_tokens ? options->cache_tokens : options->context;
    int context = (int)MIN(options->context, ROUND_UP(tokens, PAGE_TOKENS));
    rows = MIN(prog->bidirectional ? MAX(rows, context) : rows, MOST_ROWS);
    return (backend){
        .calls = &calls,
        .context = context,
        .short_context = program_short_context(prog),
        .max_rows = rows,
        .max_outputs = MIN(outputs, rows),
        .page_count = (int)CEIL_DIV(tokens, PAGE_TOKENS),
        .same_bits = options->exact,
    };
}

static int wanted_states(const backend_options *options) {
    return options->states ? options->states : DEFAULT_STATES;
}

/* A backend that has counted what it needs, and holds nothing on the device. */
static cuda_backend *count_needs(const program *prog, const backend_options *options, error *err) {
    if (options->cache == CACHE_F32 && !prog->bidirectional) {
        fail(err, "a GPU keeps keys and values as f16, q8_0 or q4_0; use --device cpu for f32");
        return NULL;
    }
    if (prog->bidirectional && options->context > MOST_ROWS) {
        fail(err, "a GPU encodes up to %d positions at once, not %d; lower --context or --image-max-tokens",
             MOST_ROWS, options->context);
        return NULL;
    }
    gpu on = {
        .processors = attribute(cudaDevAttrMultiProcessorCount),
        .block_shared = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .processor_shared = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .overlaps = kernels_architecture() >= 90,
    };
    limit_shared_memory(&on);
    if (!check_program(prog, &on, err))
        return NULL;
    cuda_backend *self = calloc(1, sizeof *self);
    step *steps = calloc((size_t)prog->op_count, sizeof *steps);
    if (!self || !steps) {
        free(self);
        free(steps);
        fail_memory(err);
        return NULL;
    }
    self->base = limits_for(prog, options);
    self->prog = prog;
    self->steps = steps;
    self->exact = options->exact;
    self->cpu_moe = options->cpu_moe;
    self->cache = prog->bidirectional ? CACHE_F16 : options->cache;
    self->device = on;
    self->counting = true;
    load_steps(self);
    load_work_buffers(self);
    self->counting = false;
    self->base.state_count = self->base.state_bytes ? MIN(wanted_states(options), LEAST_STATES) : 0;
    return self;
}

static size_t needed_bytes(const cuda_backend *self) {
    const backend *base = &self->base;
    return base->weight_bytes + self->work_bytes + (size_t)base->page_count * base->page_bytes +
           (size_t)base->state_count * base->state_bytes + RESERVED_BYTES;
}

static bool measure(const program *prog, const backend_options *options, size_t *bytes, error *err) {
    cuda_backend *self = count_needs(prog, options, err);
    if (!self)
        return false;
    *bytes = needed_bytes(self);
    destroy(&self->base);
    return true;
}

/* Spare memory goes to f16 copies of the weights, if they take at most a third of it. Up to a third of the
 * rest goes to states, and then half to the cache. The other half is left for other models and programs. */
static void load(cuda_backend *self, const backend_options *options, size_t spare) {
    backend *base = &self->base;
    bool keeps_unpacked = self->unpacked_bytes <= spare / 3;
    if (keeps_unpacked)
        spare -= self->unpacked_bytes;
    if (base->state_bytes) {
        size_t more =
            MIN((size_t)(wanted_states(options) - base->state_count), spare / 3 / base->state_bytes);
        base->state_count += (int)more;
        spare -= more * base->state_bytes;
    }
    size_t pages = (size_t)base->page_count;
    if (!options->cache_tokens && base->page_bytes)
        base->page_count = (int)MIN(pages + spare / 2 / base->page_bytes, pages * MOST_CONTEXTS);
    note(self, cudaStreamCreateWithFlags(&self->device.stream, cudaStreamNonBlocking));
    self->weights = device_buffer(self, base->weight_bytes);
    self->pages = device_buffer(self, (size_t)base->page_count * base->page_bytes);
    self->states = device_buffer(self, (size_t)base->state_count * base->state_bytes);
    if (self->status != cudaSuccess)
        return;
    load_steps(self);
    load_work_buffers(self);
    if (keeps_unpacked)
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

static void describe(cuda_backend *self, const gpu_report *card) {
    backend *base = &self->base;
    const backend *cpu = self->cpu_experts;
    snprintf(base->profile, sizeof base->profile, "cuda %d sm_%d %s %s%s%s", KERNEL_VERSION, card->capability,
             self->exact ? "exact" : "fast", type_name(cache_tensor_type(self->cache)),
             self->has_rings ? " rings" : "", cpu ? " cpu-moe" : "");
    if (cpu)
        snprintf(base->profile + strlen(base->profile), 64, " %.60s", cpu->profile);
    snprintf(base->description, sizeof base->description, "%s%s%s", card->name, self->exact ? ", exact" : "",
             cpu ? ", experts on the CPU" : "");
}

static backend *create(const program *prog, const backend_options *options, backend *experts, error *err) {
    gpu_report card;
    cuda_backend *self = inspect(&card, err) ? count_needs(prog, options, err) : NULL;
    if (!self) {
        backend_destroy(experts);
        return NULL;
    }
    self->cpu_experts = experts;
    describe(self, &card);
    size_t needed = needed_bytes(self);
    load(self, options, card.free_bytes - MIN(needed, card.free_bytes));
    if (device_finish(self, err) && (self->exact || start_blas(self, err)))
        return &self->base;
    destroy(&self->base);
    return NULL;
}

__attribute__((visibility("default"))) const cuda_module ingot_cuda_module = {
    .stamp = CUDA_MODULE_STAMP, .inspect = inspect, .measure = measure, .create = create};
