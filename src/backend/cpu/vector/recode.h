/* The last step of packing: moves an interleaved block's codes from the file's order into the one that
 * unpack.h reads, which is the same for every type of one width and takes half the instructions. */
#pragma once

#include "backend/cpu/vector/formats.h"

/* Bits of a quad, from a plane that holds `count` of them for each of 32 codes. */
ALWAYS_INLINE vi plane_bits(packed_block b, int offset, int quad, int shift, int count, int position) {
    return byte_bits(word_at(b, offset + 4 * quad), shift, count, position);
}

/* A quad's bits from a plane 1 x `count` that begins at `offset`. */
ALWAYS_INLINE vi narrow_plane_bits(packed_block b, int offset, int quad, int count, int position) {
    const int first = 4 * count * quad;
    vi bits = vi_and(vi_right(word_at(b, offset + first / 32 * 4), first % 32), vi_set((1 << 4 * count) - 1));
    bits = vi_or(bits, vi_left(bits, 8 - count));
    return byte_bits(vi_or(bits, vi_left(bits, 16 - 2 * count)), 0, count, position);
}

ALWAYS_INLINE vi stored_quad(packed_block b, int part, int quad, tensor_type type, code_format f) {
    switch (type) {
    case TYPE_Q8_0:
        return vi_xor(word_at(b, AT(q8_0, qs) + 4 * quad), vi_set((int)(0x01010101u * BYTE_CENTER)));
    case TYPE_Q2_K:
        return plane_bits(b, MOVED(q2_k, qs) + part / 4 * 32, quad, part % 4 * 2, 2, 0);
    case TYPE_Q3_K:
        return vi_or(plane_bits(b, MOVED(q3_k, qs) + part / 4 * 32, quad, part % 4 * 2, 2, 0),
                     plane_bits(b, MOVED(q3_k, hmask), quad, part, 1, 2));
    case TYPE_Q4_K:
        return plane_bits(b, AT(q4_k, qs) + part / 2 * 32, quad, part % 2 * 4, 4, 0);
    case TYPE_Q5_K:
        return vi_or(plane_bits(b, AT(q5_k, qs) + part / 2 * 32, quad, part % 2 * 4, 4, 0),
                     plane_bits(b, AT(q5_k, qh), quad, part, 1, 4));
    case TYPE_Q6_K:
        return vi_or(
            plane_bits(b, MOVED(q6_k, ql) + part / 4 * 64 + part % 2 * 32, quad, part / 2 % 2 * 4, 4, 0),
            plane_bits(b, MOVED(q6_k, qh) + part / 4 * 32, quad, part % 4 * 2, 2, 4));
    case TYPE_NVFP4:
        return plane_bits(b, AT(nvfp4, qs) + 16 * part + quad / 4 * 8, quad % 2, quad / 2 % 2 * 4, 4, 0);
    case TYPE_TQ2_0:
        return plane_bits(b, MOVED(tq2_0, qs) + part / 4 * 32, quad, part % 4 * 2, 2, 0);
    case TYPE_Q1_0:
    case TYPE_Q2_0:
        return narrow_plane_bits(b, codes_at(f) + 4 * f.bits * part, quad, f.bits, 0);
    default: /* q5_0 and q5_1 */
        return vi_or(plane_bits(b, codes_at(f) + 4, quad % 4, quad / 4 * 4, 4, 0),
                     narrow_plane_bits(b, codes_at(f), quad, 1, 4));
    }
}

ALWAYS_INLINE void store_word(uint8_t *block, int lane, int offset, vi word) {
    vf_store((float *)(block + BAND * offset) + lane, vf_from_bits(word));
}

ALWAYS_INLINE void recode_fields(uint8_t *block, int lane, tensor_type type, code_format f) {
    vi words[SUPER_BLOCK / BLOCK][8];
    for (int part = 0; part < f.parts; part++) {
        UNROLL
        for (int i = 0; i < f.bits; i++)
            words[part][i] = vi_set(0);
        UNROLL
        for (int quad = 0; quad < QUADS; quad++) {
            vi codes = stored_quad((packed_block){block, lane}, part, quad, type, f);
            FOR_EACH_PIECE(piece, position, f.bits, quad) {
                vi *word = &words[part][piece.word];
                *word = vi_or(*word, byte_bits(codes, position, piece.count, piece.shift));
            }
        }
    }
    for (int part = 0; part < f.parts; part++) {
        UNROLL
        for (int i = 0; i < f.bits; i++)
            store_word(block, lane, codes_at(f) + 4 * (part * f.bits + i), words[part][i]);
    }
}

ALWAYS_INLINE vi move_bits(vi word, int from, int count, int to) {
    return vi_and(vi_slide(word, from, to), vi_set((int)(((1u << count) - 1) << to)));
}

/* Moves the `count` signs of eight `k`, from bit `first` up, to where complete_signs() expects them. */
ALWAYS_INLINE vi place_signs(vi word, int first, int count, int k) {
    vi placed = vi_set(0);
    UNROLL
    for (int i = 0; i < count; i++)
        placed = vi_or(placed, move_bits(word, first + i, 1, i % 4 * 8 + i / 4 * 4 + k));
    return placed;
}

/* Reorders the word of signs of each part. An eight has `count` signs, and a scale above short ones stays. */
ALWAYS_INLINE void recode_signs(uint8_t *block, int lane, int offset, int stride, int count) {
    for (int part = 0; part < SUPER_BLOCK / BLOCK; part++, offset += stride) {
        vi word = word_at((packed_block){block, lane}, offset);
        vi signs = count == 7 ? move_bits(word, 28, 4, 28) : vi_set(0);
        UNROLL
        for (int k = 0; k < 4; k++)
            signs = vi_or(signs, place_signs(word, count * k, count, k));
        store_word(block, lane, offset, signs);
    }
}

/* See quads_iq2_xs(). */
ALWAYS_INLINE void recode_iq2_xs(uint8_t *block, int lane) {
    for (int offset = AT(iq2_xs, qs); offset < AT(iq2_xs, scales); offset += 8) {
        vi indexes = vi_set(0), signs = vi_set(0);
        UNROLL
        for (int k = 0; k < 4; k++) {
            vi word = word_at((packed_block){block, lane}, offset + k / 2 * 4);
            indexes = vi_or(indexes, move_bits(word, k % 2 * 16, 8, 8 * k));
            signs = vi_or(signs, move_bits(word, k % 2 * 16 + 8, 1, 28 + k));
            signs = vi_or(signs, place_signs(word, k % 2 * 16 + 9, 7, k));
        }
        store_word(block, lane, offset, indexes);
        store_word(block, lane, offset + 4, signs);
    }
}

ALWAYS_INLINE void recode_block(uint8_t *block, int lane, tensor_type type, code_format f) {
    if (type == TYPE_IQ2_XXS)
        recode_signs(block, lane, AT(iq2_xxs, groups) + 4, 8, 7);
    else if (type == TYPE_IQ2_XS)
        recode_iq2_xs(block, lane);
    else if (type == TYPE_IQ2_S)
        recode_signs(block, lane, AT(iq2_s, signs), 4, 8);
    else if (type == TYPE_IQ3_XXS)
        recode_signs(block, lane, AT(iq3_xxs, signs_and_scale), 4, 7);
    else if (type == TYPE_IQ3_S)
        recode_signs(block, lane, AT(iq3_s, signs), 4, 8);
    else if (!f.read_quads && (f.bits != 4 || type == TYPE_Q4_K || type == TYPE_NVFP4))
        recode_fields(block, lane, type, f); /* the other types are in order already */
}

ALWAYS_INLINE void recode_band(uint8_t *band, size_t size, tensor_type type, code_format f) {
    for (size_t at = 0; at < size; at += (size_t)BAND * f.bytes)
        for (int lane = 0; lane < BAND; lane += LANES)
            recode_block(band + at, lane, type, f);
}

#define RECODE_CASE(name, TYPE, ...)                                                                         \
    if (type == TYPE_##TYPE)                                                                                 \
        recode_band(band, size, TYPE_##TYPE, CODE_FORMAT(name, TYPE, __VA_ARGS__));

static void recode(uint8_t *band, size_t size, tensor_type type) {
    EACH_CODED_TYPE(RECODE_CASE)
}
