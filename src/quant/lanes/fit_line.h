/* Fitting x = scale * code + offset to a group, with codes from 0 to a top and an offset that is not
 * positive. As in fit_scale.h, the order of every operation decides the bytes. */
#pragma once

#include "quant/lanes/tile.h"

/* The candidates spread a group's range over top + first + i * stride codes, for i below count. */
typedef struct sweep {
    float first, stride;
    int count;
    bool absolute; /* judge by absolute, not squared, error */
} sweep;

/* The candidates that every type tries when there is an importance matrix. */
static const sweep weighted_sweep = {-0.9f, 0.05f, 37, false};

typedef struct line {
    floats scale, offset;
} line;

typedef struct line_fit {
    line best;
    floats multiplier,
        origin; /* the codes that it was fitted to are those nearest to (x - origin) * multiplier */
} line_fit;

ALWAYS_INLINE floats line_code(floats x, floats origin, floats multiplier, float top) {
    return clamp(nearest(multiplier * (x - origin)), 0, top);
}

ALWAYS_INLINE floats line_error(group g, const floats *codes, line l, bool absolute) {
    floats loss = {0};
#pragma GCC unroll 8
    for (int i = 0; i < g.size; i++) {
        floats miss = l.scale * codes[i] + l.offset - g.x[i];
        loss += g.weights[i] * (absolute ? magnitude(miss) : miss * miss);
    }
    return loss;
}

/* Weighted sums of 1, x, code, code^2 and code * x. */
typedef struct line_sums {
    floats weight, x, code, square, cross;
} line_sums;

ALWAYS_INLINE void round_and_sum(line_sums *sums, floats *restrict codes, group g, floats origin,
                                 floats multiplier, float top) {
    floats code = {0}, square = {0}, cross = {0};
#pragma GCC unroll 4
    for (int i = 0; i < g.size; i++) {
        codes[i] = line_code(g.x[i], origin, multiplier, top);
        floats weighted = g.weights[i] * codes[i];
        code += weighted;
        square += weighted * codes[i];
        cross += weighted * g.x[i];
    }
    sums->code = code;
    sums->square = square;
    sums->cross = cross;
}

/* Weighted least squares; through the origin if the offset would be positive. */
ALWAYS_INLINE line solve_line(const line_sums *s, ints *solvable) {
    floats determinant = s->weight * s->square - s->code * s->code;
    floats scale = (s->weight * s->cross - s->x * s->code) / determinant;
    floats offset = (s->square * s->x - s->code * s->cross) / determinant;
    *solvable = determinant > 0;
    return (line){choose(offset > 0, s->cross / s->square, scale), lesser(splat(0), offset)};
}

ALWAYS_INLINE line_fit sweep_lines(group g, float top, const sweep *plan, bool absolute) {
    floats low, high, codes[MAX_GROUP_SIZE];
    find_range(g.x, g.size, &low, &high);
    low = lesser(splat(0), low);
    ints varies = high != low;
    line_sums sums = {.weight = total_weight(g), .x = g.weights[0] * g.x[0]};
    for (int i = 1; i < g.size; i++)
        sums.x += g.weights[i] * g.x[i];

    floats multiplier = or_zero(varies, top / (high - low));
    line_fit fit = {{or_zero(varies, 1 / multiplier), low}, multiplier, low};
    for (int i = 0; i < g.size; i++)
        codes[i] = line_code(g.x[i], low, multiplier, top);
    floats least = line_error(g, codes, fit.best, absolute);

    for (int i = 0; i < plan->count; i++) {
        floats origin = fit.best.offset; /* each candidate starts from the best so far */
        multiplier = (plan->first + plan->stride * (float)i + top) / (high - origin);
        round_and_sum(&sums, codes, g, origin, multiplier, top);
        ints solvable;
        line candidate = solve_line(&sums, &solvable);
        floats loss = line_error(g, codes, candidate, absolute);
        ints better = varies & solvable & (loss < least);
        least = choose(better, loss, least);
        fit.best.scale = choose(better, candidate.scale, fit.best.scale);
        fit.best.offset = choose(better, candidate.offset, fit.best.offset);
        fit.multiplier = choose(better, multiplier, fit.multiplier);
        fit.origin = choose(better, origin, fit.origin);
    }
    return fit;
}

static line_fit fit_line(group g, float top, const sweep *plan) {
    return plan->absolute ? sweep_lines(g, top, plan, true) : sweep_lines(g, top, plan, false);
}

/* The codes that the fit was made with. */
static void fitted_line_codes(ints *codes, const floats *x, int size, const line_fit *fit, float top) {
    for (int i = 0; i < size; i++)
        codes[i] = to_ints(line_code(x[i], fit->origin, fit->multiplier, top));
}
