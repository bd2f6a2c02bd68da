/* Brings matrices from host memory to tiles, a chunk at a time: a copy over the bus, a kernel that restores
 * the file's blocks from the CPU's bands, and the kernel that packs blocks into tiles. */
#include "backend/cuda/module/offload.h"

/* The same panels of one or more matrices. */
typedef struct chunk {
    int op, part;
    const packed_matrix *matrix;
    const int32_t *experts;
    int count, first_panel, panels;
    uint8_t *tiles;
} chunk;

typedef struct pending_copy {
    uint8_t *to;
    const uint8_t *from;
    size_t bytes;
} pending_copy;

size_t place_tiles(product *work, uint8_t *at, int experts) {
    size_t bytes = 0;
    for (packed_matrix *part = work->parts; part < work->parts + work->part_count; part++) {
        if (at)
            part->tiles = at + bytes;
        bytes += ROUND_UP(experts * packed_size(part, part->outputs), 256);
    }
    return bytes;
}

/* Neighbouring ranges go as one copy. An empty range sends what is pending. */
static void add_copy(cuda_backend *self, pending_copy *pending, pending_copy next) {
    if (pending->bytes && next.bytes && next.to == pending->to + pending->bytes &&
        next.from == pending->from + pending->bytes) {
        pending->bytes += next.bytes;
        return;
    }
    if (pending->bytes)
        note(self, cudaMemcpyAsync(pending->to, pending->from, pending->bytes, cudaMemcpyHostToDevice,
                                   self->offload->transfers.copies));
    *pending = next;
}

static int rows_of(const chunk *c) {
    return MIN(c->panels * HOST_PANEL_ROWS, c->matrix->outputs - c->first_panel * HOST_PANEL_ROWS);
}

static void copy_chunk(cuda_backend *self, const chunk *c, uint8_t *to) {
    const host_weights *host = self->offload->host;
    size_t all_panels = CEIL_DIV((size_t)c->matrix->outputs, HOST_PANEL_ROWS), rows = (size_t)rows_of(c);
    pending_copy pending = {0};
    for (int i = 0; i < c->count; i++) {
        host_matrix m = host->matrix(host, c->op, c->part, c->experts[i]);
        size_t band_bytes = BAND_ROWS * m.row_bytes, half_bytes = c->panels * band_bytes;
        if (!m.code) {
            add_copy(self, &pending,
                     (pending_copy){to, m.data + 2 * band_bytes * c->first_panel, rows * m.row_bytes});
            to += ROUND_UP(rows, BAND_ROWS) * m.row_bytes;
        }
        for (size_t half = 0; m.code && half < 2; half++, to += half_bytes)
            add_copy(
                self, &pending,
                (pending_copy){to, m.data + (half * all_panels + c->first_panel) * band_bytes, half_bytes});
    }
    add_copy(self, &pending, (pending_copy){0});
}

/* `form` is that of each of the chunk's matrices. */
static void send_chunk(cuda_backend *self, const chunk *c, host_matrix form) {
    transfer_queue *q = &self->offload->transfers;
    uint8_t *raw = q->raw + q->next_raw * q->chunk_bytes;
    cudaEvent_t raw_free = q->raw_free[q->next_raw];
    q->next_raw = (q->next_raw + 1) % RAW_CHUNKS;
    note(self, cudaStreamWaitEvent(q->copies, raw_free, 0));
    copy_chunk(self, c, raw);
    note(self, cudaEventRecord(q->copied, q->copies));
    note(self, cudaStreamWaitEvent(q->packer.stream, q->copied, 0));
    int bands = CEIL_DIV(rows_of(c), BAND_ROWS);
    if (form.code) {
        int unit_bytes = form.code->unit_bytes;
        band_run run = {q->codes[form.type], raw,  unit_bytes, (int)(form.row_bytes / unit_bytes), c->count,
                        c->panels,           bands};
        launch_restore(&q->packer, &run, q->restored);
    }
    launch_pack(&q->packer, c->matrix,
                (stored_matrix){form.code ? q->restored : raw, form.type, form.row_bytes},
                c->count * bands * BAND_ROWS, c->tiles);
    note(self, cudaEventRecord(raw_free, q->packer.stream));
}

/* Sends the first of the chunk's matrices, and as many of the others as go with it. Returns how many. */
static int send_matrices(cuda_backend *self, chunk c) {
    const host_weights *host = self->offload->host;
    host_matrix form = host->matrix(host, c.op, c.part, c.experts[0]);
    int panels = CEIL_DIV(c.matrix->outputs, HOST_PANEL_ROWS), most = c.count;
    int fitting = (int)(self->offload->transfers.chunk_bytes / (HOST_PANEL_ROWS * form.row_bytes));
    for (c.count = 1; c.count < MIN(most, fitting / panels); c.count++)
        if (host->matrix(host, c.op, c.part, c.experts[c.count]).code != form.code)
            break;
    for (c.first_panel = 0; c.first_panel < panels; c.first_panel += fitting) {
        c.panels = MIN(fitting, panels - c.first_panel);
        send_chunk(self, &c, form);
        c.tiles += packed_size(c.matrix, c.panels * HOST_PANEL_ROWS);
    }
    return c.count;
}

void transfer_product(cuda_backend *self, int op_index, int first_part, const product *work,
                      const int32_t *experts, int count, int first_slot) {
    for (int part = 0; part < work->part_count; part++) {
        const packed_matrix *matrix = &work->parts[part];
        size_t each = packed_size(matrix, matrix->outputs);
        for (int done = 0; done < count && self->status == cudaSuccess;)
            done +=
                send_matrices(self, (chunk){op_index, first_part + part, matrix, experts + done, count - done,
                                            .tiles = (uint8_t *)matrix->tiles + (first_slot + done) * each});
    }
}

void transfer_experts(cuda_backend *self, const offloaded_step *layer, const product *in, const product *out,
                      const int32_t *experts, int count, int first_slot) {
    transfer_product(self, layer->op, 0, in, experts, count, first_slot);
    transfer_product(self, layer->op, in->part_count, out, experts, count, first_slot);
}
