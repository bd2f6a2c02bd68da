/* The steps whose matrices are in host memory. */
#include "backend/cuda/module/offload.h"
#include "backend/cuda/module/pass.h"

_Static_assert(sizeof(posted_route) == sizeof(host_route) && sizeof(atomic_int) == sizeof(int),
               "the kernels write the handoff");

static void post(pass *p, const step *s, routing routed, bool with_inputs) {
    cuda_backend *self = p->self;
    const handoff_memory *shared = &self->offload->shared;
    if (s->offloaded->mode == OFFLOAD_ON_CPU && !self->recording)
        handoff_submit(self->offload->handoff, job_of(s->offloaded));
    launch_post(&self->device,
                &(posting){p->rows, s->source->in_width, s->offloaded->op + 1, self->operands[s->source->in],
                           routed, with_inputs ? shared->inputs : NULL, (posted_route *)shared->routes,
                           (int *)shared->posted});
}

static void collect(const pass *p, const step *s, bool adds) {
    const handoff_memory *shared = &p->self->offload->shared;
    const op *o = s->source;
    int width = o->kind == OP_MATMUL ? s->projections[PROJECT_IN].outputs : o->out_width;
    launch_collect(&p->self->device, (const int *)shared->answered, s->offloaded->op + 1, shared->results,
                   p->rows, width, o->out_width, p->values[o->out], adds);
}

static void project_piece(pass *p, const step *s, int which, product_input input, void *out) {
    projection weights = s->projections[which];
    pieces_take(p->self, s->offloaded, &weights.work, NULL);
    project(p, &weights, input, out);
    pieces_release(p->self);
}

static void run_dense(pass *p, const step *s) {
    cuda_backend *self = p->self;
    const op *o = s->source;
    product_input input = take_input(p, o);
    if (s->offloaded->mode == OFFLOAD_ON_CPU) {
        if (input.before.in)
            launch_norm(&self->device, &input.before, p->rows);
        post(p, s, (routing){0}, true);
        collect(p, s, o->add);
    } else if (o->kind == OP_MATMUL) {
        project_piece(p, s, PROJECT_IN, input, p->values[o->out]);
    } else {
        project_piece(p, s, PROJECT_IN, input, self->hidden);
        project_piece(p, s, PROJECT_OUT, (product_input){.operand = self->hidden}, p->values[o->out]);
    }
}

/* Runs the experts whose places are the `count` from `first` on. */
static void run_selected(const pass *p, grouped_experts work, const int32_t *places, int first, int count) {
    const gpu *on = &p->self->device;
    row_group *selected = p->self->offload->selected;
    launch_select_groups(on, &work.in.routed, places, first, count, selected);
    work.in.routed.groups = work.out.routed.groups = selected;
    multiply_experts(on, &work);
}

/* The cached experts, and then each piece of those that cross the bus. False if there are none. */
static bool run_gpu_share(pass *p, const step *s, const int32_t *places, bool cpu_has_share) {
    cuda_backend *self = p->self;
    const offloaded_step *layer = s->offloaded;
    int slots = self->offload->slots;
    if (!slots && !layer->pieces)
        return false;
    grouped_experts work = group_experts(p, s);
    if (slots)
        run_selected(p, work, places, 0, slots);
    for (int piece = 0; piece < layer->pieces; piece++) {
        pieces_take(self, layer, &work.in, &work.out);
        run_selected(p, work, places, slots + piece * layer->piece_experts, layer->piece_experts);
        pieces_release(self);
    }
    if (cpu_has_share)
        launch_drop_routes(&self->device, &work.in.routed, places);
    combine_experts(p, s, &work);
    return true;
}

static void run_misses_on_cpu(pass *p, const step *s) {
    mixture work;
    bool by_row = plan_mixture(p, s, &work) && (p->self->offload->slots || work.has_shared), ran = by_row;
    score_experts(p, s, by_row && work.gates_shared);
    post(p, s, by_row ? work.routed : routing_of(p, s), true);
    if (by_row) {
        work.slots = s->offloaded->device_slots;
        launch_mixture(&p->self->device, &work);
        p->next += work.has_shared;
    } else {
        ran = run_gpu_share(p, s, s->offloaded->device_slots, true);
    }
    collect(p, s, ran || s->source->add);
}

static void run_divided(pass *p, const step *s) {
    cuda_backend *self = p->self;
    offload *off = self->offload;
    offloaded_step *layer = s->offloaded;
    bool uses_cpu = off->uses_cpu && p->rows <= off->host->max_rows;
    post(p, s, routing_of(p, s), uses_cpu);
    await_cpu(self);
    if (!device_finish(self, NULL)) {
        p->rows = 0;
        return;
    }
    handoff_job job = job_of(layer);
    layer->streamed_count =
        offload_divide_experts(off->shared.routes, p->rows * job.used, layer->cache.slots,
                               layer->cache.experts, uses_cpu ? &off->host->rates : NULL, layer->streamed);
    place_streamed(off, layer);
    pieces_send(self);
    bool ran = run_gpu_share(p, s, layer->places, uses_cpu);
    handoff_serve(off->handoff, &job, uses_cpu ? layer->places : NULL);
    if (uses_cpu)
        collect(p, s, ran || s->source->add);
}

void run_offloaded(pass *p, const step *s) {
    offload_mode mode = s->offloaded->mode;
    if (s->source->kind != OP_EXPERTS) {
        run_dense(p, s);
    } else if (mode == OFFLOAD_ON_CPU) {
        run_misses_on_cpu(p, s);
    } else {
        score_experts(p, s, false);
        if (mode == OFFLOAD_ROUTED)
            run_divided(p, s);
        else
            run_gpu_share(p, s, s->offloaded->places, false);
    }
}
