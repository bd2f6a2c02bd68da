/* quant_search() for the IQ2 and IQ3 types, one row a lane.
 *
 * An octet's values are chosen together, so errors are fed back from octet to octet rather than from column
 * to column. This is BlockLDLQ (Tseng et al., "QuIP#: Even Better LLM Quantization with Hadamard Incoherence
 * and Lattice Codebooks", 2024). */
#pragma once

#include "quant/lanes/cells.h"
#include "quant/lanes/search.h"

typedef struct point_search {
    lane_search lanes;
    const codebook *book;
    floats
        costs[SMALL_BLOCK]; /* of a unit of squared error in one column, if the rest of its octet has none */
    floats values[SMALL_BLOCK];
    ints codes[SMALL_BLOCK];
} point_search;

/* Near the best step for a group. Fourth powers follow an outlier further than squares would. */
static floats estimate_step(const code_grid *grid, const floats *x) {
    floats sum = {0};
    for (int j = 0; j < grid->group; j++)
        sum += x[j] * x[j] * (x[j] * x[j]);
    return root(root(sum / (float)grid->group)) / grid->points.typical_level;
}

static void widen_point_units(const code_grid *grid, const search_column *weights, search_scales *units) {
    for (int row = 0; row < SEARCH_ROWS; row += LANES) {
        floats x[SMALL_BLOCK];
        for (int j = 0; j < grid->group; j++)
            x[j] = load_floats(weights[j] + row);
        floats unit =
            rounded_to_f16(estimate_step(grid, x) * UNIT_HEADROOM / (float)(2 * grid->most_scale + 1));
        store_floats(units->scale + row, greater(unit, load_floats(units->scale + row)));
    }
}

/* Chooses the signs and points of the octet that starts at column `first`, to be near the values `ideal`. */
static void round_octet(point_search *s, int first, const floats ideal[OCTET], floats step) {
    const point_grid *grid = &s->lanes.job->grid->points;
    const floats *costs = s->costs + first;
    int cell = s->book->cell;
    floats flip_costs[OCTET], magnitudes[OCTET];
    for (int i = 0; i < OCTET; i++)
        flip_costs[i] = costs[i] * magnitude(ideal[i]);
    ints signs = split_signs(magnitudes, ideal, flip_costs, grid->even_signs), points[2];
    for (int c = 0, at = 0; at < OCTET; c++, at += cell) {
        points[c] = nearest_point(s->book, magnitudes + at, costs + at, step, grid->levels);
        for (int i = 0; i < cell; i++) {
            floats size = step * look_up(grid->levels, level_in(points[c], cell, i));
            s->values[first + at + i] = choose((signs & 1 << (at + i)) != 0, -size, size);
        }
    }
    write_octet(s->codes + first, points, cell, signs);
}

/* Takes from column j's target the feedback of the columns from `begin` up to `end`. */
ALWAYS_INLINE floats less_feedback(const group_search *job, floats target, const floats *values, int j,
                                   int begin, int end) {
    for (int i = end - 1; i >= begin; i--)
        target = less_product(target, splat(job->feedback[j * job->stride + i]), values[i]);
    return target;
}

/* Rounds the group with one scale, and returns the loss. */
static floats try_point_scale(point_search *s, floats scale) {
    const group_search *job = s->lanes.job;
    floats step = s->lanes.unit * (2 * scale + 1), loss = {0}, targets[SMALL_BLOCK], ideal[SMALL_BLOCK];
    for (int end = job->grid->group; end > 0; end -= OCTET) {
        int first = end - OCTET;
        for (int j = end - 1; j >= first; j--) {
            targets[j] = less_feedback(job, s->lanes.aims[j], s->values, j, end, job->grid->group);
            ideal[j] = less_feedback(job, targets[j], ideal, j, j + 1, end);
        }
        round_octet(s, first, ideal + first, step);
        for (int j = first; j < end; j++)
            loss += weighted_square(splat(job->feedback[j * (job->stride + 1)]),
                                    less_feedback(job, targets[j], s->values, j, j + 1, end) - s->values[j]);
    }
    return loss;
}

static void find_column_costs(point_search *s) {
    const group_search *job = s->lanes.job;
    for (int i = 0; i < job->grid->group; i++) {
        float cost = job->feedback[i * (job->stride + 1)];
        for (int j = i - i % OCTET; j < i; j++) {
            const float *shares = job->feedback + j * job->stride;
            cost += shares[j] * shares[i] * shares[i];
        }
        s->costs[i] = splat(cost);
    }
}

static trial best_point_scale(point_search *s) {
    const code_grid *grid = s->lanes.job->grid;
    floats estimate = 0.5f * (estimate_step(grid, s->lanes.ideal) * inverse_or_zero(s->lanes.unit) - 1);
    floats middle = nearest(clamp(estimate, SCALE_REACH, (float)(grid->most_scale - SCALE_REACH)));
    trial best = {.scale = middle, .loss = splat(INFINITY)};
    for (int offset = -SCALE_REACH; offset <= SCALE_REACH; offset++) {
        floats scale = middle + (float)offset, loss = try_point_scale(s, scale);
        best.scale = choose(loss < best.loss, scale, best.scale);
        best.loss = lesser(loss, best.loss);
    }
    return best;
}

static void search_points(const group_search *job) {
    point_search s = {.lanes.job = job, .book = codebook_of(job->grid->points.type)};
    find_column_costs(&s);
    for (int row = 0; row < SEARCH_ROWS; row += LANES) {
        s.lanes.unit = load_floats(job->units->scale + row);
        take_aim(&s.lanes, row);
        trial best = best_point_scale(&s);
        try_point_scale(&s, best.scale);
        for (int j = 0; j < job->grid->group; j++)
            finish_column(job, j, row, s.codes[j], s.values[j]);
        finish_group(job, row, best);
    }
}
