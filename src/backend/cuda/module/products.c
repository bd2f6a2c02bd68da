/* The steps that multiply by weights, and the choice of a kernel for each product. */

#include "backend/cuda/module/pass.h"

/* An operand, and the norm that has yet to make it, if that has an input. */
typedef struct product_input {
    const half_bits *operand;
    norm_job before;
} product_input;

static product_input take_input(pass *p, const op *o) {
    product_input input = {p->self->operands[o->in], p->deferred};
    if (!p->has_operand[o->in])
        launch_round(&p->self->device, p->values[o->in], p->rows, o->in_width, p->self->operands[o->in]);
    p->has_operand[o->in] = true;
    p->deferred.in = NULL;
    return input;
}

static void multiply_unpacked(cuda_backend *self, const projection *weights, const product *work) {
    if (!weights->unpacked)
        unpack_projection(self, weights, self->unpacked);
    bool activates = work->end == END_ACTIVATE;
    int inputs = operand_stride(work->parts[0].inputs);
    float scale = activates ? work->scale / HIDDEN_SCALE : work->scale, kept = work->end == END_ADD ? 1 : 0;
    cublasStatus_t status = cublasGemmEx(
        self->blas, CUBLAS_OP_T, CUBLAS_OP_N, weights->outputs, work->rows, inputs, &scale,
        weights->unpacked ? weights->unpacked : self->unpacked, CUDA_R_16F, inputs, work->operand, CUDA_R_16F,
        inputs, &kept, activates ? self->gate_and_up : work->out, activates ? CUDA_R_16F : CUDA_R_32F,
        weights->outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    if (status != CUBLAS_STATUS_SUCCESS)
        note(self, status == CUBLAS_STATUS_ALLOC_FAILED ? cudaErrorMemoryAllocation : cudaErrorLaunchFailure);
    if (activates) {
        launch_activate(&self->device, work, self->gate_and_up);
        return;
    }
    for (const packed_matrix *part = work->parts; part < work->parts + work->part_count; part++)
        if (part->bias)
            launch_add_bias(&self->device, part->bias, part->outputs, (float *)work->out + part->column,
                            work->rows, work->out_stride);
}

static void multiply_packed(const gpu *on, const product *work) {
    if (suits_single(on, work))
        launch_single(on, work, NULL);
    else if (suits_panels(on, work))
        launch_panels(on, work);
    else
        launch_bands(on, work);
}

/* Does nothing once a tap has ended the pass. */
static void project(pass *p, const projection *weights, product_input input, void *out) {
    const gpu *on = &p->self->device;
    product work = weights->work;
    work.rows = p->rows;
    work.operand = input.operand;
    work.out = out;
    if (!p->rows)
        return;
    if (input.before.in && input.before.in != out && !p->tapped && suits_single(on, &work)) {
        launch_single(on, &work, &input.before);
        return;
    }
    if (input.before.in)
        launch_norm(on, &input.before, p->rows);
    if (p->tapped && !tap_product(p->self, p->tapped, weights, &work))
        p->rows = 0;
    else if (weights->may_unpack && p->rows > (weights->unpacked ? PACKED_ROWS : PACKED_ROWS_UNKEPT))
        multiply_unpacked(p->self, weights, &work);
    else
        multiply_packed(on, &work);
}

void run_matmul(pass *p, const step *s) {
    project(p, &s->projections[PROJECT_IN], take_input(p, s->source), p->values[s->source->out]);
}

void run_ffn(pass *p, const step *s) {
    cuda_backend *self = p->self;
    const op *o = s->source;
    project(p, &s->projections[PROJECT_IN], take_input(p, o), self->hidden);
    project(p, &s->projections[PROJECT_OUT], (product_input){.operand = self->hidden},
            o->ffn.share ? self->expert_results : p->values[o->out]);
    if (!o->ffn.share || !p->rows)
        return;
    project(p, &s->projections[PROJECT_SCORES], take_input(p, o), self->scores);
    launch_combine_shared(&self->device, self->scores, self->expert_results, p->rows, o->out_width,
                          p->values[o->out], o->add);
}

static void score_experts(pass *p, const step *s, const projection *router) {
    cuda_backend *self = p->self;
    product_input input = take_input(p, s->source);
    if (s->norm.weight) {
        if (input.before.in)
            launch_norm(&self->device, &input.before, p->rows);
        input = (product_input){
            self->router_input,
            {s->norm, p->values[SLOT_RESIDUAL], self->prog->width, .operand = self->router_input}};
    }
    project(p, router, input, self->scores);
}

static routing routing_of(const pass *p, const step *s) {
    int experts = s->projections[PROJECT_SCORES].outputs;
    return (routing){p->rows,   experts,         s->source->experts.used, s->source->experts.among_used,
                     s->scales, p->self->scores, .score_stride = experts};
}

/* Whether the next step is a shared expert that can run as one more of this step's. */
static bool shared_follows(const pass *p, const step *s) {
    const op *o = s->source, *next = p->next < p->end ? p->next->source : NULL;
    return next && next->kind == OP_FFN && next->ffn.share && next->ffn.gate.weight && next->add &&
           next->in == o->in && next->out == o->out && o->in != o->out &&
           next->ffn.function == o->experts.function && !s->norm.weight;
}

static void add_kind(mixture *work, int kind, const step *s) {
    const product *in = &s->projections[PROJECT_IN].work;
    work->kinds[kind].gate = in->parts[0];
    work->kinds[kind].up = in->parts[1];
    work->kinds[kind].down = s->projections[PROJECT_OUT].work.parts[0];
    work->hidden_stride = MAX(work->hidden_stride, in->out_stride);
}

/* False if there are too many rows for that. */
static bool run_experts_by_row(pass *p, const step *s) {
    const op *o = s->source;
    projection router = s->projections[PROJECT_SCORES];
    mixture work = {
        .routed = routing_of(p, s),
        .has_shared = shared_follows(p, s),
        .function = o->experts.function,
        .operand = p->self->operands[o->in],
        .hidden = p->self->hidden,
        .out = p->values[o->out],
        .adds = o->add,
    };
    add_kind(&work, 0, s);
    if (work.has_shared) {
        add_kind(&work, 1, p->next);
        packed_matrix *share = &router.work.parts[router.work.part_count++];
        *share = p->next->projections[PROJECT_SCORES].work.parts[0];
        share->column = router.outputs;
        router.work.out_stride = ++work.routed.score_stride;
    }
    if (!suits_mixture(&p->self->device, &work))
        return false;
    score_experts(p, s, &router);
    launch_mixture(&p->self->device, &work);
    p->next += work.has_shared;
    return true;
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
static void run_experts_in_groups(pass *p, const step *s) {
    cuda_backend *self = p->self;
    const op *o = s->source;
    score_experts(p, s, &s->projections[PROJECT_SCORES]);
    if (!p->rows)
        return;
    routing routed = routing_of(p, s);
    int average = routed.rows * routed.used / routed.experts;
    routed.group_rows = average < 5 ? 8 : average < 40 ? 32 : 64;
    routed.routes = self->routes;
    routed.sources = self->sources;
    routed.groups = self->groups;
    product in = routed_product(&s->projections[PROJECT_IN], routed, self->operands[o->in], self->hidden);
    product out = routed_product(&s->projections[PROJECT_OUT], routed, self->hidden, self->expert_results);
    if (!suits_panels(&self->device, &in) || !suits_panels(&self->device, &out))
        in.routed.group_rows = out.routed.group_rows = MIN(routed.group_rows, 32);
    launch_route(&self->device, &in.routed);
    multiply_packed(&self->device, &in);
    if (p->tapped)
        tap_experts(self, p->tapped->tap, s, p->rows);
    multiply_packed(&self->device, &out);
    launch_combine(&self->device, &routed, self->expert_results, o->out_width, p->values[o->out], o->add);
}

void run_experts(pass *p, const step *s) {
    if (p->tapped || !run_experts_by_row(p, s))
        run_experts_in_groups(p, s);
}
