/* The method for IQ1, IQ2 and IQ3. A group's step is d * (2 * scale + 1). */
#pragma once

#include "quant/lanes/fit_points.h"
#include "quant/lanes/fit_ternary.h"

/* How llama.cpp encodes one type. */
typedef struct codebook_method {
    int group_size;
    float top_scale;
    float background; /* the factor on the block's mean square in a value's weight */
    /* Without importance, a value weighs its square plus this much of the background. llama.cpp refuses to
     * encode iq1_s, iq2_xxs and iq2_xs that way; here they follow their nearest relative. */
    float plain_background;
    float negligible;  /* a group whose values are all smaller counts as zero */
    float d_factor;    /* an empirical correction of the fitted d */
    point_sweep sweep; /* IQ1 has none */
} codebook_method;

static const codebook_method codebook_methods[TYPE_LIMIT] = {
    [TYPE_IQ1_S] = {32, 7, 2, 0, 1e-12f, 1.125f, {0}},
    [TYPE_IQ1_M] = {16, 7, 2, 0, 1e-7f, 1.1125f, {0}},
    [TYPE_IQ2_XXS] = {32, 15, 1, 0.5f, NEGLIGIBLE, 1, {6, 0.1f, true, true, ROUND_ALL}},
    [TYPE_IQ2_XS] = {16, 15, 1, 0.5f, NEGLIGIBLE, 1, {9, 0.1f, false, true, ROUND_INEXACT}},
    [TYPE_IQ2_S] = {16, 15, 2, 0.25f, 1e-8f, 0.9875f, {9, 0.1f, false, false, ROUND_INEXACT}},
    [TYPE_IQ3_XXS] = {32, 15, 2, 0, 1e-8f, 1.0125f, {15, 0.2f, false, true, ROUND_INEXACT}},
    [TYPE_IQ3_S] = {32, 15, 2, 0, FLT_TRUE_MIN, 1.033f, {9, 0.2f, false, false, ROUND_ALL_IF_ANY_INEXACT}},
};

static void weigh_block(floats *weights, const tile *t, const codebook_method *method) {
    floats background = mean_square(t->x, SUPER_BLOCK, method->background);
    if (t->weighted) {
        weigh_by_importance(weights, t, 0, SUPER_BLOCK, background);
        return;
    }
    weigh_by_square(weights, t->x, SUPER_BLOCK);
    for (int i = 0; method->plain_background > 0 && i < SUPER_BLOCK; i++)
        weights[i] += method->plain_background * background;
}

/* Sets d, so that the largest step gets the top scale, and the scales. Returns the lanes that have any step.
 */
static ints round_steps(tile *t, const floats *steps, const codebook_method *method) {
    int groups = SUPER_BLOCK / method->group_size;
    floats largest = largest_or_zero(steps, groups);
    t->d = largest / (2 * method->top_scale + 1);
    for (int g = 0; g < groups; g++)
        t->scales[g] =
            (largest > 0) & to_ints(clamp(nearest(0.5f * (1 / t->d * steps[g] - 1)), 0, method->top_scale));
    return largest > 0;
}

static void choose_signed_points(tile *t) {
    const codebook_method *method = &codebook_methods[t->type];
    const codebook *book = codebook_of(t->type);
    floats weights[SUPER_BLOCK], steps[MAX_GROUPS];
    weigh_block(weights, t, method);
    for (int g = 0, at = 0; at < SUPER_BLOCK; g++, at += method->group_size)
        steps[g] = fit_points(t->codes + at, book, (group){t->x + at, weights + at, method->group_size},
                              &method->sweep, method->negligible);
    ints used = round_steps(t, steps, method);
    t->d *= method->d_factor;
    /* Only the types with short signs clear a block that has no step. */
    for (int i = 0; method->sweep.even_signs && i < SUPER_BLOCK; i++)
        t->codes[i] &= used;
}

static void choose_ternary_points(tile *t) {
    const codebook_method *method = &codebook_methods[t->type];
    const codebook *book = codebook_of(t->type);
    floats weights[SUPER_BLOCK], steps[MAX_GROUPS];
    ints points[SUPER_BLOCK / OCTET], down[SUPER_BLOCK / OCTET];
    weigh_block(weights, t, method);
    for (int g = 0, at = 0; at < SUPER_BLOCK; g++, at += method->group_size)
        steps[g] = fit_ternary(points + at / OCTET, down + at / OCTET, book,
                               (group){t->x + at, weights + at, method->group_size}, method->negligible);
    ints used = round_steps(t, steps, method);
    moments m = {0};
    for (int o = 0, at = 0; at < SUPER_BLOCK; o++, at += OCTET) {
        write_octet(t->codes + at, points + o, OCTET, used & down[o] & 1);
        m = add_octet_moments(m, t->x + at, weights + at, points[o], down[o],
                              to_floats(2 * t->scales[at / method->group_size] + 1));
    }
    /* iq1_m fits d once more, to the rounded scales. */
    if (t->type == TYPE_IQ1_M)
        t->d = choose(used & (m.norm > 0), m.cross / m.norm, t->d);
    t->d *= method->d_factor;
}
