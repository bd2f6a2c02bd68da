/* Which keys a row of multi-query attention sees, and how its splits' results merge. */
#pragma once

#include "backend/cuda/kernels/mqa.h"
#include "backend/cuda/kernels/softmax.cuh"
#include "backend/cuda/kernels/vectors.cuh"

constexpr float BASE_2_SCALE = 1.44269504f;

DEVICE int keys_seen(const mqa &work, int position) {
    int runs = complete_runs(&work.choice, position), chosen = min(runs, work.choice.most);
    return work.window.size ? min(position + 1, work.window.size) + chosen
                            : position + 1 - (runs - chosen) * work.choice.run;
}

DEVICE cached_vector ring_vector(const mqa &work, int state, unsigned position) {
    return vector_in(work.window.ring, state, position / PAGE_TOKENS % work.window.ring_pages,
                     position % PAGE_TOKENS, work.batch.cache_bits);
}

/* Eight neighbouring values of one head's result. If there are `Splits`, four lanes, eight apart, share the
 * work and the result, so that all their loads are in flight at once. */
template <bool Splits> struct merged_eight {
    static constexpr int WAYS = Splits ? 4 : 1, COUNT = Splits ? MQA_MAX_SPLITS / WAYS : 1;
    float values[8] = {};

    /* Which eight a thread takes, of those that threads take in order. */
    DEVICE static int index_of(int thread) {
        return Splits ? thread / WARP * 8 + thread % 8 : thread;
    }

    DEVICE static bool is_first_way() {
        return !Splits || threadIdx.x % WARP < 8;
    }

    template <class Combine> DEVICE static float across_ways(float value, Combine combine) {
        UNROLL
        for (int distance = 8; distance < 8 * WAYS; distance *= 2)
            value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
        return value;
    }

    DEVICE merged_eight(const mqa &work, int row, int head, int k) {
        int tiles = Splits ? CEIL_DIV(keys_seen(work, work.batch.rows[row].position), MQA_KEYS) : 1;
        int splits = Splits ? min(work.splits, ((tiles - 1) >> work.deal_bits) + 1) : 1,
            way = threadIdx.x / 8 % WAYS;
        size_t first = ((size_t)row * work.heads + head) * work.splits + way;
        const uint4 *results = (const uint4 *)(work.results + first * work.value_size + k);
        uint4 eights[COUNT];
        float logs[COUNT], sink = work.sinks ? work.sinks[head] * BASE_2_SCALE : NO_SCORE, top = sink,
                           total = 0;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            bool exists = i * WAYS + way < splits;
            eights[i] = exists ? __ldcg(results + i * WAYS * (work.value_size / 8)) : uint4{};
            logs[i] = exists ? __ldcg(work.log_sums + first + i * WAYS) : -INFINITY;
        }
        UNROLL
        for (int i = 0; i < COUNT; i++)
            top = fmaxf(top, logs[i]);
        top = across_ways(top, max_of());
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            if (i % 4 == 0 && i * WAYS >= splits)
                break;
            float weight = power_of_two(logs[i] - top);
            total += weight;
            UNROLL
            for (int n = 0; n < 8; n++)
                values[n] = fmaf(half_value((&eights[i].x)[n / 2] >> n % 2 * 16), weight, values[n]);
        }
        float scale = __fdividef(1, across_ways(total, sum_of()) + power_of_two(sink - top));
        UNROLL
        for (int n = 0; n < 8; n++)
            values[n] = across_ways(values[n], sum_of()) * scale;
    }

    DEVICE uint4 rounded() const {
        return {to_pair(values[0], values[1]), to_pair(values[2], values[3]), to_pair(values[4], values[5]),
                to_pair(values[6], values[7])};
    }
};
