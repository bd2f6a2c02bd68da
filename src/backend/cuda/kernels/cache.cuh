/* Writing the paged KV cache, and reading it into shared memory. D is the padded head size. */
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/common.cuh"

/* Rows of D f16 values in shared memory. Each row's 16-byte units are swizzled so that one unit of eight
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
DEVICE uint8_t *cached_head(const attention &work, const batch_row &row, int position, int kv_head) {
    int page = position / PAGE_TOKENS, spilled = page - first_spilled_page(row.start);
    size_t bytes = cached_head_bytes(work.head_size, work.cache_bits);
    if (!work.ring_pages)
        return work.cache + work.pages[row.table + page] * work.cache_stride + kv_head * bytes;
    if (spilled >= 0)
        return work.spilled + ((row.spill + spilled) * work.kv_heads + kv_head) * bytes;
    return work.cache + row.state * work.cache_stride +
           (page % work.ring_pages * work.kv_heads + kv_head) * bytes;
}

/* A head as the op's input has it. `head` counts through queries, keys and values. */
DEVICE const float *input_head(const attention &work, int row, int head) {
    return work.qkv + (size_t)row * work.qkv_stride +
           (head + work.gated * min(head, work.heads)) * work.head_size;
}

constexpr float ROTATION_SCALE = 0.17677669f; /* 1 / sqrt(32) */

/* One round of the 4-bit cache's Hadamard rotation, between lanes `distance` apart. */
DEVICE float butterfly(float value, int distance) {
    float other = __shfl_xor_sync(ALL_LANES, value, distance);
    return threadIdx.x & distance ? other - value : value + other;
}

/* One head of one row, spread over a warp: lane l has values l, l + 32, ... */
template <int D> struct warp_head {
    static constexpr int COUNT = D / WARP;
    float values[COUNT];

    /* The head gets its RMSNorm, RoPE unless it is a value, and the Hadamard rotation of a 4-bit cache. No
     * load is conditional, so that all are in flight at once. */
    DEVICE warp_head(const attention &work, int row, int head) {
        int lane = threadIdx.x % WARP, size = work.head_size;
        bool is_value = head >= work.heads + work.kv_heads, halves = work.rope_halves;
        int pairs = is_value ? 0 : work.rope_pairs;
        const norm_weights &how = work.norms[(head >= work.heads) + is_value];
        const float *in = input_head(work, row, head), *weights = how.weight ? how.weight : in;
        const float2 *rope_table =
            (const float2 *)(pairs ? work.rope_table + (size_t)row * pairs * 2 : work.qkv);
        bool norms = how.weight;
        float squares = 0;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            int k = min(lane + i * WARP, size - 1);
            bool in_rope = k < 2 * pairs, second = halves ? k >= pairs : k % 2;
            int partner = !in_rope ? k : !halves ? k ^ 1 : second ? k - pairs : k + pairs;
            float2 rope = rope_table[!in_rope ? 0 : halves ? min(k, partner) : k / 2];
            float own = in[k], other = in[partner], own_weight = weights[k], other_weight = weights[partner];
            float present = lane + i * WARP < size;
            squares = fmaf(own * present, own, squares);
            own *= norms ? own_weight : 1, other *= norms ? other_weight : 1;
            values[i] = present * (in_rope ? fmaf(own, rope.x, other * (second ? rope.y : -rope.y)) : own);
        }
        if (norms) {
            float scale = rsqrtf(__fdividef(warp_reduce(squares, sum_of()), (float)size) + how.epsilon);
            UNROLL
            for (int i = 0; i < COUNT; i++)
                values[i] *= scale;
        }
        if (work.cache_bits == 4)
            rotate();
    }

    /* Looks only at this lane's values. */
    DEVICE bool fits_f16() const {
        bool fits = true;
        UNROLL
        for (int i = 0; i < COUNT; i++)
            fits &= fabsf(values[i]) <= 65504;
        return fits;
    }

    DEVICE void fill(float value) {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = value;
    }

    DEVICE void rotate() {
#pragma unroll 1
        for (int distance = 1; distance < WARP; distance *= 2) {
            UNROLL
            for (int i = 0; i < COUNT; i++)
                values[i] = butterfly(values[i], distance) * (distance == WARP / 2 ? ROTATION_SCALE : 1);
        }
    }

    /* The bits of the warp's largest magnitude. Unlike fmaxf(), this lets a NaN win. */
    DEVICE static uint32_t largest_magnitude(float value) {
        return __reduce_max_sync(ALL_LANES, __float_as_uint(fabsf(value)));
    }

    /* These two quantize value `at` of a cached head, and return it as it will be read back. */
    DEVICE static float store_byte(uint8_t *head, int at, float value) {
        float step = __uint_as_float(largest_magnitude(value)) / 127;
        int8_t code = (int8_t)__float2int_rn(step > 0 ? value / step : 0);
        ((int8_t *)head)[at] = code;
        return (float)code * store_step(head + 2 * PAGE_TOKENS * D, at, step);
    }

    DEVICE static float store_nibble(uint8_t *head, int at, float value) {
        unsigned largest =
            __ballot_sync(ALL_LANES, __float_as_uint(fabsf(value)) == largest_magnitude(value));
        float step =
            store_step(head + PAGE_TOKENS * D, at, __shfl_sync(ALL_LANES, value, __ffs(largest) - 1) / -8);
        int code = min(max(__float2int_rn(step ? value / step : 0), -8), 7);
        int next = __shfl_xor_sync(ALL_LANES, code, 1);
        if (at % 2 == 0)
            head[at / 2] = (code & 15) | (next & 15) << 4;
        return (float)code * step;
    }

    DEVICE static float store_step(uint8_t *steps, int at, float step) {
        half_bits stored = to_half(step);
        if (at % WARP == 0)
            ((half_bits *)steps)[at / WARP] = stored;
        return half_value(stored);
    }

    /* Writes row `index` of a cached head, and keeps the values as the cache has them. */
    DEVICE void store(uint8_t *head, int index, int bits) {
        int first = index * D + threadIdx.x % WARP;
        if (bits == 16) {
            UNROLL
            for (int i = 0; i < COUNT; i++)
                ((half_bits *)head)[first + i * WARP] = to_half(values[i]);
            return;
        }
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = bits == 8 ? store_byte(head, first + i * WARP, values[i])
                                  : store_nibble(head, first + i * WARP, values[i]);
    }

    template <class Put> DEVICE void each(Put put) const {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            put(threadIdx.x % WARP + i * WARP, to_half(values[i]));
    }
};

/* Codes `index` and `index + 1` of a word's signed codes. */
template <int Bits> DEVICE uint32_t scaled_codes(uint32_t word, int index, float step) {
    auto code = [&](int i) { return (float)((int32_t)(word << (32 - Bits * (i + 1))) >> (32 - Bits)); };
    return to_pair(code(index) * step, code(index + 1) * step);
}

/* Row i of `Keys` keys and their values, as a row of the cached head, counted from the first of those keys.
 */
template <int Keys> DEVICE int cached_row(int i) {
    return i < Keys ? i : i + PAGE_TOKENS - Keys;
}

template <int D, int Threads, int Keys, int Bits>
DEVICE void fetch_quantized(shared_rows<D> to, const uint8_t *head, int first_key, int keys) {
    constexpr int UNITS = D / 8, LAST = Bits == 8 ? 0 : 4;
    int unit = threadIdx.x % UNITS, first = threadIdx.x / UNITS;
#pragma unroll 4
    for (int i = 0; i < 2 * Keys; i += Threads / UNITS) {
        int at = threadIdx.x + (first_key + cached_row<Keys>(i)) * UNITS;
        uint2 codes;
        if constexpr (Bits == 8)
            codes = __ldcg((const uint2 *)head + at);
        else
            codes.x = codes.y = __ldcg((const uint32_t *)head + at);
        float step = half_value(__ldcg((const half_bits *)(head + PAGE_TOKENS * D * Bits / 4) + at / 4));
        step = first + i % Keys < keys ? step : 0;
        *to.unit(first + i, unit) = {
            scaled_codes<Bits>(codes.x, 0, step), scaled_codes<Bits>(codes.x, 2, step),
            scaled_codes<Bits>(codes.y, LAST, step), scaled_codes<Bits>(codes.y, LAST + 2, step)};
    }
}

/* Starts bringing `Keys` of a cached head's keys, from `first_key` on, and then their values to `to`. All but
 * the first `keys` of them read as zeros. */
template <int D, int Threads, int Keys>
DEVICE void fetch_page(shared_rows<D> to, const uint8_t *head, int first_key, int keys, int bits) {
    constexpr int UNITS = D / 8;
    if (bits == 8)
        return fetch_quantized<D, Threads, Keys, 8>(to, head, first_key, keys);
    if (bits == 4)
        return fetch_quantized<D, Threads, Keys, 4>(to, head, first_key, keys);
    int unit = threadIdx.x % UNITS, first = threadIdx.x / UNITS;
    UNROLL
    for (int i = 0; i < 2 * Keys; i += Threads / UNITS)
        copy_async(shared_address(to.unit(first + i, unit)),
                   (const uint4 *)head + threadIdx.x + (first_key + cached_row<Keys>(i)) * UNITS,
                   first + i % Keys < keys ? 16 : 0);
}
