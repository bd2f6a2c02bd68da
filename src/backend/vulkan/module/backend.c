/* The module's entry points, and the backend's life. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/vulkan/module/state.h"
#include "base/spelling.h"

enum {
    DEFAULT_ROWS = 2048,
    DEFAULT_FEW_ROWS = 512,
    KERNEL_VERSION = 2, /* part of the numerical profile */
};

/* For the driver, pipelines and commands. */
#define RESERVED_BYTES ((size_t)256 << 20)
#define CHUNK_BYTES ((size_t)1 << 30) /* of a pool; Vulkan promises buffers of this size */

/* Drivers reset a GPU whose submission runs for two seconds. A slow one takes a fraction of that for so many
 * multiplications. */
#define SUBMISSION_WORK 1e11

static bool copy_item(backend *base, const item_pool *items, int to, int from, error *err) {
    device_queue *q = &((vulkan_backend *)base)->queue;
    if (to != from)
        queue_copy(q, item_address(items, to), item_address(items, from), items->item_bytes);
    return queue_check(q, err);
}

static bool read_item(vulkan_backend *self, const item_pool *items, int index, void *bytes, error *err) {
    download(&self->queue, bytes, item_address(items, index), items->item_bytes);
    return queue_check(&self->queue, err);
}

static bool write_item(backend *base, const item_pool *items, int index, const void *bytes, error *err) {
    device_queue *q = &((vulkan_backend *)base)->queue;
    upload(q, item_address(items, index), bytes, items->item_bytes);
    return queue_check(q, err);
}

static bool copy_page(backend *base, int to, int from, error *err) {
    return copy_item(base, &((vulkan_backend *)base)->pages, to, from, err);
}

static bool read_page(backend *base, int page, int filled, void *bytes, error *err) {
    vulkan_backend *self = (vulkan_backend *)base;
    if (!read_item(self, &self->pages, page, bytes, err))
        return false;
    cache_clear_page(&self->layout, self->prog, bytes, filled);
    return true;
}

static bool write_page(backend *base, int page, const void *bytes, error *err) {
    return write_item(base, &((vulkan_backend *)base)->pages, page, bytes, err);
}

static bool copy_state(backend *base, int to, int from, error *err) {
    return copy_item(base, &((vulkan_backend *)base)->states, to, from, err);
}

static bool read_state(backend *base, int state, int position, void *bytes, error *err) {
    vulkan_backend *self = (vulkan_backend *)base;
    if (!read_item(self, &self->states, state, bytes, err))
        return false;
    cache_clear_state(&self->layout, self->prog, bytes, position);
    return true;
}

static bool write_state(backend *base, int state, const void *bytes, error *err) {
    return write_item(base, &((vulkan_backend *)base)->states, state, bytes, err);
}

static void destroy(backend *base) {
    vulkan_backend *self = (vulkan_backend *)base;
    queue_destroy(&self->queue);
    offload_destroy(self->offload);
    if (self->host)
        self->host->destroy(self->host);
    arena_free(&self->mem);
    free(self);
}

static const backend_calls calls = {
    .run = vulkan_run,
    .copy_page = copy_page,
    .read_page = read_page,
    .write_page = write_page,
    .copy_state = copy_state,
    .read_state = read_state,
    .write_state = write_state,
    .destroy = destroy,
};

static bool inspect(gpu_report *report, error *err) {
    const vulkan_device *on = device_choose(err);
    if (on)
        device_report(on, report);
    return on != NULL;
}

static bool list(int index, gpu_report *report) {
    const vulkan_device *on = device_at(index);
    if (on)
        device_report(on, report);
    return on != NULL;
}

/* Latent attention's work buffers are several times as wide as others. A dispatch may have a workgroup for
 * each route. */
static backend limits_for(const vulkan_device *on, const program *prog, const backend_options *options) {
    bool takes_few = options->exact || !device_is_discrete(on);
    int routes = 1;
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        takes_few = takes_few || is_latent(o);
        routes = MAX(routes, routes_a_row(o));
    }
    backend base = gpu_limits(prog, options, takes_few ? DEFAULT_FEW_ROWS : DEFAULT_ROWS);
    base.max_rows = MIN(base.max_rows, MOST_WORKGROUPS / routes);
    base.max_outputs = MIN(base.max_outputs, base.max_rows);
    base.calls = &calls;
    base.same_bits = options->exact;
    base.takes_requests = base.takes_ranges = true;
    return base;
}

static bool read_submission_work(double *out, error *err) {
    const char *given = getenv("INGOT_VULKAN_SUBMISSION");
    char *end = NULL;
    *out = given && *given ? strtod(given, &end) : SUBMISSION_WORK;
    return (!(end && *end) && *out >= 1) ||
           fail(err, "INGOT_VULKAN_SUBMISSION must be a number of multiplications, such as 1e10");
}

/* All but the pages and states. If it is `counting`, it holds nothing on the device. */
static vulkan_backend *load(const program *prog, const backend_options *options, const gpu_plan *plan,
                            bool counting, gpu_needs *needs, error *err) {
    vulkan_device *on = device_choose(err);
    double submission_work;
    if (!on || !read_submission_work(&submission_work, err) || !gpu_check_options(prog, options, err) ||
        !check_program(prog, options->cache, err))
        return NULL;
    vulkan_backend *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->base = limits_for(on, prog, options);
    self->prog = prog;
    self->queue = (device_queue){on, .counting = counting};
    self->exact = options->exact;
    self->submission_work = submission_work;
    self->cache = prog->bidirectional ? CACHE_F16 : options->cache;
    self->steps = backend_memory(self, (size_t)prog->op_count, sizeof *self->steps);
    *needs = (gpu_needs){0};
    queue_start(&self->queue);
    if (self->steps)
        load_program(self, plan->offloaded);
    if (self->steps && plan->offloaded)
        offload_load(self, plan->expert_slots, needs);
    gpu_count_cache(&self->base, options, needs);
    needs->bytes = self->queue.held_bytes + needs->cache_bytes + RESERVED_BYTES;
    return self;
}

static bool measure(const program *prog, const backend_options *options, const bool *offloaded,
                    gpu_needs *needs, error *err) {
    /* What starts after a model that fell back, such as its vision tower, follows it to the CPU. */
    if (options->device == DEVICE_AUTO && pipelines_have_failed())
        return fail(err, "the GPU failed to compile a shader; update its driver, or use --device cpu");
    vulkan_backend *self = load(prog, options, &(gpu_plan){.offloaded = offloaded}, true, needs, err);
    if (!self)
        return false;
    const vulkan_device *on = self->queue.on;
    size_t largest = MAX(self->queue.largest_request, MAX(self->base.page_bytes, self->base.state_bytes));
    char sizes[2][16];
    bool ok =
        queue_check(&self->queue, err) &&
        (largest <= on->largest_buffer || fail(err,
                                               "it needs a buffer of %s, but the %s allows %s; lower "
                                               "--batch-size, or use --cpu-moe or --device cpu",
                                               format_size(largest, sizes[0]), on->properties.deviceName,
                                               format_size(on->largest_buffer, sizes[1])));
    destroy(&self->base);
    return ok;
}

static item_pool make_pool(vulkan_backend *self, int count, size_t item_bytes) {
    if (!item_bytes)
        return (item_pool){0};
    int each = (int)MAX(CHUNK_BYTES / item_bytes, 1);
    item_pool items = {backend_memory(self, (size_t)CEIL_DIV(count, each), sizeof(address)), each,
                       item_bytes};
    for (int first = 0; items.chunks && first < count; first += each)
        items.chunks[first / each] =
            device_buffer(&self->queue, (size_t)MIN(each, count - first) * item_bytes);
    return items;
}

/* Another driver compiles the shaders to other bits. Under --exact, offloading changes none. */
static void describe(vulkan_backend *self) {
    backend *base = &self->base;
    const vulkan_device *on = self->queue.on;
    const VkPhysicalDeviceProperties *about = &on->properties;
    snprintf(base->profile, sizeof base->profile, "vulkan %d %04x:%04x:%x %s %s %s%s%s", KERNEL_VERSION,
             about->vendorID, about->deviceID, about->driverVersion, on->matrices.m ? "cooperative" : "plain",
             self->exact ? "exact" : "fast", type_name(cache_tensor_type(self->cache)),
             self->rules.has_rings ? " rings" : "", self->offload && !self->exact ? " offload" : "");
    size_t length =
        (size_t)snprintf(base->description, sizeof base->description, "%.63s, Vulkan%s%s", about->deviceName,
                         on->matrices.m ? "" : " (plain)", self->exact ? ", exact" : "");
    if (self->host)
        snprintf(base->description + length, sizeof base->description - length, ", offloading to %d threads",
                 self->host->threads);
}

static bool start(vulkan_backend *self, const backend_options *options, const gpu_plan *plan, error *err) {
    backend *base = &self->base;
    gpu_add_states(base, options, plan);
    /* The memory of other devices is the host's, which a pool that nobody asked for must not fill. */
    gpu_grow_cache(base, options, plan->spare_bytes / (device_is_discrete(self->queue.on) ? 1 : 4));
    self->pages = make_pool(self, base->page_count, base->page_bytes);
    self->states = make_pool(self, base->state_count, base->state_bytes);
    if (*self->load_error.message)
        return fail_as(err, self->load_error.kind, "%s", self->load_error.message);
    /* Where the CPU may run the model instead, a shader that does not compile must be found before the first
     * request. Only tests bring a software device here unasked, and it compiles slowly. */
    bool may_fall_back = options->device == DEVICE_AUTO && !device_is_software(self->queue.on);
    return queue_finish(&self->queue, err) && (!may_fall_back || compile_program(self, err)) &&
           (!self->host || offload_start(self, err));
}

static backend *create(const program *prog, const backend_options *options, const gpu_plan *plan,
                       host_weights *host, error *err) {
    gpu_needs needs;
    vulkan_backend *self = measure(prog, options, plan->offloaded, &needs, err)
                               ? load(prog, options, plan, false, &needs, err)
                               : NULL;
    if (!self) {
        if (host)
            host->destroy(host);
        return NULL;
    }
    self->host = host;
    if (!start(self, options, plan, err)) {
        destroy(&self->base);
        return NULL;
    }
    describe(self);
    self->base.device_bytes = needs.bytes;
    return &self->base;
}

__attribute__((visibility("default"))) const gpu_module ingot_gpu_module = {
    .stamp = GPU_MODULE_STAMP, .inspect = inspect, .list = list, .measure = measure, .create = create};
