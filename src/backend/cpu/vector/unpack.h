/* Each quantized type's way from packed bytes to registers. A lane is one row, and reads that row's block
 * with shifts and masks, so no data moves between lanes. Included after the tier's vector operations. */
#pragma once

#include "backend/cpu/kernels.h"
#include "quant/blocks.h"

/* Instrumented and unrolled, the tiles take minutes to compile. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

enum {
    QUADS = BLOCK / 4,
};

/* BLOCK weights of LANES rows: value = step * (code - center) + offset. */
typedef struct unpacked {
    vi codes[QUADS];         /* four unsigned bytes a lane */
    vf steps[2], offsets[2]; /* one a group */
} unpacked;

/* An interleaved block, and the first of the band's rows to read. */
typedef struct packed_block {
    const uint8_t *bytes;
    int lane;
} packed_block;

/* `part` counts BLOCKs within a stored block. */
typedef void unpacker(unpacked *w, packed_block b, int part);

typedef struct code_format {
    unpacker *unpack;
    int bytes, parts; /* of a stored block */
    int group;        /* codes that share a step */
    int largest, center;
    bool has_offsets;
} code_format;

#define AT(type, field) ((int)offsetof(block_##type, field))

ALWAYS_INLINE vi word_at(packed_block b, ptrdiff_t offset) {
    return vi_load(b.bytes + BAND * offset + 4 * b.lane);
}

ALWAYS_INLINE vf half_at(packed_block b, ptrdiff_t offset) {
    return vf_load_f16(b.bytes + BAND * offset + 2 * b.lane);
}

/* In each byte, the `count` bits from `shift` up, moved to `position`. */
ALWAYS_INLINE vi byte_bits(vi word, int shift, int count, int position) {
    return vi_and(position ? vi_slide(word, shift, position) : vi_right(word, shift),
                  vi_set(0x01010101 * (((1 << count) - 1) << position)));
}

/* The same, once a lane. */
ALWAYS_INLINE vi lane_bits(vi word, int shift, int count, int position) {
    return vi_left(vi_and(vi_right(word, shift), vi_set((1 << count) - 1)), position);
}

ALWAYS_INLINE vf scaled(vf d, vi scale, int center) {
    return vf_mul(d, vf_from_int(vi_add(scale, vi_set(-center))));
}

/* Sets the codes from 16 bytes that hold two each. */
ALWAYS_INLINE void read_nibbles(unpacked *w, packed_block b, ptrdiff_t offset) {
    UNROLL
    for (int q = 0; q < QUADS; q++)
        w->codes[q] = byte_bits(word_at(b, offset + q % 4 * 4), q / 4 * 4, 4, 0);
}

/* Sets the codes, or with a `position` adds higher bits to them, from a plane of 32 x `count`. */
ALWAYS_INLINE void read_plane(unpacked *w, packed_block b, ptrdiff_t offset, int shift, int count,
                              int position) {
    UNROLL
    for (int q = 0; q < QUADS; q++) {
        vi bits = byte_bits(word_at(b, offset + 4 * q), shift, count, position);
        w->codes[q] = position ? vi_or(w->codes[q], bits) : bits;
    }
}

/* Packing has put the fifth bits of quad q at bit q of each byte. */
ALWAYS_INLINE void read_fifth_bits(unpacked *w, vi high) {
    UNROLL
    for (int q = 0; q < QUADS; q++)
        w->codes[q] = vi_or(w->codes[q], byte_bits(high, q, 1, 4));
}

ALWAYS_INLINE void look_up_codes(unpacked *w, const int8_t levels[16], int center) {
    int8_t table[16];
    UNROLL
    for (int i = 0; i < 16; i++)
        table[i] = (int8_t)(levels[i] + center);
    UNROLL
    for (int q = 0; q < QUADS; q++)
        w->codes[q] = vi_look_up(table, w->codes[q]);
}

ALWAYS_INLINE void unpack_q4_0(unpacked *w, packed_block b, int part) {
    (void)part;
    read_nibbles(w, b, AT(q4_0, qs));
    w->steps[0] = half_at(b, AT(q4_0, d));
}

ALWAYS_INLINE void unpack_q4_1(unpacked *w, packed_block b, int part) {
    (void)part;
    read_nibbles(w, b, AT(q4_1, qs));
    w->steps[0] = half_at(b, AT(q4_1, d));
    w->offsets[0] = half_at(b, AT(q4_1, m));
}

ALWAYS_INLINE void unpack_q5_0(unpacked *w, packed_block b, int part) {
    (void)part;
    read_nibbles(w, b, AT(q5_0, qs));
    read_fifth_bits(w, word_at(b, AT(q5_0, qh)));
    w->steps[0] = half_at(b, AT(q5_0, d));
}

ALWAYS_INLINE void unpack_q5_1(unpacked *w, packed_block b, int part) {
    (void)part;
    read_nibbles(w, b, AT(q5_1, qs));
    read_fifth_bits(w, word_at(b, AT(q5_1, qh)));
    w->steps[0] = half_at(b, AT(q5_1, d));
    w->offsets[0] = half_at(b, AT(q5_1, m));
}

ALWAYS_INLINE void unpack_q8_0(unpacked *w, packed_block b, int part) {
    (void)part;
    UNROLL
    for (int q = 0; q < QUADS; q++)
        w->codes[q] = vi_xor(word_at(b, AT(q8_0, qs) + 4 * q), vi_set((int)0x80808080));
    w->steps[0] = half_at(b, AT(q8_0, d));
}

ALWAYS_INLINE void unpack_q2_k(unpacked *w, packed_block b, int part) {
    read_plane(w, b, AT(q2_k, qs) + part / 4 * 32, part % 4 * 2, 2, 0);
    vi scales = vi_right(word_at(b, AT(q2_k, scales) + part / 2 * 4), part % 2 * 16);
    vf d = half_at(b, AT(q2_k, d)), minus_dmin = vf_mul(half_at(b, AT(q2_k, dmin)), vf_set(-1));
    UNROLL
    for (int g = 0; g < 2; g++) {
        w->steps[g] = scaled(d, lane_bits(scales, 8 * g, 4, 0), 0);
        w->offsets[g] = scaled(minus_dmin, lane_bits(scales, 8 * g + 4, 4, 0), 0);
    }
}

ALWAYS_INLINE void unpack_q3_k(unpacked *w, packed_block b, int part) {
    read_plane(w, b, AT(q3_k, qs) + part / 4 * 32, part % 4 * 2, 2, 0);
    read_plane(w, b, AT(q3_k, hmask), part, 1, 2);
    vi low = byte_bits(word_at(b, AT(q3_k, scales) + part / 2 % 2 * 4), part % 2 * 16 + part / 4 * 4, 4, 0);
    vi high = byte_bits(word_at(b, AT(q3_k, scales) + 8), part % 2 * 16 + part / 2 * 2, 2, 4);
    UNROLL
    for (int g = 0; g < 2; g++)
        w->steps[g] = scaled(half_at(b, AT(q3_k, d)), lane_bits(vi_or(low, high), 8 * g, 6, 0), 32);
}

/* k_scale() and k_min(), a row a lane. q4_k and q5_k begin alike. */
ALWAYS_INLINE void read_k_scales(unpacked *w, packed_block b, int part) {
    int shift = part % 4 * 8;
    vi scale = vi_right(word_at(b, AT(q4_k, scales)), shift);
    vi min = vi_right(word_at(b, AT(q4_k, scales) + 4), shift);
    if (part >= 4) {
        vi low = vi_right(word_at(b, AT(q4_k, scales) + 8), shift);
        scale = vi_or(lane_bits(low, 0, 4, 0), vi_and(vi_right(scale, 2), vi_set(0x30)));
        min = vi_or(lane_bits(low, 4, 4, 0), vi_and(vi_right(min, 2), vi_set(0x30)));
    }
    w->steps[0] = scaled(half_at(b, AT(q4_k, d)), lane_bits(scale, 0, 6, 0), 0);
    w->offsets[0] = scaled(vf_mul(half_at(b, AT(q4_k, dmin)), vf_set(-1)), lane_bits(min, 0, 6, 0), 0);
}

ALWAYS_INLINE void unpack_q4_k(unpacked *w, packed_block b, int part) {
    read_k_scales(w, b, part);
    read_plane(w, b, AT(q4_k, qs) + part / 2 * 32, part % 2 * 4, 4, 0);
}

ALWAYS_INLINE void unpack_q5_k(unpacked *w, packed_block b, int part) {
    read_k_scales(w, b, part);
    read_plane(w, b, AT(q5_k, qs) + part / 2 * 32, part % 2 * 4, 4, 0);
    read_plane(w, b, AT(q5_k, qh), part, 1, 4);
}

ALWAYS_INLINE void unpack_q6_k(unpacked *w, packed_block b, int part) {
    read_plane(w, b, AT(q6_k, ql) + part / 4 * 64 + part % 2 * 32, part / 2 % 2 * 4, 4, 0);
    read_plane(w, b, AT(q6_k, qh) + part / 4 * 32, part % 4 * 2, 2, 4);
    vi scales = vi_right(word_at(b, AT(q6_k, scales) + part / 2 * 4), part % 2 * 16);
    UNROLL
    for (int g = 0; g < 2; g++)
        w->steps[g] = scaled(half_at(b, AT(q6_k, d)), vi_right_signed(vi_left(scales, 24 - 8 * g), 24), 0);
}

ALWAYS_INLINE void unpack_iq4_nl(unpacked *w, packed_block b, int part) {
    unpack_q4_0(w, b, part);
    look_up_codes(w, iq4_levels, 128);
}

ALWAYS_INLINE void unpack_iq4_xs(unpacked *w, packed_block b, int part) {
    read_nibbles(w, b, AT(iq4_xs, qs) + 16 * part);
    look_up_codes(w, iq4_levels, 128);
    vi high = lane_bits(vi_load_u16(b.bytes + BAND * AT(iq4_xs, scales_h) + 2 * b.lane), 2 * part, 2, 4);
    vi low = lane_bits(word_at(b, AT(iq4_xs, scales_l)), 4 * part, 4, 0);
    w->steps[0] = scaled(half_at(b, AT(iq4_xs, d)), vi_or(low, high), 32);
}

ALWAYS_INLINE void unpack_mxfp4(unpacked *w, packed_block b, int part) {
    (void)part;
    read_nibbles(w, b, AT(mxfp4, qs));
    look_up_codes(w, fp4_levels, 12);
    vi e = lane_bits(vi_load_i8(b.bytes + b.lane), 0, 8, 0);
    vf normal = vf_from_bits(vi_left(vi_add(e, vi_set(-1)), 23));
    vf subnormal = vf_from_bits(vi_left(vi_add(e, vi_set(1)), 21));
    w->steps[0] = vf_if_at_least(vf_from_int(e), vf_set(2), normal, subnormal);
}

/* name, TYPE, then the rest of a code_format: parts, group, largest code, center, has offsets. */
#define EACH_CODED_TYPE(X)                                                                                   \
    X(q4_0, Q4_0, 1, 32, 15, 8, false)                                                                       \
    X(q4_1, Q4_1, 1, 32, 15, 0, true)                                                                        \
    X(q5_0, Q5_0, 1, 32, 31, 16, false)                                                                      \
    X(q5_1, Q5_1, 1, 32, 31, 0, true)                                                                        \
    X(q8_0, Q8_0, 1, 32, 255, 128, false)                                                                    \
    X(q2_k, Q2_K, 8, 16, 3, 0, true)                                                                         \
    X(q3_k, Q3_K, 8, 16, 7, 4, false)                                                                        \
    X(q4_k, Q4_K, 8, 32, 15, 0, true)                                                                        \
    X(q5_k, Q5_K, 8, 32, 31, 0, true)                                                                        \
    X(q6_k, Q6_K, 8, 16, 63, 32, false)                                                                      \
    X(iq4_nl, IQ4_NL, 1, 32, 255, 128, false)                                                                \
    X(iq4_xs, IQ4_XS, 8, 32, 255, 128, false)                                                                \
    X(mxfp4, MXFP4, 1, 32, 24, 12, false)
