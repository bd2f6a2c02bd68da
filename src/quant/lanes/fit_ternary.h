/* Fitting x = scale * (point + shift) to a group of IQ1, whose points hold -1, 0 and 1.
 *
 * Without the codebook, the best levels rise with the values, so two cuts in the sorted group describe them.
 * Every pair of cuts is tried with every choice of shifts, and the best pattern then moves to the codebook.
 * As in fit_scale.h, the order of every operation decides the bytes. */
#pragma once

#include "quant/lanes/cells.h"
#include "quant/lanes/fit_scale.h"

#define IQ1_SHIFT 0.125f

static const float ternary_levels[8] = {-1, 0, 1};

/* A choice of shifts has a bit for each octet of a pair, which is set where the shift is negative. */
enum {
    FIRST_DOWN = 2,
    SECOND_DOWN = 1,
    BOTH_DOWN = 3,
};

typedef struct sorted_group {
    int size;
    ints ranks[MAX_GROUP_SIZE];                        /* of the values in their own order */
    floats x[MAX_GROUP_SIZE], weights[MAX_GROUP_SIZE]; /* in rising order, like the next */
    ints places[MAX_GROUP_SIZE];                       /* where each one came from */
} sorted_group;

/* Values of a rank below `low` get -1, and those from `high` on get 1. */
typedef struct cut_fit {
    floats scale, gain;
    ints choice; /* low << 16 | high << 8 | shifts; -1 until one is found */
} cut_fit;

/* Equal values keep their order. */
static void sort_group(sorted_group *s, group g) {
    s->size = g.size;
    memset(s->ranks, 0, sizeof s->ranks);
    for (int i = 0; i < g.size; i++) {
        for (int j = 0; j < i; j++) {
            ints swapped = g.x[i] < g.x[j];
            s->ranks[j] -= swapped;
            s->ranks[i] += 1 + swapped;
        }
    }
    for (int i = 0; i < g.size; i++) {
        for (int lane = 0; lane < LANES; lane++) {
            int rank = s->ranks[i][lane];
            s->x[rank][lane] = g.x[i][lane];
            s->weights[rank][lane] = g.weights[i][lane];
            s->places[rank][lane] = i;
        }
    }
}

ALWAYS_INLINE void offer_cuts(cut_fit *fit, moments m, int low, int high, int shifts) {
    ints better = improves_on(m, fit->gain);
    floats scale = m.cross / m.norm;
    fit->scale = choose(better, scale, fit->scale);
    fit->gain = choose(better, scale * m.cross, fit->gain);
    fit->choice = choose_ints(better, (ints){0} + (low << 16 | high << 8 | shifts), fit->choice);
}

/* The moments of values at one level, from their sums of weight * x and of weight. */
ALWAYS_INLINE moments at_level(floats weighted_x, floats weight, float level) {
    return (moments){weighted_x * level, weight * level * level};
}

ALWAYS_INLINE moments sum_moments(moments a, moments b) {
    return (moments){a.cross + b.cross, a.norm + b.norm};
}

/* For iq1_s, whose group has one shift. Its sums are differences of prefix sums. */
static cut_fit cut_with_one_shift(const sorted_group *s, cut_fit fit) {
    floats x[MAX_GROUP_SIZE + 1] = {0}, w[MAX_GROUP_SIZE + 1] = {0};
    int n = s->size;
    for (int i = 0; i < n; i++) {
        x[i + 1] = x[i] + s->weights[i] * s->x[i];
        w[i + 1] = w[i] + s->weights[i];
    }
    for (int low = 0; low <= n; low++) {
        for (int high = low; high <= n; high++) {
#pragma GCC unroll 2
            for (int shifts = 0; shifts <= BOTH_DOWN; shifts += BOTH_DOWN) {
                float shift = shifts ? -IQ1_SHIFT : IQ1_SHIFT;
                moments m = sum_moments(at_level(x[low], w[low], shift - 1),
                                        at_level(x[high] - x[low], w[high] - w[low], shift));
                offer_cuts(&fit, sum_moments(m, at_level(x[n] - x[high], w[n] - w[high], shift + 1)), low,
                           high, shifts);
            }
        }
    }
    return fit;
}

/* Moments under each of the four choices of shifts. */
typedef struct shifted_moments {
    moments under[4];
} shifted_moments;

ALWAYS_INLINE void add_shifted(shifted_moments *sums, const shifted_moments *term) {
#pragma GCC unroll 4
    for (int shifts = 0; shifts < 4; shifts++)
        sums->under[shifts] = sum_moments(sums->under[shifts], term->under[shifts]);
}

/* For iq1_m, whose two octets have a shift each. Its sums add one value at a time, in rising order. */
static cut_fit cut_with_two_shifts(const sorted_group *s, cut_fit fit) {
    enum {
        SIZE = 2 * OCTET
    };
    shifted_moments terms[3][SIZE + 1], below = {0};
    for (int level = 0; level < 3; level++) {
        terms[level][SIZE] = below;
        for (int i = 0; i < SIZE; i++) {
            ints own_bit = SECOND_DOWN - (s->places[i] < OCTET);
            for (int shifts = 0; shifts < 4; shifts++) {
                floats value = ternary_levels[level] +
                               choose((own_bit & shifts) != 0, splat(-IQ1_SHIFT), splat(IQ1_SHIFT));
                terms[level][i].under[shifts] =
                    (moments){s->weights[i] * value * s->x[i], s->weights[i] * value * value};
            }
        }
    }
    for (int low = 0; low <= SIZE; add_shifted(&below, &terms[0][low++])) {
        shifted_moments middle = below;
        for (int high = low; high <= SIZE; add_shifted(&middle, &terms[1][high++])) {
            shifted_moments all = middle;
            for (int i = high; i < SIZE; i++)
                add_shifted(&all, &terms[2][i]);
#pragma GCC unroll 4
            for (int shifts = 0; shifts < 4; shifts++)
                offer_cuts(&fit, all.under[shifts], low, high, shifts);
        }
    }
    return fit;
}

/* Adds the moments of an octet whose values are factor * (point + shift). */
static moments add_octet_moments(moments m, const floats *x, const floats *weights, ints point, ints down,
                                 floats factor) {
    floats shift = choose(down, splat(-IQ1_SHIFT), splat(IQ1_SHIFT));
    for (int i = 0; i < OCTET; i++) {
        floats value = (to_floats(level_in(point, OCTET, i) - 1) + shift) * factor;
        m = sum_moments(m, (moments){weights[i] * value * x[i], weights[i] * value * value});
    }
    return m;
}

/* Gives each octet's candidate and whether its shift is negative, and returns the scale. All are zero if no
 * value reaches `negligible`. */
static floats fit_ternary(ints *points, ints *down, const codebook *book, group g, float negligible) {
    sorted_group s;
    sort_group(&s, g);
    cut_fit fit = {.gain = splat(-FLT_MAX), .choice = ~(ints){0}};
    fit = g.size == 2 * OCTET ? cut_with_two_shifts(&s, fit) : cut_with_one_shift(&s, fit);
    ints used = (magnitude(extreme(g.x, g.size)) >= negligible) & (fit.choice >= 0);
    ints low = fit.choice >> 16, high = fit.choice >> 8 & 255, inexact = {0};
    /* A negative scale is stored as a positive one, with the levels and shifts mirrored. */
    ints mirrored = fit.scale < 0;
    floats scale = magnitude(fit.scale);
    moments m = {0};
    for (int o = 0, at = 0; at < g.size; o++, at += OCTET) {
        ints pattern = {0};
        for (int i = at + OCTET - 1; i >= at; i--) {
            ints level = 2 + (s.ranks[i] < low) + (s.ranks[i] < high);
            pattern = 3 * pattern + choose_ints(mirrored, 2 - level, level);
        }
        down[o] = used & (((fit.choice & (o ? SECOND_DOWN : FIRST_DOWN)) != 0) ^ mirrored);
        point_values v = {ternary_levels, scale, choose(down[o], splat(-IQ1_SHIFT), splat(IQ1_SHIFT))};
        points[o] = used & best_candidate(book, OCTET, pattern, g.x + at, g.weights + at, v);
        inexact |= is_inexact(points[o]);
        m = add_octet_moments(m, g.x + at, g.weights + at, points[o], down[o], splat(1));
    }
    return or_zero(used, choose(inexact & (m.cross > 0) & (m.norm > 0), m.cross / m.norm, scale));
}
