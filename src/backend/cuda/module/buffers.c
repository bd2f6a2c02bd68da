/* Allocates the buffers that batches work in, or only counts their bytes. */
#include "backend/cuda/module/state.h"

void *device_buffer(cuda_backend *self, size_t bytes) {
    void *memory = NULL;
    size_t taken = ROUND_UP(bytes, (size_t)2 << 20); /* the driver's granule */
    if (self->counting) {
        self->work_bytes += taken;
    } else if (bytes && self->status == cudaSuccess && note(self, cudaMalloc(&memory, bytes))) {
        self->on_device.items[self->on_device.count++] = memory;
        self->held_bytes += taken;
    }
    return memory;
}

void *zeroed_buffer(cuda_backend *self, size_t bytes) {
    void *memory = device_buffer(self, bytes);
    if (memory)
        note(self, cudaMemsetAsync(memory, 0, bytes, self->device.stream));
    return memory;
}

void *host_buffer(cuda_backend *self, size_t bytes) {
    void *memory = NULL;
    if (!self->counting && bytes && self->status == cudaSuccess && note(self, cudaMallocHost(&memory, bytes)))
        self->on_host.items[self->on_host.count++] = memory;
    return memory;
}

half_bits *operand_buffer(cuda_backend *self, int width) {
    return zeroed_buffer(self, (size_t)self->base.max_rows * operand_stride(width) * sizeof(half_bits));
}

float *values_buffer(cuda_backend *self, int rows, size_t width) {
    return device_buffer(self, (size_t)rows * width * sizeof(float));
}

static void load_slot_buffers(cuda_backend *self) {
    const program *prog = self->prog;
    int values[SLOT_COUNT] = {[SLOT_RESIDUAL] = prog->width}, operands[SLOT_COUNT] = {0};
    for (const step *s = self->steps; s < self->steps + prog->op_count; s++) {
        const op *o = s->source;
        if (o->in == SLOT_RESIDUAL)
            values[o->in] = MAX(values[o->in], o->in_width);
        int runs = o->kind == OP_MATMUL ? MAX(o->matmul.groups, 1) : 1;
        if (reads_operand(o))
            operands[o->in] = MAX(operands[o->in], runs * operand_stride(o->in_width / runs));
        if (o->kind == OP_GATE && o->gate.form == GATE_MIX_READ)
            values[SLOT_GATES] = MAX(values[SLOT_GATES], s->mix.gate_count);
        if (writes_operand(o))
            operands[o->out] = MAX(operands[o->out], o->out_width);
        else
            values[o->out] = MAX(values[o->out], o->out_width);
    }
    int rows = self->base.max_rows, outputs = prog->has_head ? self->base.max_outputs : 0;
    for (slot i = 0; i < SLOT_COUNT; i++) {
        self->values[i] = values_buffer(self, i == SLOT_LOGITS ? outputs : rows, (size_t)values[i]);
        self->operands[i] = operand_buffer(self, operands[i]);
        if (i == SLOT_RESIDUAL || i == SLOT_SIDE)
            self->picked[i] = values_buffer(self, outputs, (size_t)values[i]);
    }
    bool fetches_all = !prog->has_head || prog->keeps_hidden;
    self->host_rows =
        host_buffer(self, (size_t)(fetches_all ? rows : outputs) * values[SLOT_RESIDUAL] * sizeof(float));
    self->host_logits = host_buffer(self, (size_t)outputs * prog->vocabulary * sizeof(float));
    self->host_sampled = host_buffer(self, (size_t)outputs * sizeof(int32_t));
    self->input_embeds = values_buffer(self, rows, (size_t)prog->input_embed_count * prog->width);
}

static void load_projection_buffers(cuda_backend *self) {
    size_t unpacked = 0, rows = (size_t)self->base.max_rows;
    int hidden = 0, gate_and_up = 0, scores = 0, routes = 0, routed_hidden = 0, router_input = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        for (int i = 0; i < STEP_PROJECTIONS; i++)
            unpacked = MAX(unpacked, unpacked_size(&s->projections[i]));
        const projection *first = &s->projections[PROJECT_IN];
        if (!s->projections[PROJECT_OUT].outputs)
            continue;
        hidden = MAX(hidden, first->work.out_stride);
        gate_and_up = MAX(gate_and_up, first->may_unpack ? first->outputs : 0);
        if (!s->projections[PROJECT_SCORES].outputs && (s == self->steps || s[-1].source->kind != OP_EXPERTS))
            continue;
        /* A shared expert may join the routed ones. */
        scores = MAX(scores, s->projections[PROJECT_SCORES].outputs + 1);
        routes = MAX(routes, s->source->kind == OP_EXPERTS ? s->source->experts.used + 1 : 1);
        routed_hidden = MAX(routed_hidden, first->work.out_stride);
        router_input = MAX(router_input, s->norm.weight ? self->prog->width : 0);
    }
    self->hidden = operand_buffer(self, MAX(hidden, routes * routed_hidden));
    self->router_input = operand_buffer(self, router_input);
    self->unpacked = device_buffer(self, unpacked);
    self->gate_and_up = device_buffer(self, rows * gate_and_up * sizeof(half_bits));
    self->scores = device_buffer(self, rows * scores * sizeof(float));
    self->routes = device_buffer(self, rows * routes * sizeof(expert_route));
    self->sources = device_buffer(self, rows * routes * sizeof(int32_t));
    self->groups = device_buffer(self, rows * routes * sizeof(row_group));
    self->expert_results = device_buffer(self, rows * routes * self->prog->width * sizeof(float));
}

static void load_stream_buffers(cuda_backend *self) {
    int rows = self->base.max_rows, slices = 0, groups = 0, results = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        const op *o = s->source;
        if (o->kind == OP_GATE && o->gate.form == GATE_MIX_READ)
            slices = MAX(slices, CEIL_DIV(o->out_width, MIX_SLICE));
        if (o->kind == OP_MATMUL && s->projections[PROJECT_IN].work.gathers)
            groups = MAX(groups, o->matmul.groups), results = MAX(results, o->out_width);
    }
    self->mix_partials = values_buffer(self, rows, (size_t)slices * MIX_SUMS);
    self->group_results = values_buffer(self, rows, (size_t)results);
    self->by_group.sources = device_buffer(self, (size_t)rows * groups * sizeof(int32_t));
    self->by_group.groups = device_buffer(self, (size_t)rows * groups * sizeof(row_group));
}

void load_work_buffers(cuda_backend *self) {
    load_slot_buffers(self);
    load_projection_buffers(self);
    load_staging_buffer(self);
    load_adapters(self);
    load_rotations(self);
    load_attention_buffers(self);
    load_delta_buffers(self);
    load_stream_buffers(self);
    load_sampling_buffers(self);
    self->table_capacity = tables_capacity(&self->base);
    self->tables = device_buffer(self, self->table_capacity);
    self->host_tables = host_buffer(self, self->table_capacity);
}
