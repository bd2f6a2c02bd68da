/* Fitting x = scale * sign * point to a group of IQ2 or IQ3. As in fit_scale.h, the candidates and the order
 * of every operation decide the bytes. */
#pragma once

#include "quant/lanes/cells.h"
#include "quant/lanes/fit_scale.h"

/* Which cells are rounded once more, with the scale that the sweep found. */
typedef enum second_rounding {
    ROUND_ALL,
    ROUND_INEXACT, /* those whose pattern was not a point */
    ROUND_ALL_IF_ANY_INEXACT,
} second_rounding;

typedef struct point_sweep {
    /* The peak is mapped to the top level plus i * stride, for i from -reach to reach. */
    int reach;
    float stride;
    bool fitted_peak; /* the peak is not the largest value, but three steps of a fit to the levels 0 to 4 */
    bool even_signs;
    second_rounding again;
} point_sweep;

/* A group as the codebook sees it. */
typedef struct folded_group {
    const codebook *book;
    const floats *weights;
    int size, cells;
    floats magnitudes[MAX_GROUP_SIZE];
    floats root_weights[MAX_GROUP_SIZE]; /* candidates are compared under these */
    ints signs[MAX_GROUP_SIZE / OCTET];
} folded_group;

typedef struct point_fit {
    floats scale;
    ints points[MAX_GROUP_SIZE / 4]; /* a candidate for each cell */
} point_fit;

static void fold_group(folded_group *f, const codebook *book, group g, bool even_signs) {
    floats costs[MAX_GROUP_SIZE];
    f->book = book;
    f->weights = g.weights;
    f->size = g.size;
    f->cells = g.size / book->cell;
    for (int i = 0; i < g.size; i++) {
        f->root_weights[i] = root(g.weights[i]);
        costs[i] = weighted_square(g.weights[i], g.x[i]);
    }
    for (int i = 0; i < g.size; i += OCTET)
        f->signs[i / OCTET] = split_signs(f->magnitudes + i, g.x + i, costs + i, even_signs);
}

ALWAYS_INLINE moments add_point_moments(moments m, const floats *x, const floats *weights, int cell,
                                        ints point) {
#pragma GCC unroll 8
    for (int i = 0; i < cell; i++)
        m = add_moments(m, x[i], weights[i], to_floats(2 * level_in(point, cell, i) + 1));
    return m;
}

/* Rounds the group of one lane with LANES multipliers at once. */
ALWAYS_INLINE moments try_multipliers(ints *points, const folded_group *f, int lane, int cell,
                                      floats multipliers) {
    point_values v = {odd_numbers, 1 / multipliers, splat(0)};
    moments m = {0};
    for (int c = 0; c < f->cells; c++) {
        floats x[OCTET], weights[OCTET], root_weights[OCTET];
#pragma GCC unroll 8
        for (int i = 0; i < cell; i++) {
            x[i] = splat(f->magnitudes[c * cell + i][lane]);
            weights[i] = splat(f->weights[c * cell + i][lane]);
            root_weights[i] = splat(f->root_weights[c * cell + i][lane]);
        }
        points[c] =
            best_shared_candidate(f->book, cell, round_to_pattern(cell, x, multipliers), x, root_weights, v);
        m = add_point_moments(m, x, weights, cell, points[c]);
    }
    return m;
}

/* Most of the time goes here, so the lanes turn from blocks to the scales that one block tries. */
static void sweep_lane(point_fit *fit, const folded_group *f, int lane, const point_sweep *plan, float peak,
                       float top) {
    float gain = 0;
    for (int first = -plan->reach; first <= plan->reach; first += LANES) {
        int last = MIN(LANES - 1, plan->reach - first), winner = -1;
        floats offsets;
        for (int i = 0; i < LANES; i++)
            offsets[i] = (float)i;
        floats multipliers =
            (top + (lesser(offsets, splat((float)last)) + (float)first) * plan->stride) / peak;
        ints points[COUNT_OF(fit->points)];
        moments m = f->book->cell == 8 ? try_multipliers(points, f, lane, 8, multipliers)
                                       : try_multipliers(points, f, lane, 4, multipliers);
        floats scales = m.cross / m.norm, gains = scales * m.cross;
        /* The trials count in order: each time, the next that beats the best so far takes its place. */
        for (unsigned rest = (2u << last) - 1, better;
             (better = rest & lane_bits(improves_on(m, splat(gain))));) {
            winner = __builtin_ctz(better);
            gain = gains[winner];
            rest &= ~1u << winner;
        }
        if (winner < 0)
            continue;
        fit->scale[lane] = scales[winner];
        for (int c = 0; c < f->cells; c++)
            fit->points[c][lane] = points[c][winner];
    }
}

static void round_again(point_fit *fit, const folded_group *f, second_rounding again) {
    ints changes = again == ROUND_ALL ? ~(ints){0} : (ints){0};
    for (int c = 0; c < f->cells; c++)
        changes |= is_inexact(fit->points[c]);
    changes &= fit->scale > 0;
    moments m = {0};
    for (int c = 0, at = 0; c < f->cells; c++, at += f->book->cell) {
        ints point =
            nearest_point(f->book, f->magnitudes + at, f->root_weights + at, fit->scale, odd_numbers);
        ints moves = again == ROUND_INEXACT ? changes & is_inexact(fit->points[c]) : changes;
        fit->points[c] = choose_ints(moves, point, fit->points[c]);
        m = add_point_moments(m, f->magnitudes + at, f->weights + at, f->book->cell, fit->points[c]);
    }
    fit->scale = choose(changes & (m.norm > 0), m.cross / m.norm, fit->scale);
}

/* Gives the group's codes and returns its scale. All are zero if no value reaches `negligible`. */
static floats fit_points(ints *codes, const codebook *book, group g, const point_sweep *plan,
                         float negligible) {
    folded_group f;
    fold_group(&f, book, g, plan->even_signs);
    float top = (float)(2 * book->levels - 1);
    floats peak = largest_or_zero(f.magnitudes, g.size);
    ints used = peak >= negligible;
    point_fit fit = {.scale = peak / top};
    if (plan->fitted_peak) {
        fit.scale = fit_unsigned(codes, (group){f.magnitudes, g.weights, g.size}, 4);
        peak = fit.scale * 3;
        used &= ~(peak <= 0);
    }
    /* If no scale of the sweep wins, this decides whether the second rounding happens. */
    fit.points[0] += plan->again == ROUND_ALL_IF_ANY_INEXACT ? CANDIDATE_INEXACT : 0;
    for (int lane = 0; lane < LANES; lane++)
        if (used[lane])
            sweep_lane(&fit, &f, lane, plan, peak[lane], top);
    round_again(&fit, &f, plan->again);
    for (int c = 0; c < f.cells; c++)
        fit.points[c] &= used;
    for (int i = 0; i < g.size; i += OCTET)
        write_octet(codes + i, fit.points + i / book->cell, book->cell,
                    used & (f.signs[i / OCTET] ^ (fit.scale < 0)));
    return or_zero(used, magnitude(fit.scale));
}
