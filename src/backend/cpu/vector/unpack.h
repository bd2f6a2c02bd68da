/* Unpacking each quantized type from packed bytes into registers. A lane is one row, and reads that row's
 * block with shifts and masks, so no data moves between lanes. A quad is four consecutive codes of each row:
 * one vector, and one step of a dot product. Included after the tier's vector operations. */
#pragma once

#include "backend/cpu/kernels.h"
#include "quant/blocks.h"

/* Instrumented and unrolled, the tiles take minutes to compile. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define UNROLL
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

enum {
    QUADS = BLOCK / 4,
    MOST_GROUPS = SUPER_BLOCK / 16,
    PANEL_VECTORS = PANEL / LANES,
    PREFETCH_AHEAD = 2048, /* bytes; the hardware's prefetcher stops at each 4 KiB boundary */
};

ALWAYS_INLINE void prefetch_ahead(const uint8_t *at, int bytes) {
    UNROLL
    for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch(at + PREFETCH_AHEAD + line);
}

/* One stored block of LANES rows: value = step * (code - center) + offset, with one of each a group. */
typedef struct group_scales {
    vf steps[MOST_GROUPS], offsets[MOST_GROUPS];
    vi indexes[MOST_GROUPS][2]; /* see store_indexes() */
} group_scales;

/* An interleaved block, and the first of the band's rows to read. */
typedef struct packed_block {
    const uint8_t *bytes;
    ptrdiff_t lane;
} packed_block;

typedef struct code_format {
    void (*read_scales)(group_scales *out, packed_block b);
    int bytes, parts;     /* of a stored block; a part is a BLOCK */
    int bits;             /* of a code */
    const int8_t *levels; /* NULL, or the 16 values that the codes stand for, less the center */
    int group;            /* codes that share a step */
    int largest, center;
    bool has_offsets;
    /* NULL if the codes are plain fields of `bits` bits; otherwise this reads one part's. */
    void (*read_quads)(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part);
} code_format;

#define AT(type, field) ((int)offsetof(block_##type, field))
#define MOVED(type, field) ((AT(type, field) + TAIL_##type) % (int)sizeof(block_##type))

ALWAYS_INLINE const uint8_t *word_address(packed_block b, ptrdiff_t offset) {
    return b.bytes + BAND * offset + 4 * b.lane;
}

ALWAYS_INLINE vi word_at(packed_block b, ptrdiff_t offset) {
    return vi_load(word_address(b, offset));
}

ALWAYS_INLINE vf half_at(packed_block b, ptrdiff_t offset) {
    return vf_load_f16(b.bytes + BAND * offset + 2 * b.lane);
}

/* In each byte, the `count` bits from `shift` up, moved to `position`. */
ALWAYS_INLINE vi byte_bits(vi word, int shift, int count, int position) {
    return vi_and(position ? vi_slide(word, shift, position) : vi_right(word, shift),
                  vi_set((int)(0x01010101u * (((1u << count) - 1) << position))));
}

ALWAYS_INLINE int codes_at(code_format f) {
    return f.bytes - 4 * f.bits * f.parts;
}

/* Whatever the file's order, a packed BLOCK is `bits` words, and each byte of a word belongs to one of a
 * quad's four codes. Most quads lie whole in one word. With 3, 5 or 6 bits, the last quads are split over the
 * bits that remain at the top of the bytes. A piece is as much of a quad as one word holds. */
typedef struct code_piece {
    int word, shift, count;
} code_piece;

ALWAYS_INLINE code_piece find_piece(int bits, int quad, int position) {
    int whole = 8 / bits * bits, spare = 8 - whole;
    if (quad < whole || !spare)
        return (code_piece){quad % bits, quad / bits * bits, bits};
    int at = (quad - whole) * bits + position;
    return (code_piece){at / spare, whole + at % spare, MIN(spare - at % spare, bits - position)};
}

#define FOR_EACH_PIECE(piece, position, bits, quad)                                                          \
    UNROLL                                                                                                   \
    for (int n = 0, (position) = 0; n < 3; n++)                                                              \
        for (code_piece(piece) = find_piece(bits, quad, position); (piece).count > 0 && (position) < (bits); \
             (position) += (piece).count, (piece).count = 0)

ALWAYS_INLINE const uint8_t *part_words(packed_block b, ptrdiff_t part, code_format f) {
    const uint8_t *words = word_address(b, codes_at(f) + 4 * f.bits * part);
    __asm__("" : "+r"(words)); /* or the compiler keeps a register for each word's address */
    return words;
}

ALWAYS_INLINE vi read_quad(const uint8_t *words, int quad, code_format f) {
    vi codes = vi_set(0);
    FOR_EACH_PIECE(piece, position, f.bits, quad) {
        vi word = vi_load(words + 4 * BAND * piece.word);
        codes = vi_or(codes, f.bits == 8 ? word : byte_bits(word, piece.shift, piece.count, position));
    }
    return codes;
}

/* The codes of one part. The compiler drops the work for quads that the caller does not use. */
ALWAYS_INLINE void read_part(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part,
                             code_format f) {
    if (f.read_quads) {
        f.read_quads(quads, b, scales, part);
        return;
    }
    const uint8_t *words = part_words(b, part, f);
    UNROLL
    for (int q = 0; q < QUADS; q++)
        quads[q] = read_quad(words, q, f);
}

/* The word and the power of three that give each quad of tq1_0; see block_tq1_0. */
#define TERNARY_4(word, power)                                                                               \
    {word, power}, {(word) + 1, power}, {(word) + 2, power}, {                                               \
        (word) + 3, power                                                                                    \
    }
#define TERNARY_8(power) TERNARY_4(0, power), TERNARY_4(4, power)
static const struct {
    uint16_t word, power;
} ternary_quads[SUPER_BLOCK / 4] = {
    TERNARY_8(1),    TERNARY_8(3),    TERNARY_8(9),    TERNARY_8(27),    TERNARY_8(81),
    TERNARY_4(8, 1), TERNARY_4(8, 3), TERNARY_4(8, 9), TERNARY_4(8, 27), TERNARY_4(8, 81),
    {12, 1},         {12, 3},         {12, 9},         {12, 27},
};

ALWAYS_INLINE void quads_tq1_0(vi quads[QUADS], packed_block b, const group_scales *scales, ptrdiff_t part) {
    (void)scales;
    UNROLL
    for (int q = 0; q < QUADS; q++)
        quads[q] = vi_ternary_digits(word_at(b, MOVED(tq1_0, qs) + 4 * ternary_quads[part * QUADS + q].word),
                                     ternary_quads[part * QUADS + q].power);
}

static const int8_t sign_levels[16] = {-1, 1};

/* out[i] = d * byte i of each lane, for four bytes. */
ALWAYS_INLINE void scale_by_bytes(vf out[4], vf d, vi bytes, bool is_signed) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        vi byte = is_signed ? vi_right_signed(vi_left(bytes, 24 - 8 * i), 24)
                  : i == 3  ? vi_right(bytes, 24)
                            : vi_and(vi_right(bytes, 8 * i), vi_set(255));
        out[i] = vf_mul(d, vf_from_int(byte));
    }
}

/* Subtracts 32 from each byte below 64, giving signed bytes. */
ALWAYS_INLINE vi less_32(vi bytes) {
    return vi_xor(vi_add(bytes, vi_set(0x60606060)), vi_set((int)0x80808080));
}

ALWAYS_INLINE void scales_step(group_scales *out, packed_block b) {
    out->steps[0] = half_at(b, 0);
}

/* One step for all of a stored block's parts. */
ALWAYS_INLINE void scales_shared_step(group_scales *out, packed_block b) {
    UNROLL
    for (int g = 0; g < SUPER_BLOCK / BLOCK; g++)
        out->steps[g] = half_at(b, 0);
}

ALWAYS_INLINE void scales_step_and_offset(group_scales *out, packed_block b) {
    out->steps[0] = half_at(b, AT(q4_1, d));
    out->offsets[0] = half_at(b, AT(q4_1, m));
}

ALWAYS_INLINE void scales_q2_k(group_scales *out, packed_block b) {
    vf d = half_at(b, MOVED(q2_k, d)), minus_dmin = vf_mul(half_at(b, MOVED(q2_k, dmin)), vf_set(-1));
    UNROLL
    for (int g = 0; g < 16; g += 4) {
        vi scales = word_at(b, MOVED(q2_k, scales) + g);
        scale_by_bytes(out->steps + g, d, byte_bits(scales, 0, 4, 0), false);
        scale_by_bytes(out->offsets + g, minus_dmin, byte_bits(scales, 4, 4, 0), false);
    }
}

ALWAYS_INLINE void scales_q3_k(group_scales *out, packed_block b) {
    UNROLL
    for (int g = 0; g < 16; g += 4) {
        vi low = byte_bits(word_at(b, MOVED(q3_k, scales) + g % 8), g / 8 * 4, 4, 0);
        vi high = byte_bits(word_at(b, MOVED(q3_k, scales) + 8), g / 2, 2, 4);
        scale_by_bytes(out->steps + g, half_at(b, MOVED(q3_k, d)), less_32(vi_or(low, high)), true);
    }
}

/* k_scale() and k_min(), a row a lane. q4_k and q5_k begin alike. */
ALWAYS_INLINE void scales_q4_k(group_scales *out, packed_block b) {
    vf factors[2] = {half_at(b, AT(q4_k, d)), vf_mul(half_at(b, AT(q4_k, dmin)), vf_set(-1))};
    vi later = word_at(b, AT(q4_k, scales) + 8);
    UNROLL
    for (int i = 0; i < 2; i++) {
        vf *row = i ? out->offsets : out->steps;
        vi word = word_at(b, AT(q4_k, scales) + 4 * i);
        scale_by_bytes(row, factors[i], byte_bits(word, 0, 6, 0), false);
        scale_by_bytes(row + 4, factors[i], vi_or(byte_bits(later, 4 * i, 4, 0), byte_bits(word, 6, 2, 4)),
                       false);
    }
}

ALWAYS_INLINE void scales_q6_k(group_scales *out, packed_block b) {
    UNROLL
    for (int g = 0; g < 16; g += 4)
        scale_by_bytes(out->steps + g, half_at(b, MOVED(q6_k, d)), word_at(b, MOVED(q6_k, scales) + g), true);
}

ALWAYS_INLINE void scales_iq4_xs(group_scales *out, packed_block b) {
    vi highs = vi_load_u16(b.bytes + BAND * AT(iq4_xs, scales_h) + 2 * b.lane);
    vi lows = word_at(b, AT(iq4_xs, scales_l));
    UNROLL
    for (int g = 0; g < 8; g++) {
        vi scale =
            vi_or(vi_and(vi_right(lows, 4 * g), vi_set(15)), vi_and(vi_slide(highs, 2 * g, 4), vi_set(48)));
        out->steps[g] = vf_mul(half_at(b, AT(iq4_xs, d)), vf_from_int(vi_add(scale, vi_set(-32))));
    }
}

ALWAYS_INLINE void scales_mxfp4(group_scales *out, packed_block b) {
    vi e = vi_and(vi_load_i8(b.bytes + b.lane), vi_set(255));
    vf normal = vf_from_bits(vi_left(vi_add(e, vi_set(-1)), 23));
    vf subnormal = vf_from_bits(vi_left(vi_add(e, vi_set(1)), 21));
    out->steps[0] = vf_if_at_least(vf_from_int(e), vf_set(2), normal, subnormal);
}

/* Half of an unsigned E4M3 float, with 0 for the NaN 0x7f. Read as if it were normal, a subnormal comes out
 * as x = 2^-8 + half of its value, so its value is 2 * x - 2^-7. For a normal number that is at least x. */
ALWAYS_INLINE void scales_nvfp4(group_scales *out, packed_block b) {
    vi word = word_at(b, AT(nvfp4, scales));
    vi is_nan = vi_and(vi_add(byte_bits(word, 0, 7, 0), vi_set(0x01010101)), vi_xor(word, vi_set(-1)));
    is_nan = byte_bits(is_nan, 7, 1, 0);
    word = vi_add(word, is_nan); /* 0x7f becomes 0x80, whose top bit is ignored */
    UNROLL
    for (int g = 0; g < 4; g++) {
        vf x = vf_from_bits(vi_add(vi_and(vi_slide(word, 8 * g, 20), vi_set(127 << 20)), vi_set(119 << 23)));
        out->steps[g] = vf_min(x, vf_fma(x, vf_set(2), vf_set(-0x1p-7f)));
    }
}
