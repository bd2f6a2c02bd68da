/* Which device runs a model. */
#include "model/model.h"

#include <stdio.h>
#include <string.h>

#include "backend/chain.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/watched.h"
#include "base/report.h"
#include "base/spelling.h"
#include "base/util.h"

enum {
    CPU_MOE_ROWS = 512,
    LEAST_CHOSEN_CONTEXT =
        8192, /* a context that was left to us shrinks this far before layers leave the GPU */
};

/* The GPU takes the last layers, and with them the output matrix and the drawing of tokens. */
typedef struct placement {
    model *model;
    const cuda_module *cuda;
    gpu_report card;
    backend_options options;
    program_options kind; /* without the layers and the context */
    int gpu_layers;
    size_t needed; /* by those layers */
} placement;

static bool settle_context(const model *m, backend_options *options, error *err) {
    int own = m->shape.context;
    if (!options->context)
        options->context = own;
    if (options->context <= own)
        return true;
    if (!m->shape.family->uses_rope)
        return fail_as(err, ERROR_USAGE, "%s: has positions for %d tokens, so the context cannot be %d",
                       m->file->path, own, options->context);
    log_line(LOG_WARN, "the context of %d is longer than the %d that the model was made for",
             options->context, own);
    return true;
}

static const program *build(const placement *p, int first, int end, error *err) {
    program_options options = p->kind;
    options.first = first;
    options.end = end;
    options.context = p->options.context;
    return model_build(p->model, &options, err);
}

static const program *gpu_program(placement *p, error *err) {
    return build(p, p->model->end - p->gpu_layers, p->model->end, err);
}

static int layer_count(const model *m) {
    return m->end - m->first;
}

/* Takes more layers if the model cannot be cut there. */
static bool measure(placement *p, int gpu_layers, error *err) {
    while (!model_can_cut(p->model, p->model->end - gpu_layers))
        gpu_layers++;
    p->gpu_layers = gpu_layers;
    const program *prog = gpu_program(p, err);
    return prog && p->cuda->measure(prog, &p->options, &p->needed, err);
}

static bool fits(const placement *p) {
    return p->needed <= p->card.free_bytes;
}

static bool shrink_context(placement *p, error *err) {
    while (!fits(p) && p->options.context > LEAST_CHOSEN_CONTEXT) {
        p->options.context = MAX(p->options.context / 2, LEAST_CHOSEN_CONTEXT);
        if (!measure(p, p->gpu_layers, err))
            return false;
    }
    return true;
}

/* Ends with the most layers that fit, or with the fewest, which do not. */
static bool shed_layers(placement *p, error *err) {
    int low = 1, high = p->gpu_layers;
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (!measure(p, middle, err))
            return false;
        *(fits(p) ? &low : &high) = middle;
    }
    return measure(p, low, err);
}

static bool plan_gpu(placement *p, const backend_options *asked, error *err) {
    int layers = layer_count(p->model);
    p->cuda = cuda_module_load(err);
    if (!p->cuda || !p->cuda->inspect(&p->card, err) ||
        !measure(p, asked->gpu_layers ? MIN(asked->gpu_layers, layers) : layers, err))
        return false;
    if (asked->cache_is_a_guess && p->needed > p->card.free_bytes / 2) {
        p->options.cache_tokens = 0;
        if (!measure(p, p->gpu_layers, err))
            return false;
    }
    if (!asked->context && !p->options.cache_tokens && !shrink_context(p, err))
        return false;
    if (!fits(p) && !asked->gpu_layers && !shed_layers(p, err))
        return false;
    char sizes[2][16];
    return fits(p) ||
           fail_as(err, ERROR_MEMORY,
                   "%d of the %d layers, with their cache, need %s on the %s, but %s is free; lower "
                   "--gpu-layers, --context or --batch-size, or use --device cpu",
                   p->gpu_layers, layers, format_size(p->needed, sizes[0]), p->card.name,
                   format_size(p->card.free_bytes, sizes[1]));
}

static backend *start_on_cpu(const placement *p, int layers, error *err) {
    const program *prog = build(p, p->model->first, p->model->first + layers, err);
    return prog ? cpu_backend_create(prog, &p->options, err) : NULL;
}

static backend *start_without_gpu(const placement *p, error *err) {
    return start_on_cpu(p, layer_count(p->model), err);
}

/* The CPU's share of a program under --cpu-moe: each OP_EXPERTS, after its norm. One that does not add to the
 * stream replaces it. */
static backend *start_experts(placement *p, const program *whole, error *err) {
    program *prog = ARENA_NEW(&p->model->mem, program, 1);
    op *ops = ARENA_NEW(&p->model->mem, op, whole->op_count);
    if (!prog || !ops) {
        fail_memory(err);
        return NULL;
    }
    *prog = (program){.ops = ops, .width = whole->width};
    for (const op *o = whole->ops; o < whole->ops + whole->op_count; o++) {
        if (o->kind == OP_EXPERTS) {
            ops[prog->op_count++] = o[-1];
            ops[prog->op_count] = *o;
            ops[prog->op_count++].out = SLOT_RESIDUAL;
        }
    }
    backend_options options = p->options;
    options.cache_tokens = options.context = options.max_rows;
    return cpu_backend_create(prog, &options, err);
}

static backend *start_on_gpu(placement *p, error *err) {
    const program *prog = gpu_program(p, err);
    backend *experts = prog && p->options.cpu_moe ? start_experts(p, prog, err) : NULL;
    return prog && (experts || !p->options.cpu_moe) ? p->cuda->create(prog, &p->options, experts, err) : NULL;
}

static backend *start_with_gpu(placement *p, error *err) {
    int cpu_layers = layer_count(p->model) - p->gpu_layers;
    backend *gpu = start_on_gpu(p, err);
    if (gpu)
        gpu->device_bytes = p->needed;
    if (!gpu || !cpu_layers)
        return gpu;
    log_line(LOG_NOTE, "%d layers run on the GPU and %d on the CPU", p->gpu_layers, cpu_layers);
    backend *cpu = start_on_cpu(p, cpu_layers, err);
    if (cpu)
        return chain_create(cpu, gpu, err);
    backend_destroy(gpu);
    return NULL;
}

static backend *start(model *m, const backend_options *options, program_options kind, error *err) {
    placement settled = {.model = m, .options = *options, .kind = kind};
    if (!settle_context(m, &settled.options, err))
        return NULL;
    if (options->device == DEVICE_CPU || options->gpu_layers < 0)
        return start_without_gpu(&settled, err);
    placement p = settled;
    p.options.cpu_moe = options->cpu_moe && m->shape.experts;
    if (p.options.cpu_moe && !options->max_rows)
        p.options.max_rows = CPU_MOE_ROWS;
    error why;
    if (plan_gpu(&p, options, &why)) {
        if (p.options.context < settled.options.context)
            log_line(LOG_NOTE, "the context is %d tokens, to fit the GPU; --context sets another",
                     p.options.context);
        return start_with_gpu(&p, err);
    }
    /* Scripts pass --gpu-layers 99 whatever the machine, so only --device insists on there being a GPU. */
    if (options->device == DEVICE_CUDA || (options->gpu_layers && why.kind == ERROR_MEMORY)) {
        fail_as(err, why.kind == ERROR_MEMORY ? ERROR_MEMORY : ERROR_FAILED, "%s", why.message);
        return NULL;
    }
    log_line(why.kind == ERROR_NOT_FOUND ? LOG_DETAIL : LOG_WARN, "running on the CPU: %s", why.message);
    return start_without_gpu(&settled, err);
}

backend *model_start(model *m, const backend_options *options, error *err) {
    return backend_watch_file(start(m, options, (program_options){0}, err), m->file, err);
}

backend *model_start_headless(model *m, const backend_options *options, error *err) {
    return backend_watch_file(start(m, options, (program_options){.headless = true}, err), m->file, err);
}

backend *model_start_keeping_hidden(model *m, const backend_options *options, error *err) {
    return backend_watch_file(start(m, options, (program_options){.keeps_hidden = true}, err), m->file, err);
}

backend *model_start_mtp(model *m, const backend_options *options, error *err) {
    backend_options settled = *options;
    settled.context = options->context ? options->context : m->shape.context;
    settled.cpu_moe = false;
    const program *prog = model_mtp(m, settled.context, err);
    if (!prog)
        return NULL;
    error why;
    bool may_use_gpu = options->device != DEVICE_CPU && options->gpu_layers >= 0;
    const cuda_module *cuda = may_use_gpu ? cuda_module_load(&why) : NULL;
    gpu_report card;
    size_t needed;
    if (!cuda || !cuda->inspect(&card, &why) || !cuda->measure(prog, &settled, &needed, &why) ||
        needed > card.free_bytes)
        return backend_watch_file(cpu_backend_create(prog, &settled, err), m->file, err);
    backend *gpu = cuda->create(prog, &settled, NULL, err);
    if (gpu)
        gpu->device_bytes = needed;
    return backend_watch_file(gpu, m->file, err);
}
