/* The steps that multiply by weights, and the choice of a kernel for each product. */
#include "backend/cuda/kernels/single.h"
#include "backend/cuda/module/pass.h"

product_input take_input(pass *p, const op *o) {
    product_input input = {p->self->operands[o->in], p->deferred};
    if (!p->has_operand[o->in])
        launch_round(&p->self->device, p->values[o->in], p->rows, o->in_width, p->self->operands[o->in]);
    p->has_operand[o->in] = true;
    p->deferred.in = NULL;
    return input;
}

/* Any addends are in gate_and_up already, as f16 over HIDDEN_SCALE. */
static void multiply_unpacked(cuda_backend *self, const projection *weights, const product *work) {
    if (!weights->unpacked)
        unpack_projection(self, weights, self->unpacked);
    bool activates = work->end == END_ACTIVATE;
    int inputs = operand_stride(work->parts[0].inputs);
    float scale = activates ? work->scale / HIDDEN_SCALE : work->scale;
    float kept = work->end == END_ADD || work->addends ? 1 : 0;
    cublasStatus_t status = cublasGemmEx(
        self->blas, CUBLAS_OP_T, CUBLAS_OP_N, weights->outputs, work->rows, inputs, &scale,
        weights->unpacked ? weights->unpacked : self->unpacked, CUDA_R_16F, inputs, work->operand, CUDA_R_16F,
        inputs, &kept, activates ? self->gate_and_up : work->out, activates ? CUDA_R_16F : CUDA_R_32F,
        activates ? weights->outputs : work->out_stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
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

void multiply_packed(const gpu *on, const product *work) {
    if (work->scratch)
        launch_wgmma(on, work, NULL);
    else if (suits_single(on, work))
        launch_single(on, work, NULL);
    else if (suits_panels(on, work))
        launch_panels(on, work);
    else
        launch_bands(on, work);
}

static bool prefers_blas(const pass *p) {
    return p->self->keeps_unpacked && p->rows > PACKED_ROWS_WGMMA;
}

bool takes_wgmma(const pass *p, const projection *weights) {
    return p->self->device.has_warpgroups &&
           p->rows > (p->shape.adapted ? ADAPTED_BANDED_ROWS : BANDED_ROWS) &&
           !(prefers_blas(p) && weights->unpacked);
}

bool takes_blas(const pass *p, const projection *weights) {
    return !takes_wgmma(p, weights) && weights->may_unpack &&
           p->rows > (weights->unpacked ? PACKED_ROWS : PACKED_ROWS_UNKEPT);
}

void choose_wgmma(const pass *p, product *work) {
    bool may_stage = !p->tap && !p->next[-1].projections[PROJECT_OUT].rotation.block;
    /* The other product of a dense FFN may go to cuBLAS. */
    may_stage = may_stage && (work->routed.groups || !prefers_blas(p));
    work->scratch = p->self->staged;
    work->stages_output = work->end == END_ACTIVATE && may_stage;
    work->input_is_staged = work->operand == p->self->hidden && may_stage;
}

void project(pass *p, const projection *weights, product_input input, void *out) {
    const gpu *on = &p->self->device;
    product work = weights->work;
    work.rows = p->rows;
    work.operand = input.operand;
    work.out = out;
    if (p->shape.adapted && weights->lora.ranks) {
        project_adapted(p, weights, input, out);
        return;
    }
    if (weights->rotation.block) {
        project_rotated(p, weights, input, out);
        return;
    }
    if (input.before.in && input.before.in != out && !p->tap && suits_single(on, &work)) {
        launch_single(on, &work, &input.before);
        return;
    }
    /* An adapter's kernel would read the operand without waiting. */
    if (work.end == END_ADD && !input.before.in && !p->shape.adapted && !p->tap && suits_single(on, &work)) {
        launch_single_early(on, &work);
        return;
    }
    if (takes_wgmma(p, weights))
        choose_wgmma(p, &work);
    if (input.before.in && !p->tap && work.scratch) {
        launch_wgmma(on, &work, &input.before);
        return;
    }
    if (input.before.in)
        launch_norm(on, &input.before, p->rows);
    if (p->tap)
        tap_product(p->self, p->tap, weights, &work);
    if (takes_blas(p, weights))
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
    if (!o->ffn.share)
        return;
    project(p, &s->projections[PROJECT_SCORES], take_input(p, o), self->scores);
    launch_combine_shared(&self->device, self->scores, self->expert_results, p->rows, o->out_width,
                          p->values[o->out], o->add);
}
