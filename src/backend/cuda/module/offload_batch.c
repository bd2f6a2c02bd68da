/* What offloading does before and after a batch's launches: it chooses each step's mode, and keeps up the
 * expert cache. The cache's tables change only between batches, so both sides agree on them during one. */
#include <string.h>

#include "backend/cuda/module/offload.h"

#define FILL_BYTES ((size_t)96 << 20) /* in flight, so that the cache never holds up the bus for long */
#define FAULT_SECONDS 0.1             /* between looks at whether the GPU is still running */

/* Whether a query found the work finished or failed. "Not ready" is no failure, but the driver records it. */
static bool has_ended(cuda_backend *self, cudaError_t status) {
    if (status == cudaErrorNotReady)
        cudaGetLastError();
    else
        note(self, status);
    return status != cudaErrorNotReady;
}

static void choose_fills(offload *off) {
    size_t most = MIN(MOST_FILLS, CEIL_DIV(FILL_BYTES * off->count, off->slot_bytes));
    for (int idle = 0; idle < off->count && off->fill_count < (int)most;) {
        pending_fill *next = &off->fills[off->fill_count];
        next->layer = &off->steps[off->next_filled_step];
        off->next_filled_step = (off->next_filled_step + 1) % off->count;
        bool due = expert_cache_evict(&next->layer->cache, &next->fill);
        off->fill_count += due;
        idle = due ? 0 : idle + 1;
    }
}

static void update_cache(cuda_backend *self) {
    offload *off = self->offload;
    if (!off->slots || (off->fill_count && !has_ended(self, cudaEventQuery(off->filled))))
        return;
    bool changed = off->fill_count;
    while (off->fill_count) {
        const pending_fill *done = &off->fills[--off->fill_count];
        expert_cache_arrive(&done->layer->cache, done->fill);
    }
    off->fills_started = false;
    choose_fills(off);
    if (changed || off->fill_count)
        device_copy(self, off->device_slot_tables, off->slot_tables, off->slot_entries * sizeof(int32_t));
}

static void start_fills(cuda_backend *self) {
    offload *off = self->offload;
    if (off->fills_started || !off->fill_count)
        return;
    for (const pending_fill *f = off->fills; f < off->fills + off->fill_count; f++)
        transfer_experts(self, f->layer, &f->layer->s->projections[PROJECT_IN].work,
                         &f->layer->s->projections[PROJECT_OUT].work, &f->fill.expert, 1, f->fill.slot);
    note(self, cudaEventRecord(off->filled, off->transfers.packer.stream));
    off->fills_started = true;
}

void place_streamed(const offload *off, offloaded_step *layer) {
    memcpy(layer->places, layer->cache.slots, (size_t)layer->cache.experts * sizeof(int32_t));
    for (int i = 0; i < layer->streamed_count; i++)
        layer->places[layer->streamed[i]] = off->slots + i;
    layer->pieces = CEIL_DIV(layer->streamed_count, layer->piece_experts);
}

static void plan_pieces(const offload *off, offloaded_step *layer) {
    layer->streamed_count = 0;
    if (layer->mode != OFFLOAD_AHEAD) {
        layer->pieces = layer->mode == OFFLOAD_ROUTED ? PIECES_UNKNOWN : 0;
    } else if (!layer->cache.experts) {
        layer->pieces = layer->s->source->kind == OP_FFN ? 2 : 1;
    } else {
        for (int expert = 0; expert < layer->cache.experts; expert++)
            if (layer->cache.slots[expert] < 0)
                layer->streamed[layer->streamed_count++] = expert;
        place_streamed(off, layer);
    }
}

/* The CPU's arithmetic is not the GPU's, and a tap sees only the GPU's. */
bool offload_begin(cuda_backend *self, const batch *work, const batch_shape *shape) {
    offload *off = self->offload;
    off->uses_cpu = !self->exact && !work->tap;
    update_cache(self);
    handoff_begin(off->handoff, shape->rows);
    batch_tables host = tables_at(self->host_tables, shape);
    bool all_on_cpu = true;
    for (offloaded_step *layer = off->steps; layer < off->steps + off->count; layer++) {
        layer->rows = layer->after_pick ? shape->outputs : shape->rows;
        layer->adapters = !shape->adapted ? NULL : layer->after_pick ? host.output_adapters : host.adapters;
        layer->mode = !layer->rows
                          ? OFFLOAD_ON_CPU
                          : offload_choose_mode(layer->s->source, layer->rows,
                                                off->uses_cpu ? off->host->max_rows : 0, &off->host->rates);
        all_on_cpu = all_on_cpu && layer->mode == OFFLOAD_ON_CPU;
        plan_pieces(off, layer);
    }
    pieces_begin(self);
    return all_on_cpu;
}

handoff_job job_of(offloaded_step *layer) {
    if (!layer->cache.experts)
        return (handoff_job){.op = layer->op, .rows = layer->rows, .adapters = layer->adapters};
    return (handoff_job){layer->op, layer->rows, &layer->cache, layer->s->source->experts.used, NULL};
}

void offload_submit_all(cuda_backend *self) {
    offload *off = self->offload;
    for (offloaded_step *layer = off->steps; layer < off->steps + off->count; layer++)
        handoff_submit(off->handoff, job_of(layer));
}

/* A thread that spun on the stream instead would take a core from those that multiply. */
void await_cpu(cuda_backend *self) {
    handoff *cpu = self->offload->handoff;
    note(self, cudaGetLastError());
    while (!handoff_wait(cpu, FAULT_SECONDS))
        if (self->status != cudaSuccess || has_ended(self, cudaStreamQuery(self->device.stream)))
            handoff_abandon(cpu);
}

void offload_end(cuda_backend *self) {
    start_fills(self);
    await_cpu(self);
    self->base.experts = handoff_hits(self->offload->handoff);
}
