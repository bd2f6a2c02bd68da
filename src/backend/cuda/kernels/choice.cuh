/* Top-k routing: one warp chooses a row's experts. */
#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/routing.h"

static_assert(EXPERTS_MAX_USED <= WARP);

/* A positive number that grows with the score. Every score has one, so some experts are chosen even among
 * NaN. */
DEVICE uint32_t order_of(float score) {
    uint32_t bits = __float_as_uint(score + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

DEVICE float score_of(uint32_t order) {
    return __uint_as_float(order >> 31 ? order & ~(1u << 31) : ~order);
}

/* Lane l holds the scores of experts l, l + 32, ...: `Count` of them. */
template <int Count> DEVICE expert_route choose_among(const routing &work, const float *scores, int ranks) {
    int lane = threadIdx.x % WARP, mine = 0;
    uint32_t orders[Count], my_order = 0;
    UNROLL
    for (int i = 0; i < Count; i++)
        orders[i] = __float_as_uint(__ldcg(scores + min(lane + i * WARP, work.experts - 1)));
    UNROLL
    for (int i = 0; i < Count; i++)
        orders[i] = order_of(__uint_as_float(orders[i])) * (lane + i * WARP < work.experts);
    for (int rank = 0; rank < ranks; rank++) {
        uint32_t best = 0;
        int found = INT32_MAX;
        UNROLL
        for (int i = 0; i < Count; i++)
            if (orders[i] > best)
                best = orders[i], found = lane + i * WARP;
        uint32_t top = __reduce_max_sync(ALL_LANES, best);
        found = __reduce_min_sync(ALL_LANES, best == top ? found : INT32_MAX);
        UNROLL
        for (int i = 0; i < Count; i++)
            orders[i] = found == lane + i * WARP ? 0 : orders[i];
        if (lane == rank)
            mine = found, my_order = top;
    }
    float top = score_of(__shfl_sync(ALL_LANES, my_order, 0));
    float weight = lane < ranks ? expf(score_of(my_order) - top) : 0, total = weight;
    UNROLL
    for (int i = 0; i < Count; i++)
        if (!work.among_used && orders[i])
            total += expf(score_of(orders[i]) - top);
    return {mine, 0, weight / warp_reduce(total, sum_of()) * (work.scales ? work.scales[mine] : 1)};
}

/* Lane r returns the row's route of rank r, without its place. The routing weights are right only if `ranks`
 * is work.used.
 */
DEVICE expert_route choose_experts(const routing &work, int row, int ranks) {
    const float *scores = work.scores + (size_t)row * work.score_stride;
    if (work.experts <= 4 * WARP)
        return choose_among<4>(work, scores, ranks);
    if (work.experts <= 8 * WARP)
        return choose_among<8>(work, scores, ranks);
    return choose_among<EXPERTS_MAX / WARP>(work, scores, ranks);
}
