/* The methods for blocks with one scale. */
#pragma once

#include "base/half.h"
#include "quant/lanes/fit_line.h"
#include "quant/lanes/fit_scale.h"

/* Rounds toward zero. A step too small to invert makes infinities and NaNs here; they become code 0. */
ALWAYS_INLINE ints truncated_code(floats v, float top) {
    return to_ints(lesser(or_zero(magnitude(v) < INFINITY, v), splat(top)));
}

static void choose_centered(tile *t) {
    float center = (float)(1 << (t->bits - 1));
    if (t->weighted) {
        floats weights[SMALL_BLOCK];
        scale_fit fit =
            fit_centered(weigh_by_importance(weights, t, 0, SMALL_BLOCK, t->row_mean_square), center);
        t->d = fit.scale;
        fitted_centered_codes(t->codes, t->x, SMALL_BLOCK, &fit, center);
        return;
    }
    t->d = extreme(t->x, SMALL_BLOCK) / -center;
    floats multiplier = inverse_or_zero(t->d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        t->codes[i] = truncated_code(t->x[i] * multiplier + (center + 0.5f), 2 * center - 1);
}

static void choose_offset(tile *t) {
    float top = (float)((1 << t->bits) - 1);
    if (t->weighted) {
        floats weights[SMALL_BLOCK];
        group g = weigh_by_importance(weights, t, 0, SMALL_BLOCK, t->row_mean_square);
        line_fit fit = fit_line(g, top, &weighted_sweep);
        t->d = fit.best.scale;
        t->dmin = fit.best.offset;
        fitted_line_codes(t->codes, t->x, SMALL_BLOCK, &fit, top);
        return;
    }
    floats low, high;
    find_range(t->x, SMALL_BLOCK, &low, &high);
    t->d = (high - low) / top;
    t->dmin = low;
    floats multiplier = inverse_or_zero(t->d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        t->codes[i] = truncated_code((t->x[i] - low) * multiplier + 0.5f, top);
}

/* Importance is not used. Ties round away from zero. */
static void choose_bytes(tile *t) {
    const floats almost_half = splat(0x1.fffffep-2f); /* a whole half would carry 0.49999997 up to 1 */
    t->d = magnitude(extreme(t->x, SMALL_BLOCK)) / 127;
    floats multiplier = inverse_or_zero(t->d);
    for (int i = 0; i < SMALL_BLOCK; i++) {
        floats v = t->x[i] * multiplier;
        t->codes[i] = truncated_code(v + (floats)(((ints)v & INT32_MIN) | (ints)almost_half), 127) & 255;
    }
}

static void choose_levels(tile *t) {
    level_tables tables = make_level_tables();
    floats weights[SMALL_BLOCK];
    group g = t->weighted
                  ? weigh_by_importance(weights, t, 0, SMALL_BLOCK, 2 * mean_square(t->x, SMALL_BLOCK, 1))
                  : weigh_by_square(weights, t->x, SMALL_BLOCK);
    t->d = fit_levels(&tables, g);
    round_to_levels(t->codes, &tables, t->x, SMALL_BLOCK, t->d);
}

/* The scale is the power of two that puts the largest value between the levels 8 and 16. A tie goes toward
 * zero. Importance is not used. */
static void choose_mxfp4(tile *t) {
    floats peak = magnitude(extreme(t->x, SMALL_BLOCK)), step;
    for (int lane = 0; lane < LANES; lane++) {
        /* An exponent too low to store wraps around as in llama.cpp, and all its codes are 0. But 255 means
         * NaN. */
        int exponent = peak[lane] > 0 ? (int)floorf(log2f(peak[lane])) + 125 : 0;
        uint8_t stored = exponent == -1 ? 0 : (uint8_t)exponent;
        t->scales[0][lane] = stored;
        step[lane] = float_from_bits(mxfp4_scale_bits(stored));
    }
    for (int i = 0; i < SMALL_BLOCK; i++) {
        floats size = magnitude(t->x[i]), least = size;
        ints code = {0};
#pragma GCC unroll 8
        for (int k = 1; k < 8; k++) {
            floats miss = magnitude((float)fp4_levels[k] * step - size);
            code -= miss < least;
            least = lesser(miss, least);
        }
        t->codes[i] = code | ((t->x[i] < 0) & (code > 0) & 8);
    }
}

/* -1, 0 or 1 times the largest magnitude, in a block of any size. Importance is not used. */
static void choose_ternary(tile *t) {
    int size = type_layout_of(t->type)->block_values;
    t->d = magnitude(extreme(t->x, size));
    floats multiplier = inverse_or_zero(t->d);
    multiplier = or_zero(multiplier < INFINITY, multiplier);
    for (int i = 0; i < size; i++)
        t->codes[i] = 1 - (t->x[i] * multiplier >= 0.5f) + (t->x[i] * multiplier <= -0.5f);
}
