/* The last step of packing: moves an interleaved block's codes from the file's order into the one that
 * unpack.h reads, which is the same for every type of one width and takes half the instructions. */
#pragma once

#include "backend/cpu/vector/unpack.h"

/* Bits of a quad, from a plane that holds `count` of them for each of 32 codes. */
ALWAYS_INLINE vi plane_bits(packed_block b, int offset, int quad, int shift, int count, int position) {
    return byte_bits(word_at(b, offset + 4 * quad), shift, count, position);
}

ALWAYS_INLINE vi five_bit_quad(packed_block b, int quad, code_format f) {
    vi high = vi_and(vi_right(word_at(b, codes_at(f)), 4 * quad), vi_set(15));
    high = vi_or(high, vi_left(high, 7));
    high = vi_or(high, vi_left(high, 14));
    return vi_or(plane_bits(b, codes_at(f) + 4, quad % 4, quad / 4 * 4, 4, 0), byte_bits(high, 0, 1, 4));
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
    default:
        return five_bit_quad(b, quad, f);
    }
}

ALWAYS_INLINE void recode_block(uint8_t *block, int lane, tensor_type type, code_format f) {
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
            vf_store((float *)(block + BAND * (codes_at(f) + 4 * (part * f.bits + i))) + lane,
                     vf_from_bits(words[part][i]));
    }
}

ALWAYS_INLINE void recode_band(uint8_t *band, size_t size, tensor_type type, code_format f) {
    bool in_order = f.bits == 4 && type != TYPE_Q4_K;
    for (size_t at = 0; !in_order && at < size; at += (size_t)BAND * f.bytes)
        for (int lane = 0; lane < BAND; lane += LANES)
            recode_block(band + at, lane, type, f);
}

#define RECODE_CASE(name, TYPE, ...)                                                                         \
    if (type == TYPE_##TYPE)                                                                                 \
        recode_band(band, size, TYPE_##TYPE, CODE_FORMAT(name, TYPE, __VA_ARGS__));

static void recode(uint8_t *band, size_t size, tensor_type type) {
    EACH_CODED_TYPE(RECODE_CASE)
}
