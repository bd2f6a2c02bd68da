/* Fitting x = scale * level to a group. Each search rounds the group with several multipliers, solves for the
 * scale by weighted least squares, and keeps the best.
 *
 * The candidates and the order of every sum and product decide the bytes: (w * x) * l is not w * (x * l). */
#pragma once

#include <math.h>

#include "quant/lanes/tile.h"

/* A group whose values are all smaller than this counts as zero. */
#define NEGLIGIBLE 1e-15f

/* Weighted sums over a group. The best scale is cross / norm, and it removes cross^2 / norm of the error. */
typedef struct moments {
    floats cross; /* of x * level */
    floats norm;  /* of level^2 */
} moments;

typedef struct scale_fit {
    floats scale;
    floats gain;       /* the error removed */
    floats multiplier; /* what the values were multiplied by to be rounded */
    ints empty;
} scale_fit;

ALWAYS_INLINE moments add_moments(moments m, floats x, floats weight, floats level) {
    return (moments){m.cross + weight * x * level, m.norm + weight * level * level};
}

ALWAYS_INLINE floats best_scale(moments m) {
    return or_zero(m.norm > 0, m.cross / m.norm);
}

ALWAYS_INLINE ints improves_on(moments m, floats gain) {
    return (m.norm > 0) & (m.cross * m.cross > gain * m.norm);
}

ALWAYS_INLINE void keep_if_better(scale_fit *fit, moments m, floats multiplier) {
    ints better = improves_on(m, fit->gain);
    floats scale = m.cross / m.norm;
    fit->scale = choose(better, scale, fit->scale);
    fit->gain = choose(better, scale * m.cross, fit->gain);
    fit->multiplier = choose(better, multiplier, fit->multiplier);
}

/* Evenly spaced levels, from -center to center - 1. */

ALWAYS_INLINE floats centered_level(floats v, float center) {
    return clamp(nearest(v), -center, center - 1);
}

ALWAYS_INLINE moments centered_moments(group g, const floats *weighted_x, floats multiplier, float center) {
    moments m = {0};
#pragma GCC unroll 4
    for (int i = 0; i < g.size; i++) {
        floats level = centered_level(multiplier * g.x[i], center);
        m.cross += weighted_x[i] * level;
        m.norm += g.weights[i] * level * level;
    }
    return m;
}

/* Maps the value of the largest magnitude to the negative end, which has one level more, and tries scales
 * within 0.9 of a level of that. */
static scale_fit fit_centered(group g, float center) {
    floats weighted_x[MAX_GROUP_SIZE];
    for (int i = 0; i < g.size; i++)
        weighted_x[i] = g.weights[i] * g.x[i];
    floats peak = extreme(g.x, g.size), multiplier = -center / peak;
    moments m = centered_moments(g, weighted_x, multiplier, center);
    floats scale = or_zero(m.norm != 0, m.cross / m.norm);
    scale_fit fit = {scale, scale * m.cross, multiplier, magnitude(peak) < NEGLIGIBLE};
    for (int tenths = -9; tenths <= 9; tenths++) {
        if (tenths == 0)
            continue;
        multiplier = -(center + 0.1f * (float)tenths) / peak;
        keep_if_better(&fit, centered_moments(g, weighted_x, multiplier, center), multiplier);
    }
    fit.scale = or_zero(~fit.empty, fit.scale);
    return fit;
}

/* The codes that the fit was made with. */
static void fitted_centered_codes(ints *codes, const floats *x, int size, const scale_fit *fit,
                                  float center) {
    for (int i = 0; i < size; i++)
        codes[i] = ~fit->empty & to_ints(centered_level(fit->multiplier * x[i], center) + center);
}

/* The uneven levels of iq4_levels. */

/* A binary search over the midpoints between levels: table n holds those that step n may compare with. */
typedef struct level_tables {
    float midpoints[4][8];
    float even[8], odd[8];
} level_tables;

ALWAYS_INLINE level_tables make_level_tables(void) {
    level_tables tables = {0};
    for (int step = 0; step < 4; step++) {
        for (int i = 0; i < 1 << step; i++) {
            int above = (2 * i + 1) << (3 - step);
            tables.midpoints[step][i] = 0.5f * (float)(iq4_levels[above - 1] + iq4_levels[above]);
        }
    }
    for (int i = 0; i < 8; i++) {
        tables.even[i] = iq4_levels[2 * i];
        tables.odd[i] = iq4_levels[2 * i + 1];
    }
    return tables;
}

/* Returns the nearest level's code without its last bit; *even tells whether that is 0. A tie goes up. */
ALWAYS_INLINE ints nearest_level_pair(const level_tables *tables, floats v, ints *even) {
    ints pair = 1 + (v < tables->midpoints[0][0]);
    pair += pair + 1 + (v < look_up(tables->midpoints[1], pair));
    pair += pair + 1 + (v < look_up(tables->midpoints[2], pair));
    *even = v < look_up(tables->midpoints[3], pair);
    return pair;
}

ALWAYS_INLINE moments level_moments(const level_tables *tables, group g, floats multiplier) {
    moments m = {0};
    for (int i = 0; i < g.size; i++) {
        ints even, pair = nearest_level_pair(tables, multiplier * g.x[i], &even);
        floats level = choose(even, look_up(tables->even, pair), look_up(tables->odd, pair));
        m.cross += g.weights[i] * level * g.x[i];
        m.norm += g.weights[i] * level * level;
    }
    return m;
}

/* Tries the value of the largest magnitude at the top level, then within 7 of the bottom level. Returns the
 * scale. */
static floats fit_levels(const level_tables *tables, group g) {
    float lowest = iq4_levels[0];
    floats peak = extreme(g.x, g.size), multiplier = 1 / (-peak / lowest);
    moments m = level_moments(tables, g, multiplier);
    scale_fit fit = {best_scale(m), best_scale(m) * m.cross, multiplier, magnitude(peak) < NEGLIGIBLE};
    for (int shift = -7; shift <= 7; shift++) {
        multiplier = (lowest + (float)shift) / peak;
        keep_if_better(&fit, level_moments(tables, g, multiplier), multiplier);
    }
    return or_zero(~fit.empty, fit.scale);
}

static void round_to_levels(ints *codes, const level_tables *tables, const floats *x, int size, floats step) {
    floats multiplier = inverse_or_zero(step);
    for (int i = 0; i < size; i++) {
        ints even, pair = nearest_level_pair(tables, multiplier * x[i], &even);
        codes[i] = 2 * pair + 1 + even;
    }
}

/* Coordinate descent: move one value at a time to the level that suits the others' scale. */

enum {
    DESCENT_PASSES = 5
};

/* A value's level if it were rounded with the scale of the others, and the moments with and without it. */
typedef struct move {
    floats level;
    moments without, with;
    ints improves;
} move;

ALWAYS_INLINE move try_move(moments m, floats x, floats weight, floats level, float low, float high) {
    moments without = {m.cross - weight * x * level, m.norm - weight * level * level};
    floats moved = clamp(nearest(x * without.norm / without.cross), low, high);
    moments with = add_moments(without, x, weight, moved);
    ints gains = with.cross * with.cross * m.norm > m.cross * m.cross * with.norm;
    return (move){moved, without, with, (without.cross > 0) & (moved != level) & gains};
}

ALWAYS_INLINE moments choose_moments(ints mask, moments yes, moments no) {
    return (moments){choose(mask, yes.cross, no.cross), choose(mask, yes.norm, no.norm)};
}

/* Each move waits for the one before it, so several groups descend side by side to keep the processor busy.
 */
enum {
    DESCENT_GROUPS = 4,
    DESCENT_GROUP_SIZE = 16
};

static void descend_groups(const floats *x, floats *levels, moments sums[DESCENT_GROUPS], float center) {
    ints changed = ~(ints){0};
    for (int pass = 0; pass < DESCENT_PASSES && any(changed); pass++) {
        changed = (ints){0};
        for (int i = 0; i < DESCENT_GROUP_SIZE; i++) {
            for (int g = 0, at = i; g < DESCENT_GROUPS; g++, at += DESCENT_GROUP_SIZE) {
                move next = try_move(sums[g], x[at], x[at] * x[at], levels[at], -center, center - 1);
                ints take = next.improves & (next.with.norm > 0);
                levels[at] = choose(take, next.level, levels[at]);
                sums[g] = choose_moments(take, next.with, sums[g]);
                changed |= take;
            }
        }
    }
}

/* Fits DESCENT_GROUPS consecutive groups, weighted by square, and gives their scales and codes. */
static void fit_by_descent(floats *scales, ints *codes, const floats *x, float center) {
    floats levels[DESCENT_GROUPS * DESCENT_GROUP_SIZE];
    moments sums[DESCENT_GROUPS] = {0};
    ints used[DESCENT_GROUPS];
    for (int g = 0; g < DESCENT_GROUPS; g++) {
        int first = g * DESCENT_GROUP_SIZE;
        floats peak = extreme(x + first, DESCENT_GROUP_SIZE), multiplier = -center / peak;
        used[g] = magnitude(peak) >= NEGLIGIBLE;
        for (int i = first; i < first + DESCENT_GROUP_SIZE; i++) {
            levels[i] = centered_level(multiplier * x[i], center);
            sums[g] = add_moments(sums[g], x[i], x[i] * x[i], levels[i]);
        }
    }
    descend_groups(x, levels, sums, center);
    for (int g = 0; g < DESCENT_GROUPS; g++)
        scales[g] = or_zero(used[g], best_scale(sums[g]));
    for (int i = 0; i < DESCENT_GROUPS * DESCENT_GROUP_SIZE; i++)
        codes[i] = used[i / DESCENT_GROUP_SIZE] & to_ints(levels[i] + center);
}

/* Levels from 0 to `top`, for the scales and mins of a block. A negative value's level wraps around as a
 * byte. */

ALWAYS_INLINE floats largest_or_zero(const floats *x, int count) {
    floats largest = {0};
    for (int i = 0; i < count; i++)
        largest = greater(x[i], largest);
    return largest;
}

ALWAYS_INLINE floats unsigned_error(group g, floats multiplier, float top, bool wrap) {
    floats loss = {0}, step = 1 / multiplier;
    for (int i = 0; i < g.size; i++) {
        floats level = nearest(multiplier * g.x[i]);
        floats miss = g.x[i] - step * (wrap ? low_byte(level) : lesser(level, splat(top)));
        loss += g.weights[i] * miss * miss;
    }
    return loss;
}

static floats best_unsigned_multiplier(group g, floats peak, float top) {
    floats best = top / peak, least = unsigned_error(g, best, top, true);
    for (int tenths = -4; tenths <= 4; tenths++) {
        if (tenths == 0)
            continue;
        floats multiplier = (0.1f * (float)tenths + top) / peak,
               loss = unsigned_error(g, multiplier, top, false);
        best = choose(loss < least, multiplier, best);
        least = lesser(loss, least);
    }
    return best;
}

/* Gives the codes and returns the scale. */
static floats fit_unsigned(ints *codes, group g, float top) {
    floats peak = largest_or_zero(g.x, g.size), multiplier = best_unsigned_multiplier(g, peak, top);
    moments sums = {0};
    floats levels[MAX_GROUP_SIZE];
    for (int i = 0; i < g.size; i++) {
        floats level = lesser(nearest(multiplier * g.x[i]), splat(top));
        sums = add_moments(sums, g.x[i], g.weights[i], level);
        levels[i] = low_byte(level);
    }
    ints changed = ~(ints){0}, used = peak >= NEGLIGIBLE;
    for (int pass = 0; pass < DESCENT_PASSES && any(changed); pass++) {
        changed = (ints){0};
        for (int i = 0; i < g.size; i++) {
            move next = try_move(sums, g.x[i], g.weights[i], levels[i], -INFINITY, top);
            ints take = next.improves & (next.without.norm > 0);
            levels[i] = choose(take, low_byte(next.level), levels[i]);
            sums = choose_moments(take, next.with, sums);
            changed |= take;
        }
    }
    for (int i = 0; i < g.size; i++)
        codes[i] = used & to_ints(levels[i]);
    return or_zero(used, best_scale(sums));
}
