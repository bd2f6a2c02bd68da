/* Choosing scales and codes under GPTQ's error feedback.
 *
 * A group's columns are rounded from last to first, and each passes part of its rounding error on to those
 * not yet rounded. Many scales are tried in that way, and each row keeps the one with the least
 * Hessian-weighted error. */
#pragma once

#include "base/util.h"
#include "format/tensor.h"
#include "quant/pack.h"

enum {
    SEARCH_ROWS = 64, /* rows that the CPU searches at once */
    TRIALS = 56,      /* of a group's scale and min */
    SCALE_REACH = 3,  /* with a codebook, the scales that are tried lie within this of an estimate */
};

/* Error feedback makes the groups that are rounded late larger than they start, so the d of a type with a
 * codebook leaves room for that. */
#define UNIT_HEADROOM 1.25f

/* One number for each of those rows. */
typedef float search_column[SEARCH_ROWS];

/* The values of a type with a codebook: d * (2 * scale + 1) * sign * levels[a point's level]. */
typedef struct point_grid {
    tensor_type type;
    const float *levels; /* eight; NULL for any other type */
    float typical_level; /* a group's fourth-power mean over its best step, found by trial */
    bool even_signs;     /* it has short signs */
} point_grid;

/* The values that a type can store: step * level + offset. */
typedef struct code_grid {
    int group;           /* levels that share a step and an offset */
    int lowest, highest; /* level */
    int code_bias;       /* a stored code is its level plus this */
    bool uneven;         /* instead, codes index iq4_levels */
    bool has_offsets;
    /* The step is a block's d times an integer scale in this range, and the offset is -dmin times an integer
     * min in the same range. If both are 0, a group is a block, and its step and offset are f16. */
    int least_scale, most_scale;
    int scale_bias; /* as code_bias */
    /* With a codebook, the group's columns must be in the tensor's order, and `codes` are as pack.h
     * describes. */
    point_grid points;
} code_grid;

/* Trials differ in how far the ends of a group's values lie outside the levels, from a little inside to a few
 * steps outside. */
typedef struct trial_shape {
    float steps;     /* from the lowest level to the highest */
    float factor;    /* without offsets: of the step that reaches both ends */
    float low, high; /* with them: what each end moves inward, as a fraction of the distance between them */
} trial_shape;

/* The golden ratio spreads the pairs of ends evenly. */
HOST_AND_DEVICE trial_shape shape_of_trial(const code_grid *grid, int index) {
    float first = ((float)index + 0.5f) / TRIALS, second = (float)(index * 633 % 1024) / 1024;
    float steps = grid->uneven ? 15 : (float)(grid->highest - grid->lowest);
    float shrink = MIN(3.6f / steps + 0.02f, 0.4f), stretch = MIN(1.2f / steps + 0.02f, 0.1f);
    trial_shape shape = {steps, 1 + stretch - (shrink + stretch) * first,
                         (1.7f * second - 0.5f) / (steps + 1.5f), (1.7f * first - 0.5f) / (steps + 1.5f)};
    return shape;
}

/* NULL for a type that cannot be searched. */
const code_grid *quant_grid(tensor_type type);
/* Lays out one block of such a type. */
void quant_pack(tensor_type type, const block_fields *fields, void *block);

/* Where such a block has its d. If the grid has offsets, dmin or m follows. Both are f16, and every value is
 * in proportion to them. */
size_t quant_unit_offset(tensor_type type);

/* A block's d and dmin, or a group's scale and min (for a type without integer scales, its step and offset).
 */
typedef struct search_scales {
    search_column scale, min;
} search_scales;

typedef struct group_search {
    const code_grid *grid;
    /* From the Cholesky factor of the Hessian. feedback[j * stride + i] for i > j is the fraction of column
     * i's error that column j compensates. For i = j it is the cost of a unit of squared error left in column
     * j. */
    const float *feedback;
    size_t stride;
    const search_column *inherited; /* the error that each column takes over from finished groups */
    const search_scales *units;     /* d and dmin of the group's block, if it has integer scales */
    search_column *weights;         /* replaced by their errors */
    uint8_t (*codes)[SEARCH_ROWS];
    search_scales *chosen;
    float *losses; /* one a row, added to */
} group_search;

void quant_search(const group_search *job);
/* Raises a block's d and dmin so that integer scales can span one of its groups. Start them at 0. */
void quant_widen_units(const code_grid *grid, const search_column *weights, search_scales *units);
