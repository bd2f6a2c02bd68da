/* Attention's kernels, a cache page at a time. */
#pragma once

#include "backend/cpu/vector/rows.h"

enum {
    WIDE = REGISTERS / 8, /* vectors of output a query */
    MOST_QUERIES = 4,
};

ALWAYS_INLINE void multiply_tile(const product *job, int query, int queries, int column, int vectors,
                                 bool f16) {
    const int size = f16 ? 2 : 4, width = job->width, a_stride = job->a_stride;
    const float *a = job->a + query * a_stride;
    float *out = job->out + query * width + column;
    vf sums[MOST_QUERIES][WIDE];
    UNROLL
    for (int q = 0; q < queries; q++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            sums[q][v] = job->keep
                             ? vf_mul(vf_load(out + q * width + v * LANES), vf_set(job->keep[query + q]))
                             : vf_set(0);
    }
    size_t at = ((size_t)job->first * width + column) * size;
    const uint8_t *b = job->b, *next = job->next;
    for (int k = job->first, end = job->end; k < end; k++, at += (size_t)width * size) {
        vf row[WIDE];
        UNROLL
        for (int v = 0; v < vectors; v++) {
            row[v] = f16 ? vf_load_f16(b + at + v * LANES * size) : vf_load(b + at + v * LANES * size);
            if (f16 && v * LANES * size % 64 == 0)
                __builtin_prefetch(next + at + v * LANES * size, 0, 2);
        }
        UNROLL
        for (int q = 0; q < queries; q++) {
            vf x = vf_set(a[q * a_stride + k]);
            UNROLL
            for (int v = 0; v < vectors; v++)
                sums[q][v] = vf_fma(x, row[v], sums[q][v]);
        }
    }
    UNROLL
    for (int q = 0; q < queries; q++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            vf_store(out + q * width + v * LANES, sums[q][v]);
    }
}

ALWAYS_INLINE void multiply_queries(const product *job, int query, int queries, bool f16) {
    int column = 0;
    for (; column + WIDE * LANES <= job->width; column += WIDE * LANES)
        multiply_tile(job, query, queries, column, WIDE, f16);
    if (WIDE * LANES > BLOCK && column < job->width)
        multiply_tile(job, query, queries, column, WIDE / 2, f16);
}

ALWAYS_INLINE void multiply_all(const product *job, bool f16) {
    int query = 0;
    for (; query + MOST_QUERIES <= job->queries; query += MOST_QUERIES)
        multiply_queries(job, query, MOST_QUERIES, f16);
    UNROLL
    for (int left = 1; left < MOST_QUERIES; left++)
        if (job->queries - query == left)
            multiply_queries(job, query, left, f16);
}

static void multiply(const product *job) {
    if (job->b_is_f16)
        multiply_all(job, true);
    else
        multiply_all(job, false);
}

static float softmax_page(float scores[PAGE_TOKENS], int first, int end, softmax_state *state) {
    enum {
        VECTORS = PAGE_TOKENS / LANES
    };
    static const float lane_numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    vf values[VECTORS], largest = vf_set(state->max), hidden = vf_set(-INFINITY);
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        values[v] = vf_load(scores + v * LANES);
        if (end - first < PAGE_TOKENS) {
            vf position = vf_add(vf_load(lane_numbers), vf_set((float)(v * LANES)));
            values[v] = vf_if_at_least(position, vf_set((float)first), values[v], hidden);
            values[v] = vf_if_at_least(position, vf_set((float)end), hidden, values[v]);
        }
        largest = vf_max(largest, values[v]);
    }
    float max = vf_largest(largest);
    vf keep = exponential(vf_set(state->max - max)), sums[PARTIAL_VECTORS];
    state->max = max;
    UNROLL
    for (int v = 0; v < PARTIAL_VECTORS; v++)
        sums[v] = vf_mul(vf_load(state->sums + v * LANES), keep);
    UNROLL
    for (int v = 0; v < VECTORS; v++) {
        vf weights = exponential(vf_sub(values[v], vf_set(max)));
        vf_store(scores + v * LANES, weights);
        sums[v % PARTIAL_VECTORS] = vf_add(sums[v % PARTIAL_VECTORS], weights);
    }
    UNROLL
    for (int v = 0; v < PARTIAL_VECTORS; v++)
        vf_store(state->sums + v * LANES, sums[v]);
    return keep[0];
}
