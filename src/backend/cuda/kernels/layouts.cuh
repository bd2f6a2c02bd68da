/* How weights lie in device memory, and how they become f16 in registers.
 *
 * A matrix is a series of tiles, 16 outputs by 256 inputs, with the inputs varying fastest. Lane 4g + t of a
 * warp owns inputs 64t to 64t + 63 of outputs g and g + 8: its two "sides". A tile holds
 *
 *   codes    `bits` vectors of 16 bytes a lane, vector by vector
 *   fields   lane by lane: for each group of inputs a step and perhaps an offset, each for both sides
 *   factors  for each g, if fields are bytes: the f16 that multiplies steps, and the one for offsets
 *
 * A weight is step * level + offset. Its level is its code, less the middle code if there is no offset. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

#define LAYOUT_FUNCTION __host__ __device__ constexpr

constexpr int LANE_INPUTS = 64;

struct layout {
    int bits;
    int group; /* inputs that share a step; 0 if codes are f16 weights */
    bool has_offset, byte_fields;
    bool looks_up; /* levels come from the matrix's table instead */

    LAYOUT_FUNCTION int group_fields() const {
        return has_offset ? 2 : 1;
    }
    LAYOUT_FUNCTION int field_words() const {
        return group ? LANE_INPUTS / group * group_fields() / (byte_fields ? 2 : 1) : 0;
    }
    LAYOUT_FUNCTION int factor_words() const {
        return byte_fields ? group_fields() : 0;
    }
    LAYOUT_FUNCTION int fields_at() const {
        return bits * 16 * WARP;
    }
    LAYOUT_FUNCTION int factors_at() const {
        return fields_at() + field_words() * 4 * WARP;
    }
    LAYOUT_FUNCTION int tile_bytes() const {
        return factors_at() + factor_words() * 4 * 8;
    }
    LAYOUT_FUNCTION int middle() const {
        return has_offset || looks_up || !group ? 0 : 1 << (bits - 1);
    }
    /* Codes of 3, 5 and 6 bits are split into a low and a high plane. */
    LAYOUT_FUNCTION int low_bits() const {
        return bits >= 8 ? bits : bits >= 4 ? 4 : 2;
    }
    /* Where a plane keeps a lane's input k, in bits from the plane's start. Neighbours lie 16 bits apart and
     * sides 4, so that one shift and two masks give two f16 pairs. */
    LAYOUT_FUNCTION int code_at(int plane_bits, int k, int side) const {
        int pair = k / 2, second = k % 2;
        if (plane_bits == 16)
            return pair * 64 + side * 32 + second * 16;
        if (plane_bits == 8 || looks_up)
            return (pair * 4 + second * 2 + side) * plane_bits;
        int within = pair % (8 / plane_bits);
        return pair / (8 / plane_bits) * 32 + second * 16 + within % 2 * 8 + side * 4 +
               within / 2 * plane_bits;
    }
};

/* clang-format off */
#define LAYOUTS(X) \
    /*           bits group offset bytes  looks up */ \
    X(F16,       16,  0,    false, false, false) \
    X(Q8_0,      8,   32,   false, false, false) \
    X(Q6_K,      6,   16,   false, true,  false) \
    X(Q5_K,      5,   32,   true,  true,  false) \
    X(Q5_1,      5,   32,   true,  false, false) \
    X(Q5_0,      5,   32,   false, false, false) \
    X(Q4_K,      4,   32,   true,  true,  false) \
    X(Q4_1,      4,   32,   true,  false, false) \
    X(Q4_0,      4,   32,   false, false, false) \
    X(Q3_K,      3,   16,   false, true,  false) \
    X(Q2_K,      2,   16,   true,  true,  false) \
    X(TABLE_32,  4,   32,   false, false, true) \
    X(TABLE_16,  4,   16,   false, false, true) \
    X(TABLE_K,   4,   16,   false, true,  true)

enum {
#define X(name, ...) LAYOUT_##name,
    LAYOUTS(X)
#undef X
};

LAYOUT_FUNCTION layout layout_of(int id) {
    switch (id) {
#define X(name, ...) case LAYOUT_##name: return {__VA_ARGS__};
    LAYOUTS(X)
#undef X
    }
    return {};
}
/* clang-format on */

/* (bits & mask) | rest, which the compiler would make two instructions of. */
DEVICE uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t rest) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

/* __byte_perm() without its masking of the selector. */
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

DEVICE half2 subtract_bits(uint32_t a, uint32_t b) {
    return __hsub2_rn(bits_as<half2>(a), bits_as<half2>(b));
}

/* Two bytes, less 128, as f16: under the exponent of 1024, a mantissa counts in ones. */
DEVICE half2 centered_bytes(uint32_t word, int first, int second) {
    return subtract_bits(pick_bytes(word, 0x64, 0x4040 | second << 8 | first), 0x64806480);
}

/* Item `index` of an array whose items have `Count` words, in one load. */
template <int Count> DEVICE void load_words(uint32_t *out, const uint8_t *array, int index) {
    if constexpr (Count == 4) {
        uint4 item = ((const uint4 *)array)[index];
        out[0] = item.x, out[1] = item.y, out[2] = item.z, out[3] = item.w;
    } else if constexpr (Count == 2) {
        uint2 item = ((const uint2 *)array)[index];
        out[0] = item.x, out[1] = item.y;
    } else if constexpr (Count == 1) {
        out[0] = ((const uint32_t *)array)[index];
    }
}

/* One lane's share of a tile. Loops over it must be unrolled, so that it stays in registers. */
template <int Id> struct lane_weights {
    uint32_t codes[64], fields[4], factors[2], levels[4];

    DEVICE lane_weights(const packed_matrix &matrix, const uint8_t *tile, int lane) {
        constexpr layout L = layout_of(Id);
        load_words<L.field_words()>(fields, tile + L.fields_at(), lane);
        load_words<L.factor_words()>(factors, tile + L.factors_at(), lane / 4);
        UNROLL
        for (int i = 0; i < L.bits; i++)
            load_words<4>(codes + 4 * i, tile, i * WARP + lane);
        UNROLL
        for (int i = 0; i < 4; i++)
            levels[i] = matrix.levels[i];
    }

    /* The step (0) or offset (1) of input k, twice. */
    DEVICE half2 field(int which, int k, int side) const {
        constexpr layout L = layout_of(Id);
        int index = k / L.group * L.group_fields() + which;
        half2 sides;
        if constexpr (L.byte_fields) {
            half2 factor = bits_as<half2>(factors[which]);
            sides = __hmul2_rn(centered_bytes(fields[index / 2], index % 2 * 2, index % 2 * 2 + 1), factor);
        } else {
            sides = bits_as<half2>(fields[index]);
        }
        return side ? __high2half2(sides) : __low2half2(sides);
    }

    /* Adds a plane's bits to `rest` from bit `position` up; the second side's lie 4 bits higher. */
    DEVICE uint32_t with_plane(uint32_t rest, int plane_bits, int position, int k, int side) const {
        constexpr layout L = layout_of(Id);
        int at = L.code_at(plane_bits, k, 0), shift = at % 32 - position;
        uint32_t word = codes[position * 4 + at / 32], mask = ((1 << plane_bits) - 1) * 0x10001;
        return mask_into(shift >= 0 ? word >> shift : word << -shift, mask << (position + 4 * side), rest);
    }

    DEVICE uint32_t looked_up_bytes(int k) const {
        uint32_t word = codes[k / 4], shift = k / 2 % 2 * 16;
        uint32_t within = (word & 0x77777777) >> shift;
        uint32_t which = mask_into(word >> 1, 0x44444444, 0x32103210) >> shift;
        return pick_bytes(pick_bytes(levels[0], levels[1], within), pick_bytes(levels[2], levels[3], within),
                          which);
    }

    DEVICE half2 level_pair(int k, int side) const {
        constexpr layout L = layout_of(Id);
        if constexpr (L.bits == 8 || L.looks_up) {
            return centered_bytes(L.looks_up ? looked_up_bytes(k) : codes[k / 2], side, side + 2);
        } else {
            uint32_t exponent = side ? 0x54005400 : 0x64006400; /* under 64's, bit 4 counts in ones */
            uint32_t bits = with_plane(exponent, L.low_bits(), 0, k, side);
            if constexpr (L.bits > L.low_bits())
                bits = with_plane(bits, L.bits - L.low_bits(), L.low_bits(), k, side);
            return subtract_bits(bits, exponent | (L.middle() * 0x10001) << 4 * side);
        }
    }

    /* The f16 weights of the lane's inputs k and k + 1; k is even. */
    DEVICE uint32_t pair(int k, int side) const {
        constexpr layout L = layout_of(Id);
        if constexpr (!L.group)
            return codes[k + side];
        else if constexpr (L.has_offset)
            return bits_as<uint32_t>(__hfma2(level_pair(k, side), field(0, k, side), field(1, k, side)));
        else
            return bits_as<uint32_t>(__hmul2_rn(level_pair(k, side), field(0, k, side)));
    }
};

template <int Id> struct layout_tag {
    using weights = lane_weights<Id>;
    static constexpr int bits = layout_of(Id).bits;
};

/* Calls use(layout_tag) with the matrix's layout. */
template <class Use> DEVICE void with_layout(const packed_matrix &matrix, Use use) {
    switch (matrix.layout) {
#define X(name, ...)                                                                                         \
    case LAYOUT_##name:                                                                                      \
        return use(layout_tag<LAYOUT_##name>());
        LAYOUTS(X)
#undef X
    }
    __builtin_unreachable();
}
