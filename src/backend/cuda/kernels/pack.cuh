/* From stored blocks to a tile (see layouts.cuh). Four threads share each lane's record, and each takes 16
 * inputs of both sides. They add their bits to a zeroed draft of the tile, and then write that out. */
#pragma once

#include "backend/cuda/kernels/stored.cuh"

constexpr int PACK_PARTS = 4, PART_INPUTS = LANE_INPUTS / PACK_PARTS;

template <tensor_type Type> struct tile_draft {
    static constexpr int BYTES = layout_of(Type).record_bytes(), FACTORS = layout_of(Type).factor_count();
    uint32_t records[BYTES / 4 + 1][WARP], factors[2 * 8];

    /* Writes one thread's share of the finished draft. */
    DEVICE void write(uint8_t *tile, int lane, int part) const {
        for (int i = part; i < BYTES / 16; i += PACK_PARTS)
            ((uint4 *)tile)[i * WARP + lane] = {records[4 * i][lane], records[4 * i + 1][lane],
                                                records[4 * i + 2][lane], records[4 * i + 3][lane]};
        if constexpr (BYTES & 8)
            if (part == 0)
                ((uint2 *)(tile + BYTES / 16 * 16 * WARP))[lane] = {records[BYTES / 16 * 4][lane],
                                                                    records[BYTES / 16 * 4 + 1][lane]};
        if (BYTES & 4 && part == 1)
            ((uint32_t *)(tile + BYTES / 8 * 8 * WARP))[lane] = records[BYTES / 8 * 2][lane];
        if (BYTES & 2 && part == 2)
            ((uint16_t *)(tile + BYTES / 4 * 4 * WARP))[lane] = (uint16_t)records[BYTES / 4][lane];
        if (part == 3 && lane < FACTORS * 8)
            ((uint32_t *)(tile + BYTES * WARP))[lane] = factors[lane];
    }
};

/* One thread's work. */
template <class Form> struct part_packer {
    tile_draft<Form::TYPE> &draft;
    int lane, part;
    const typename Form::block *blocks[2]; /* that hold its inputs, for each side */
    unsigned first;                        /* its first input, within those */

    /* `rows` point at the tile's first input, in outputs g and g + 8. */
    DEVICE part_packer(tile_draft<Form::TYPE> &to, const uint8_t *const (&rows)[2], int own_lane,
                       int own_part)
        : draft(to), lane(own_lane), part(own_part) {
        unsigned input = (unsigned)lane % 4 * LANE_INPUTS + part * PART_INPUTS;
        first = input % Form::VALUES;
        for (int side = 0; side < 2; side++)
            blocks[side] = (const typename Form::block *)rows[side] + input / Form::VALUES;
    }

    /* For a word that no other thread has bits of. */
    DEVICE void set_word(int index, uint32_t word) {
        draft.records[index][lane] = word;
    }

    DEVICE void add_bits(unsigned at, uint32_t value) {
        uint64_t moved = (uint64_t)value << at % 32;
        atomicAdd(&draft.records[at / 32][lane], (uint32_t)moved);
        if (moved >> 32)
            atomicAdd(&draft.records[at / 32 + 1][lane], (uint32_t)(moved >> 32));
    }

    DEVICE void add_factor(int which, int side, uint32_t half) {
        atomicOr(&draft.factors[lane / 4 * draft.FACTORS + which], half << 16 * side);
    }

    /* `Bits` bits of each code, from bit `position` up, in the order that with_plane() reads. */
    template <int Bits> DEVICE void pack_plane(int position) {
        uint32_t words[Bits] = {};
        UNROLL
        for (int i = 0; i < 8; i++) {
            uint32_t codes = codes_at(*blocks[i % 2], first + i / 2 * 4) >> position;
            words[i / 2 * Bits / 4] |= (codes & ((1 << Bits) - 1) * 0x01010101u)
                                       << (i % 2 * 4 + i / 2 * Bits % 4);
        }
        UNROLL
        for (int i = 0; i < Bits; i++)
            set_word(position * 4 + part * Bits + i, pick_bytes(words[i], 0, 0x3120));
    }

    /* An E4M3 NaN decodes as a number, so it makes its output's factor NaN instead. */
    DEVICE void pack_bytes() {
        UNROLL
        for (int side = 0; side < 2; side++) {
            [[maybe_unused]] uint32_t carries = 0;
            UNROLL
            for (int i = 0; i < 4; i++) {
                uint32_t codes = codes_at(*blocks[side], first + 4 * i);
                set_word(8 * part + 2 * i + side, codes);
                carries |= (codes & 0x7f7f7f7f) + 0x01010101;
            }
            if constexpr (Form::TYPE == TYPE_F8_E4M3)
                add_factor(0, side, carries & 0x80808080 ? 0x7fff : to_half(F8_E4M3_FACTOR));
        }
    }

    DEVICE void pack_floats() {
        UNROLL
        for (int i = 0; i < PART_INPUTS; i++)
            set_word(PART_INPUTS * part + i,
                     to_pair(float_at(*blocks[i % 2], i & ~1), float_at(*blocks[i % 2], i | 1)));
    }

    /* The codes of the thread's octet i, a nibble each. */
    DEVICE uint32_t table_codes(int i) const {
        unsigned at = first + i / 2 * 8;
        return codes_at(*blocks[i % 2], at) | codes_at(*blocks[i % 2], at + 4) << 4;
    }

    template <int Bits> DEVICE void pack_table() {
        uint32_t words[Bits] = {};
        UNROLL
        for (int i = 0; i < 4; i++)
            words[i * Bits / 4] |= table_codes(i) << i * Bits % 4;
        UNROLL
        for (int i = 0; i < Bits; i++)
            set_word(part * Bits + i, words[i]);
    }

    /* A byte's digits may come from two threads, whose parts add up. */
    DEVICE void pack_trits() {
        UNROLL
        for (int i = 0; i < 4; i++) {
            unsigned start = (4 * part + i) * 8;
            uint32_t codes = table_codes(i), bytes = 0, weight = power_of_three(start % 5);
            for (unsigned digit = start % 5; codes; digit++, codes >>= 4) {
                bytes += (codes & 3) * weight;
                weight = digit % 5 == 4 ? weight / 81 * 256 : weight * 3;
            }
            add_bits(start / 5 * 8, bytes);
        }
    }

    DEVICE void pack_grid() {
        constexpr layout L = layout_of(Form::TYPE);
        constexpr int INDEXES = L.codes == CODES_GRID_4 ? 2 : 1;
        [[maybe_unused]] uint32_t signs = 0;
        UNROLL
        for (int i = 0; i < 4; i++) {
            int octet = 4 * part + i;
            grid_point point = grid_at(*blocks[i % 2], first + i / 2 * 8);
            if constexpr (INDEXES == 2)
                point.index |= grid_at(*blocks[i % 2], first + i / 2 * 8 + 4).index << L.bits;
            add_bits(octet * INDEXES * L.bits, point.index);
            if constexpr (L.sign_bits > LANE_OCTETS) {
                UNROLL
                for (int n = 0; n < 8; n++)
                    signs |= (point.signs >> n & 1) << (4 * nibble_of(L.codes, n) + i);
            } else if (octet % (2 * LANE_OCTETS / L.sign_bits) < 2) {
                add_bits(L.shared_sign_at(octet), point.signs & 1);
            }
        }
        /* The running XOR of the nibbles ends in zero, since each octet's minus signs are even in number. */
        if constexpr (L.sign_bits == 7 * LANE_OCTETS)
            signs ^= signs << 4, signs ^= signs << 8, signs ^= signs << 16;
        if constexpr (L.sign_bits > LANE_OCTETS)
            add_bits(L.signs_at() + part * (L.sign_bits / 4), signs);
    }

    DEVICE void pack_fields(int side) {
        constexpr layout L = layout_of(Form::TYPE);
        int k = part * PART_INPUTS, input = lane % 4 * LANE_INPUTS + k;
        if (input % L.group)
            return;
        stored_scales by = scales_at(*blocks[side], first);
        if constexpr (L.fields == FIELDS_NONE) {
            add_factor(input / L.group, side, to_half(by.d));
        } else if constexpr (L.fields == FIELDS_FLOAT8) {
            float inverse = half_value(half_power_of_two(-float8_factor_exponent(Form::TYPE)));
            add_bits(L.field_at(0, k, side), to_half(by.d * inverse) >> float8_shift(Form::TYPE));
        } else {
            UNROLL
            for (int which = 0; which < L.group_fields(); which++) {
                uint32_t factor = to_half(which ? -by.dmin : by.d);
                uint32_t integer = (which ? by.min : by.scale) + (L.fields == FIELDS_SIGNED ? 128 : 0);
                add_bits(L.field_at(which, k, side), L.fields == FIELDS_F16 ? factor : integer);
                if (L.fields != FIELDS_F16 && input == 0)
                    add_factor(which, side, factor);
            }
        }
    }

    DEVICE void pack() {
        constexpr layout L = layout_of(Form::TYPE);
        if constexpr (L.codes == CODES_F16) {
            pack_floats();
        } else if constexpr (L.codes == CODES_TABLE) {
            pack_table<L.bits>();
        } else if constexpr (L.codes == CODES_TRITS) {
            pack_trits();
        } else if constexpr (L.has_codebook()) {
            pack_grid();
        } else if constexpr (L.bits == 8) {
            pack_bytes();
        } else {
            pack_plane<L.low_bits()>(0);
            if constexpr (L.bits > L.low_bits())
                pack_plane<L.bits - L.low_bits()>(L.low_bits());
        }
        if constexpr (L.codes != CODES_F16 && L.codes != CODES_E4M3)
            pack_fields(0), pack_fields(1);
    }
};
