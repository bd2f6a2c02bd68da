/* The delta rule's kernel. */
#pragma once

#include "backend/cpu/vector/rows.h"

/* One pass over the state updates it, multiplies it by the row's query and, unless the row is the last, also
 * by the next row's key. The last row prefetches the next BLOCK of columns instead. */
ALWAYS_INLINE void recur_row(const recurrence *job, int row, vf recalled[BLOCK_VECTORS], bool last) {
    const float *query = job->queries + row * job->stride, *key = job->keys + row * job->stride;
    const float *next_key = key + job->stride;
    float *values = job->values + row * job->stride, *state = job->state;
    const int size = job->size;
    vf decay = vf_set(job->gates[row].decay), changes[BLOCK_VECTORS], results[BLOCK_VECTORS];
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++) {
        changes[v] = vf_mul(vf_sub(vf_load(values + v * LANES), vf_mul(recalled[v], decay)),
                            vf_set(job->gates[row].rate));
        results[v] = recalled[v] = vf_set(0);
    }
    for (int i = 0; i < size; i++, state += BLOCK) {
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++) {
            vf cell = vf_fma(vf_set(key[i]), changes[v], vf_mul(vf_load(state + v * LANES), decay));
            results[v] = vf_fma(vf_set(query[i]), cell, results[v]);
            if (!last)
                recalled[v] = vf_fma(vf_set(next_key[i]), cell, recalled[v]);
            else if (v * LANES % 16 == 0)
                __builtin_prefetch(state + size * BLOCK + v * LANES, 0, 2);
            vf_store(state + v * LANES, cell);
        }
    }
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++)
        vf_store(values + v * LANES, results[v]);
}

static void recur(const recurrence *job) {
    vf recalled[BLOCK_VECTORS];
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++)
        recalled[v] = vf_set(0);
    for (int i = 0; i < job->size; i++) {
        UNROLL
        for (int v = 0; v < BLOCK_VECTORS; v++)
            recalled[v] =
                vf_fma(vf_set(job->keys[i]), vf_load(job->state + i * BLOCK + v * LANES), recalled[v]);
    }
    for (int row = 0; row < job->rows - 1; row++)
        recur_row(job, row, recalled, false);
    recur_row(job, job->rows - 1, recalled, true);
}
