/* Where to cut a model into stages. */
#pragma once

#include "model/model.h"

typedef enum balance {
    BALANCE_SIZE,  /* the bytes in each stage's file */
    BALANCE_SPEED, /* the bytes that a step reads */
} balance;

#define BALANCE_NAMES "size|speed"

/* The cost of every range of layers. */
typedef struct range_costs {
    int layers;
    uint64_t *table; /* that of [first, end) is at first * (layers + 1) + end */
    bool *may_cut;   /* whether a stage may start at each layer */
} range_costs;

static inline uint64_t *range_cost(const range_costs *costs, int first, int end) {
    return &costs->table[first * (costs->layers + 1) + end];
}

bool cuts_measure(range_costs *out, const model *whole, balance goal, arena *mem, error *err);
/* Fills bounds[0] to bounds[stages]: stage i has the layers from bounds[i] to bounds[i + 1]. The largest of
 * cost / shares[i] is as small as it can be, and the others are then as even as they can be. `shares` may be
 * NULL if all are equal. */
bool cuts_choose(int *bounds, const range_costs *costs, int stages, const uint64_t *shares, error *err);
