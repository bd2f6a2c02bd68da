/* Finding the point of a codebook that suits a cell of values best. Every codebook type uses this search,
 * with and without calibration. */
#pragma once

#include <float.h>

#include "quant/codebook.h"
#include "quant/lanes/vector.h"
#include "quant/pack.h"

/* The magnitudes that the levels of IQ2 and IQ3 have, or nearly have. */
static const float odd_numbers[8] = {1, 3, 5, 7, 9, 11, 13, 15};

/* A point stands for the values scale * (levels[its level] + shift). Only cells of 8 have a shift. */
typedef struct point_values {
    const float *levels;
    floats scale, shift;
} point_values;

/* The level of a candidate's value number `i`. */
ALWAYS_INLINE ints level_in(ints candidate, int cell, int i) {
    return cell == 8 ? candidate >> 2 * i & 3 : candidate >> 4 * i & 7;
}

ALWAYS_INLINE ints is_inexact(ints candidate) {
    return (candidate & CANDIDATE_INEXACT) != 0;
}

ALWAYS_INLINE floats weighted_square(floats weight, floats miss) {
    return weight * miss * miss;
}

/* With only three levels, each value's three possible errors are computed once for all candidates. */
ALWAYS_INLINE floats three_level_error(floats errors[8][3], words candidate) {
    floats sum;
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        floats low = choose_by_sign((ints)(candidate << (31 - 2 * i)), errors[i][1], errors[i][0]);
        floats loss = choose_by_sign((ints)(candidate << (30 - 2 * i)), errors[i][2], low);
        sum = i ? sum + loss : loss;
    }
    return sum;
}

ALWAYS_INLINE floats eight_level_error(const floats *x, const floats *weights, point_values v,
                                       ints candidate) {
    floats sum;
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
        floats loss =
            weighted_square(weights[i], v.scale * look_up(v.levels, level_in(candidate, 4, i)) - x[i]);
        sum = i ? sum + loss : loss;
    }
    return sum;
}

/* The first candidate in the pattern's list with the least weighted squared error. Each lane walks its own
 * list, four members at a time, until the longest has ended. */
ALWAYS_INLINE ints best_candidate(const codebook *book, int cell, ints pattern, const floats *x,
                                  const floats *weights, point_values v) {
    const float *lists[LANES];
    for (int lane = 0; lane < LANES; lane++)
        lists[lane] = (const float *)(book->candidates + book->starts[pattern[lane]]);
    floats errors[8][3], members[4], least = splat(FLT_MAX);
    for (int level = 0; cell == 8 && level < 3; level++)
        for (int i = 0; i < 8; i++)
            errors[i][level] = weighted_square(weights[i], v.scale * (v.levels[level] + v.shift) - x[i]);
    gather(members, lists, 0, 4);
    floats best = members[0];
    ints live = ~(ints){0};
    for (size_t at = 4;; at += 4) {
#pragma GCC unroll 4
        for (int m = 0; m < 4; m++) {
            floats loss = cell == 8 ? three_level_error(errors, (words)members[m])
                                    : eight_level_error(x, weights, v, (ints)members[m]);
            /* A lane whose list has ended gets a NaN, which never wins. */
            loss = (floats)((ints)loss | ~live);
            best = choose(loss < least, members[m], best);
            least = lesser(loss, least);
            live &= ((ints)members[m] & CANDIDATE_NOT_LAST) != 0;
        }
        if (!any(live))
            return (ints)best;
        gather(members, lists, at, 4);
    }
}

/* The same for lanes that hold one cell at different scales. They have few patterns among them, so each
 * distinct list is walked once for all lanes, and a candidate's error is a sum of vectors from a table. */
ALWAYS_INLINE ints best_shared_candidate(const codebook *book, int cell, ints pattern, const floats *x,
                                         const floats *weights, point_values v) {
    int levels = cell == 8 ? 3 : 8, bits = 16 / cell;
    floats errors[8][8];
    for (int level = 0; level < levels; level++) {
        floats value = v.scale * v.levels[level];
#pragma GCC unroll 8
        for (int i = 0; i < cell; i++)
            errors[i][level] = weighted_square(weights[i], value - x[i]);
    }
    ints found = {0};
    for (unsigned waiting = (1u << LANES) - 1; waiting;) {
        int number = pattern[__builtin_ctz(waiting)];
        const uint32_t *member = book->candidates + book->starts[number];
        floats least = splat(FLT_MAX);
        ints best = (ints){0} + (int)*member;
        do {
            floats loss = errors[0][*member & ((1u << bits) - 1)];
#pragma GCC unroll 8
            for (int i = 1; i < cell; i++)
                loss += errors[i][*member >> bits * i & ((1u << bits) - 1)];
            best = (ints)choose_by_sign(loss < least, (floats)((ints){0} + (int)*member), (floats)best);
            least = lesser(loss, least);
        } while (*member++ & CANDIDATE_NOT_LAST);
        found |= (pattern == number) & best;
        waiting &= ~lane_bits(pattern == number);
    }
    return found;
}

/* Rounds a cell of magnitudes to odd multiples of 1 / multiplier. */
ALWAYS_INLINE ints round_to_pattern(int cell, const floats *x, floats multiplier) {
    float levels = cell == 8 ? 3 : 8;
    floats pattern = {0};
#pragma GCC unroll 8
    for (int i = cell - 1; i >= 0; i--)
        pattern = pattern * levels + clamp(nearest(0.5f * (multiplier * x[i] - 1)), 0, levels - 1);
    return to_ints(pattern);
}

/* The best point near a cell of magnitudes, where the levels are about the odd numbers. */
static ints nearest_point(const codebook *book, const floats *x, const floats *weights, floats scale,
                          const float levels[8]) {
    point_values v = {levels, scale, splat(0)};
    return book->cell == 8 ? best_candidate(book, 8, round_to_pattern(8, x, 1 / scale), x, weights, v)
                           : best_candidate(book, 4, round_to_pattern(4, x, 1 / scale), x, weights, v);
}

/* Gives an octet's magnitudes and returns its sign bits. Short signs (blocks.h) can store only an even count
 * of minus signs, so if `even` and the count is odd, the value of the least cost takes the wrong sign, and
 * its magnitude becomes negative. */
static ints split_signs(floats *magnitudes, const floats *x, const floats *costs, bool even) {
    ints signs = {0}, odd = {0}, cheapest = signs + 1;
    floats least = costs[0];
    for (int i = 0; i < OCTET; i++) {
        signs |= (x[i] < 0) & 1 << i;
        odd ^= x[i] < 0;
        cheapest = choose_ints(costs[i] < least, (ints){0} + (1 << i), cheapest);
        least = lesser(costs[i], least);
    }
    if (even)
        signs ^= odd & cheapest;
    for (int i = 0; i < OCTET; i++)
        magnitudes[i] = choose((signs & 1 << i) != 0, -x[i], x[i]);
    return signs;
}

/* Fills an octet's codes as pack.h describes, from the one or two candidates of its cells. */
static void write_octet(ints codes[OCTET], const ints *candidates, int cell, ints signs) {
    memset(codes, 0, OCTET * sizeof *codes);
    for (int c = 0; c < OCTET / cell; c++) {
        ints index = candidates[c] >> CANDIDATE_INDEX_SHIFT & CANDIDATE_INDEX_MASK;
        codes[OCTET_INDEXES + 2 * c] = index & 255;
        codes[OCTET_INDEXES + 2 * c + 1] = index >> 8;
    }
    codes[OCTET_SIGNS] = signs & 255;
}
