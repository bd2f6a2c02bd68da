/* Allocates the buffers that batches work in, or only counts their bytes. */
#include "backend/cuda/module/state.h"

void *device_buffer(cuda_backend *self, size_t bytes) {
    void *memory = NULL;
    if (self->counting)
        self->work_bytes += ROUND_UP(bytes, (size_t)2 << 20);
    else if (bytes && self->status == cudaSuccess && note(self, cudaMalloc(&memory, bytes)))
        self->on_device.items[self->on_device.count++] = memory;
    return memory;
}

static void *zeroed_buffer(cuda_backend *self, size_t bytes) {
    void *memory = device_buffer(self, bytes);
    if (memory)
        note(self, cudaMemsetAsync(memory, 0, bytes, self->device.stream));
    return memory;
}

/* Pinned, so that copies are asynchronous and kernels can write it. */
static void *host_buffer(cuda_backend *self, size_t bytes) {
    void *memory = NULL;
    if (!self->counting && bytes && self->status == cudaSuccess && note(self, cudaMallocHost(&memory, bytes)))
        self->on_host.items[self->on_host.count++] = memory;
    return memory;
}

/* Padding is multiplied by zero, so it must start finite. */
static half_bits *operand_buffer(cuda_backend *self, int width) {
    return zeroed_buffer(self, (size_t)self->base.max_rows * operand_stride(width) * sizeof(half_bits));
}

static void load_expert_buffers(cuda_backend *self, size_t experts, size_t used) {
    size_t rows = (size_t)self->base.max_rows, routes = rows * used;
    self->scores = device_buffer(self, rows * experts * sizeof(float));
    self->routes = device_buffer(self, routes * sizeof(expert_route));
    self->sources = device_buffer(self, routes * sizeof(int32_t));
    self->groups = device_buffer(self, routes * sizeof(row_group));
    self->expert_results = device_buffer(self, routes * self->prog->width * sizeof(float));
}

static void load_projection_buffers(cuda_backend *self) {
    size_t unpacked = 0;
    int hidden = 0, gate_and_up = 0, experts = 0, used = 0;
    for (const step *s = self->steps; s < self->steps + self->prog->op_count; s++) {
        for (int i = 0; i < projection_count(s); i++)
            unpacked = MAX(unpacked, unpacked_size(&s->projections[i]));
        if (projection_count(s) < 2)
            continue;
        const projection *first = &s->projections[0];
        int routes = s->source->kind == OP_EXPERTS ? s->source->experts.used : 0;
        hidden = MAX(hidden, first->work.out_stride * MAX(routes, 1));
        gate_and_up = MAX(gate_and_up, first->may_unpack ? first->outputs : 0);
        experts = MAX(experts, s->projections[2].outputs);
        used = MAX(used, routes);
    }
    self->hidden = operand_buffer(self, hidden);
    self->unpacked = device_buffer(self, unpacked);
    self->gate_and_up = device_buffer(self, (size_t)self->base.max_rows * gate_and_up * sizeof(half_bits));
    load_expert_buffers(self, (size_t)experts, (size_t)used);
}

static void load_attention_buffers(cuda_backend *self) {
    size_t rows = (size_t)self->base.max_rows, heads = (size_t)self->heads->heads;
    size_t splits = self->exact ? rows * EXACT_SPLITS : (size_t)self->device.processors * 2;
    self->queries =
        device_buffer(self, rows * heads * padded_head_size(self->heads->head_size) * sizeof(half_bits));
    self->partials =
        device_buffer(self, splits * heads * partial_size(self->heads->head_size) * sizeof(float));
    self->arrivals = zeroed_buffer(self, rows * heads * sizeof(int32_t));
}

void load_work_buffers(cuda_backend *self) {
    const program *prog = self->prog;
    size_t rows = (size_t)self->base.max_rows, outputs = prog->has_head ? (size_t)self->base.max_outputs : 0;
    size_t row_bytes = (size_t)prog->width * sizeof(float),
           logit_bytes = outputs * prog->vocabulary * sizeof(float);
    self->stream = device_buffer(self, rows * row_bytes);
    self->picked = device_buffer(self, outputs * row_bytes);
    self->final_norm = device_buffer(self, outputs * row_bytes);
    self->qkv = device_buffer(self, rows * prog->slot_widths[SLOT_QKV] * sizeof(float));
    self->logits = device_buffer(self, logit_bytes);
    self->normed = operand_buffer(self, prog->slot_widths[SLOT_NORMED]);
    self->mixed = operand_buffer(self, prog->slot_widths[SLOT_MIXED]);
    load_projection_buffers(self);
    if (self->heads)
        load_attention_buffers(self);
    self->table_capacity = tables_capacity(self);
    self->tables = device_buffer(self, self->table_capacity);
    self->host_tables = host_buffer(self, self->table_capacity);
    self->host_logits = host_buffer(self, logit_bytes);
    self->host_drawn = host_buffer(self, outputs * sizeof(int32_t));
    self->host_rows = host_buffer(self, (prog->has_head && !self->cpu_moe ? outputs : rows) * row_bytes);
}
