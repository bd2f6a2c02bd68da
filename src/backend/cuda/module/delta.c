/* The steps of the gated delta rule. */
#include <stdlib.h>

#include "backend/cuda/module/pass.h"

static const float *load_transposed(cuda_backend *self, const float *values, int rows, int columns) {
    float *turned = malloc((size_t)rows * columns * sizeof *turned);
    note(self, turned ? cudaSuccess : cudaErrorMemoryAllocation);
    for (int i = 0; turned && !self->counting && i < rows * columns; i++)
        turned[i] = values[i % rows * columns + i / rows];
    const float *loaded = load_floats(self, turned, rows * columns);
    free(turned); /* a copy from pageable memory has read it by now */
    return loaded;
}

void load_delta(cuda_backend *self, step *s) {
    const delta_op *spec = &s->source->delta;
    delta_rule *rule = &s->recur.rule;
    *rule = (delta_rule){.key_heads = spec->key_heads,
                         .value_heads = spec->value_heads,
                         .head_size = spec->head_size,
                         .taps = spec->taps,
                         .grouped = spec->grouped,
                         .sigmoid_gate = spec->sigmoid_gate};
    rule->filter = load_transposed(self, spec->filter, delta_heads(rule) * spec->head_size, spec->taps);
    rule->decay = load_floats(self, spec->decay, spec->value_heads);
    rule->decay_bias = load_floats(self, spec->decay_bias, spec->value_heads);
    rule->out_norm = load_norm(self, &spec->out_norm, spec->head_size);
    s->recur.in_stride = s->source->in_width;
    s->recur.states = address_of(self, cache_layout_add(&self->layout, s->source));
}

/* The last recurrent layer is followed by the next batch's first. */
void link_recurrences(cuda_backend *self) {
    const recurrence *next = NULL;
    for (int i = 2 * self->prog->op_count - 1; i >= 0; i--) {
        step *s = &self->steps[i % self->prog->op_count];
        if (s->source->kind != OP_DELTA)
            continue;
        if (next && delta_state_bytes(&next->rule) == delta_state_bytes(&s->recur.rule)) {
            s->recur.next_states = next->states;
            s->recur.next_filter = next->rule.filter;
        }
        next = &s->recur;
    }
}

void load_delta_buffers(cuda_backend *self) {
    int prepared = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++)
        if (s->source->kind == OP_DELTA)
            prepared = MAX(prepared, delta_heads(&s->recur.rule) * PREPARED_SIZE);
    self->prepared = values_buffer(self, self->base.max_rows, (size_t)prepared);
}

void run_delta(const pass *p, const step *s) {
    cuda_backend *self = p->self;
    recurrence work = s->recur;
    work.state_stride = self->base.state_bytes;
    work.in = p->values[s->source->in];
    work.prepared = self->prepared;
    work.operand = self->operands[s->source->out];
    work.rows = p->tables.rows;
    work.first_rows = p->tables.first_rows;
    work.row_count = p->rows;
    work.segment_count = p->shape.segments;
    launch_delta(&self->device, &work);
}
