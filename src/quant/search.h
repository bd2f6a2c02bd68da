/* Choosing scales and codes when one weight's error can be made up for by its neighbours.
 *
 * A group's columns are rounded from last to first, and each passes a share of its error on to those still to
 * come. Many scales are tried in that way, and each row keeps the one that really lost least. */
#pragma once

#include "format/tensor.h"
#include "quant/pack.h"

enum {
    SEARCH_ROWS = 64, /* rows that are searched at once */
};

/* One number for each of those rows. */
typedef float search_column[SEARCH_ROWS];

/* The values that a type can store: step * level + offset. */
typedef struct code_grid {
    int group;           /* levels that share a step and an offset */
    int lowest, highest; /* level */
    int code_bias;       /* a stored code is its level plus this */
    bool uneven;         /* instead, codes index iq4_levels */
    bool has_offsets;
    /* The step is a block's d times a whole scale in this range, and the offset is -dmin times a whole min in
     * the same range. Both 0: a group is a block, and its step and offset are halves. */
    int least_scale, most_scale;
    int scale_bias; /* as code_bias */
} code_grid;

/* NULL for a type that cannot be searched. */
const code_grid *quant_grid(tensor_type type);
/* Lays out one block of such a type. */
void quant_pack(tensor_type type, const block_fields *fields, void *block);

/* A block's d and dmin, or a group's scale and min (without whole scales, its step and offset). */
typedef struct search_scales {
    search_column scale, min;
} search_scales;

typedef struct group_search {
    const code_grid *grid;
    /* feedback[j * stride + i] for i > j: the share of column i's error that column j makes up for. For i =
     * j: the cost of a unit of squared error that is left in column j. */
    const float *feedback;
    size_t stride;
    const search_column *inherited; /* what each column makes up for in groups that are done */
    const search_scales *units;     /* of the group's block, if it has whole scales */
    search_column *weights;         /* replaced by their errors */
    uint8_t (*codes)[SEARCH_ROWS];
    search_scales *chosen;
    float *losses; /* one a row, added to */
} group_search;

void quant_search(const group_search *job);
/* Raises a block's d and dmin so that whole scales can span one of its groups. Start them at 0. */
void quant_widen_units(const code_grid *grid, const search_column *weights, search_scales *units);
