/* The steps of the gated delta rule. */
#include "backend/vulkan/module/state.h"

_Static_assert(DELTA_MAX_TAPS <= CONV_RING_ROWS, "the ring holds every input that the convolution reads");

static int all_heads(const delta_op *spec) {
    return 2 * spec->key_heads + spec->value_heads;
}

int delta_size_of(const program *prog) {
    int size = 0;
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++)
        size = MAX(size, o->kind == OP_DELTA ? ROUND_UP(o->delta.head_size, GROUP_VALUES) : 0);
    return size;
}

void load_delta(vulkan_backend *self, step *s) {
    const delta_op *spec = &s->source->delta;
    delta_job *job = &s->delta;
    *job = (delta_job){.offset = (int)cache_layout_add(&self->layout, s->source).offset,
                       .key_heads = spec->key_heads,
                       .value_heads = spec->value_heads,
                       .head_size = spec->head_size,
                       .tap_count = spec->taps,
                       .from_stride = s->source->in_width,
                       .grouped = spec->grouped,
                       .sigmoid_gate = spec->sigmoid_gate,
                       .epsilon = spec->out_norm.epsilon};
    job->taps = load_floats(self, spec->filter, (size_t)all_heads(spec) * spec->head_size * spec->taps);
    job->decay = load_floats(self, spec->decay, (size_t)spec->value_heads);
    job->decay_bias = load_floats(self, spec->decay_bias, (size_t)spec->value_heads);
    job->norm = load_floats(self, spec->out_norm.weight, (size_t)spec->head_size);
}

void load_delta_buffers(vulkan_backend *self) {
    const program *prog = self->prog;
    int heads = 0;
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++)
        heads = MAX(heads, o->kind == OP_DELTA ? all_heads(&o->delta) : 0);
    size_t each = (size_t)(self->layout.format.delta_size + 4) * sizeof(float);
    self->prepared = device_buffer(&self->queue, (size_t)self->base.max_rows * heads * each);
}

void run_delta(const pass *p, const step *s) {
    const vulkan_backend *self = p->self;
    const op *o = s->source;
    delta_job job = s->delta;
    job.rows = self->rows.device;
    job.first_rows = table_address(p, p->tables.first_rows);
    job.from = p->values[o->in];
    job.operand = self->operands[o->out];
    job.prepared = self->prepared;
    int size = self->layout.format.delta_size;
    for (int stage = DELTA_CONVOLVE; stage <= DELTA_GATE; stage++) {
        grid workgroups = stage == DELTA_RECUR ? (grid){job.value_heads, p->plan.shape.segments, 1}
                                               : (grid){all_heads(&o->delta), p->rows, 1};
        DISPATCH(p->queue, ((kernel){SHADER_DELTA, {size, stage, size}}), workgroups, job);
    }
}
