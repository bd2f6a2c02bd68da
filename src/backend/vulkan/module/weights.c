/* Puts weights on the device in the layout of shaders/weights.glsl, or only counts their bytes. */
#include <stdlib.h>

#include "backend/vulkan/module/state.h"

enum {
    READ_BYTES = 2 << 20, /* at a time, which the host's cache can hold while they are cut */
};

/* The bytes of a block that lie before its codes, or if negative, after them. */
static const int8_t head_sizes[TYPE_LIMIT] = {
    [TYPE_Q4_0] = 2,    [TYPE_Q4_1] = 4,   [TYPE_Q5_0] = 6,   [TYPE_Q5_1] = 8,    [TYPE_Q8_0] = 2,
    [TYPE_Q2_K] = -4,   [TYPE_Q3_K] = -14, [TYPE_Q6_K] = -2,  [TYPE_IQ4_NL] = 2,  [TYPE_IQ4_XS] = 8,
    [TYPE_IQ2_XXS] = 2, [TYPE_IQ2_XS] = 2, [TYPE_IQ2_S] = 2,  [TYPE_IQ3_XXS] = 2, [TYPE_IQ3_S] = 2,
    [TYPE_IQ1_S] = 2,   [TYPE_TQ1_0] = -2, [TYPE_TQ2_0] = -2, [TYPE_MXFP4] = 1,   [TYPE_NVFP4] = 4,
    [TYPE_Q1_0] = 2,    [TYPE_Q2_0] = 2,
};

static block_cut cut_of(tensor_type type) {
    int values = MAX(type_layout_of(type)->block_values, GROUP_VALUES), head = abs(head_sizes[type]);
    return (block_cut){values, head_sizes[type] > 0 ? head : 0,
                       (int)type_row_bytes(type, (size_t)values) - head, head};
}

size_t blocks_before(const matrix *m, int place, int row) {
    return ((size_t)place * ROUND_UP(m->outputs, 4) + row) * CEIL_DIV(m->inputs, m->cut.values);
}

size_t matrix_heads_at(const matrix *m) {
    return blocks_before(m, m->count, 0) * m->cut.body_bytes;
}

size_t matrix_bytes(const matrix *m) {
    return matrix_heads_at(m) + blocks_before(m, m->count, 0) * m->cut.head_bytes;
}

address load_floats(vulkan_backend *self, const float *values, size_t count) {
    if (!values)
        return 0;
    address room = device_buffer(&self->queue, count * sizeof *values);
    self->base.weight_bytes += count * sizeof *values;
    upload(&self->queue, room, values, count * sizeof *values);
    return room;
}

matrix describe_matrix(vulkan_backend *self, linear part, int index, int pieces) {
    const tensor *t = part.weight;
    int outputs = (int)t->dims[1] / pieces;
    matrix m = {t, index * outputs, (int)t->dims[0], outputs, (int)t->dims[2], .cut = cut_of(t->type)};
    m.codebook = load_codebook(self, t->type);
    m.bias = load_floats(self, part.bias ? part.bias + m.first_row : NULL, (size_t)m.count * outputs);
    m.scales = load_floats(self, t->scales, (size_t)m.count);
    return m;
}

static void cut_row(block_cut cut, const uint8_t *from, size_t bytes, size_t blocks, uint8_t *bodies,
                    uint8_t *heads) {
    size_t body = (size_t)cut.body_bytes, head = (size_t)cut.head_bytes;
    if (!head) {
        memcpy(bodies, from, bytes);
        memset(bodies + bytes, 0, blocks * body - bytes);
        return;
    }
    for (size_t i = 0; i < blocks; i++, from += body + head) {
        memcpy(bodies + i * body, from + cut.body_at, body);
        memcpy(heads + i * head, cut.body_at ? from : from + body, head);
    }
}

/* Reading the file, rather than its mapping, leaves no second copy resident on unified memory. */
static void send_rows(vulkan_backend *self, const matrix *m, int expert, int first, int count,
                      uint8_t *scratch) {
    device_queue *q = &self->queue;
    const tensor *t = m->source;
    size_t row_bytes = type_row_bytes(t->type, t->dims[0]), blocks = blocks_before(m, 0, 1);
    size_t bodies = blocks * m->cut.body_bytes, heads = blocks * m->cut.head_bytes;
    host_memory staging = staging_take(q, count * (bodies + heads));
    uint8_t *to = staging.at;
    for (size_t row = 0, together = READ_BYTES / row_bytes + 1; row < (size_t)count; row++) {
        size_t offset = (expert * t->dims[1] + m->first_row + first + row) * row_bytes;
        if (row % together == 0 &&
            !tensor_read(t, offset, scratch, MIN(together, count - row) * row_bytes, &self->load_error)) {
            note(q, VK_ERROR_INITIALIZATION_FAILED);
            return;
        }
        cut_row(m->cut, scratch + row % together * row_bytes, row_bytes, blocks, to + row * bodies,
                to + count * bodies + row * heads);
    }
    size_t before = blocks_before(m, expert, first);
    queue_copy(q, m->weights + before * m->cut.body_bytes, staging.on_device, count * bodies);
    queue_beside(q);
    queue_copy(q, m->weights + matrix_heads_at(m) + before * m->cut.head_bytes,
               staging.on_device + count * bodies, count * heads);
}

/* A row has at most 2^18 values, so the staging buffer holds several. */
void load_weights(vulkan_backend *self, matrix *m) {
    device_queue *q = &self->queue;
    m->weights = device_buffer(q, matrix_bytes(m));
    self->base.weight_bytes += matrix_bytes(m);
    if (!is_live(q))
        return;
    size_t row_bytes = blocks_before(m, 0, 1) * (m->cut.body_bytes + m->cut.head_bytes);
    uint8_t *scratch = malloc(READ_BYTES + row_bytes);
    if (!scratch) {
        note(q, VK_ERROR_OUT_OF_HOST_MEMORY);
        return;
    }
    for (int expert = 0, most = (int)(STAGING_BYTES / row_bytes); expert < m->count; expert++)
        for (int row = 0; row < m->outputs && is_live(q); row += most)
            send_rows(self, m, expert, row, MIN(most, m->outputs - row), scratch);
    free(scratch);
}
