/* Unpacking IQ1, IQ2 and IQ3. Each lane looks up its row's points in the codebook and merges the signs in.
 * That gives a 4-bit code for each weight, which indexes the type's levels. */
#pragma once

#include "backend/cpu/codebooks.h"
#include "backend/cpu/vector/unpack.h"

/* A code of IQ1 or IQ2 is the coordinate, plus 4 if it is negative or shifted down. One of IQ3 is twice the
 * coordinate, plus 1 if it is negative. */
static const int8_t iq1_levels[16] = {-7, 1, 9, 0, -9, -1, 7};
static const int8_t iq2_levels[16] = {8, 25, 43, 0, -8, -25, -43};
static const int8_t iq3_xxs_levels[16] = {2, -2, 6, -6, 10, -10, 14, -14, 18, -18, 22, -22, 26, -26, 31, -31};
static const int8_t iq3_s_levels[16] = {1, -1, 3, -3, 5, -5, 7, -7, 9, -9, 11, -11, 13, -13, 15, -15};

/* A set of four indexes for each lane: a BLOCK of IQ1 or IQ2, or half of one of IQ3. Their low bytes are one
 * packed word. Their other bits are four fields of `high`, `stride` bits apart, with zeros above them. */
typedef struct index_set {
    vi high;
    const uint8_t *low;
    int stride, book, book_size;
} index_set;

/* Indexes `first` and `first` + 2, in the two halves of each lane. */
ALWAYS_INLINE vi index_pair(index_set set, int first) {
    vi pair = vi_and(vi_right(vi_load(set.low), 8 * first), vi_set(0x00ff00ff));
    if (set.book_size == 256)
        return pair;
    vi both = vi_or(set.high, vi_left(set.high, 16 - 2 * set.stride));
    return vi_or(pair,
                 vi_and(vi_left(both, 8 - first * set.stride), vi_set((set.book_size - 256) * 0x10001)));
}

/* Tiers that look points up a lane at a time need whole indexes in memory. They are stored a block ahead,
 * with the scales, because a load that closely follows such a store waits long for it. */
ALWAYS_INLINE void store_indexes(group_scales *out, packed_block b,
                                 index_set (*read)(packed_block, ptrdiff_t), int sets) {
    UNROLL
    for (int i = 0; !MOST_PERMUTED && i < 2 * sets; i++)
        out->indexes[i / 2][i % 2] = index_pair(read(b, i / 2), i % 2);
}

/* out[i] = codebooks.words[book + index i]. `stored` is the set's row of group_scales.indexes. */
ALWAYS_INLINE void look_up_points(vi out[4], index_set set, const vi stored[2]) {
    const uint32_t *words = codebooks.words + set.book;
#if MOST_PERMUTED
    const int fold = set.book >= BOOK_IQ3_XXS ? 4 : 2;
    (void)stored;
    UNROLL
    for (int i = 0; i < 2; i++) {
        vi pair = index_pair(set, i);
        if (set.book_size > MOST_PERMUTED) {
            out[i] = vi_gather(words, vi_and(pair, vi_set(0xffff)));
            out[i + 2] = vi_gather(words, vi_right(pair, 16));
            continue;
        }
        vi folded = vi_permute_halves(codebooks.folded + set.book, set.book_size, pair);
        UNROLL
        for (int half = 0; half < 2; half++)
            out[i + 2 * half] =
                vi_and(vi_unfold(folded, half, fold), vi_set(fold == 4 ? 0x0f0f0f0f : 0x33333333));
    }
#else
    __asm__("" : "+r"(words)); /* or the compiler adds the codebook's offset to every index */
    UNROLL
    for (int i = 0; i < 2; i++) {
        if (set.book_size == 256) {
            vi_gather_two(out + 2 * i, words, set.low + 2 * i, 8);
            continue;
        }
        vi found[2];
        vi_gather_two(found, words, (const uint8_t *)&stored[i], 16);
        out[i] = found[0];
        out[i + 2] = found[1];
    }
#endif
}

/* In a packed word of signs, bit k of each nibble belongs to the BLOCK's eight k, and the nibbles are in the
 * order of codebooks.words. Short signs lack the top nibble, which is the parity of the others. */
ALWAYS_INLINE vi complete_signs(vi word) {
    vi parity = vi_xor(word, vi_left(word, 16));
    parity = vi_xor(parity, vi_left(parity, 8));
    parity = vi_xor(parity, vi_left(parity, 4));
    return vi_xor(word, vi_and(parity, vi_set((int)0xf0000000)));
}

/* An eight of IQ1 or IQ2 as two quads. Bit 2 of each nibble of `negative` is set or not. */
ALWAYS_INLINE void split_eight(vi quads[2], vi point, vi negative) {
    vi codes = vi_or(point, vi_and(negative, vi_set(0x44444444)));
    quads[0] = vi_as_index(codes);
    quads[1] = vi_as_index(vi_right(codes, 4));
}

ALWAYS_INLINE void read_iq2(vi quads[QUADS], index_set set, const vi stored[2], vi signs) {
    vi points[4];
    look_up_points(points, set, stored);
    UNROLL
    for (int k = 0; k < 4; k++)
        split_eight(quads + 2 * k, points[k], vi_slide(signs, k, 2));
}

ALWAYS_INLINE void read_iq3(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part,
                            index_set (*read)(packed_block, ptrdiff_t), vi signs) {
    UNROLL
    for (int half = 0; half < 2; half++)
        look_up_points(quads + 4 * half, read(b, 2 * part + half), scales->indexes[2 * part + half]);
    UNROLL
    for (int q = 0; q < QUADS; q++) {
        vi negative = vi_and(vi_right(signs, q / 2), vi_set(0x11111111));
        quads[q] = vi_as_index(vi_or(quads[q], vi_right(negative, q % 2 * 4)));
    }
}

/* Field `i` of a series of packed words that holds fields of 4, 8 or 16 `bits`. */
ALWAYS_INLINE vi field_at(packed_block b, int offset, ptrdiff_t i, int bits) {
    const size_t first = (size_t)i * bits;
    return vi_and(vi_right(word_at(b, offset + first / 32 * 4), (int)(first % 32)), vi_set((1 << bits) - 1));
}

/* Bit `bit` of each lane, in all of the lane's bits. */
ALWAYS_INLINE vi spread_bit(vi x, int bit) {
    return vi_right_signed(vi_left(x, 31 - bit), 31);
}

ALWAYS_INLINE index_set indexes_iq1_s(packed_block b, ptrdiff_t i) {
    vi high = vi_and(field_at(b, AT(iq1_s, qh), i, 16), vi_set(0xfff));
    return (index_set){high, word_address(b, AT(iq1_s, qs) + 4 * i), 3, BOOK_IQ1, 2048};
}

ALWAYS_INLINE index_set indexes_iq1_m(packed_block b, ptrdiff_t i) {
    vi high = field_at(b, AT(iq1_m, qh), i, 16);
    return (index_set){high, word_address(b, AT(iq1_m, qs) + 4 * i), 4, BOOK_IQ1, 2048};
}

/* Packing gives it iq2_xxs's two words a BLOCK, with the indexes' ninth bits in the scale's place. */
ALWAYS_INLINE index_set indexes_iq2_xs(packed_block b, ptrdiff_t i) {
    const ptrdiff_t at = AT(iq2_xs, qs) + 8 * i;
    return (index_set){vi_right(word_at(b, at + 4), 28), word_address(b, at), 1, BOOK_IQ2_XS, 512};
}

ALWAYS_INLINE index_set indexes_iq2_s(packed_block b, ptrdiff_t i) {
    vi high = field_at(b, AT(iq2_s, qh), i, 8);
    return (index_set){high, word_address(b, AT(iq2_s, qs) + 4 * i), 2, BOOK_IQ2_S, 1024};
}

ALWAYS_INLINE index_set indexes_iq3_xxs(packed_block b, ptrdiff_t i) {
    return (index_set){
        .low = word_address(b, AT(iq3_xxs, qs) + 4 * i), .book = BOOK_IQ3_XXS, .book_size = 256};
}

ALWAYS_INLINE index_set indexes_iq3_s(packed_block b, ptrdiff_t i) {
    vi high = field_at(b, AT(iq3_s, qh), i, 4);
    return (index_set){high, word_address(b, AT(iq3_s, qs) + 4 * i), 1, BOOK_IQ3_S, 512};
}

ALWAYS_INLINE void quads_iq1_s(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part) {
    vi high = field_at(b, AT(iq1_s, qh), part, 16), points[4];
    look_up_points(points, indexes_iq1_s(b, part), scales->indexes[part]);
    UNROLL
    for (int k = 0; k < 4; k++)
        split_eight(quads + 2 * k, points[k], spread_bit(high, 15));
}

ALWAYS_INLINE void quads_iq1_m(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part) {
    const index_set set = indexes_iq1_m(b, part);
    vi points[4];
    look_up_points(points, set, scales->indexes[part]);
    UNROLL
    for (int k = 0; k < 4; k++)
        split_eight(quads + 2 * k, points[k], spread_bit(set.high, 4 * k + 3));
}

ALWAYS_INLINE void quads_iq2_xxs(vi quads[QUADS], packed_block b, const group_scales *scales,
                                 ptrdiff_t part) {
    const ptrdiff_t at = AT(iq2_xxs, groups) + 8 * part;
    read_iq2(quads, (index_set){.low = word_address(b, at), .book = BOOK_IQ2_XXS, .book_size = 256},
             scales->indexes[part], complete_signs(word_at(b, at + 4)));
}

ALWAYS_INLINE void quads_iq2_xs(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part) {
    read_iq2(quads, indexes_iq2_xs(b, part), scales->indexes[part],
             complete_signs(word_at(b, AT(iq2_xs, qs) + 8 * part + 4)));
}

ALWAYS_INLINE void quads_iq2_s(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part) {
    read_iq2(quads, indexes_iq2_s(b, part), scales->indexes[part], word_at(b, AT(iq2_s, signs) + 4 * part));
}

ALWAYS_INLINE void quads_iq3_xxs(vi quads[QUADS], packed_block b, const group_scales *scales,
                                 ptrdiff_t part) {
    read_iq3(quads, b, scales, part, indexes_iq3_xxs,
             complete_signs(word_at(b, AT(iq3_xxs, signs_and_scale) + 4 * part)));
}

ALWAYS_INLINE void quads_iq3_s(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part) {
    read_iq3(quads, b, scales, part, indexes_iq3_s, word_at(b, AT(iq3_s, signs) + 4 * part));
}

/* unit * (2 * scale + 1), where the scale is `bits` bits of each lane from `shift` up. */
ALWAYS_INLINE vf odd_step(vf unit, vi word, int shift, int bits) {
    return vf_mul(unit,
                  vf_from_int(vi_or(vi_and(vi_slide(word, shift, 1), vi_set((2 << bits) - 1)), vi_set(1))));
}

/* The steps of `count` groups whose scales are a plane 1 x 4. */
ALWAYS_INLINE void nibble_steps(group_scales *out, packed_block b, float factor, int offset, int count) {
    vf unit = vf_mul(half_at(b, 0), vf_set(factor));
    UNROLL
    for (int g = 0; g < count; g++)
        out->steps[g] = odd_step(unit, word_at(b, offset + g / 8 * 4), g % 8 * 4, 4);
}

/* The steps of 8 groups whose scales are the top nibbles of words `stride` bytes apart. */
ALWAYS_INLINE void top_nibble_steps(group_scales *out, packed_block b, float factor, int offset, int stride) {
    vf unit = vf_mul(half_at(b, 0), vf_set(factor));
    UNROLL
    for (int g = 0; g < 8; g++)
        out->steps[g] = odd_step(unit, word_at(b, offset + g * stride), 28, 4);
}

ALWAYS_INLINE void scales_iq1_s(group_scales *out, packed_block b) {
    store_indexes(out, b, indexes_iq1_s, 8);
    vf unit = vf_mul(half_at(b, AT(iq1_s, d)), vf_set(0.125f));
    UNROLL
    for (int g = 0; g < 8; g++)
        out->steps[g] = odd_step(unit, word_at(b, AT(iq1_s, qh) + g / 2 * 4), g % 2 * 16 + 12, 3);
}

ALWAYS_INLINE void scales_iq1_m(group_scales *out, packed_block b) {
    store_indexes(out, b, indexes_iq1_m, 8);
    vi words[2] = {word_at(b, AT(iq1_m, scales)), word_at(b, AT(iq1_m, scales) + 4)}, d = vi_set(0);
    UNROLL
    for (int i = 0; i < 4; i++)
        d = vi_or(d, vi_and(vi_slide(words[i / 2], i % 2 * 16 + 12, 4 * i), vi_set(15 << 4 * i)));
    vf unit = vf_mul(vf_from_f16_bits(d), vf_set(0.125f));
    UNROLL
    for (int g = 0; g < 16; g++)
        out->steps[g] = odd_step(unit, words[g / 8], g / 4 % 2 * 16 + g % 4 * 3, 3);
}

ALWAYS_INLINE void scales_iq2_xxs(group_scales *out, packed_block b) {
    top_nibble_steps(out, b, 0.125f, AT(iq2_xxs, groups) + 4, 8);
}

ALWAYS_INLINE void scales_iq2_xs(group_scales *out, packed_block b) {
    store_indexes(out, b, indexes_iq2_xs, 8);
    nibble_steps(out, b, 0.125f, AT(iq2_xs, scales), 16);
}

ALWAYS_INLINE void scales_iq2_s(group_scales *out, packed_block b) {
    store_indexes(out, b, indexes_iq2_s, 8);
    nibble_steps(out, b, 0.125f, AT(iq2_s, scales), 16);
}

ALWAYS_INLINE void scales_iq3_xxs(group_scales *out, packed_block b) {
    top_nibble_steps(out, b, 0.5f, AT(iq3_xxs, signs_and_scale), 4);
}

ALWAYS_INLINE void scales_iq3_s(group_scales *out, packed_block b) {
    store_indexes(out, b, indexes_iq3_s, 16);
    nibble_steps(out, b, 1, AT(iq3_s, scales), 8);
}
