/* quant_search(), one row a lane. */
#pragma once

#include <math.h>

#include "quant/lanes/vector.h"
#include "quant/search.h"

enum {
    ABREAST = 8, /* trials that run side by side, since each is one long chain of dependent steps */
};

typedef struct span {
    floats low, high;
} span;

typedef struct trial {
    floats scale, min, loss;
} trial;

typedef struct lane_search {
    const group_search *job;
    floats aims[SMALL_BLOCK];  /* column j's target is aims[j] minus the feedback of later columns */
    floats ideal[SMALL_BLOCK]; /* the values that would give zero error */
    floats unit, min_unit;
    floats levels[SMALL_BLOCK], values[SMALL_BLOCK][ABREAST]; /* `levels` is of the first trial abreast */
} lane_search;

static inline void store_floats(float *out, floats v) {
    memcpy(out, &v, sizeof v);
}

static inline span span_with(span s, floats v) {
    return (span){lesser(v, s.low), greater(v, s.high)};
}

/* The step of least size, with the given sign, whose levels reach both ends. */
static inline floats covering_step(const code_grid *grid, span s, bool negative) {
    if (negative)
        return lesser(s.high / (float)grid->lowest, s.low / (float)grid->highest);
    return greater(s.low / (float)grid->lowest, s.high / (float)grid->highest);
}

/* An integer min is subtracted, so the lowest level cannot lie above zero. */
static inline floats reachable_low(const code_grid *grid, span s) {
    return grid->most_scale ? lesser(s.low, splat(0)) : s.low;
}

static void widen_units(const code_grid *grid, const search_column *weights, search_scales *units) {
    for (int row = 0; row < SEARCH_ROWS; row += LANES) {
        span s = {splat(INFINITY), splat(-INFINITY)};
        for (int j = 0; j < grid->group; j++)
            s = span_with(s, load_floats(weights[j] + row));
        floats step = grid->has_offsets
                          ? (s.high - reachable_low(grid, s)) / (float)grid->highest
                          : lesser(covering_step(grid, s, false), -covering_step(grid, s, true));
        floats unit = rounded_to_f16(step / (float)grid->most_scale);
        floats min_unit = rounded_to_f16(-reachable_low(grid, s) / (float)grid->most_scale);
        store_floats(units->scale + row, greater(unit, load_floats(units->scale + row)));
        store_floats(units->min + row, greater(min_unit, load_floats(units->min + row)));
    }
}

/* Fills `aims` and `ideal`, and returns the range of the latter. */
static span take_aim(lane_search *s, int row) {
    const group_search *job = s->job;
    floats *ideal = s->ideal;
    span range = {splat(INFINITY), splat(-INFINITY)};
    for (int j = job->grid->group - 1; j >= 0; j--) {
        const float *shares = job->feedback + j * job->stride;
        floats aim = load_floats(job->weights[j] + row) + load_floats(job->inherited[j] + row), owed = {0};
        for (int i = job->grid->group - 1; i > j; i--) {
            aim += shares[i] * load_floats(job->weights[i] + row);
            owed += shares[i] * ideal[i];
        }
        s->aims[j] = aim;
        ideal[j] = aim - owed;
        range = span_with(range, ideal[j]);
    }
    return range;
}

static inline floats storable(const code_grid *grid, floats wanted, floats unit) {
    if (!grid->most_scale)
        return rounded_to_f16(wanted);
    return nearest(clamp(wanted * inverse_or_zero(unit), (float)grid->least_scale, (float)grid->most_scale));
}

static trial propose(const lane_search *s, span range, int index) {
    const code_grid *grid = s->job->grid;
    const trial_shape shape = shape_of_trial(grid, index);
    if (!grid->has_offsets)
        return (trial){.scale =
                           storable(grid, covering_step(grid, range, index % 2) * shape.factor, s->unit)};
    floats low = reachable_low(grid, range), reach = range.high - low;
    floats min = storable(grid, low + reach * shape.low, s->min_unit), high = range.high - reach * shape.high;
    return (trial){.scale = storable(grid, (high - min * s->min_unit) / shape.steps, s->unit), .min = min};
}

ALWAYS_INLINE floats nearest_level(const code_grid *grid, bool uneven, floats v) {
    if (!uneven)
        return nearest(clamp(v, (float)grid->lowest, (float)grid->highest));
    floats level = splat(iq4_levels[0]);
#pragma GCC unroll 16
    for (int k = 1; k < 16; k++)
        level = choose(v > 0.5f * (float)(iq4_levels[k - 1] + iq4_levels[k]), splat(iq4_levels[k]), level);
    return level;
}

ALWAYS_INLINE void run_trials_on(lane_search *s, trial trials[ABREAST], bool uneven) {
    const code_grid grid = *s->job->grid;
    floats step[ABREAST], inverse[ABREAST], offset[ABREAST];
    for (int t = 0; t < ABREAST; t++) {
        step[t] = trials[t].scale * s->unit;
        inverse[t] = inverse_or_zero(step[t]);
        offset[t] = trials[t].min * s->min_unit;
        trials[t].loss = splat(0);
    }
    for (int j = grid.group - 1; j >= 0; j--) {
        const float *shares = s->job->feedback + j * s->job->stride;
        floats wanted[ABREAST];
#pragma GCC unroll 8
        for (int t = 0; t < ABREAST; t++)
            wanted[t] = s->aims[j];
        for (int i = grid.group - 1; i > j; i--) {
#pragma GCC unroll 8
            for (int t = 0; t < ABREAST; t++)
                wanted[t] = less_product(wanted[t], splat(shares[i]), s->values[i][t]);
        }
#pragma GCC unroll 8
        for (int t = ABREAST - 1; t >= 0; t--) {
            s->levels[j] = nearest_level(&grid, uneven, (wanted[t] - offset[t]) * inverse[t]);
            s->values[j][t] = step[t] * s->levels[j] + offset[t];
            floats miss = wanted[t] - s->values[j][t];
            trials[t].loss += shares[j] * miss * miss;
        }
    }
}

static void run_trials(lane_search *s, trial trials[ABREAST]) {
    if (s->job->grid->uneven)
        run_trials_on(s, trials, true);
    else
        run_trials_on(s, trials, false);
}

static trial best_trial(lane_search *s, span range) {
    trial best = propose(s, range, 0), trials[ABREAST];
    best.loss = splat(INFINITY);
    for (int index = 0; index < TRIALS; index += ABREAST) {
        for (int t = 0; t < ABREAST; t++)
            trials[t] = propose(s, range, index + t);
        run_trials(s, trials);
        for (const trial *t = trials; t < trials + ABREAST; t++) {
            ints better = t->loss < best.loss;
            best = (trial){choose(better, t->scale, best.scale), choose(better, t->min, best.min),
                           choose(better, t->loss, best.loss)};
        }
    }
    return best;
}

static inline ints code_of(const code_grid *grid, floats level) {
    ints code = {0};
    for (int k = 1; grid->uneven && k < 16; k++)
        code -= level >= (float)iq4_levels[k];
    return grid->uneven ? code : to_ints(level) + grid->code_bias;
}

static inline void finish_column(const group_search *job, int j, int row, ints codes, floats values) {
    typedef uint8_t bytes __attribute__((vector_size(LANES)));
    bytes narrow = __builtin_convertvector(codes, bytes);
    memcpy(job->codes[j] + row, &narrow, sizeof narrow);
    store_floats(job->weights[j] + row, load_floats(job->weights[j] + row) - values);
}

static inline void finish_group(const group_search *job, int row, trial best) {
    store_floats(job->chosen->scale + row, best.scale);
    store_floats(job->chosen->min + row, best.min);
    store_floats(job->losses + row, load_floats(job->losses + row) + best.loss);
}

static void search_group(const group_search *job) {
    lane_search s;
    s.job = job;
    for (int row = 0; row < SEARCH_ROWS; row += LANES) {
        s.unit = job->grid->most_scale ? load_floats(job->units->scale + row) : splat(1);
        s.min_unit = job->grid->most_scale ? -load_floats(job->units->min + row) : splat(1);
        trial best = best_trial(&s, take_aim(&s, row));
        run_trials(&s, (trial[ABREAST]){best});
        for (int j = 0; j < job->grid->group; j++)
            finish_column(job, j, row, code_of(job->grid, s.levels[j]), s.values[j][0]);
        finish_group(job, row, best);
    }
}
