#include "backend/cpu/hadamard.h"

#include <math.h>

enum {
    RUN = HADAMARD_MIN_BLOCK, /* loops of this fixed length are vectorized */
};

/* One round of the transform of a run. Five of these make the whole. */
static void butterflies(float *restrict out, const float *restrict in, float scale) {
    for (int i = 0; i < RUN / 2; i++) {
        out[i] = (in[2 * i] + in[2 * i + 1]) * scale;
        out[RUN / 2 + i] = (in[2 * i] - in[2 * i + 1]) * scale;
    }
}

static void combine_runs(float *restrict low, float *restrict high) {
    for (int i = 0; i < RUN; i++) {
        float sum = low[i] + high[i];
        high[i] = low[i] - high[i];
        low[i] = sum;
    }
}

void hadamard_transform(float *values, int count, float scale) {
    for (int at = 0; at < count; at += RUN) {
        float a[RUN], b[RUN];
        butterflies(a, values + at, 1);
        butterflies(b, a, 1);
        butterflies(a, b, 1);
        butterflies(b, a, 1);
        butterflies(values + at, b, scale);
    }
    for (int distance = RUN; distance < count; distance *= 2)
        for (int at = 0; at < count; at += RUN)
            if (!(at & distance))
                combine_runs(values + at, values + at + distance);
}

void hadamard_rotate_block(const hadamard *how, const float *row, int first, float *out) {
    for (int i = first; i < first + how->block; i++)
        out[i - first] = row[how->order ? how->order[i] : i] * (how->signs ? how->signs[i] : 1);
    hadamard_transform(out, how->block, 1 / sqrtf((float)how->block));
}

void hadamard_restore(const hadamard *how, float *row, int width) {
    for (int at = 0; at < width; at += how->block)
        hadamard_transform(row + at, how->block, 1 / sqrtf((float)how->block));
    for (int i = 0; how->signs && i < width; i++)
        row[i] *= how->signs[i];
}
