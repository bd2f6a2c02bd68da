/* Sends matrices from the host's one copy of them to the device. Threads copy them into a staging buffer
 * while the one before crosses the bus, and a shader undoes the CPU's packing. */
#pragma once

#include "backend/offload/host_weights.h"
#include "backend/vulkan/module/state.h"
#include "base/pool.h"

enum {
    MOST_CHUNKS = 512,
};

/* Whole panels of one matrix. */
typedef struct stream_chunk {
    const uint8_t *from[2]; /* the two bands of packed panels lie apart */
    size_t bytes[2], staged_at;
    restore_job job;
} stream_chunk;

typedef struct streamer {
    vulkan_backend *self;
    pool *copiers;
    address landing; /* STAGING_BYTES on the device */
    address codes[TYPE_LIMIT];
    uint8_t *staging;
    stream_chunk chunks[MOST_CHUNKS];
    int chunk_count;
    size_t staged_bytes;
} streamer;

/* Queues an op's matrices, or one expert's, for a place in `to`. */
void stream_matrices(streamer *stream, int op_index, int expert, const matrix_set *to, int place);
/* Sends what is queued. Later commands find it in place. */
void stream_flush(streamer *stream);
