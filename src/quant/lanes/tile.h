/* LANES blocks being encoded together, one a lane. */
#pragma once

#include "format/tensor.h"
#include "quant/blocks.h"
#include "quant/lanes/vector.h"

enum {
    MAX_GROUPS = 16, /* in a block; a group is the values that share a scale */
    MAX_GROUP_SIZE = 32,
};

typedef struct tile {
    /* A method's input. The importance and the row's mean square are set only if `weighted`. */
    floats x[SUPER_BLOCK];
    floats importance[SUPER_BLOCK];
    floats row_mean_square;
    tensor_type type;
    int bits;
    bool weighted;

    /* A method's output: the members of block_fields, with d and dmin not yet rounded to f16. */
    floats d, dmin;
    ints scales[MAX_GROUPS], mins[MAX_GROUPS];
    ints codes[SUPER_BLOCK];
} tile;

/* The values of one group, and how much an error in each one counts. */
typedef struct group {
    const floats *x, *weights;
    int size;
} group;

ALWAYS_INLINE floats add_squares(floats sum, const floats *x, int count) {
    for (int i = 0; i < count; i++)
        sum += x[i] * x[i];
    return sum;
}

/* With the sum of squares multiplied by `factor`. */
ALWAYS_INLINE floats mean_square(const floats *x, int count, float factor) {
    return factor * add_squares(splat(0), x, count) / (float)count;
}

/* The first value of the largest magnitude, with its sign. */
ALWAYS_INLINE floats extreme(const floats *x, int count) {
    floats found = {0}, largest = {0};
    for (int i = 0; i < count; i++) {
        found = choose(magnitude(x[i]) > largest, x[i], found);
        largest = greater(magnitude(x[i]), largest);
    }
    return found;
}

ALWAYS_INLINE void find_range(const floats *x, int count, floats *low, floats *high) {
    *low = *high = x[0];
    for (int i = 1; i < count; i++) {
        *low = lesser(x[i], *low);
        *high = greater(x[i], *high);
    }
}

/* Weights for `size` values from `first` on: their columns' importance, raised for values that are large
 * beside the mean square `background`. */
static inline group weigh_by_importance(floats *weights, const tile *t, int first, int size,
                                        floats background) {
    const floats *x = t->x + first;
    for (int i = 0; i < size; i++)
        weights[i] = t->importance[first + i] * root(background + x[i] * x[i]);
    return (group){x, weights, size};
}

static inline group weigh_by_square(floats *weights, const floats *x, int size) {
    for (int i = 0; i < size; i++)
        weights[i] = x[i] * x[i];
    return (group){x, weights, size};
}

static inline group weigh_by_magnitude(floats *weights, const floats *x, int size, floats base) {
    for (int i = 0; i < size; i++)
        weights[i] = base + magnitude(x[i]);
    return (group){x, weights, size};
}

static inline floats total_weight(group g) {
    floats sum = {0};
    for (int i = 0; i < g.size; i++)
        sum += g.weights[i];
    return sum;
}
