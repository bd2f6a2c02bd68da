/* A horizontal pass and then a vertical one, each rounded to bytes. Weights are in fixed point. */
#include "image/formats.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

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

static double triangle(double x) {
    return fmax(1 - fabs(x), 0);
}

static double sinc(double x) {
    return x == 0 ? 1 : sin(x * M_PI) / (x * M_PI);
}

static double lanczos(double x) {
    return fabs(x) < 3 ? sinc(x) * sinc(x / 3) : 0;
}

typedef struct kernel {
    double (*at)(double x);
    int radius;
} kernel;

static const kernel kernels[] = {
    [IMAGE_BICUBIC] = {cubic, 2}, [IMAGE_BILINEAR] = {triangle, 1}, [IMAGE_LANCZOS] = {lanczos, 3}};

static void place_taps(taps *t, const kernel *k, int output, double step, int inputs) {
    double center = (output + 0.5) * step, widening = fmax(step, 1), total = 0;
    t->first = MAX((int)(center - k->radius * widening + 0.5), 0);
    t->count = MIN((int)(center + k->radius * widening + 0.5), inputs) - t->first;
    for (int i = 0; i < t->count; i++)
        total += k->at((t->first + i - center + 0.5) / widening);
    for (int i = 0; i < t->count; i++)
        t->weights[i] =
            (int32_t)lround(k->at((t->first + i - center + 0.5) / widening) / total * (1 << WEIGHT_BITS));
}

static uint8_t convolve(const taps *t, const uint8_t *first, size_t stride) {
    int32_t sum = 1 << (WEIGHT_BITS - 1);
    for (int i = 0; i < t->count; i++)
        sum += t->weights[i] * first[i * stride];
    return (uint8_t)MIN(MAX(sum, 0) >> WEIGHT_BITS, 255);
}

/* Resizes the middle axis: `in` is [lines][inputs][run], and `out` is [lines][outputs][run]. */
static bool resize_axis(uint8_t *out, const uint8_t *in, size_t lines, int inputs, int outputs, size_t run,
                        const kernel *k, error *err) {
    if (inputs == outputs) {
        memcpy(out, in, lines * inputs * run);
        return true;
    }
    double step = (double)inputs / outputs;
    size_t most = 2 * (size_t)k->radius * (size_t)ceil(step) + 1;
    taps *all = calloc(outputs, sizeof *all);
    int32_t *weights = calloc(outputs * most, sizeof *weights);
    bool ok = (all && weights) || fail_memory(err);
    for (int i = 0; ok && i < outputs; i++) {
        all[i].weights = weights + i * most;
        place_taps(&all[i], k, i, step, inputs);
    }
    for (size_t line = 0; ok && line < lines; line++, in += inputs * run) {
        for (const taps *t = all; t < all + outputs; t++)
            for (size_t i = 0; i < run; i++)
                *out++ = convolve(t, in + t->first * run + i, run);
        ok = image_continue(line, err);
    }
    free(all);
    free(weights);
    return ok;
}

bool image_resize(image *out, const image *from, int width, int height, image_filter filter, error *err) {
    size_t across_size = (size_t)width * from->height * 3;
    if (!image_allocate(out, width, height, err))
        return false;
    uint8_t *across = NULL;
    bool ok =
        account_charge(across_size, err) && ((across = malloc(across_size)) || fail_memory(err)) &&
        resize_axis(across, from->pixels, from->height, from->width, width, 3, &kernels[filter], err) &&
        resize_axis(out->pixels, across, 1, from->height, height, (size_t)width * 3, &kernels[filter], err);
    free(across);
    if (!ok)
        image_free(out);
    return ok;
}
