/* Top-k routing: one warp chooses a row's experts, and weighs them. program.h has the definition. */
#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/routing.h"

static_assert(EXPERTS_MAX_USED <= WARP && MAX_EXPERT_GROUPS <= WARP);

constexpr uint32_t ORDER_ABSENT = 0, ORDER_LAST = 1;

/* A number that grows with the score. Every score has one, so some experts are chosen even among NaN. */
DEVICE uint32_t order_of(float score) {
    uint32_t bits = __float_as_uint(score + 0.0f);
    return max(bits >> 31 ? ~bits : bits | 1u << 31, ORDER_LAST);
}

DEVICE float score_of(uint32_t order) {
    return __uint_as_float(order >> 31 ? order & ~(1u << 31) : ~order);
}

/* For the routers that have no softmax. */
DEVICE float affinity_of(expert_affinity form, float score) {
    if (form == AFFINITY_SIGMOID)
        return sigmoid(score);
    /* Where 1 + x would lose the digits of x, its logarithm is a short series. */
    float x = __expf(score), small = x * fmaf(x, fmaf(x, 1 / 3.0f, -0.5f), 1);
    return __fdividef(1, rsqrtf(score > 20 ? score : x < 0.03f ? small : __logf(1 + x)));
}

/* The fields of a routing that decide its choice. */
struct ranking_rule {
    int experts;
    expert_affinity affinity;
    const float *selection_bias;
    int expert_groups, open_groups;
};

/* Lane l holds the orders of experts l, l + 32, ...: `Count` of them. */
template <int Count> struct expert_ranking {
    const ranking_rule &rule;
    uint32_t orders[Count];

    static DEVICE int expert_at(int i) {
        return threadIdx.x % WARP + i * WARP;
    }

    DEVICE expert_ranking(const ranking_rule &rule, const float *scores) : rule(rule) {
        float values[Count];
        UNROLL
        for (int i = 0; i < Count; i++)
            values[i] = __ldcg(scores + min(expert_at(i), rule.experts - 1));
        if (rule.affinity != AFFINITY_SOFTMAX) {
            UNROLL
            for (int i = 0; i < Count; i++)
                values[i] =
                    affinity_of(rule.affinity, values[i]) +
                    (rule.selection_bias ? rule.selection_bias[min(expert_at(i), rule.experts - 1)] : 0);
        }
        UNROLL
        for (int i = 0; i < Count; i++)
            orders[i] = expert_at(i) < rule.experts ? order_of(values[i]) : ORDER_ABSENT;
    }

    /* Of the `size` experts from `first` on. */
    DEVICE float group_worth(int first, int size) const {
        uint32_t best = ORDER_ABSENT, second = ORDER_ABSENT;
        UNROLL
        for (int i = 0; i < Count; i++) {
            uint32_t order = (unsigned)(expert_at(i) - first) < size ? orders[i] : ORDER_ABSENT;
            second = max(second, min(best, order));
            best = max(best, order);
        }
        uint32_t top = __reduce_max_sync(ALL_LANES, best);
        if (rule.affinity == AFFINITY_SOFTMAX)
            return score_of(top);
        bool has_top = threadIdx.x % WARP == __ffs(__ballot_sync(ALL_LANES, best == top)) - 1;
        return score_of(top) + score_of(__reduce_max_sync(ALL_LANES, has_top ? second : best));
    }

    DEVICE void close_weak_groups() {
        int lane = threadIdx.x % WARP, size = rule.experts / rule.expert_groups, rank = 0;
        uint32_t mine = ORDER_ABSENT;
#pragma unroll 1
        for (int group = 0; group < rule.expert_groups; group++) {
            uint32_t worth = order_of(group_worth(group * size, size));
            mine = lane == group ? worth : mine;
        }
#pragma unroll 4
        for (int group = 0; group < rule.expert_groups; group++) {
            uint32_t other = __shfl_sync(ALL_LANES, mine, group);
            rank += other > mine || (other == mine && group < lane);
        }
        uint32_t open = __ballot_sync(ALL_LANES, rank < rule.open_groups);
        float inverse = __fdividef(1, size);
        UNROLL
        for (int i = 0; i < Count; i++)
            if (orders[i] != ORDER_ABSENT && !(open >> (int)((expert_at(i) + 0.5f) * inverse) & 1))
                orders[i] = ORDER_LAST;
    }

    /* Removes the best expert, and returns it. */
    DEVICE int take_best() {
        uint32_t best = ORDER_ABSENT;
        int found = INT32_MAX;
        UNROLL
        for (int i = 0; i < Count; i++)
            if (orders[i] > best)
                best = orders[i], found = expert_at(i);
        uint32_t top = __reduce_max_sync(ALL_LANES, best);
        found = __reduce_min_sync(ALL_LANES, best == top ? found : INT32_MAX);
        UNROLL
        for (int i = 0; i < Count; i++)
            orders[i] = found == expert_at(i) ? ORDER_ABSENT : orders[i];
        return found;
    }

    /* With the expert's number in an order's last bits, one reduction finds both. Returns false if those bits
     * might have decided between two of the best. */
    DEVICE bool choose_roughly(int ranks, int &mine) const {
        constexpr uint32_t LAST_BITS = Count <= 4 ? 4 * WARP - 1 : EXPERTS_MAX - 1;
        uint32_t keys[Count], before = 0, closest = ~0u;
        UNROLL
        for (int i = 0; i < Count; i++)
            keys[i] = (orders[i] | LAST_BITS) - expert_at(i);
#pragma unroll 1
        for (int rank = 0; rank <= ranks; rank++) {
            /* Counted down from the last one found, with wraparound, those that were found come last. */
            uint32_t nearest = ~0u;
            UNROLL
            for (int i = 0; i < Count; i++)
                nearest = min(nearest, before - 1 - keys[i]);
            uint32_t best = before - 1 - __reduce_min_sync(ALL_LANES, nearest);
            closest = min(closest, best ^ before);
            mine = threadIdx.x % WARP == rank && rank < ranks ? ~best & LAST_BITS : mine;
            before = best;
        }
        return closest > LAST_BITS;
    }

    DEVICE int choose(int ranks) {
        int mine = 0;
        if (rule.expert_groups)
            close_weak_groups();
        if (choose_roughly(ranks, mine))
            return mine;
#pragma unroll 1
        for (int rank = 0; rank < ranks; rank++) {
            int best = take_best();
            mine = threadIdx.x % WARP == rank ? best : mine;
        }
        return mine;
    }
};

DEVICE const float *scores_of(const routing &work, int row) {
    return work.scores + (size_t)row * work.score_stride;
}

/* A function of its own, so that its registers and its length do not burden the kernels that call it. */
static __device__ __noinline__ int choose_among_many(ranking_rule rule, const float *scores, int ranks) {
    if (rule.experts <= 8 * WARP)
        return expert_ranking<8>(rule, scores).choose(ranks);
    if (rule.experts <= 16 * WARP)
        return expert_ranking<16>(rule, scores).choose(ranks);
    return expert_ranking<EXPERTS_MAX / WARP>(rule, scores).choose(ranks);
}

/* Lane r returns the row's expert of rank r, if that is below `ranks`, or else 0. */
DEVICE int choose_experts(const routing &work, int row, int ranks) {
    int lane = threadIdx.x % WARP;
    if (work.token_experts)
        return lane < ranks ? work.token_experts[(size_t)work.batch_rows[row].token * work.used + lane] : 0;
    ranking_rule rule = {work.experts, work.affinity, work.selection_bias, work.expert_groups,
                         work.open_groups};
    if (work.experts <= 4 * WARP)
        return expert_ranking<4>(rule, scores_of(work, row)).choose(ranks);
    return choose_among_many(rule, scores_of(work, row), ranks);
}

/* Each lane passes what choose_experts() gave it for all ranks, and gets that expert's routing weight. */
DEVICE float weigh_experts(const routing &work, int row, int expert) {
    const float *scores = scores_of(work, row);
    int lane = threadIdx.x % WARP;
    float score = __ldcg(scores + expert), scale = work.scales ? work.scales[expert] : 1;
    if (work.affinity != AFFINITY_SOFTMAX) {
        float weight = lane < work.used ? affinity_of(work.affinity, score) : 0;
        /* Every affinity may have underflowed. */
        return weight / (work.among_used ? warp_reduce(weight, sum_of()) + 1e-20f : 1) * scale;
    }
    float top = __shfl_sync(ALL_LANES, score, 0), weight = lane < work.used ? expf(score - top) : 0;
    float total = work.among_used ? weight : 0;
#pragma unroll 4
    for (int i = lane; !work.among_used && i < work.experts; i += WARP)
        total += expf(__ldcg(scores + i) - top);
    return weight / warp_reduce(total, sum_of()) * scale;
}

/* Lane r returns the row's route of rank r, without its place. */
DEVICE expert_route route_row(const routing &work, int row) {
    int expert = choose_experts(work, row, work.used);
    return {expert, 0, weigh_experts(work, row, expert)};
}
