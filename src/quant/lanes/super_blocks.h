/* The methods for blocks of 256 values in groups. Each fits the groups, rounds the groups' scales to
 * multiples of the block's, and then rounds the values again with the scales as stored.
 *
 * A group whose stored scale is zero keeps the codes of its fit. They decode to nothing, but they are bytes.
 */
#pragma once

#include "quant/lanes/fit_line.h"
#include "quant/lanes/fit_scale.h"

/* Types with a scale and a min for each group. */

typedef struct line_block {
    int groups, group_size;
    float top, top_scale; /* the highest code of a value, and of a scale or min */
    line_fit fits[MAX_GROUPS];
    floats scales[MAX_GROUPS], mins[MAX_GROUPS], weights[MAX_GROUPS];
} line_block;

static void fit_group_line(line_block *b, int index, group g, const sweep *plan) {
    b->fits[index] = fit_line(g, b->top, plan);
    b->scales[index] = b->fits[index].best.scale;
    b->mins[index] = -b->fits[index].best.offset;
}

static void find_weighted_lines(tile *t, line_block *b, floats background) {
    for (int i = 0; i < b->groups; i++) {
        floats weights[MAX_GROUP_SIZE];
        group g = weigh_by_importance(weights, t, i * b->group_size, b->group_size, background);
        b->weights[i] = total_weight(g);
        fit_group_line(b, i, g, &weighted_sweep);
    }
    t->d = fit_unsigned(t->scales, (group){b->scales, b->weights, b->groups}, b->top_scale);
    t->dmin = fit_unsigned(t->mins, (group){b->mins, b->weights, b->groups}, b->top_scale);
}

/* Gives the largest value the code `top`, and returns the step. */
static floats round_to_largest(ints *codes, const floats *x, int count, float top) {
    floats largest = largest_or_zero(x, count), multiplier = or_zero(largest > 0, top / largest);
    for (int i = 0; i < count; i++)
        codes[i] = to_ints(nearest(multiplier * x[i])) & 255;
    return largest / top;
}

/* Without importance a value weighs its magnitude, plus its group's root mean square if `add_rms`. */
static void find_plain_lines(tile *t, line_block *b, const sweep *plan, bool add_rms) {
    for (int i = 0; i < b->groups; i++) {
        const floats *x = t->x + i * b->group_size;
        floats weights[MAX_GROUP_SIZE], base = add_rms ? root(mean_square(x, b->group_size, 1)) : splat(0);
        fit_group_line(b, i, weigh_by_magnitude(weights, x, b->group_size, base), plan);
    }
    t->d = round_to_largest(t->scales, b->scales, b->groups, b->top_scale);
    t->dmin = round_to_largest(t->mins, b->mins, b->groups, b->top_scale);
}

static void round_lines(tile *t, const line_block *b) {
    floats d = rounded_to_f16(t->d), dmin = rounded_to_f16(t->dmin);
    for (int g = 0; g < b->groups; g++) {
        const floats *x = t->x + g * b->group_size;
        ints *codes = t->codes + g * b->group_size;
        floats step = d * to_floats(t->scales[g]), min = dmin * to_floats(t->mins[g]);
        ints keep = step == 0;
        if (any(keep))
            fitted_line_codes(codes, x, b->group_size, &b->fits[g], b->top);
        for (int i = 0; i < b->group_size; i++)
            codes[i] = (keep & codes[i]) | (~keep & to_ints(clamp(nearest((x[i] + min) / step), 0, b->top)));
    }
}

/* A degenerate fit can have a negative scale, whose code wraps around as a byte. Where llama.cpp packs such a
 * code without masking it, the extra bits land in a neighbouring field; this moves them there. */
static void spill(ints *field, int bits, ints *neighbour, int position) {
    int mask = (1 << bits) - 1;
    *neighbour = (*neighbour | *field >> bits << position) & mask;
    *field &= mask;
}

static void choose_q2_k(tile *t) {
    static const sweep plain_sweep = {-0.5f, 0.1f, 16, true};
    line_block b = {.groups = 16, .group_size = 16, .top = 3, .top_scale = 15};
    if (t->weighted)
        find_weighted_lines(t, &b, mean_square(t->x, SUPER_BLOCK, 1));
    else
        find_plain_lines(t, &b, &plain_sweep, false);
    for (int g = 0; g < b.groups; g++)
        spill(&t->scales[g], 4, &t->mins[g], 0);
    round_lines(t, &b);
}

static void limit_to_six_bits(ints fields[8], bool saturate) {
    for (int g = 0; saturate && g < 8; g++)
        fields[g] = (fields[g] | (fields[g] > 63)) & 63;
    for (int g = 0; !saturate && g < 4; g++)
        spill(&fields[g], 6, &fields[g + 4], 4);
}

static void choose_q4_q5_k(tile *t) {
    static const sweep q4_sweep = {-1, 0.1f, 21, false}, q5_sweep = {-0.5f, 0.1f, 16, false};
    line_block b = {.groups = 8, .group_size = 32, .top = (float)((1 << t->bits) - 1), .top_scale = 63};
    if (t->weighted)
        find_weighted_lines(t, &b, mean_square(t->x, SUPER_BLOCK, 2));
    else
        find_plain_lines(t, &b, t->bits == 4 ? &q4_sweep : &q5_sweep, true);
    bool saturate = !t->weighted || t->bits == 5;
    limit_to_six_bits(t->scales, saturate);
    limit_to_six_bits(t->mins, saturate);
    round_lines(t, &b);
}

/* Types with 16 groups of 16 and a signed scale for each. */

static floats fit_group_centered(tile *t, int index, group g, float center) {
    scale_fit fit = fit_centered(g, center);
    fitted_centered_codes(t->codes + 16 * index, g.x, 16, &fit, center);
    return fit.scale;
}

/* Sets d and the scales, as levels plus `bias`, so that the extreme scale gets the level -center. All are
 * zero in the lanes that are not `used`. */
static void round_signed_scales(tile *t, const floats scales[16], floats peak, ints used, float center,
                                float bias) {
    floats multiplier = -center / peak;
    t->d = or_zero(used, 1 / multiplier);
    for (int g = 0; g < 16; g++)
        t->scales[g] = used & to_ints(centered_level(multiplier * scales[g], center) + bias);
}

static void round_centered(tile *t, int scale_bias, float center) {
    floats d = rounded_to_f16(t->d);
    for (int g = 0; g < 16; g++) {
        floats step = d * to_floats(t->scales[g] - scale_bias);
        ints keep = step == 0;
        for (int i = 16 * g; i < 16 * g + 16; i++)
            t->codes[i] =
                (keep & t->codes[i]) | (~keep & to_ints(centered_level(t->x[i] / step, center) + center));
    }
}

static void find_weighted_q3_scales(tile *t) {
    floats scales[16], group_weights[16], background = mean_square(t->x, SUPER_BLOCK, 2);
    for (int i = 0; i < 16; i++) {
        floats weights[16];
        group g = weigh_by_importance(weights, t, 16 * i, 16, background);
        group_weights[i] = total_weight(g);
        scales[i] = fit_group_centered(t, i, g, 4);
    }
    scale_fit fit = fit_centered((group){scales, group_weights, 16}, 32);
    t->d = fit.scale;
    fitted_centered_codes(t->scales, scales, 16, &fit, 32);
}

static void find_plain_q3_scales(tile *t) {
    floats scales[16];
    for (int g = 0; g < 16; g += DESCENT_GROUPS)
        fit_by_descent(scales + g, t->codes + 16 * g, t->x + 16 * g, 4);
    floats peak = extreme(scales, 16);
    round_signed_scales(t, scales, peak, peak != 0, 32, 32);
}

static void choose_q3_k(tile *t) {
    if (t->weighted)
        find_weighted_q3_scales(t);
    else
        find_plain_q3_scales(t);
    round_centered(t, 32, 4);
}

static void choose_q6_k(tile *t) {
    floats scales[16], weights[16];
    for (int i = 0; i < 16; i++) {
        const floats *x = t->x + 16 * i;
        group g = t->weighted ? (group){x, t->importance + 16 * i, 16} : weigh_by_square(weights, x, 16);
        scales[i] = fit_group_centered(t, i, g, 32);
    }
    floats peak = extreme(scales, 16);
    ints used = magnitude(peak) >= NEGLIGIBLE;
    round_signed_scales(t, scales, peak, used, 128, 0);
    round_centered(t, 0, 32);
    for (int g = 0; g < 16; g++)
        t->scales[g] &= 255;
    for (int i = 0; any(~used) && i < SUPER_BLOCK; i++)
        t->codes[i] &= used;
}

/* Unlike the others, this rounds the values with d as it is before it becomes f16. */
static void choose_iq4_xs(tile *t) {
    level_tables tables = make_level_tables();
    floats scales[8], weights[32], background = 2 * mean_square(t->x, SUPER_BLOCK, 1);
    for (int i = 0; i < 8; i++) {
        group g = t->weighted ? weigh_by_importance(weights, t, 32 * i, 32, background)
                              : weigh_by_square(weights, t->x + 32 * i, 32);
        scales[i] = fit_levels(&tables, g);
    }
    t->d = -extreme(scales, 8) / 32;
    floats multiplier = inverse_or_zero(t->d);
    for (int g = 0; g < 8; g++) {
        floats level = centered_level(multiplier * scales[g], 32);
        t->scales[g] = to_ints(level + 32);
        round_to_levels(t->codes + 32 * g, &tables, t->x + 32 * g, 32, t->d * level);
    }
}
