/* The paged KV cache: where a head lies, its form, and how a row's heads get there. D is the padded head
 * size. */
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/common.cuh"

template <int Value> using constant = std::integral_constant<int, Value>;

/* Calls use() with the padded head size, as a constant. */
template <class Use> auto with_size(int head_size, Use use) {
    switch (padded_head_size(head_size)) {
    case 64:
        return use(constant<64>());
    case 128:
        return use(constant<128>());
    case 256:
        return use(constant<256>());
    default:
        return use(constant<MAX_HEAD_SIZE>());
    }
}

/* The same for the bits of a cached value. */
template <class Use> DEVICE void with_bits(int bits, Use use) {
    if (bits == 16)
        use(constant<16>());
    else if (bits == 8)
        use(constant<8>());
    else
        use(constant<4>());
}

/* Rows of D f16 values in shared memory. Each row's 16-byte units are swizzled so that one unit of eight
 * consecutive rows spans all banks. */
template <int D> struct shared_rows {
    static constexpr int UNITS = D / 8;
    uint4 *units;

    DEVICE uint4 *unit(unsigned row, unsigned index) const {
        return units + row * UNITS + (index ^ (row & 7));
    }
    DEVICE half_bits &value(unsigned row, unsigned k) const {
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

/* A quantized cache keeps 16 / bits codes in the place of one f16. Those are "planes": each 16-byte unit
 * holds several units of f16, one in each plane, so that ldmatrix deals codes out as it would their values.
 * Codes are unsigned, with zero in the middle. This gives one plane of a word, times a pair of steps. */
DEVICE uint32_t widen(uint32_t word, int plane, uint32_t steps, int bits) {
    constexpr uint32_t BASES = 0x64006400; /* 1024, where f16 counts in ones */
    if (bits == 16)
        return word;
    uint32_t codes = bits == 8 ? pick_bytes(word, BASES, 0x5250 + 0x101 * plane)
                               : mask_into(word >> 4 * plane, 0x000f000f, BASES);
    return multiply_pairs(subtract_pairs(codes, BASES + (0x10001 << (bits - 1))), steps);
}

DEVICE uint4 widen(uint4 unit, int plane, half_bits step, int bits) {
    uint32_t steps = repeat_half(step, 0);
    return {widen(unit.x, plane, steps, bits), widen(unit.y, plane, steps, bits),
            widen(unit.z, plane, steps, bits), widen(unit.w, plane, steps, bits)};
}

/* One head's keys, or its values, in one page. The codes are [line][position][CACHE_LINE_BYTES], or shorter
 * rows if those fill no line, with the units of a line swizzled as wgmma wants them. */
template <int D> struct cached_rows {
    static constexpr int ROW_STEPS = D / WARP;
    uint4 *units;
    half_bits *steps; /* [position][ROW_STEPS] */
    int bits;

    HOST_AND_DEVICE int unit_count(int bits) {
        return PAGE_TOKENS * D / 128 * bits;
    }
    HOST_AND_DEVICE int step_bytes(int bits) {
        return bits < 16 ? PAGE_TOKENS * ROW_STEPS * (int)sizeof(half_bits) : 0;
    }
    DEVICE static cached_rows of(uint8_t *head, int is_value, int bits) {
        uint4 *units = (uint4 *)head;
        return {units + is_value * unit_count(bits),
                (half_bits *)((uint8_t *)(units + 2 * unit_count(bits)) + is_value * step_bytes(bits)), bits};
    }

    DEVICE int line_units() const {
        return min(D * bits / 128, CACHE_LINE_BYTES / 16);
    }
    DEVICE uint4 *unit(unsigned row, unsigned index) const {
        unsigned width = line_units();
        return units + (index / 8 * PAGE_TOKENS + row) * width +
               (index % 8 ^ (row * width / 8 & (width - 1)));
    }
    /* `index` counts units of f16 in these two. */
    DEVICE half_bits *step(unsigned row, unsigned index) const {
        return steps + row * ROW_STEPS + index / 4;
    }
    /* For rows in global memory. */
    DEVICE uint4 widened(unsigned row, unsigned index) const {
        uint4 codes = __ldcg(unit(row, index * bits / 16));
        return bits == 16 ? codes : widen(codes, index * bits % 16 / bits, __ldcg(step(row, index)), bits);
    }
};

/* A head as the op's input has it. `head` counts through queries, keys and values. */
DEVICE float *input_head(const attention &work, int row, int head) {
    return work.qkv + (size_t)row * work.qkv_stride +
           (head + work.gated * min(head, work.heads)) * work.head_size;
}

constexpr float ROTATION_SCALE = 0.17677669f; /* 1 / sqrt(32) */

/* One round of the 4-bit cache's Hadamard rotation, between lanes `distance` apart. */
DEVICE float butterfly(float value, int distance) {
    float other = __shfl_xor_sync(ALL_LANES, value, distance);
    return threadIdx.x & distance ? other - value : value + other;
}

/* Three rounds of it, among one lane's values. */
DEVICE void butterflies_within(float (&x)[8]) {
    UNROLL
    for (int round = 0; round < 3 * 8; round++) {
        int distance = 1 << round / 8, k = round % 8;
        float low = x[k & ~distance], high = x[k | distance];
        if (!(k & distance))
            x[k] = low + high, x[k | distance] = low - high;
    }
}

/* A key or a value in the cache's form, spread over a warp as a warp_head is. */
template <int D> struct coded_head {
    uint32_t words[D / WARP]; /* an f16 or a code of each plane, and then the step */

    DEVICE void store(cached_rows<D> to, unsigned row) const {
        unsigned lane = threadIdx.x % WARP;
        with_bits(to.bits, [&](auto bits) {
            cached_rows<D> known = {to.units, to.steps, bits.value};
            UNROLL
            for (int i = 0; i < D / WARP; i++) {
                if (lane % (128 / bits.value) < 8)
                    ((half_bits *)known.unit(row, (i * WARP + lane) / (128 / bits.value)))[lane % 8] =
                        (half_bits)words[i];
                if (bits.value < 16 && lane == 0)
                    *known.step(row, 4 * i) = (half_bits)(words[i] >> 16);
            }
        });
    }
};

/* A lane's part in RoPE, which is the same for all heads. Lane l has values l, l + 32, ... */
template <int D> struct lane_rope {
    static constexpr int COUNT = D / WARP;
    unsigned own[COUNT], partner[COUNT]; /* the same if the value is not rotated */
    float2 factors[COUNT];               /* of those two */

    DEVICE explicit lane_rope(const attention &work) {
        unsigned pairs = work.rope_pairs;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            unsigned k = threadIdx.x % WARP + i * WARP;
            own[i] = min(k, work.head_size - 1);
            partner[i] = k >= 2 * pairs      ? own[i]
                         : !work.rope_halves ? k ^ 1
                         : k >= pairs        ? k - pairs
                                             : k + pairs;
        }
    }

    DEVICE void load(const attention &work, int row) {
        const float2 *table = (const float2 *)work.rope_table + (size_t)row * work.rope_pairs;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            unsigned pair = work.rope_halves ? min(own[i], partner[i]) : own[i] / 2;
            factors[i] = own[i] != partner[i] ? __ldcg(table + pair) : float2{1, 0};
        }
    }
};

/* One head of one row, spread over a warp likewise. `head` counts through queries, keys and values. */
template <int D> struct warp_head {
    static constexpr int COUNT = D / WARP;
    float values[COUNT], partners[COUNT];

    /* Only starts the loads, so that those of several heads can be in flight at once. */
    DEVICE warp_head(const attention &work, const lane_rope<D> &rope, int row, int head) {
        const float *in = input_head(work, row, head);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = __ldcg(in + rope.own[i]), partners[i] = __ldcg(in + rope.partner[i]);
    }

    /* The head gets its RMSNorm, RoPE unless it is a value, a query's growth, and the Hadamard rotation of a
     * 4-bit cache. */
    DEVICE warp_head &prepare(const attention &work, const lane_rope<D> &rope, int row, int head) {
        bool is_value = head >= work.heads + work.kv_heads;
        const norm_weights &how = work.norms[(head >= work.heads) + is_value];
        auto is_padding = [&](int i) { return (int)(threadIdx.x % WARP) + i * WARP >= work.head_size; };
        if (how.weight && (is_value || !work.norms_span_heads)) {
            float squares = 0;
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                squares = is_padding(i) ? squares : fmaf(values[i], values[i], squares);
                values[i] *= how.weight[rope.own[i]], partners[i] *= how.weight[rope.partner[i]];
            }
            float scale =
                rsqrtf(__fdividef(warp_reduce(squares, sum_of()), (float)work.head_size) + how.epsilon);
            UNROLL
            for (int i = 0; i < COUNT; i++)
                values[i] *= scale, partners[i] *= scale;
        }
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            float sine = rope.partner[i] > rope.own[i] ? -rope.factors[i].y : rope.factors[i].y;
            float rotated = fmaf(values[i], rope.factors[i].x, partners[i] * sine);
            values[i] = is_padding(i) ? 0 : is_value ? values[i] : rotated;
        }
        if (work.growth != 0 && head < work.heads)
            multiply(1 + work.growth * __logf((float)(1 + work.rows[row].position / work.growth_step)));
        if (work.cache_bits == 4)
            rotate();
        return *this;
    }

    DEVICE void multiply(float factor) {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] *= factor;
    }

    DEVICE bool fits_f16() const {
        bool fits = true;
        UNROLL
        for (int i = 0; i < COUNT; i++)
            fits &= fabsf(values[i]) <= 65504;
        return __all_sync(ALL_LANES, fits);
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

    /* These two quantize the warp's 32 values to a word of a coded_head. */
    DEVICE static uint32_t as_bytes(float value) {
        float step = __uint_as_float(largest_magnitude(value)) / 127;
        uint32_t code = (__float2int_rn(step > 0 ? value / step : 0) + 128) & 255;
        return code | __shfl_xor_sync(ALL_LANES, code, 8) << 8 | (uint32_t)to_half(step) << 16;
    }

    DEVICE static uint32_t as_nibbles(float value) {
        unsigned largest =
            __ballot_sync(ALL_LANES, __float_as_uint(fabsf(value)) == largest_magnitude(value));
        half_bits stored = to_half(__shfl_sync(ALL_LANES, value, __ffs(largest) - 1) / -8);
        float step = half_value(stored);
        uint32_t codes = min(max(__float2int_rn(step ? value / step : 0), -8), 7) + 8;
        codes |= __shfl_xor_sync(ALL_LANES, codes, 8) << 4;
        return codes | __shfl_xor_sync(ALL_LANES, codes, 16) << 8 | (uint32_t)stored << 16;
    }

    DEVICE coded_head<D> coded(int bits) const {
        coded_head<D> head;
        with_bits(bits, [&](auto known) {
            UNROLL
            for (int i = 0; i < COUNT; i++)
                head.words[i] = known.value == 16  ? to_half(values[i])
                                : known.value == 8 ? as_bytes(values[i])
                                                   : as_nibbles(values[i]);
        });
        return head;
    }

    template <class Put> DEVICE void each(Put put) const {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            put(threadIdx.x % WARP + i * WARP, to_half(values[i]));
    }
};
