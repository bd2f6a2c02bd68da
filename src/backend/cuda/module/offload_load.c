/* Sets up what offloading needs on both sides of the bus, or only counts its bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/module/offload.h"
#include "base/system.h"

/* Larger pieces of experts need fewer launches, and let the bus run further ahead. */
#define EXPERT_PIECE_BYTES ((size_t)96 << 20)
#define MOST_CHUNK_BYTES ((size_t)16 << 20)

bool offload_create(cuda_backend *self, const bool *offloaded) {
    const program *prog = self->prog;
    offload *off = self->offload = calloc(1, sizeof *off + (size_t)prog->op_count * sizeof *off->steps);
    bool picked = false;
    for (int i = 0; off && i < prog->op_count; i++) {
        const op *o = &prog->ops[i];
        picked = picked || o->kind == OP_PICK;
        if (!offloaded[i])
            continue;
        offloaded_step *layer = self->steps[i].offloaded = &off->steps[off->count++];
        *layer = (offloaded_step){.s = &self->steps[i], .op = i, .after_pick = picked};
        if (o->kind != OP_EXPERTS)
            continue;
        size_t experts = o->experts.down->dims[2];
        layer->cache = (expert_cache){(int)experts, NULL, calloc(experts, sizeof(float))};
        layer->streamed = calloc(experts, sizeof(int32_t));
        off->slot_entries += experts;
        if (!layer->cache.scores || !layer->streamed)
            return false;
    }
    return off != NULL;
}

static product *product_of(const offloaded_step *layer, int which) {
    return &layer->s->projections[which].work;
}

static size_t expert_bytes(const offloaded_step *layer, int experts) {
    return place_tiles(product_of(layer, PROJECT_IN), NULL, experts) +
           place_tiles(product_of(layer, PROJECT_OUT), NULL, experts);
}

/* What a panel of the projection's widest part takes in host memory, at most. */
static size_t panel_bytes(const projection *weights) {
    size_t bytes = 0;
    for (int i = 0; i < weights->work.part_count; i++)
        bytes = MAX(bytes, type_row_bytes(weights->sources[i]->type,
                                          ROUND_UP(weights->sources[i]->dims[0], TILE_INPUTS)));
    return bytes * HOST_PANEL_ROWS;
}

static void size_pieces(offload *off) {
    size_t piece = 0, chunk = 0;
    off->slot_bytes = 0;
    for (offloaded_step *layer = off->steps; layer < off->steps + off->count; layer++) {
        for (int which = PROJECT_IN; which <= PROJECT_OUT; which++) {
            piece = MAX(piece, place_tiles(product_of(layer, which), NULL, 1));
            chunk = MAX(chunk, panel_bytes(&layer->s->projections[which]));
        }
        if (!layer->cache.experts)
            continue;
        size_t each = expert_bytes(layer, 1);
        off->slot_bytes += each;
        /* A small layer comes in several pieces too, or the ring would hold more than it does. */
        layer->piece_experts =
            (int)MAX(MIN(EXPERT_PIECE_BYTES / each, (size_t)layer->cache.experts / PIECE_BUFFERS), 1);
        piece = MAX(piece, expert_bytes(layer, layer->piece_experts));
    }
    off->ring.piece_bytes = piece;
    off->transfers.chunk_bytes = ROUND_UP(MAX(chunk, MIN(piece / RAW_CHUNKS, MOST_CHUNK_BYTES)), 256);
}

static void load_handoff_memory(cuda_backend *self) {
    offload *off = self->offload;
    size_t in_width = 0, out_width = 0, rows = (size_t)self->base.max_rows;
    size_t cpu_rows = off->host ? MIN(rows, (size_t)off->host->max_rows) : 0;
    for (const offloaded_step *layer = off->steps; layer < off->steps + off->count; layer++) {
        in_width = MAX(in_width, (size_t)layer->s->source->in_width);
        out_width = MAX(out_width, (size_t)layer->s->source->out_width);
    }
    off->shared = (handoff_memory){
        .posted = host_buffer(self, rows * sizeof(atomic_int)),
        .answered = host_buffer(self, sizeof(atomic_int)),
        .routes = host_buffer(self, rows * EXPERTS_MAX_USED * sizeof(host_route)),
        .inputs = host_buffer(self, cpu_rows * in_width * sizeof(float)),
        .results = host_buffer(self, cpu_rows * out_width * sizeof(float)),
    };
}

static void load_buffers(cuda_backend *self) {
    offload *off = self->offload;
    transfer_queue *q = &off->transfers;
    size_pieces(off);
    off->ring.tiles = device_buffer(self, PIECE_BUFFERS * off->ring.piece_bytes);
    q->raw = device_buffer(self, (RAW_CHUNKS + 1) * q->chunk_bytes);
    q->restored = q->raw ? q->raw + RAW_CHUNKS * q->chunk_bytes : NULL;
    off->selected = device_buffer(self, ((size_t)self->base.max_rows * EXPERTS_MAX_USED) * sizeof(row_group));
    off->device_slot_tables = device_buffer(self, off->slot_entries * sizeof(int32_t));
    off->slot_tables = host_buffer(self, 2 * off->slot_entries * sizeof(int32_t)); /* and then the places */
    load_handoff_memory(self);
}

void offload_count(cuda_backend *self, gpu_needs *needs) {
    load_buffers(self);
    device_buffer(self, TYPE_LIMIT * sizeof(band_code));
    needs->slot_bytes = self->offload->slot_bytes;
}

static void create_events(cuda_backend *self, cudaEvent_t *events, int count) {
    for (int i = 0; i < count; i++)
        note(self, cudaEventCreateWithFlags(&events[i], cudaEventDisableTiming));
}

/* A transfer's kernels are short and the bus waits for them, so they go before any other. */
static void create_streams(cuda_backend *self) {
    offload *off = self->offload;
    transfer_queue *q = &off->transfers;
    int lowest, highest = 0;
    q->packer = self->device;
    q->packer.stream = NULL;
    q->packer.overlaps = false;
    note(self, cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    note(self, cudaStreamCreateWithPriority(&q->packer.stream, cudaStreamNonBlocking, highest));
    note(self, cudaStreamCreateWithFlags(&q->copies, cudaStreamNonBlocking));
    create_events(self, &q->copied, 1);
    create_events(self, q->raw_free, RAW_CHUNKS);
    create_events(self, off->ring.ready, PIECE_BUFFERS);
    create_events(self, off->ring.free, PIECE_BUFFERS);
    create_events(self, &off->filled, 1);
}

static void upload_codes(cuda_backend *self) {
    offload *off = self->offload;
    const band_code **codes = off->transfers.codes;
    band_code *room = device_buffer(self, TYPE_LIMIT * sizeof *room);
    for (const offloaded_step *layer = off->steps; room && layer < off->steps + off->count; layer++) {
        int parts = product_of(layer, PROJECT_IN)->part_count + product_of(layer, PROJECT_OUT)->part_count;
        for (int i = 0; i < parts * MAX(layer->cache.experts, 1); i++) {
            host_matrix m = off->host->matrix(off->host, layer->op, i % parts, i / parts);
            if (m.code && !codes[m.type]) {
                device_copy(self, room + m.type, m.code, sizeof *room);
                codes[m.type] = room + m.type;
            }
        }
    }
}

/* Where the system refuses to pin so much, the driver copies through buffers of its own, more slowly. */
static void pin_weights(offload *off) {
    host_weights *host = off->host;
    off->pinned = host->memory_bytes &&
                  cudaHostRegister(host->memory, host->memory_bytes, cudaHostRegisterDefault) == cudaSuccess;
    cudaGetLastError();
}

static double measure_bus(cuda_backend *self) {
    const offload *off = self->offload;
    const transfer_queue *q = &off->transfers;
    host_matrix first = off->host->matrix(off->host, off->steps->op, 0, 0);
    size_t packed = off->host->memory_bytes, bytes = product_of(off->steps, PROJECT_IN)->parts->outputs;
    bytes = MIN(packed ? packed : bytes * first.row_bytes, RAW_CHUNKS * q->chunk_bytes);
    double best = 0;
    for (int try = 0; try < 3; try++) {
        double start = system_seconds();
        device_copy(self, q->raw, packed ? off->host->memory : first.data, bytes);
        device_finish(self, NULL);
        double rate = (double)bytes / (system_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

static void load_expert_caches(cuda_backend *self) {
    offload *off = self->offload;
    uint8_t *tiles = device_buffer(self, off->slots * off->slot_bytes);
    size_t entry = 0;
    for (offloaded_step *layer = off->steps; layer < off->steps + off->count; layer++) {
        if (!layer->cache.experts || self->status != cudaSuccess)
            continue;
        layer->cache.slots = off->slot_tables + entry;
        layer->places = layer->cache.slots + off->slot_entries;
        layer->device_slots = off->device_slot_tables + entry;
        entry += (size_t)layer->cache.experts;
        expert_cache_reset(&layer->cache, off->slots);
        if (!tiles)
            continue;
        product *in = product_of(layer, PROJECT_IN), *out = product_of(layer, PROJECT_OUT);
        tiles += place_tiles(in, tiles, off->slots);
        tiles += place_tiles(out, tiles, off->slots);
        /* Each of the first experts has the slot of its own number, so the table also lists them. */
        transfer_experts(self, layer, in, out, layer->cache.slots, MIN(off->slots, layer->cache.experts), 0);
    }
    if (entry)
        device_copy(self, off->device_slot_tables, off->slot_tables, entry * sizeof(int32_t));
}

bool offload_load(cuda_backend *self, int slots, error *err) {
    offload *off = self->offload;
    off->slots = off->slot_entries ? slots : 0;
    load_buffers(self);
    create_streams(self);
    upload_codes(self);
    if (!device_finish(self, err))
        return false;
    pin_weights(off);
    if (off->host->rates.bus == 0)
        off->host->rates.bus = measure_bus(self);
    load_expert_caches(self);
    note(self, cudaStreamSynchronize(off->transfers.packer.stream));
    self->base.weight_bytes += off->host->weight_bytes;
    size_t cached = MIN(off->slots * off->slot_bytes, off->host->weight_bytes);
    self->base.stream_seconds = (double)(off->host->weight_bytes - cached) / off->host->rates.bus;
    off->handoff = device_finish(self, err) ? handoff_create(off->host, off->shared, off->count, err) : NULL;
    return off->handoff != NULL;
}

void offload_adopt(cuda_backend *self, host_weights *host) {
    self->offload->host = host;
}

void offload_describe(const cuda_backend *self, char *out, size_t size) {
    const offload *off = self->offload;
    snprintf(out, size, ", offloading at %.0f GB/s%s, %d CPU thread%s", off->host->rates.bus / 1e9,
             off->pinned ? "" : " (not pinned)", off->host->threads, off->host->threads == 1 ? "" : "s");
}

static void destroy_events(cudaEvent_t *events, int count) {
    for (int i = 0; i < count && events[i]; i++)
        cudaEventDestroy(events[i]);
}

static void end_stream(cudaStream_t stream) {
    if (!stream)
        return;
    cudaStreamSynchronize(stream);
    cudaStreamDestroy(stream);
}

void offload_destroy(offload *off) {
    if (!off)
        return;
    transfer_queue *q = &off->transfers;
    handoff_destroy(off->handoff);
    end_stream(q->copies);
    end_stream(q->packer.stream);
    destroy_events(&q->copied, 1);
    destroy_events(q->raw_free, RAW_CHUNKS);
    destroy_events(off->ring.ready, PIECE_BUFFERS);
    destroy_events(off->ring.free, PIECE_BUFFERS);
    destroy_events(&off->filled, 1);
    if (off->pinned)
        cudaHostUnregister(off->host->memory);
    if (off->host)
        off->host->destroy(off->host);
    for (int i = 0; i < off->count; i++) {
        free(off->steps[i].cache.scores);
        free(off->steps[i].streamed);
    }
    free(off);
}
