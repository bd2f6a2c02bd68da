/* How a lane turns its share of a tile (see layouts.cuh) into f16 weights in registers. Loops over a lane's
 * weights must be unrolled, so that every place in its record is a constant. */
#pragma once

#include "backend/cuda/kernels/layouts.cuh"

/* Eight neighbouring weights of one output. */
struct octet_pairs {
    uint32_t pairs[4];
};

/* Two of a word's bytes, less 128, as a pair: under the exponent of 1024, a mantissa counts in ones. */
DEVICE uint32_t centered_bytes(uint32_t word, int first, int second) {
    return subtract_pairs(pick_bytes(word, 0x64, 0x4040 | second << 8 | first), 0x64806480);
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

/* Four of a type's levels as bytes, each plus 128. */
LAYOUT_FUNCTION uint32_t level_bytes(tensor_type type, int first) {
    uint32_t word = 0;
    for (int i = 0; i < 4; i++)
        word |= (uint32_t)(level_of(type, first + i) + 128) << 8 * i;
    return word;
}

/* A table of 8 or 16 levels that lives in registers. */
template <int Count> struct level_table {
    uint32_t words[4];

    template <tensor_type Type> DEVICE void fill(uint32_t anything) {
        constexpr uint32_t a = level_bytes(Type, 0), b = level_bytes(Type, 4), c = level_bytes(Type, 8),
                           d = level_bytes(Type, 12);
        words[0] = in_register(a, anything), words[1] = b, words[2] = in_register(c, anything), words[3] = d;
    }

    /* `codes` has a nibble for each weight. */
    DEVICE octet_pairs look_up(uint32_t codes, uint32_t step) const {
        uint32_t within = Count == 8 ? codes : codes & 0x77777777;
        uint32_t which = Count == 8 ? 0 : mask_into(codes >> 1, 0x44444444, 0x32103210);
        octet_pairs out;
        UNROLL
        for (int i = 0; i < 2; i++) {
            uint32_t bytes = pick_bytes(words[0], words[1], within >> 16 * i);
            if constexpr (Count == 16)
                bytes = pick_bytes(bytes, pick_bytes(words[2], words[3], within >> 16 * i), which >> 16 * i);
            out.pairs[i] = multiply_pairs(centered_bytes(bytes, 0, 2), step);
            out.pairs[i + 2] = multiply_pairs(centered_bytes(bytes, 1, 3), step);
        }
        return out;
    }
};

/* One lane's share of a tile. `codebook` is the address of the type's codebook in shared memory. */
template <tensor_type Type> struct lane_weights {
    static constexpr int BYTES = layout_of(Type).record_bytes(), BITS = layout_of(Type).bits;
    static constexpr int LEVELS = layout_of(Type).codes == CODES_TABLE && BITS == 4 ? 16 : 8;
    uint32_t words[BYTES / 4 + 1], codebook;
    uint32_t steps[4], offsets[4]; /* for each 16 inputs, a pair of the two sides' */

    DEVICE lane_weights(int, const uint8_t *tile, uint32_t codebook_address, int lane)
        : codebook(codebook_address) {
        constexpr layout L = layout_of(Type);
        uint32_t factors[2] = {};
        load_words<L.factor_count()>(factors, tile + BYTES * WARP, lane / 4);
        load_words<(BYTES & 8) / 4>(words + BYTES / 16 * 4, tile + BYTES / 16 * 16 * WARP, lane);
        load_words<(BYTES & 4) / 4>(words + BYTES / 8 * 2, tile + BYTES / 8 * 8 * WARP, lane);
        if constexpr (BYTES & 2)
            words[BYTES / 4] = ((const uint16_t *)(tile + BYTES / 4 * 4 * WARP))[lane];
        UNROLL
        for (int i = 0; i < BYTES / 16; i++)
            load_words<4>(words + 4 * i, tile, i * WARP + lane);
        if constexpr (L.fields == FIELDS_NONE && L.factor_count() == 2)
            factors[0] = lane & 2 ? factors[1] : factors[0];
        UNROLL
        for (int i = 0; i < 4; i++) {
            steps[i] = field(0, 16 * i, factors[0]);
            offsets[i] = L.has_offset ? field(1, 16 * i, factors[1]) : 0;
        }
    }

    DEVICE uint32_t bits(int at, int count) const {
        uint32_t value = words[at / 32] >> at % 32;
        if (at % 32 + count > 32)
            value |= words[at / 32 + 1] << (32 - at % 32);
        return value & ~0u >> (32 - count);
    }

    /* Both sides' step (0) or offset (1) for input k. */
    DEVICE uint32_t field(int which, int k, uint32_t factor) const {
        constexpr layout L = layout_of(Type);
        if constexpr (L.fields == FIELDS_NONE) {
            return factor;
        } else {
            int at = L.field_at(which, k, 0), byte = at % 32 / 8;
            if constexpr (L.fields == FIELDS_F16) {
                return words[at / 32];
            } else if constexpr (L.fields == FIELDS_FLOAT8) {
                uint32_t bytes = pick_bytes(words[at / 32], 0, 0x4140 + 0x101 * byte);
                return multiply_pairs(bytes << float8_shift(Type),
                                      half_power_of_two(float8_factor_exponent(Type)) * 0x10001u);
            } else if constexpr (L.fields == FIELDS_SIGNED) {
                return multiply_pairs(centered_bytes(words[at / 32], byte, byte + 1), factor);
            } else {
                /* 1024 + n, from which the odd form takes 2 * (1024 + n) - 2047. */
                uint32_t sides = L.group == 16 ? mask_into(words[at / 32] >> at % 32, 0x000f000f, 0x64006400)
                                               : bits(at, L.field_bits) + 0x64006400 +
                                                     (bits(L.field_at(which, k, 1), L.field_bits) << 16);
                constexpr uint32_t lower = (L.odd_shift << 10) * 0x10001u;
                return multiply_pairs(L.fields == FIELDS_ODD
                                          ? multiply_add_pairs(sides, 0x40004000 - lower, 0xe7ffe7ff - lower)
                                          : subtract_pairs(sides, 0x64006400),
                                      factor);
            }
        }
    }

    /* The codebook's word for the record's index number `i`. */
    DEVICE uint32_t entry(int i) const {
        return load_shared_word(BITS == 8 ? dot_bytes(words[i / 4], 4u << i % 4 * 8, codebook)
                                          : codebook + 4 * bits(i * BITS, BITS));
    }

    /* Four octets share a word of signs, with a nibble for each weight and a bit in it for each octet. Where
     * the eighth sign is the parity of the others, the record has the running XOR of the first seven nibbles.
     */
    DEVICE uint32_t signs(int octet) const {
        constexpr layout L = layout_of(Type);
        uint32_t word = bits(L.signs_at() + octet / 4 * (L.sign_bits / 4), L.sign_bits / 4);
        return L.sign_bits == 8 * LANE_OCTETS ? word : word ^ word << 4;
    }

    /* An octet's codes for level_of(), a nibble each. */
    DEVICE uint32_t table_codes(int octet) const {
        constexpr layout L = layout_of(Type);
        if constexpr (L.codes == CODES_TABLE) {
            return words[octet * BITS / 4] >> octet * BITS % 4 & ((1 << BITS) - 1) * 0x11111111u;
        } else if constexpr (L.codes == CODES_TRITS) {
            int first = 8 * octet / 5, skipped = 8 * octet % 5;
            uint32_t codes = (entry(first) >> 4 * skipped) + (entry(first + 1) << 4 * (5 - skipped));
            return skipped > 2 ? codes + (entry(first + 2) << 4 * (10 - skipped)) : codes;
        } else if constexpr (L.sign_bits <= LANE_OCTETS) {
            return entry(octet) + bits(L.shared_sign_at(octet), 1) * 0x44444444;
        } else {
            uint32_t word = signs(octet);
            return mask_into(octet % 4 == 3 ? word >> 1 : word << (2 - octet % 4), 0x44444444, entry(octet));
        }
    }

    /* Adds the bits that a plane has of inputs k and k + 1 to `rest`, from bit `position` up. In a plane,
     * neighbours lie 16 bits apart and sides 4, so that one shift and two masks give two pairs. */
    template <int PlaneBits> DEVICE uint32_t with_plane(uint32_t rest, int position, int k, int side) const {
        int quad = k / 4 * PlaneBits, shift = k / 2 % 2 * 8 + quad % 4 - position;
        uint32_t word = words[position * 4 + quad / 4], mask = ((1 << PlaneBits) - 1) * 0x10001;
        return mask_into(shift >= 0 ? word >> shift : word << -shift, mask << (position + 4 * side), rest);
    }

    /* The weights of inputs k and k + 1, for the forms that need no level table. */
    DEVICE uint32_t pair(int k, int side) const {
        constexpr layout L = layout_of(Type);
        [[maybe_unused]] uint32_t step = repeat_half(steps[k / 16], side);
        [[maybe_unused]] int quad = k / 4 * 2 + side, byte = k % 4;
        if constexpr (L.codes == CODES_F16) {
            return words[k + side];
        } else if constexpr (L.codes == CODES_E4M3) {
            return multiply_pairs(pick_bytes(words[quad], 0, 0x9180 + 0x1111 * byte) << 7 & 0xbf80bf80, step);
        } else if constexpr (L.codes == CODES_GRID_4) {
            /* Under the exponent of 256 a mantissa counts in quarters, and -256 * step is exact. */
            int octet = k / 8 * 2 + side;
            uint32_t raised =
                pick_bytes(entry(2 * octet + k / 4 % 2), in_register(0x5c, words[0]), 0x4140 + 0x101 * byte);
            uint32_t offset = repeat_half(multiply_pairs(steps[k / 16], 0xdc00dc00), side);
            return mask_xor(signs(octet) << (15 - k % 8 * 2 - octet % 4), 0x80008000,
                            multiply_add_pairs(raised, step, offset));
        } else if constexpr (BITS == 8) {
            return multiply_pairs(centered_bytes(words[quad], byte, byte + 1), step);
        } else {
            uint32_t exponent = side ? 0x54005400 : 0x64006400; /* under 64's, bit 4 counts in ones */
            uint32_t raised = with_plane<L.low_bits()>(exponent, 0, k, side);
            if constexpr (BITS > L.low_bits())
                raised = with_plane<BITS - L.low_bits()>(raised, L.low_bits(), k, side);
            uint32_t levels = subtract_pairs(raised, exponent | (L.middle() * 0x10001) << 4 * side);
            return L.has_offset ? multiply_add_pairs(levels, step, repeat_half(offsets[k / 16], side))
                                : multiply_pairs(levels, step);
        }
    }

    /* The weights of inputs k to k + 7. */
    DEVICE octet_pairs octet(int k, int side) const {
        constexpr code_form codes = layout_of(Type).codes;
        if constexpr (codes == CODES_TABLE || codes == CODES_TRITS || codes == CODES_GRID_8) {
            level_table<LEVELS> levels;
            levels.template fill<Type>(words[0]);
            return levels.look_up(table_codes(k / 8 * 2 + side), repeat_half(steps[k / 16], side));
        } else {
            return {{pair(k, side), pair(k + 2, side), pair(k + 4, side), pair(k + 6, side)}};
        }
    }
};

/* The same for any of several types with level tables of one size. They differ only in the constructor, so a
 * kernel needs one copy of its unrolled loop for all of them, which saves compile time. */
template <tensor_type First, tensor_type... Others> struct table_weights {
    level_table<lane_weights<First>::LEVELS> levels;
    uint32_t codes[LANE_OCTETS], steps[4];

    DEVICE table_weights(int type, const uint8_t *tile, uint32_t codebook, int lane) {
        if (!((type == Others && load<Others>(tile, codebook, lane)) || ...))
            load<First>(tile, codebook, lane);
    }

    template <tensor_type Type> DEVICE bool load(const uint8_t *tile, uint32_t codebook, int lane) {
        lane_weights<Type> weights(Type, tile, codebook, lane);
        levels.template fill<Type>(weights.words[0]);
        UNROLL
        for (int i = 0; i < LANE_OCTETS; i++)
            codes[i] = weights.table_codes(i);
        UNROLL
        for (int i = 0; i < 4; i++)
            steps[i] = weights.steps[i];
        return true;
    }

    DEVICE octet_pairs octet(int k, int side) const {
        return levels.look_up(codes[k / 8 * 2 + side], repeat_half(steps[k / 16], side));
    }
};

/* A tree of decoders, which is searched by testing bits. A switch would jump through a table in constant
 * memory, whose cache miss costs every kernel half a microsecond. The most used types come first. */
template <class... Decoders> struct one_of {};

#define OWN(type) lane_weights<TYPE_##type>
using all_decoders = one_of<
    one_of<one_of<OWN(Q4_K), OWN(Q6_K)>, one_of<OWN(F16), OWN(Q8_0)>, one_of<OWN(Q5_K), OWN(Q4_0)>>,
    one_of<one_of<OWN(IQ3_XXS), OWN(IQ3_S)>, one_of<OWN(IQ2_XS), OWN(IQ2_XXS), OWN(IQ2_S)>>,
    one_of<table_weights<TYPE_IQ4_NL, TYPE_IQ4_XS, TYPE_MXFP4, TYPE_NVFP4>, one_of<OWN(Q3_K), OWN(Q2_K)>>,
    one_of<OWN(Q5_0), OWN(Q5_1), OWN(Q4_1)>,
    one_of<table_weights<TYPE_TQ1_0, TYPE_IQ1_S, TYPE_IQ1_M, TYPE_Q1_0, TYPE_Q2_0, TYPE_TQ2_0>,
           OWN(F8_E4M3)>>;
#undef OWN

/* A bit for each type that a decoder or a tree takes. */
static_assert(TYPE_LIMIT <= 64);
template <class Weights> constexpr uint64_t TYPES_OF = 0;
template <tensor_type Type> constexpr uint64_t TYPES_OF<lane_weights<Type>> = 1ull << Type;
template <tensor_type... Types>
constexpr uint64_t TYPES_OF<table_weights<Types...>> = ((1ull << Types) | ...);
template <class... Decoders> constexpr uint64_t TYPES_OF<one_of<Decoders...>> = (TYPES_OF<Decoders> | ...);

template <class Weights> struct decoder_tag {};

template <class Weights, class Use> DEVICE void find_decoder(decoder_tag<Weights> tag, int, Use &use) {
    use(tag);
}

template <class First, class... Others, class Use>
DEVICE void find_decoder(decoder_tag<one_of<First, Others...>>, int type, Use &use) {
    if constexpr (sizeof...(Others) == 0)
        find_decoder(decoder_tag<First>(), type, use);
    else if (TYPES_OF<First> >> type & 1)
        find_decoder(decoder_tag<First>(), type, use);
    else
        find_decoder(decoder_tag<one_of<Others...>>(), type, use);
}

/* Calls use(decoder_tag) with the decoder for a packed_type(). */
template <class Use> DEVICE void with_decoder(int type, Use use) {
    find_decoder(decoder_tag<all_decoders>(), type, use);
}
