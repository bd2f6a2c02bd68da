#include "model/pooler.h"

#include <math.h>
#include <string.h>

#include "base/util.h"
#include "model/builder_state.h"

enum {
    LANES = 8, /* separate sums, which the compiler can keep in vectors */
};

static double dot(const float *a, const float *b, int count) {
    double lanes[LANES] = {0}, sum = 0;
    for (; count >= LANES; count -= LANES, a += LANES, b += LANES)
        for (int i = 0; i < LANES; i++)
            lanes[i] += (double)a[i] * b[i];
    for (int i = 0; i < LANES; i++)
        sum += lanes[i] + (i < count ? (double)a[i] * b[i] : 0);
    return sum;
}

static void add_layer(pooler *self, builder *b, const char *name, bool has_tanh) {
    const tensor *weight = builder_tensor(b, name, ".weight");
    if (weight)
        self->layers[self->layer_count++] =
            (dense_layer){builder_values(b, name, ".weight"), builder_values(b, name, ".bias"),
                          (int)weight->dims[1], has_tanh};
}

bool model_pooler(model *m, pooler *out, error *err) {
    const model_shape *s = &m->shape;
    builder b = {.model = m, .shape = s, .layer = -1};
    bool ranks = s->pooling == POOLING_RANK;
    *out = (pooler){
        .rows = !ranks                     ? s->pooling
                : s->family->bidirectional ? POOLING_FIRST
                                           : POOLING_LAST,
        .width = s->width,
        .last_norm = builder_norm(&b, "output_norm"),
        .ranks = ranks,
    };
    add_layer(out, &b, ranks ? "cls" : "dense_2", ranks || s->dense[0].has_tanh);
    add_layer(out, &b, ranks ? "cls.output" : "dense_3", !ranks && s->dense[1].has_tanh);
    return !b.failed || fail_memory(err);
}

int pooler_size(const pooler *self) {
    return self->ranks ? 1 : self->layer_count ? self->layers[self->layer_count - 1].outputs : self->width;
}

/* The pooled row comes first, then a normed row, and then each layer's outputs. */
size_t pooler_scratch_size(const pooler *self) {
    size_t size = 2 * (size_t)self->width;
    for (int i = 0; i < self->layer_count; i++)
        size += (size_t)self->layers[i].outputs;
    return size;
}

static void finish(const pooler *self, const float *values, float *spare, float *out) {
    int count = self->width;
    for (const dense_layer *layer = self->layers; layer < self->layers + self->layer_count; layer++) {
        for (int i = 0; i < layer->outputs; i++) {
            double sum =
                dot(layer->weight + (size_t)i * count, values, count) + (layer->bias ? layer->bias[i] : 0);
            spare[i] = (float)(layer->has_tanh ? tanh(sum) : sum);
        }
        values = spare;
        count = layer->outputs;
        spare += count;
    }
    if (self->ranks)
        *out = values[0] - (count > 1 ? values[1] : 0);
    else
        memcpy(out, values, (size_t)count * sizeof *out);
}

void pooler_add(const pooler *self, const float *row, int position, int length, float *scratch, float *out) {
    bool averages = self->rows == POOLING_MEAN;
    if (!averages && position != (self->rows == POOLING_LAST ? length - 1 : 0))
        return;
    float *pooled = scratch, *normed = pooled + self->width;
    if (self->last_norm.weight) {
        backend_normalize_on_host(&self->last_norm, row, self->width, normed);
        row = normed;
    }
    for (int i = 0; i < self->width; i++)
        pooled[i] = averages && position ? pooled[i] + row[i] : row[i];
    if (averages && position < length - 1)
        return;
    for (int i = 0; averages && i < self->width; i++)
        pooled[i] /= (float)length;
    finish(self, pooled, normed + self->width, out);
}

void vector_normalize(float *values, int count) {
    double length = sqrt(dot(values, values, count));
    for (int i = 0; length > 0 && i < count; i++)
        values[i] = (float)(values[i] / length);
}
