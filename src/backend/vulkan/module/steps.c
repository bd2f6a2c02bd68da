/* Dispatches each step's shaders. */
#include "backend/vulkan/module/state.h"

void expect_work(pass *p, double multiplications) {
    if (p->unsent_work + multiplications > p->self->submission_work) {
        queue_submit(p->queue);
        p->unsent_work = 0;
    }
    p->unsent_work += multiplications;
}

double batch_work(const pass *p) {
    double work = 0;
    for (const step *s = p->self->steps; s < p->self->steps + p->self->prog->op_count; s++) {
        const op *o = s->source;
        for (const matrix *m = s->matrices.parts; m < s->matrices.parts + s->matrices.count; m++)
            work += (double)p->work->rows * routes_a_row(o) * m->inputs * m->outputs;
        for (int row = 0; o->kind == OP_ATTENTION && row < p->work->rows; row++)
            work += attention_work(p, &o->attention, row);
    }
    return work;
}

void run_map(const pass *p, map_job job) {
    job.to_stride = job.to_stride ? job.to_stride : job.width;
    DISPATCH(p->queue, (kernel){.code = SHADER_MAP}, ((grid){CEIL_DIV(job.width, ROW_THREADS), p->rows, 1}),
             job);
}

void run_norm_job(const pass *p, norm_job job) {
    DISPATCH(p->queue, (kernel){.code = SHADER_NORM}, ((grid){p->rows, job.groups, 1}), job);
}

address take_operand(pass *p, const op *o) {
    address operand = p->self->operands[o->in];
    if (!p->has_operand[o->in])
        run_norm_job(p, (norm_job){p->values[o->in], .operand = operand, .width = o->in_width, .groups = 1});
    p->has_operand[o->in] = true;
    return operand;
}

static void run_norm(const pass *p, const step *s) {
    const op *o = s->source;
    norm_job job = s->norm;
    job.from = p->values[o->in];
    job.operand = s->read_by.of_operand ? p->self->operands[o->out] : 0;
    job.to = s->read_by.of_values || !job.operand ? p->values[o->out] : 0;
    job.adds = o->add;
    run_norm_job(p, job);
}

static void pick_slot(pass *p, slot which, int width) {
    address picked = p->self->picked[which];
    if (!picked)
        return;
    run_map(p, (map_job){p->values[which], picked, table_address(p, p->tables.outputs), .kind = MAP_COPY,
                         .width = width, .from_stride = width});
    p->values[which] = picked;
    p->has_operand[which] = false;
}

static void run_pick(pass *p) {
    const program *prog = p->self->prog;
    bool keeps_all = p->plan.shape.outputs == p->rows;
    p->rows = p->plan.shape.outputs;
    if (p->rows && !keeps_all) {
        pick_slot(p, SLOT_RESIDUAL, prog->width);
        pick_slot(p, SLOT_SIDE, prog->slot_widths[SLOT_SIDE]);
    }
}

static void run_products(pass *p, const step *s) {
    if (s->is_offloaded && !p->queue->only_compiles)
        run_offloaded(p, s);
    else if (s->source->kind == OP_EXPERTS)
        run_experts(p, s);
    else
        (s->source->kind == OP_FFN ? run_ffn : run_matmul)(p, s, &s->matrices);
}

static void run_step(pass *p, const step *s) {
    const op *o = s->source;
    address to = p->values[o->out];
    int width = o->out_width;
    switch (o->kind) {
    case OP_EMBED:
        queue_copy(p->queue, to, s->inputs.on_device, (size_t)p->rows * o->out_width * sizeof(float));
        break;
    case OP_NORM:
        run_norm(p, s);
        break;
    case OP_MATMUL:
    case OP_FFN:
    case OP_EXPERTS:
        run_products(p, s);
        break;
    case OP_ATTENTION:
        run_attention(p, s);
        break;
    case OP_DELTA:
        run_delta(p, s);
        break;
    case OP_GATE:
        run_map(p, (map_job){p->values[SLOT_SIDE] + o->gate.column * sizeof(float), to, .kind = MAP_GATE,
                             .width = width, .from_stride = p->self->prog->slot_widths[SLOT_SIDE],
                             .function = o->gate.function});
        break;
    case OP_SCALE:
        run_map(
            p,
            (map_job){
                .to = to, .kind = MAP_SCALE, .width = width, .factor = o->scale.factor, .cap = o->scale.cap});
        break;
    case OP_INJECT:
        run_map(p, (map_job){s->inputs.on_device, to, .kind = MAP_COPY, .width = width, .from_stride = width,
                             .adds = true});
        break;
    case OP_PICK:
        run_pick(p);
        break;
    }
    p->has_operand[o->out] = writes_operand(o) || (o->kind == OP_NORM && s->read_by.of_operand);
}

static void run_sampling(const pass *p) {
    const vulkan_backend *self = p->self;
    const VkPhysicalDeviceLimits *limits = &p->queue->on->properties.limits;
    uint32_t threads =
        MIN(MIN(limits->maxComputeWorkGroupSize[0], limits->maxComputeWorkGroupInvocations), 1024);
    sample_job job = {table_address(p, p->tables.sampling_params), self->values[SLOT_LOGITS],
                      self->host_sampled.on_device, self->prog->vocabulary};
    DISPATCH(p->queue, ((kernel){SHADER_SAMPLE, {(int32_t)threads}}), ((grid){p->rows, 1, 1}), job);
}

void run_steps(pass *p) {
    const vulkan_backend *self = p->self;
    const step *s = self->steps + (p->work->op_count ? p->work->first_op : 0);
    const step *end = s + (p->work->op_count ? p->work->op_count : self->prog->op_count);
    memcpy(p->values, self->values, sizeof p->values);
    for (p->rows = p->work->rows; s < end && p->rows && is_live(p->queue); s++)
        run_step(p, s);
    if (p->rows && p->plan.shape.outputs && p->plan.samples)
        run_sampling(p);
}
