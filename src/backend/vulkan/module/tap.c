/* Shows products' inputs to a batch's tap, as the f16 values that the shaders multiply. */
#include <stdlib.h>

#include "backend/gpu/tap.h"
#include "backend/offload/host_weights.h"
#include "backend/vulkan/module/state.h"
#include "quant/quant.h"

void widen_operand(const void *operand, int rows, int width, float *out) {
    for (size_t row = 0; row < (size_t)rows; row++)
        quant_decode(TYPE_F16, (const uint8_t *)operand + row * operand_row_bytes(width), out + row * width,
                     (size_t)width);
}

/* A copy of device memory, or NULL once the backend has failed. */
static void *copy_of(device_queue *q, address from, size_t bytes) {
    void *copy = calloc(bytes, 1);
    if (note(q, copy ? VK_SUCCESS : VK_ERROR_OUT_OF_HOST_MEMORY))
        download(q, copy, from, bytes);
    if (is_live(q))
        return copy;
    free(copy);
    return NULL;
}

static float *values_of(device_queue *q, address operand, int rows, int width, float factor) {
    size_t count = (size_t)rows * width;
    void *halves = copy_of(q, operand, rows * operand_row_bytes(width));
    float *values = halves ? calloc(count, sizeof *values) : NULL;
    note(q, values ? VK_SUCCESS : VK_ERROR_OUT_OF_HOST_MEMORY);
    if (values)
        widen_operand(halves, rows, width, values);
    for (size_t i = 0; values && i < count; i++)
        values[i] *= factor;
    free(halves);
    return values;
}

void tap_product(const pass *p, const matrix *parts, int count, address operand, float factor) {
    const tap *watcher = p->work->tap;
    if (!watcher)
        return;
    float *values = values_of(p->queue, operand, p->rows, parts->inputs, factor);
    for (int i = 0; values && i < count; i++)
        if (!i || parts[i].source != parts[i - 1].source)
            watcher->see(watcher->context, parts[i].source, values, p->rows);
    free(values);
}

void tap_experts(const pass *p, const step *s) {
    const tap *watcher = p->work->tap;
    const experts_op *e = &s->source->experts;
    if (!watcher || !watcher->see_expert)
        return;
    int count = p->rows * e->used, width = s->source->in_width, hidden_width = (int)e->down->dims[0];
    host_route *routes = copy_of(p->queue, p->self->routes, (size_t)count * sizeof *routes);
    float *inputs = values_of(p->queue, p->self->operands[s->source->in], p->rows, width, 1);
    float *hidden = values_of(p->queue, p->self->hidden, count, hidden_width, HIDDEN_SCALE);
    for (int i = 0; routes && inputs && hidden && i < count; i++)
        tap_route(watcher, e, i, routes[i].expert, inputs, hidden + (size_t)i * hidden_width);
    free(routes);
    free(inputs);
    free(hidden);
}
