/* Shows matmul inputs to a batch's tap, as the f16 values that the kernels multiply. */
#include <stdlib.h>

#include "backend/cuda/module/state.h"
#include "base/half.h"

/* A copy of device memory, or NULL once the backend has failed. */
static void *download(cuda_backend *self, const void *from, size_t bytes) {
    void *copy = calloc(bytes, 1);
    if (note(self, copy ? cudaSuccess : cudaErrorMemoryAllocation))
        device_copy(self, copy, from, bytes);
    if (device_finish(self, NULL))
        return copy;
    free(copy);
    return NULL;
}

static float *download_operand(cuda_backend *self, const half_bits *operand, int rows,
                               const product *reader) {
    size_t width = (size_t)reader->parts[0].inputs, stride = (size_t)operand_stride((int)width);
    half_bits *halves = download(self, operand, rows * stride * sizeof *halves);
    float *values = halves ? malloc(rows * width * sizeof *values) : NULL;
    note(self, values ? cudaSuccess : cudaErrorMemoryAllocation);
    for (size_t row = 0; values && row < (size_t)rows; row++)
        for (size_t k = 0; k < width; k++)
            values[row * width + k] =
                f16_to_f32(halves[row * stride + operand_place((int)k)]) * reader->scale;
    free(halves);
    return values;
}

bool tap_product(cuda_backend *self, const batch *tapped, const product *work, const linear *parts) {
    float *values = download_operand(self, work->operand, work->rows, work);
    bool goes_on = values != NULL;
    for (int i = 0; values && i < work->part_count; i++) {
        tapped->tap->see(tapped->tap->context, parts[i].weight, values, work->rows);
        goes_on = goes_on && parts[i].weight != tapped->tap_until;
    }
    free(values);
    return goes_on;
}

void tap_experts(cuda_backend *self, const tap *watcher, const step *s, const half_bits *input, int rows) {
    const experts_op *e = &s->source->experts;
    int count = rows * e->used;
    expert_route *routes = download(self, self->routes, (size_t)count * sizeof *routes);
    float *inputs = download_operand(self, input, rows, &s->projections[0].work);
    float *hidden = download_operand(self, self->hidden, count, &s->projections[1].work);
    for (int i = 0; routes && inputs && hidden && i < count; i++) {
        const float *row = inputs + (size_t)(i / e->used) * e->up->dims[0];
        watcher->see_expert(watcher->context, e->gate, routes[i].expert, row);
        watcher->see_expert(watcher->context, e->up, routes[i].expert, row);
        watcher->see_expert(watcher->context, e->down, routes[i].expert,
                            hidden + routes[i].place * e->down->dims[0]);
    }
    free(routes);
    free(inputs);
    free(hidden);
}
