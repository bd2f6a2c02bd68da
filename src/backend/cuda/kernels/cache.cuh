/* Into the paged cache, and out of it into shared memory. D is the padded head size. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

/* Rows of D f16 values in shared memory. Each row's 16-byte units are shuffled so that one unit of eight
 * consecutive rows spans all banks. */
template <int D> struct shared_rows {
    static constexpr int UNITS = D / 8;
    uint4 *units;

    DEVICE uint4 *unit(int row, int index) const {
        return units + row * UNITS + (index ^ (row & 7));
    }
    DEVICE half_bits &value(int row, int k) const {
        return ((half_bits *)unit(row, k / 8))[k % 8];
    }
    /* `rows` is a multiple of 8. */
    DEVICE shared_rows after(int rows) const {
        return {units + rows * UNITS};
    }
};

/* One head's part of the page that holds a position. Its rows are the page's keys and then its values. */
DEVICE uint8_t *cached_head(const attention &work, batch_row row, int position, int kv_head) {
    return work.cache + work.pages[row.table + position / PAGE_KEYS] * work.page_bytes +
           kv_head * cached_head_bytes(work.head_size, work.quantized);
}

/* One head of one row, spread over a warp: lane l has values l, l + 32, ... */
template <int D> struct warp_head {
    static constexpr int COUNT = D / WARP;
    float values[COUNT];

    /* `head` counts through queries, keys and values. The first two are normed and turned. */
    DEVICE warp_head(const attention &work, int row, int head) {
        int lane = threadIdx.x % WARP, size = work.head_size;
        const float *in = work.qkv + ((size_t)row * (work.heads + 2 * work.kv_heads) + head) * size;
        bool is_value = head >= work.heads + work.kv_heads;
        int pairs = is_value ? 0 : work.turned_pairs;
        int partner[COUNT];
        float others[COUNT];
        float2 turn[COUNT];
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            int k = lane + i * WARP;
            bool turned = k < 2 * pairs;
            partner[i] = !turned ? k : !work.turns_halves ? k ^ 1 : k < pairs ? k + pairs : k - pairs;
            int pair = work.turns_halves ? min(k, partner[i]) : k / 2;
            turn[i] = turned ? ((const float2 *)work.turns)[(size_t)row * pairs + pair] : float2{1, 0};
            values[i] = k < size ? in[k] : 0;
            others[i] = turned ? in[partner[i]] : 0;
        }
        const norm_weights &how = head < work.heads ? work.query_norm : work.key_norm;
        if (how.weight && !is_value)
            apply_norm(how, size, others, partner);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = fmaf(values[i], turn[i].x,
                             others[i] * (partner[i] > lane + i * WARP ? -turn[i].y : turn[i].y));
    }

    DEVICE void apply_norm(const norm_weights &how, int size, float (&others)[COUNT],
                           const int (&partner)[COUNT]) {
        int lane = threadIdx.x % WARP;
        float sum = 0, squares = 0;
        UNROLL
        for (int i = 0; i < COUNT; i++)
            sum += values[i];
        float mean = how.centered ? warp_reduce(sum, sum_of()) / (float)size : 0;
        UNROLL
        for (int i = 0; i < COUNT; i++)
            squares += lane + i * WARP < size ? (values[i] - mean) * (values[i] - mean) : 0;
        float scale = rsqrtf(warp_reduce(squares, sum_of()) / (float)size + how.epsilon);
        auto normed = [&](float x, int k) {
            return k < size ? fmaf((x - mean) * scale, how.weight[k], how.bias ? how.bias[k] : 0) : 0;
        };
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = normed(values[i], lane + i * WARP), others[i] = normed(others[i], partner[i]);
    }

    /* Writes row `index` of a cached head, and keeps the values as the cache has them. */
    DEVICE void store(uint8_t *head, int index, bool quantized) {
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            int at = index * D + threadIdx.x % WARP + i * WARP;
            if (!quantized) {
                ((half_bits *)head)[at] = finite_half(values[i]);
                continue;
            }
            float step = warp_reduce(fabsf(values[i]), max_of()) / 127;
            int8_t code = (int8_t)__float2int_rn(step > 0 ? values[i] / step : 0);
            half_bits stored_step = finite_half(step);
            ((int8_t *)head)[at] = code;
            if (at % WARP == 0)
                ((half_bits *)(head + 2 * PAGE_KEYS * D))[at / WARP] = stored_step;
            values[i] = (float)code * half_value(stored_step);
        }
    }

    template <class Put> DEVICE void each(Put put) const {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            put(threadIdx.x % WARP + i * WARP, finite_half(values[i]));
    }
};

DEVICE uint32_t scaled_codes(uint32_t codes, float step) {
    return finite_pair((float)(int8_t)codes * step, (float)(int8_t)(codes >> 8) * step);
}

/* Starts bringing a cached head's first `keys` keys and values to `to`, and zeros for the others. */
template <int D, int Threads>
DEVICE void fetch_page(shared_rows<D> to, const uint8_t *head, int keys, bool quantized) {
    constexpr int UNITS = D / 8, ROWS_AT_ONCE = Threads / UNITS;
    int unit = threadIdx.x % UNITS, first = threadIdx.x / UNITS;
    if (!quantized) {
        UNROLL
        for (int i = 0; i < 2 * PAGE_KEYS; i += ROWS_AT_ONCE)
            copy_async(shared_address(to.unit(first + i, unit)),
                       (const uint4 *)head + threadIdx.x + i * UNITS, first + i % PAGE_KEYS < keys);
        return;
    }
#pragma unroll 4
    for (int i = 0; i < 2 * PAGE_KEYS; i += ROWS_AT_ONCE) {
        int at = threadIdx.x + i * UNITS;
        uint2 codes = __ldcg((const uint2 *)head + at);
        float step = half_value(__ldcg((const half_bits *)(head + 2 * PAGE_KEYS * D) + at / 4));
        step = first + i % PAGE_KEYS < keys ? step : 0;
        *to.unit(first + i, unit) = {scaled_codes(codes.x, step), scaled_codes(codes.x >> 16, step),
                                     scaled_codes(codes.y, step), scaled_codes(codes.y >> 16, step)};
    }
}
