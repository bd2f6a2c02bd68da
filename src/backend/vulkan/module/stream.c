#include "backend/vulkan/module/stream.h"

enum {
    CHUNK_BYTES = 1 << 20, /* small enough to give every thread some of one expert */
};

_Static_assert(BAND_ROWS == 16 && offsetof(band_code, terms) == 4 + 8 * 64 && sizeof(band_term) == 8,
               "as restore.comp reads them");

static void copy_half(void *context, size_t task, int worker) {
    (void)worker;
    const streamer *stream = context;
    const stream_chunk *c = &stream->chunks[task / 2];
    memcpy(stream->staging + c->staged_at + task % 2 * c->bytes[0], c->from[task % 2], c->bytes[task % 2]);
}

void stream_flush(streamer *stream) {
    device_queue *q = &stream->self->queue;
    if (stream->chunk_count && is_live(q)) {
        host_memory staging = staging_take(q, stream->staged_bytes);
        stream->staging = staging.at;
        pool_run(stream->copiers, 2 * (size_t)stream->chunk_count, copy_half, stream);
        queue_copy(q, stream->landing, staging.on_device, stream->staged_bytes);
        for (const stream_chunk *c = stream->chunks; c < stream->chunks + stream->chunk_count; c++) {
            int bytes = c->job.rows * c->job.row_blocks * (c->job.body_bytes + c->job.head_bytes);
            queue_beside(q);
            DISPATCH(q, (kernel){.code = SHADER_RESTORE}, ((grid){CEIL_DIV(bytes, 4 * ROW_THREADS), 1, 1}),
                     c->job);
        }
        queue_submit(q);
    }
    stream->chunk_count = 0;
    stream->staged_bytes = 0;
}

static address code_for(streamer *stream, host_matrix from) {
    address *code = &stream->codes[from.type];
    if (from.code && !*code) {
        *code = device_buffer(&stream->self->queue, sizeof *from.code);
        upload(&stream->self->queue, *code, from.code, sizeof *from.code);
    }
    return from.code ? *code : 0;
}

static void add_chunk(streamer *stream, host_matrix from, const matrix *to, int place, int first, int rows) {
    size_t bytes = (size_t)(from.code ? ROUND_UP(rows, HOST_PANEL_ROWS) : rows) * from.row_bytes;
    if (stream->chunk_count == MOST_CHUNKS || stream->staged_bytes + bytes > STAGING_BYTES)
        stream_flush(stream);
    stream_chunk *c = &stream->chunks[stream->chunk_count++];
    const uint8_t *start = from.data + first * from.row_bytes / (from.code ? 2 : 1);
    size_t second =
        from.code ? (size_t)CEIL_DIV(to->outputs, HOST_PANEL_ROWS) * BAND_ROWS * from.row_bytes : bytes / 2;
    size_t before = blocks_before(to, place, first);
    *c = (stream_chunk){
        {start, start + second}, {bytes / 2, bytes - bytes / 2}, .staged_at = stream->staged_bytes};
    c->job = (restore_job){.from = stream->landing + c->staged_at,
                           .bodies = to->weights + before * to->cut.body_bytes,
                           .heads = to->weights + matrix_heads_at(to) + before * to->cut.head_bytes,
                           .code = code_for(stream, from),
                           .rows = rows,
                           .from_row_bytes = (int)from.row_bytes,
                           .row_blocks = (int)blocks_before(to, 0, 1),
                           .body_at = to->cut.body_at,
                           .body_bytes = to->cut.body_bytes,
                           .head_bytes = to->cut.head_bytes};
    stream->staged_bytes += ROUND_UP(bytes, 16);
}

/* A row has at most 2^18 values, so the staging buffer holds a panel. */
void stream_matrices(streamer *stream, int op_index, int expert, const matrix_set *to, int place) {
    for (int part = 0; part < to->count; part++) {
        const matrix *m = &to->parts[part];
        host_matrix from = stream->self->host->matrix(stream->self->host, op_index, part, expert);
        int most = MAX((int)(CHUNK_BYTES / from.row_bytes / HOST_PANEL_ROWS), 1) * HOST_PANEL_ROWS;
        for (int row = 0; row < m->outputs; row += most)
            add_chunk(stream, from, m, place, row, MIN(most, m->outputs - row));
    }
}
