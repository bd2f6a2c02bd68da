#include "quant/affine.h"

#include <math.h>

#include "base/util.h"

enum {
    RUN = 8, /* this many codes fill whole bytes at any width */
};

typedef struct grid {
    float scale, bias;
} grid;

/* Code 0 is the value of the largest magnitude, and the step is adjusted so that another code is exactly 0.
 */
static grid fit_grid(const float *values, int count, float top_code) {
    float low = values[0], high = values[0];
    for (int i = 1; i < count; i++) {
        low = MIN(values[i], low);
        high = MAX(values[i], high);
    }
    float step = MAX((high - low) / top_code, 1e-7f);
    grid g = fabsf(low) > fabsf(high) ? (grid){step, low} : (grid){-step, high};
    float steps_from_zero = rintf(g.bias / g.scale);
    return steps_from_zero == 0 ? (grid){g.scale, 0} : (grid){g.bias / steps_from_zero, g.bias};
}

static uint64_t pack_run(const float *values, grid g, int bits, float top_code) {
    int32_t codes[RUN];
    for (int i = 0; i < RUN; i++) {
        float exact = (values[i] - g.bias) / g.scale;
        exact = MIN(MAX(exact, 0), top_code);
        codes[i] = (int32_t)((exact + 0x1p23f) - 0x1p23f); /* to the nearest, ties to even */
    }
    uint64_t packed = 0;
    for (int i = 0; i < RUN; i++)
        packed |= (uint64_t)codes[i] << (i * bits);
    return packed;
}

void affine_encode(affine_layout layout, const float *values, size_t groups, uint8_t *codes, float *scales,
                   float *biases) {
    float top_code = (float)((1 << layout.bits) - 1);
    for (size_t group = 0; group < groups; group++) {
        grid g = fit_grid(values, layout.group_size, top_code);
        scales[group] = g.scale;
        biases[group] = g.bias;
        for (int i = 0; i < layout.group_size; i += RUN, values += RUN) {
            uint64_t packed = pack_run(values, g, layout.bits, top_code);
            for (int byte = 0; byte < layout.bits; byte++)
                *codes++ = (uint8_t)(packed >> 8 * byte);
        }
    }
}
