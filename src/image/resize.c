/* A horizontal pass and then a vertical one, each rounded to bytes. Weights are in fixed point. */
#include "image/formats.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"

enum {
    WEIGHT_BITS = 22,
};

/* The filter taps of one output pixel along an axis. */
typedef struct taps {
    int first, count;
    int32_t *weights;
} taps;

/* The cubic convolution kernel of Keys (1981), with a = -0.5. */
static double cubic(double x) {
    x = fabs(x);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static void place_taps(taps *t, int output, double step, int inputs) {
    double center = (output + 0.5) * step, widening = fmax(step, 1), total = 0;
    t->first = MAX((int)(center - 2 * widening + 0.5), 0);
    t->count = MIN((int)(center + 2 * widening + 0.5), inputs) - t->first;
    for (int i = 0; i < t->count; i++)
        total += cubic((t->first + i - center + 0.5) / widening);
    for (int i = 0; i < t->count; i++)
        t->weights[i] =
            (int32_t)lround(cubic((t->first + i - center + 0.5) / widening) / total * (1 << WEIGHT_BITS));
}

static uint8_t filter(const taps *t, const uint8_t *first, size_t stride) {
    int32_t sum = 1 << (WEIGHT_BITS - 1);
    for (int i = 0; i < t->count; i++)
        sum += t->weights[i] * first[i * stride];
    return (uint8_t)MIN(MAX(sum, 0) >> WEIGHT_BITS, 255);
}

/* Resizes the middle axis: `in` is [lines][inputs][run], and `out` is [lines][outputs][run]. */
static bool resize_axis(uint8_t *out, const uint8_t *in, size_t lines, int inputs, int outputs, size_t run,
                        error *err) {
    double step = (double)inputs / outputs;
    size_t most = 4 * (size_t)ceil(step) + 1;
    taps *all = calloc(outputs, sizeof *all);
    int32_t *weights = calloc(outputs * most, sizeof *weights);
    bool ok = (all && weights) || fail_memory(err);
    for (int i = 0; ok && i < outputs; i++) {
        all[i].weights = weights + i * most;
        place_taps(&all[i], i, step, inputs);
    }
    for (size_t line = 0; ok && line < lines; line++, in += inputs * run) {
        for (const taps *t = all; t < all + outputs; t++)
            for (size_t i = 0; i < run; i++)
                *out++ = filter(t, in + t->first * run + i, run);
        ok = image_continue(line, err);
    }
    free(all);
    free(weights);
    return ok;
}

bool image_resize(image *out, const image *from, int width, int height, error *err) {
    size_t across_size = (size_t)width * from->height * 3;
    if (!image_allocate(out, width, height, err))
        return false;
    uint8_t *across = NULL;
    bool ok = account_charge(across_size, err) && ((across = malloc(across_size)) || fail_memory(err)) &&
              resize_axis(across, from->pixels, from->height, from->width, width, 3, err) &&
              resize_axis(out->pixels, across, 1, from->height, height, (size_t)width * 3, err);
    free(across);
    if (!ok)
        image_free(out);
    return ok;
}
