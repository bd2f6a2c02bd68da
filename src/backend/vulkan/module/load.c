/* Turns a program's ops into steps, lays out a page and a state, and makes the buffers that batches work in.
 */
#include "backend/vulkan/module/state.h"

norm_job load_norm(vulkan_backend *self, const norm *n, int width) {
    int run = n->group ? n->group : width;
    size_t count = (size_t)(n->weight_spans_groups ? width : run);
    address weight = load_floats(self, n->weight, count);
    return (norm_job){.weight = weight,
                      .bias = load_floats(self, n->bias, count),
                      .width = run,
                      .groups = width / run,
                      .weight_spans_groups = n->weight_spans_groups,
                      .centered = n->centered,
                      .epsilon = n->epsilon};
}

staged staged_buffer(vulkan_backend *self, size_t bytes) {
    host_memory host = host_buffer(&self->queue, bytes);
    return (staged){host, device_buffer(&self->queue, bytes)};
}

static void load_step(vulkan_backend *self, step *s) {
    const op *o = s->source;
    switch (o->kind) {
    case OP_EMBED:
    case OP_INJECT:
        s->inputs = host_buffer(&self->queue, (size_t)self->base.max_rows * o->out_width * sizeof(float));
        break;
    case OP_NORM:
        s->norm = load_norm(self, &o->norm, o->in_width);
        break;
    case OP_MATMUL:
    case OP_FFN:
    case OP_EXPERTS:
        load_matrices(self, s);
        load_router(self, s);
        break;
    case OP_ATTENTION:
        load_attention(self, s);
        break;
    case OP_DELTA:
        load_delta(self, s);
        break;
    case OP_GATE:
    case OP_SCALE:
    case OP_PICK:
        break;
    }
}

static void load_slot_buffers(vulkan_backend *self) {
    const program *prog = self->prog;
    device_queue *q = &self->queue;
    int values[SLOT_COUNT] = {[SLOT_RESIDUAL] = prog->width}, operands[SLOT_COUNT] = {0};
    for (const op *o = prog->ops; o < prog->ops + prog->op_count; o++) {
        if (o->in == SLOT_RESIDUAL)
            values[o->in] = MAX(values[o->in], o->in_width);
        if (reads_operand(o))
            operands[o->in] = MAX(operands[o->in], o->in_width);
        int *widest = writes_operand(o) ? &operands[o->out] : &values[o->out];
        *widest = MAX(*widest, o->out_width);
    }
    size_t rows = (size_t)self->base.max_rows, outputs = prog->has_head ? (size_t)self->base.max_outputs : 0;
    for (slot i = 0; i < SLOT_COUNT; i++) {
        self->values[i] = device_buffer(q, (i == SLOT_LOGITS ? outputs : rows) * values[i] * sizeof(float));
        self->operands[i] = device_buffer(q, rows * operand_row_bytes(operands[i]));
        if (i == SLOT_RESIDUAL || i == SLOT_SIDE)
            self->picked[i] = device_buffer(q, outputs * values[i] * sizeof(float));
    }
    bool moves_all = !prog->has_embedding || !prog->has_head || prog->keeps_hidden;
    self->host_rows = host_buffer(q, (moves_all ? rows : outputs) * values[SLOT_RESIDUAL] * sizeof(float));
    self->host_logits = host_buffer(q, outputs * prog->vocabulary * sizeof(float));
    self->host_sampled = host_buffer(q, outputs * sizeof(int32_t));
    if (outputs && is_live(q)) {
        self->sampling_scratch = backend_memory(self, 2 * (size_t)prog->vocabulary, sizeof(float));
        self->token_scores = backend_memory(self, outputs, sizeof(token_scores));
    }
}

static void load_table_buffers(vulkan_backend *self) {
    self->rules.prog = self->prog;
    self->rules.capacity = tables_capacity(&self->base);
    self->tables = staged_buffer(self, self->rules.capacity);
    self->rows = staged_buffer(self, (size_t)self->base.max_rows * sizeof(device_row));
    self->page_addresses = staged_buffer(self, self->rules.capacity / sizeof(int32_t) * sizeof(address));
}

void load_program(vulkan_backend *self, const bool *offloaded) {
    backend *base = &self->base;
    const program *prog = self->prog;
    cache_format format = {.type = self->cache,
                           .padded_head_size = padded_head_size,
                           .delta_size = delta_size_of(prog),
                           .conv_ring_rows = CONV_RING_ROWS};
    self->layout = cache_layout_start(format, base->context, prog->bidirectional);
    self->spill_areas = 1;
    for (int i = 0; i < prog->op_count; i++) {
        const op *o = &prog->ops[i];
        self->steps[i] = (step){o, offloaded && offloaded[i], .read_by = readers_of(prog, o)};
        load_step(self, &self->steps[i]);
    }
    base->page_bytes = self->layout.page_bytes;
    base->state_bytes = self->layout.state_bytes;
    base->state_rewind = self->layout.state_rewind;
    load_slot_buffers(self);
    load_product_buffers(self);
    load_expert_buffers(self);
    load_attention_buffers(self);
    load_delta_buffers(self);
    load_table_buffers(self);
}
