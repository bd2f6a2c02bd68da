/* The steps that route rows to experts. */
#include "backend/cuda/module/pass.h"

static void load_routing(cuda_backend *self, const experts_op *e, routing *route) {
    int experts = (int)e->router->dims[1];
    *route = (routing){.experts = experts,
                       .used = e->used,
                       .affinity = e->routing.sqrt_softplus ? AFFINITY_SQRT_SOFTPLUS
                                   : e->routing.sigmoid     ? AFFINITY_SIGMOID
                                                            : AFFINITY_SOFTMAX,
                       .among_used = e->among_used,
                       .expert_groups = e->routing.groups,
                       .open_groups = e->routing.groups_used,
                       .score_stride = experts};
    route->scales = load_floats(self, e->scales, experts);
    route->selection_bias = load_floats(self, e->routing.selection_bias, experts);
    route->token_experts = upload_bytes(self, e->routing.token_experts,
                                        (size_t)self->prog->vocabulary * e->used * sizeof(int32_t));
}

void load_experts(cuda_backend *self, step *s, uint8_t *staging) {
    const experts_op *e = &s->source->experts;
    projection *in = &s->projections[PROJECT_IN], *out = &s->projections[PROJECT_OUT];
    ffn_op each = {.gate = {e->gate, e->gate_bias},
                   .up = {e->up, e->up_bias},
                   .down = {e->down, e->down_bias},
                   .function = e->function};
    load_ffn(self, s, &each, staging);
    in->may_unpack = out->may_unpack = false;
    in->work.gathers = true;
    out->work.end = END_STORE;
    s->projections[PROJECT_SCORES] = load_projection(self, &(linear){e->router, e->router_bias}, 1, staging);
    s->norm = load_norm(self, &e->router_norm, self->prog->width);
    load_routing(self, e, &s->route);
}

void score_experts(pass *p, const step *s, bool with_gate) {
    cuda_backend *self = p->self;
    projection router = s->projections[PROJECT_SCORES];
    if (with_gate) {
        packed_matrix *gate = &router.work.parts[router.work.part_count++];
        *gate = p->next->projections[PROJECT_SCORES].work.parts[0];
        gate->column = router.outputs;
        router.work.out_stride++;
    }
    product_input input = take_input(p, s->source);
    if (s->norm.weight) {
        if (input.before.in)
            launch_norm(&self->device, &input.before, p->rows);
        input = (product_input){
            self->router_input,
            {s->norm, p->values[SLOT_RESIDUAL], self->prog->width, .operand = self->router_input}};
    }
    project(p, &router, input, self->scores);
}

routing routing_of(const pass *p, const step *s) {
    routing routed = s->route;
    routed.rows = p->rows;
    routed.batch_rows = p->tables.rows;
    routed.scores = p->self->scores;
    return routed;
}

/* Whether the next step is a shared expert that can run as one more of this step's. */
static bool shared_follows(const pass *p, const step *s) {
    const op *o = s->source, *next = p->next < p->end ? p->next->source : NULL;
    return next && next->kind == OP_FFN && !p->next->offloaded && next->ffn.gate.weight && next->add &&
           next->in == o->in && next->out == o->out && o->in != o->out &&
           next->ffn.function == o->experts.function && !s->norm.weight &&
           !is_adapted_or_rotated(p->next, &p->shape);
}

static void add_kind(mixture *work, int kind, const step *s) {
    const product *in = &s->projections[PROJECT_IN].work;
    work->kinds[kind].gate = in->parts[0];
    work->kinds[kind].up = in->parts[1];
    work->kinds[kind].down = s->projections[PROJECT_OUT].work.parts[0];
    work->hidden_stride = MAX(work->hidden_stride, in->out_stride);
}

bool plan_mixture(const pass *p, const step *s, mixture *work) {
    const op *o = s->source;
    *work = (mixture){
        .routed = routing_of(p, s),
        .has_shared = shared_follows(p, s),
        .function = o->experts.function,
        .operand = p->self->operands[o->in],
        .hidden = p->self->hidden,
        .out = p->values[o->out],
        .adds = o->add,
    };
    add_kind(work, 0, s);
    if (work->has_shared)
        add_kind(work, 1, p->next);
    work->gates_shared = work->has_shared && p->next->source->ffn.share;
    work->routed.score_stride += work->gates_shared;
    return !is_adapted_or_rotated(s, &p->shape) && suits_mixture(&p->self->device, work);
}

static product routed_product(const projection *weights, routing routed, const half_bits *operand,
                              void *out) {
    product work = weights->work;
    work.routed = routed;
    work.operand = operand;
    work.out = out;
    return work;
}

/* Groups are somewhat larger than the average expert's rows, if a kernel has such a size. */
grouped_experts group_experts(const pass *p, const step *s) {
    cuda_backend *self = p->self;
    const op *o = s->source;
    routing routed = routing_of(p, s);
    int average = routed.rows * routed.used / routed.experts;
    routed.group_rows = average < 5 ? 8 : average < 40 ? 32 : 64;
    routed.routes = self->routes;
    routed.sources = self->sources;
    routed.groups = self->groups;
    const half_bits *operand =
        rotate_operand(self, &s->projections[PROJECT_IN], self->operands[o->in], p->rows);
    product in = routed_product(&s->projections[PROJECT_IN], routed, operand, self->hidden);
    product out = routed_product(&s->projections[PROJECT_OUT], routed, self->hidden, self->expert_results);
    if (self->device.has_warpgroups && average >= 5) {
        in.routed.group_rows = out.routed.group_rows = WGMMA_ROWS;
        choose_wgmma(p, &in);
        choose_wgmma(p, &out);
    } else if (!suits_panels(&self->device, &in) || !suits_panels(&self->device, &out)) {
        in.routed.group_rows = out.routed.group_rows = MIN(routed.group_rows, 32);
    }
    launch_route(&self->device, &in.routed);
    return (grouped_experts){in, out, &s->projections[PROJECT_OUT].rotation};
}

void multiply_experts(const gpu *on, const grouped_experts *work) {
    const routing *routed = &work->in.routed;
    multiply_packed(on, &work->in);
    if (work->between->block)
        launch_rotate(on, work->between, work->in.out, routed->rows * routed->used, work->in.out);
    multiply_packed(on, &work->out);
}

void combine_experts(const pass *p, const step *s, const grouped_experts *work) {
    cuda_backend *self = p->self;
    const op *o = s->source;
    if (p->tap)
        tap_experts(self, p->tap, s, p->rows);
    launch_combine(&self->device, &work->in.routed, self->expert_results, o->out_width, p->values[o->out],
                   o->add);
}

void run_experts(pass *p, const step *s) {
    const gpu *on = &p->self->device;
    mixture few;
    bool by_row = !p->tap && plan_mixture(p, s, &few);
    score_experts(p, s, by_row && few.gates_shared);
    if (by_row) {
        launch_mixture(on, &few);
        p->next += few.has_shared;
    } else {
        grouped_experts work = group_experts(p, s);
        multiply_experts(on, &work);
        combine_experts(p, s, &work);
    }
}
