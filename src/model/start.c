/* Loads a model onto the devices that its placement names. */
#include "backend/chain.h"
#include "backend/watched.h"
#include "base/report.h"
#include "model/placement.h"

static backend *start_on_cpu(const placement *p, error *err) {
    program_options kind = p->kind;
    kind.first = p->model->first;
    kind.end = kind.first + placement_cpu_layers(p);
    kind.context = p->options.context;
    const program *prog = model_build(p->model, &kind, err);
    return prog ? backend_create_on_host(prog, &p->options, err) : NULL;
}

static backend *start_with_gpu(const placement *p, error *err) {
    backend *gpu = gpu_start(&p->gpu, p->prog, &p->options, &p->plan, err);
    if (!gpu || !placement_cpu_layers(p))
        return gpu;
    backend *cpu = start_on_cpu(p, err);
    if (cpu)
        return chain_create(cpu, gpu, err);
    backend_destroy(gpu);
    return NULL;
}

static void log_placement(const placement *p, const backend_options *asked) {
    int context = p->options.context, own = p->model->shape.context;
    char text[PLACEMENT_TEXT_SIZE];
    if (context > own)
        log_line(LOG_WARN, "the context of %d is longer than the %d that the model was made for", context,
                 own);
    if (!asked->context && context < own)
        log_line(LOG_NOTE, "the context is %d tokens, to fit the GPU; --context sets another", context);
    if (p->gpu_layers)
        log_line(p->host.bytes || placement_cpu_layers(p) ? LOG_NOTE : LOG_DETAIL, "%s",
                 placement_describe(p, text));
    else if (device_allows_gpu(asked))
        log_line(p->no_gpu.kind == ERROR_NOT_FOUND ? LOG_DETAIL : LOG_WARN, "running on the CPU: %s",
                 p->no_gpu.message);
}

/* Only starting shows whether a Vulkan driver can compile the shaders. */
static bool falls_back(const gpu_device *gpu, const backend_options *asked, const error *why) {
    return asked->device == DEVICE_AUTO && gpu->kind == DEVICE_VULKAN && why->kind == ERROR_FAILED;
}

/* The CPU gets a plan of its own, since the context may have shrunk to fit the GPU. */
static backend *start_with_gpu_or_without(const placement *p, const backend_options *asked, error *err) {
    error why;
    backend *started = start_with_gpu(p, &why);
    if (started)
        return started;
    if (!falls_back(&p->gpu, asked, &why)) {
        fail_as(err, why.kind, "%s", why.message);
        return NULL;
    }
    log_line(LOG_WARN, "running on the CPU: %s", why.message);
    backend_options without = *asked;
    without.device = DEVICE_CPU;
    placement on_cpu;
    return placement_plan(&on_cpu, p->model, &without, p->kind, err) ? start_on_cpu(&on_cpu, err) : NULL;
}

static backend *start(model *m, const backend_options *options, program_options kind, error *err) {
    placement p;
    if (!placement_plan(&p, m, options, kind, err))
        return NULL;
    log_placement(&p, options);
    backend *started = p.gpu_layers ? start_with_gpu_or_without(&p, options, err) : start_on_cpu(&p, err);
    return backend_watch_file(started, m->file, err);
}

backend *model_start(model *m, const backend_options *options, error *err) {
    return start(m, options, (program_options){0}, err);
}

backend *model_start_headless(model *m, const backend_options *options, error *err) {
    return start(m, options, (program_options){.headless = true}, err);
}

backend *model_start_keeping_hidden(model *m, const backend_options *options, error *err) {
    return start(m, options, (program_options){.keeps_hidden = true}, err);
}

backend *model_start_mtp(model *m, const backend_options *options, error *err) {
    backend_options settled = *options;
    settled.context = options->context ? options->context : m->shape.context;
    const program *prog = model_mtp(m, settled.context, err);
    if (!prog)
        return NULL;
    gpu_device gpu;
    gpu_plan plan;
    error why;
    bool has_gpu = device_allows_gpu(options) && gpu_open(&gpu, options->device, NULL);
    bool on_gpu = has_gpu && gpu_plan_whole(&gpu, prog, &settled, &plan, &why);
    backend *started = on_gpu ? gpu_start(&gpu, prog, &settled, &plan, &why) : NULL;
    if (on_gpu && !started && !falls_back(&gpu, options, &why)) {
        fail_as(err, why.kind, "%s", why.message);
        return NULL;
    }
    if (has_gpu && !started)
        log_line(LOG_NOTE, "the MTP head runs on the CPU: %s", why.message);
    return backend_watch_file(started ? started : backend_create_on_host(prog, &settled, err), m->file, err);
}
