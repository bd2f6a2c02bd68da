/* Shows matmul inputs to a batch's tap, as the f16 values that the kernels multiply. */
#include <stdlib.h>

#include "backend/cuda/module/state.h"
#include "backend/gpu/tap.h"
#include "base/half.h"

void *download(cuda_backend *self, const void *from, size_t bytes) {
    void *copy = calloc(bytes, 1);
    if (note(self, copy ? cudaSuccess : cudaErrorMemoryAllocation))
        device_copy(self, copy, from, bytes);
    if (device_finish(self, NULL))
        return copy;
    free(copy);
    return NULL;
}

float *download_operand(cuda_backend *self, const half_bits *operand, int rows, const product *reader) {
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

void tap_product(cuda_backend *self, const tap *watcher, const projection *weights, const product *work) {
    if (!weights->sources[0])
        return;
    float *values = download_operand(self, work->operand, work->rows, work);
    for (int i = 0; values && i < work->part_count; i++)
        if (!i || weights->sources[i] != weights->sources[i - 1])
            watcher->see(watcher->context, weights->sources[i], values, work->rows);
    free(values);
}

void tap_experts(cuda_backend *self, const tap *watcher, const step *s, int rows) {
    if (!watcher->see_expert)
        return;
    int count = rows * s->source->experts.used;
    expert_route *routes = download(self, self->routes, (size_t)count * sizeof *routes);
    float *inputs =
        download_operand(self, self->operands[s->source->in], rows, &s->projections[PROJECT_IN].work);
    float *hidden = download_operand(self, self->hidden, count, &s->projections[PROJECT_OUT].work);
    for (int i = 0; routes && inputs && hidden && i < count; i++)
        tap_route(watcher, &s->source->experts, i, routes[i].expert, inputs,
                  hidden + routes[i].place * s->source->experts.down->dims[0]);
    free(routes);
    free(inputs);
    free(hidden);
}
