#include "model/pooler.h"

#include <math.h>
#include <string.h>

#include "backend/backend.h"

static double dot(const float *a, const float *b, int count) {
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static float classify(const pooler *self, const float *row) {
    double score = self->score.bias[0];
    for (int i = 0; i < self->width; i++) {
        const float *weights = self->hidden.weight + (size_t)i * self->width;
        score += self->score.weight[i] * tanh(dot(weights, row, self->width) + self->hidden.bias[i]);
    }
    return (float)score;
}

void pooler_add(const pooler *self, const float *row, int position, int length, float *scratch, float *out) {
    bool averages = self->kind == POOLING_MEAN;
    if (!averages && position != (self->kind == POOLING_LAST ? length - 1 : 0))
        return;
    if (self->last_norm.weight) {
        backend_normalize_on_host(&self->last_norm, row, self->width, scratch);
        row = scratch;
    }
    if (self->kind == POOLING_RANK)
        *out = classify(self, row);
    else if (!averages || position == 0)
        memcpy(out, row, (size_t)self->width * sizeof *out);
    else
        for (int i = 0; i < self->width; i++)
            out[i] += row[i];
    for (int i = 0; averages && position == length - 1 && i < self->width; i++)
        out[i] /= (float)length;
}

void vector_normalize(float *values, int count) {
    double length = sqrt(dot(values, values, count));
    for (int i = 0; length > 0 && i < count; i++)
        values[i] = (float)(values[i] / length);
}
