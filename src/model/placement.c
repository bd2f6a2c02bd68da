/* What does not fit on the GPU leaves it in the order of least harm: first a context that nobody asked for,
 * then matrices, which can still be streamed to it, and last whole layers with their KV cache. */
#include "model/placement.h"

#include <stdio.h>

#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"

enum {
    /* A mixture loses little speed with the first experts that leave, so it keeps a context that suits an
     * agent. */
    LEAST_CONTEXT = 8192,
    LEAST_MIXTURE_CONTEXT = 32768,
    CRAMPED_ROWS = 512, /* in a batch, where the usual work buffers do not fit */
    /* A mixture offloads this many times the layers that it must, to cache their best experts instead. */
    CACHED_LAYERS = 4,
    SNAPSHOT_STATES = 6, /* that an expert cache leaves room for, within an eighth of its memory */
};

/* A search for a placement that fits. */
typedef struct planner {
    placement *p;
    const backend_options *asked;
    offload_counts least, most, counts;
    int built_context;
    bool *offloaded;
    error *err;
} planner;

static bool settle_context(const model *m, backend_options *options, error *err) {
    int own = m->shape.context;
    if (!options->context)
        options->context = own;
    return options->context <= own || m->shape.family->uses_rope ||
           fail_as(err, ERROR_USAGE, "%s: has positions for %d tokens, so the context cannot be %d",
                   m->file->path, own, options->context);
}

int placement_least_context(const model *m) {
    return MIN(m->shape.context, m->shape.experts ? LEAST_MIXTURE_CONTEXT : LEAST_CONTEXT);
}

static int layer_count(const model *m) {
    return m->end - m->first;
}

/* Takes more layers if the model cannot be cut there. */
static bool build(planner *s, int gpu_layers) {
    placement *p = s->p;
    while (!model_can_cut(p->model, p->model->end - gpu_layers))
        gpu_layers++;
    if (p->prog && gpu_layers == p->gpu_layers && p->options.context == s->built_context)
        return true;
    program_options kind = p->kind;
    kind.first = p->model->end - gpu_layers;
    kind.end = p->model->end;
    kind.context = s->built_context = p->options.context;
    p->gpu_layers = gpu_layers;
    p->prog = model_build(p->model, &kind, s->err);
    s->offloaded = p->prog ? ARENA_NEW(&p->model->mem, bool, p->prog->op_count) : NULL;
    return p->prog && (s->offloaded || fail_memory(s->err));
}

static bool measure(planner *s, int gpu_layers, offload_counts counts) {
    placement *p = s->p;
    if (!build(s, gpu_layers))
        return false;
    s->counts = counts;
    p->host = offload_select(p->prog, counts, s->offloaded);
    p->plan.offloaded = p->host.bytes ? s->offloaded : NULL;
    return gpu_measure(&p->gpu, p->prog, &p->options, p->plan.offloaded, &p->needs, s->err);
}

static bool measure_again(planner *s) {
    return measure(s, s->p->gpu_layers, s->counts);
}

/* A drafter saves the most where weights are offloaded, so there it is worth some more of them. */
static size_t reserve(const placement *p) {
    return p->host.bytes && p->options.gpu_reserve <= p->room / 4 ? p->options.gpu_reserve : 0;
}

static bool fits(const placement *p) {
    return p->needs.bytes + reserve(p) <= p->room;
}

static bool may_shrink(const planner *s, int least_context) {
    return !s->asked->context && !s->p->options.cache_tokens && s->p->options.context > least_context;
}

/* To the power of two below it. */
static bool shrink_context(planner *s) {
    s->p->options.context = 1 << (31 - __builtin_clz((unsigned)s->p->options.context - 1));
    return measure_again(s);
}

/* The KV cache takes its memory from the expert cache. */
static bool fit_mixture_context(planner *s, int longest) {
    placement *p = s->p;
    offload_counts experts_out = s->least;
    experts_out.layers[OFFLOAD_EXPERTS] = layer_count(p->model);
    p->options.context = longest;
    bool ok = measure(s, p->gpu_layers, experts_out);
    while (ok && ((may_shrink(s, LEAST_MIXTURE_CONTEXT) && p->needs.cache_bytes > p->room / 6) ||
                  (may_shrink(s, LEAST_CONTEXT) && (p->needs.cache_bytes > p->room / 3 || !fits(p)))))
        ok = shrink_context(s);
    return ok;
}

/* Each level offloads one more layer's matrices of one kind, and one kind after another. */
static bool measure_level(planner *s, int level) {
    offload_counts counts;
    for (int kind = 0; kind < OFFLOAD_KINDS; kind++) {
        int reached = MIN(level - kind * layer_count(s->p->model), s->most.layers[kind]);
        counts.layers[kind] = MAX(reached, s->least.layers[kind]);
    }
    return measure(s, s->p->gpu_layers, counts);
}

static bool measure_shed(planner *s, int cpu_layers) {
    return measure(s, layer_count(s->p->model) - cpu_layers, s->counts);
}

/* Ends at the lowest number above `low` at which the placement fits, or else at `high`. */
static bool find_least(planner *s, bool (*measure_at)(planner *, int), int low, int high) {
    while (high - low > 1) {
        int middle = (low + high) / 2;
        if (!measure_at(s, middle))
            return false;
        *(fits(s->p) ? &high : &low) = middle;
    }
    return measure_at(s, high);
}

/* The host holds cached experts too, so this stops where it would run short of memory. */
static bool offload_more_experts(planner *s) {
    placement *p = s->p;
    offload_counts counts = s->counts;
    int *layers = &counts.layers[OFFLOAD_EXPERTS], needed = *layers;
    uint64_t available =
        p->options.weight_memory ? p->options.weight_memory : system_available_memory() / 5 * 4;
    for (*layers = MIN(CACHED_LAYERS * needed, layer_count(p->model)); *layers > needed; --*layers)
        if (offload_select(p->prog, counts, s->offloaded).bytes <= available)
            break;
    return measure(s, p->gpu_layers, counts);
}

static bool offload_matrices(planner *s) {
    int levels = OFFLOAD_KINDS * layer_count(s->p->model);
    if (!measure_level(s, levels))
        return false;
    if (!fits(s->p) && !s->asked->max_rows && s->p->host.bytes)
        s->p->options.max_rows = CRAMPED_ROWS;
    return find_least(s, measure_level, 0, levels) && (!fits(s->p) || offload_more_experts(s));
}

/* The layers that stay keep all their matrices but the experts. */
static bool shed_layers(planner *s) {
    placement *p = s->p;
    int layers = layer_count(p->model);
    s->counts = (offload_counts){.layers[OFFLOAD_EXPERTS] = layers};
    if (!p->model->shape.experts)
        p->options.max_rows = s->asked->max_rows;
    if (s->asked->gpu_layers)
        return measure(s, MIN(s->asked->gpu_layers, layers), s->counts);
    return find_least(s, measure_shed, 0, layers - 1);
}

static size_t spare_bytes(const placement *p) {
    size_t taken = placement_gpu_bytes(p) + p->plan.more_states * p->needs.state_bytes +
                   (p->host.bytes ? reserve(p) : p->options.gpu_reserve);
    return p->room - MIN(taken, p->room);
}

/* Large experts leave a large remainder, which takes whole layers back. */
static bool plan_expert_cache(planner *s) {
    placement *p = s->p;
    if (p->needs.state_bytes)
        p->plan.more_states = (int)MIN(SNAPSHOT_STATES, spare_bytes(p) / 8 / p->needs.state_bytes);
    p->plan.expert_slots = (int)MIN(spare_bytes(p) / p->needs.slot_bytes, (size_t)p->model->shape.experts);
    int *layers = &s->counts.layers[OFFLOAD_EXPERTS];
    while (*layers > MAX(s->least.layers[OFFLOAD_EXPERTS], 1)) {
        --*layers;
        if (!measure_again(s))
            return false;
        if (!spare_bytes(p)) {
            ++*layers;
            break;
        }
    }
    return measure_again(s);
}

static void set_bounds(planner *s) {
    const backend_options *asked = s->asked;
    int layers = layer_count(s->p->model), left_out = layers - MIN(asked->gpu_layers, layers);
    for (int kind = 0; kind < OFFLOAD_KINDS; kind++) {
        s->least.layers[kind] = asked->gpu_layers ? left_out : 0;
        s->most.layers[kind] = asked->gpu_layers && kind != OFFLOAD_EXPERTS ? left_out : layers;
    }
    int *experts = &s->least.layers[OFFLOAD_EXPERTS];
    *experts = asked->cpu_moe ? layers : MAX(*experts, MIN(asked->cpu_moe_layers, layers));
}

static bool fail_to_fit(const placement *p, error *err) {
    char sizes[2][16];
    return fail_as(err, ERROR_MEMORY,
                   "%d of the %d layers, with their cache, need %s on the %s, but %s is free%s; lower "
                   "--gpu-layers, --context or --batch-size, or use --device cpu",
                   p->gpu_layers, layer_count(p->model), format_size(p->needs.bytes, sizes[0]),
                   p->gpu.card.name, format_size(p->room, sizes[1]),
                   p->room < p->gpu.card.free_bytes && p->options.gpu_memory ? " within --gpu-memory" : "");
}

static bool plan_gpu(placement *p, const backend_options *asked, error *err) {
    planner s = {.p = p, .asked = asked, .err = err};
    bool is_mixture = p->model->shape.experts;
    int longest = p->options.context;
    set_bounds(&s);
    if (!gpu_open(&p->gpu, asked->device, err) || !measure(&s, layer_count(p->model), s.least))
        return false;
    p->room = gpu_room(&p->gpu, asked);
    bool ok = true;
    if (asked->cache_is_a_guess && p->needs.bytes > p->room / 2) {
        p->options.cache_tokens = 0;
        ok = measure_again(&s);
    }
    while (ok && !fits(p) && may_shrink(&s, placement_least_context(p->model)))
        ok = shrink_context(&s);
    bool is_short = !fits(p);
    if (ok && is_mixture && (is_short || (p->needs.slot_bytes && asked->gpu_memory)))
        ok = fit_mixture_context(&s, longest) && measure(&s, p->gpu_layers, s.least);
    ok = ok && (fits(p) || offload_matrices(&s)) && (fits(p) || shed_layers(&s));
    if (!ok || !fits(p))
        return ok && fail_to_fit(p, err);
    /* Those who send experts to the host by a flag want the GPU's memory for something else, unless they also
     * say how much of it to take. */
    if (p->needs.slot_bytes && (is_short || asked->gpu_memory) && !plan_expert_cache(&s))
        return false;
    p->plan.spare_bytes = spare_bytes(p);
    return true;
}

bool placement_plan(placement *out, model *m, const backend_options *options, program_options kind,
                    error *err) {
    *out = (placement){.model = m, .kind = kind, .options = *options};
    if (!settle_context(m, &out->options, err))
        return false;
    placement on_gpu = *out;
    if (!device_allows_gpu(options))
        return true;
    if (plan_gpu(&on_gpu, options, &out->no_gpu)) {
        *out = on_gpu;
        return true;
    }
    /* Scripts pass --gpu-layers 99 whatever the machine, so only --device insists on there being a GPU. */
    bool is_short = out->no_gpu.kind == ERROR_MEMORY;
    return (options->device == DEVICE_AUTO && !(options->gpu_layers && is_short)) ||
           fail_as(err, is_short ? ERROR_MEMORY : ERROR_FAILED, "%s", out->no_gpu.message);
}

const char *placement_describe(const placement *p, char out[PLACEMENT_TEXT_SIZE]) {
    static const char *const kinds[OFFLOAD_KINDS] = {"experts", "FFNs", "projections"};
    char sizes[3][16];
    FILE *text = fmemopen(out, PLACEMENT_TEXT_SIZE, "w");
    if (!text)
        return "";
    if (placement_cpu_layers(p))
        fprintf(text, "%d layers run on the GPU and %d on the CPU; ", p->gpu_layers, placement_cpu_layers(p));
    fprintf(text, "the %s holds %s of the %s that it may, with %s of KV cache for a context of %d",
            p->gpu.card.name, format_size(placement_gpu_bytes(p), sizes[0]), format_size(p->room, sizes[1]),
            format_size(p->needs.cache_bytes, sizes[2]), p->options.context);
    if (p->host.bytes)
        fprintf(text, "; %s stay in host memory", format_size(p->host.bytes, sizes[0]));
    for (int kind = 0, listed = 0; kind < OFFLOAD_KINDS; kind++)
        if (p->host.found.layers[kind])
            fprintf(text, "%s the %s of %d of %d layers", listed++ ? "," : ":", kinds[kind],
                    p->host.found.layers[kind], p->gpu_layers);
    if (p->plan.expert_slots)
        fprintf(text, "; the GPU caches %d of each such layer's %d experts", p->plan.expert_slots,
                p->model->shape.experts);
    fclose(text);
    return out;
}
