/* The state of a backend that leaves some matrices in host memory. docs/internals/offload.md has the design.
 */
#pragma once

#include "backend/cuda/kernels/offload.h"
#include "backend/cuda/module/state.h"
#include "backend/offload/division.h"
#include "backend/offload/handoff.h"

enum {
    RAW_CHUNKS = 4,    /* on their way from the bus to their tiles */
    PIECE_BUFFERS = 3, /* one that is being multiplied, and two that fill */
    MOST_FILLS = 32,   /* of the expert cache, in flight together */
    PIECES_UNKNOWN = -1,
};

/* A "piece" is what crosses the bus for one product: a dense projection, or a run of experts. */
struct offloaded_step {
    step *s;
    int op;
    bool after_pick; /* it sees only the batch's outputs */

    /* For experts. The cache's tiles are the step's own. */
    expert_cache cache;
    const int32_t *device_slots; /* a copy of cache.slots */
    int piece_experts;

    /* For this batch. */
    int rows;
    const int32_t *adapters; /* NULL, or those rows' */
    offload_mode mode;
    int pieces;
    int32_t *streamed, streamed_count; /* the experts that cross the bus, in order */
    int32_t *places; /* one an expert: its slot, the slot count plus its index in `streamed`, or negative */
};

/* Host memory to tiles. Copies have a stream of their own, so that the bus never waits for a kernel. */
typedef struct transfer_queue {
    cudaStream_t copies;
    gpu packer;
    size_t chunk_bytes;
    uint8_t *raw, *restored;
    int next_raw;
    cudaEvent_t copied, raw_free[RAW_CHUNKS];
    const band_code *codes[TYPE_LIMIT]; /* on the device */
} transfer_queue;

typedef struct piece_ring {
    uint8_t *tiles;
    size_t piece_bytes;
    cudaEvent_t ready[PIECE_BUFFERS], free[PIECE_BUFFERS];
    int sent, released;        /* pieces, in this batch */
    int next_step, next_piece; /* to send */
} piece_ring;

typedef struct pending_fill {
    offloaded_step *layer;
    expert_fill fill;
} pending_fill;

struct offload {
    host_weights *host;
    bool pinned;
    int slots;
    size_t slot_bytes; /* of one expert of every layer */
    bool uses_cpu;     /* in this batch */

    handoff *handoff;
    handoff_memory shared;
    transfer_queue transfers;
    piece_ring ring;
    row_group *selected;

    int32_t *slot_tables, *device_slot_tables; /* every layer's, side by side */
    size_t slot_entries;
    pending_fill fills[MOST_FILLS];
    int fill_count, next_filled_step;
    bool fills_started;
    cudaEvent_t filled;

    int count;
    offloaded_step steps[];
};

/* Sets where each part's tiles are, from `at` on, with room for `experts` matrices each. Returns the bytes
 * that this takes. With a NULL `at`, only counts. */
size_t place_tiles(product *work, uint8_t *at, int experts);

/* transfer.c */

/* Starts bringing a product's parts, which are the op's from `first_part` on, to their tiles. The listed
 * experts go to consecutive slots. */
void transfer_product(cuda_backend *self, int op_index, int first_part, const product *work,
                      const int32_t *experts, int count, int first_slot);
/* The same for all of an expert step's parts. */
void transfer_experts(cuda_backend *self, const offloaded_step *layer, const product *in, const product *out,
                      const int32_t *experts, int count, int first_slot);

/* pieces.c. A batch's pieces are taken in the order of its steps. */

void pieces_begin(cuda_backend *self);
/* Sends as many as are known and have a buffer. */
void pieces_send(cuda_backend *self);
/* Points the product at the next piece, and makes later launches wait for it. For experts `out` is set too.
 */
void pieces_take(cuda_backend *self, const offloaded_step *layer, product *in, product *out);
/* Its buffer is free once the launches so far have ended. */
void pieces_release(cuda_backend *self);

/* offload_batch.c */

/* Sets the step's places and pieces from its list of streamed experts. */
void place_streamed(const offload *off, offloaded_step *layer);
handoff_job job_of(offloaded_step *layer);
/* Sleeps until the CPU has answered every job, or the GPU has failed. */
void await_cpu(cuda_backend *self);
