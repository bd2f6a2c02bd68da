/* Streams a batch's offloaded matrices through a ring of buffers, as far ahead of the products as it allows.
 */
#include "backend/cuda/module/offload.h"

static void place_piece(const piece_ring *ring, int number, const offloaded_step *layer, product *in,
                        product *out) {
    uint8_t *at = ring->tiles + number % PIECE_BUFFERS * ring->piece_bytes;
    at += place_tiles(in, at, out ? layer->piece_experts : 1);
    if (out)
        place_tiles(out, at, layer->piece_experts);
}

static void send_piece(cuda_backend *self, const offloaded_step *layer, int index) {
    piece_ring *ring = &self->offload->ring;
    cudaStream_t stream = self->offload->transfers.packer.stream;
    product in = layer->s->projections[PROJECT_IN].work, out = layer->s->projections[PROJECT_OUT].work;
    note(self, cudaStreamWaitEvent(stream, ring->free[ring->sent % PIECE_BUFFERS], 0));
    if (layer->s->source->kind == OP_EXPERTS) {
        int first = index * layer->piece_experts;
        place_piece(ring, ring->sent, layer, &in, &out);
        transfer_experts(self, layer, &in, &out, layer->streamed + first,
                         MIN(layer->piece_experts, layer->streamed_count - first), 0);
    } else {
        product *work = index ? &out : &in;
        place_piece(ring, ring->sent, layer, work, NULL);
        transfer_product(self, layer->op, index ? in.part_count : 0, work, (int32_t[]){0}, 1, 0);
    }
    note(self, cudaEventRecord(ring->ready[ring->sent++ % PIECE_BUFFERS], stream));
}

void pieces_send(cuda_backend *self) {
    offload *off = self->offload;
    piece_ring *ring = &off->ring;
    while (ring->sent < ring->released + PIECE_BUFFERS && ring->next_step < off->count) {
        const offloaded_step *layer = &off->steps[ring->next_step];
        if (layer->pieces == PIECES_UNKNOWN)
            return;
        if (ring->next_piece < layer->pieces) {
            send_piece(self, layer, ring->next_piece++);
        } else {
            ring->next_step++;
            ring->next_piece = 0;
        }
    }
}

void pieces_begin(cuda_backend *self) {
    piece_ring *ring = &self->offload->ring;
    ring->sent = ring->released = ring->next_step = ring->next_piece = 0;
    pieces_send(self);
}

void pieces_take(cuda_backend *self, const offloaded_step *layer, product *in, product *out) {
    const piece_ring *ring = &self->offload->ring;
    place_piece(ring, ring->released, layer, in, out);
    note(self, cudaStreamWaitEvent(self->device.stream, ring->ready[ring->released % PIECE_BUFFERS], 0));
}

void pieces_release(cuda_backend *self) {
    piece_ring *ring = &self->offload->ring;
    note(self, cudaEventRecord(ring->free[ring->released++ % PIECE_BUFFERS], self->device.stream));
    pieces_send(self);
}
