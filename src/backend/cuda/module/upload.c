/* Puts weights on the device, or only counts their bytes. */
#include "backend/cuda/module/state.h"

static uint8_t *weight_room(cuda_backend *self, size_t bytes) {
    size_t at = self->base.weight_bytes;
    self->base.weight_bytes += ROUND_UP(bytes, 256);
    return self->counting ? NULL : self->weights + at;
}

const void *upload_bytes(cuda_backend *self, const void *data, size_t bytes) {
    uint8_t *room = data ? weight_room(self, bytes) : NULL;
    if (room)
        device_copy(self, room, data, bytes);
    return room;
}

size_t packed_size(const packed_matrix *matrix, int rows) {
    return (size_t)CEIL_DIV(rows, TILE_OUTPUTS) * CEIL_DIV(matrix->inputs, TILE_INPUTS) * matrix->tile_bytes;
}

/* A row has at most 2^18 values, so the staging buffer holds at least one band of tiles. */
static void pack_rows(cuda_backend *self, const packed_matrix *matrix, stored_matrix staged,
                      const uint8_t *from, int count, uint8_t *tiles) {
    int most_rows = (int)(STAGING_BYTES / staged.row_bytes / TILE_OUTPUTS * TILE_OUTPUTS);
    for (int row = 0; row < count; row += most_rows) {
        int rows = MIN(most_rows, count - row);
        device_copy(self, (void *)staged.data, from + row * staged.row_bytes, rows * staged.row_bytes);
        launch_pack(&self->device, matrix, staged, rows, tiles + packed_size(matrix, row));
    }
}

/* The first `count` of each expert's. */
static const float *upload_biases(cuda_backend *self, const float *biases, int count, const tensor *t) {
    float *room = (float *)weight_room(self, t->dims[2] * count * sizeof *room);
    for (size_t expert = 0; room && expert < t->dims[2]; expert++)
        device_copy(self, room + expert * count, biases + expert * t->dims[1], count * sizeof *room);
    return room;
}

static bool stays_on_host(const step *s, const tensor *t) {
    return s->offloaded && (s->source->kind != OP_EXPERTS || t != s->source->experts.router);
}

packed_matrix upload_matrix(cuda_backend *self, const linear *part, int index, int pieces, uint8_t *staging) {
    const tensor *t = part->weight;
    packed_matrix matrix = {.inputs = (int)t->dims[0], .outputs = (int)t->dims[1] / pieces};
    choose_layout(&matrix, t->type);
    size_t experts = t->dims[2], each = packed_size(&matrix, matrix.outputs),
           skipped = (size_t)index * matrix.outputs;
    uint8_t *tiles = stays_on_host(self->loading, t) ? NULL : weight_room(self, experts * each);
    matrix.tiles = tiles;
    matrix.bias = part->bias ? upload_biases(self, part->bias + skipped, matrix.outputs, t) : NULL;
    matrix.scales = upload_bytes(self, t->scales, experts * sizeof(float));
    stored_matrix staged = {staging, t->type, type_row_bytes(t->type, t->dims[0])};
    /* Experts that fill whole bands pack as one tall matrix. */
    size_t together = pieces == 1 && matrix.outputs % TILE_OUTPUTS == 0 ? experts : 1;
    for (size_t i = 0; tiles && i < experts; i += together)
        pack_rows(self, &matrix, staged,
                  (const uint8_t *)t->data + (i * t->dims[1] + skipped) * staged.row_bytes,
                  (int)together * matrix.outputs, tiles + i * each);
    return matrix;
}

size_t unpacked_size(const projection *p) {
    return p->may_unpack ? (size_t)p->outputs * operand_stride(p->work.parts[0].inputs) * sizeof(half_bits)
                         : 0;
}

void unpack_projection(cuda_backend *self, const projection *weights, half_bits *out) {
    const product *work = &weights->work;
    for (const packed_matrix *part = work->parts; part < work->parts + work->part_count; part++)
        launch_unpack(&self->device, part, out + (size_t)part->column * operand_stride(part->inputs));
}

void load_unpacked(cuda_backend *self) {
    half_bits *room = device_buffer(self, self->unpacked_bytes);
    for (step *s = self->steps; room && s < self->steps + self->prog->op_count; s++) {
        for (projection *p = s->projections; p < s->projections + STEP_PROJECTIONS; p++) {
            if (!p->may_unpack || s->offloaded)
                continue;
            unpack_projection(self, p, room);
            p->unpacked = room;
            room += unpacked_size(p) / sizeof *room;
        }
    }
}
