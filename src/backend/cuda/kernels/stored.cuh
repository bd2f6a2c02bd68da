/* Reading one weight from a row as its file stores it (see quant/blocks.h). Only loading and the embedding do
 * that, so it is written to be short rather than fast. */
#pragma once

#include "backend/cuda/kernels/common.cuh"
#include "quant/grids.h"

/* The value is d * scale * level - dmin * min. */
struct stored_weight {
    float d;
    int level = 1, scale = 1;
    float dmin = 0;
    int min = 1;

    DEVICE float value() const {
        return d * (float)scale * (float)level - dmin * (float)min;
    }
};

/* Code i of a plane `width` x `bits`. */
DEVICE int plane_code(const uint8_t *plane, int width, int bits, int i) {
    int run = width * 8 / bits;
    return plane[i / run * width + i % width] >> (i % run / width * bits) & ((1 << bits) - 1);
}

DEVICE int signed_by(int level, unsigned signs, int i) {
    return signs >> i % 8 & 1 ? -level : level;
}

DEVICE int ternary_digit(int fraction, int digit) {
    for (; digit; digit--)
        fraction = fraction * 3 & 255;
    return fraction * 3 >> 8;
}

#define READER(type) DEVICE stored_weight read_block(const block_##type &b, int i)

READER(q4_0) {
    return {half_value(b.d), plane_code(b.qs, 16, 4, i) - 8};
}

READER(q4_1) {
    return {half_value(b.d), plane_code(b.qs, 16, 4, i), 1, -half_value(b.m)};
}

READER(q5_0) {
    return {half_value(b.d), (plane_code(b.qs, 16, 4, i) | plane_code(b.qh, 1, 1, i) << 4) - 16};
}

READER(q5_1) {
    return {half_value(b.d), plane_code(b.qs, 16, 4, i) | plane_code(b.qh, 1, 1, i) << 4, 1,
            -half_value(b.m)};
}

READER(q8_0) {
    return {half_value(b.d), b.qs[i]};
}

READER(q2_k) {
    int both = b.scales[i / 16];
    return {half_value(b.d), plane_code(b.qs, 32, 2, i), both & 15, half_value(b.dmin), both >> 4};
}

READER(q3_k) {
    int scale = plane_code(b.scales, 8, 4, i / 16) | plane_code(b.scales + 8, 4, 2, i / 16) << 4;
    return {half_value(b.d), (plane_code(b.qs, 32, 2, i) | plane_code(b.hmask, 32, 1, i) << 2) - 4,
            scale - 32};
}

template <class Block> DEVICE stored_weight in_k_group(const Block &b, int i, int level) {
    return {half_value(b.d), level, k_scale(b.scales, i / 32), half_value(b.dmin), k_min(b.scales, i / 32)};
}

READER(q4_k) {
    return in_k_group(b, i, plane_code(b.qs, 32, 4, i));
}

READER(q5_k) {
    return in_k_group(b, i, plane_code(b.qs, 32, 4, i) | plane_code(b.qh, 32, 1, i) << 4);
}

READER(q6_k) {
    int code = plane_code(b.ql, 64, 4, i) | plane_code(b.qh, 32, 2, i) << 4;
    return {half_value(b.d), code - 32, b.scales[i / 16]};
}

READER(iq4_nl) {
    return {half_value(b.d), iq4_levels[plane_code(b.qs, 16, 4, i)]};
}

READER(iq4_xs) {
    int scale = plane_code(b.scales_l, 1, 4, i / 32) | plane_code(b.scales_h, 1, 2, i / 32) << 4;
    return {half_value(b.d), iq4_levels[plane_code(b.qs, 16, 4, i)], scale - 32};
}

READER(mxfp4) {
    return {__uint_as_float(mxfp4_scale_bits(b.e)), fp4_levels[plane_code(b.qs, 16, 4, i)]};
}

READER(nvfp4) {
    int bits = b.scales[i / 16]; /* E4M3 is f16 with a bias 8 lower */
    return {bits == 0x7f ? 0 : half_value((bits & 0x7f) << 7) * 128, fp4_levels[plane_code(b.qs, 8, 4, i)]};
}

READER(q1_0) {
    return {half_value(b.d), plane_code(b.qs, 1, 1, i) * 2 - 1};
}

READER(tq1_0) {
    int code = i < 160   ? ternary_digit(b.qs[i % 32], i / 32)
               : i < 240 ? ternary_digit(b.qs[32 + i % 16], i / 16 - 10)
                         : ternary_digit(b.qh[i % 4], i / 4 - 60);
    return {half_value(b.d), code, 1, half_value(b.d)};
}

READER(tq2_0) {
    return {half_value(b.d), plane_code(b.qs, 32, 2, i), 1, half_value(b.d)};
}

/* Levels count in eighths, to be integers. */
DEVICE stored_weight iq1_weight(half_bits d, int scale, int index, bool shifted_down, int i) {
    return {half_value(d) / 8, 8 * iq1_value(iq1_grid[index], i % 8) + (shifted_down ? -1 : 1),
            2 * scale + 1};
}

READER(iq1_s) {
    int high = b.qh[i / 32];
    return iq1_weight(b.d, high >> 12 & 7, b.qs[i / 8] | (high >> i / 8 % 4 * 3 & 7) << 8, high >> 15, i);
}

READER(iq1_m) {
    int d = 0, high = plane_code(b.qh, 1, 4, i / 8);
    for (int part = 0; part < 4; part++)
        d |= b.scales[part] >> 12 << 4 * part;
    return iq1_weight(d, b.scales[i / 64] >> i / 16 % 4 * 3 & 7, b.qs[i / 8] | (high & 7) << 8, high >> 3, i);
}

DEVICE stored_weight iq2_weight(half_bits d, int scale, unsigned point, unsigned signs, int i) {
    return {half_value(d) / 8, signed_by(iq2_value(point, i % 8), signs, i), 2 * scale + 1};
}

READER(iq2_xxs) {
    uint32_t word = b.groups[i / 32].signs_and_scale;
    unsigned point = iq2_xxs_grid[b.groups[i / 32].index[i / 8 % 4]];
    return iq2_weight(b.d, word >> 28, point, full_signs(word >> i / 8 % 4 * 7), i);
}

READER(iq2_xs) {
    int both = b.qs[i / 8];
    return iq2_weight(b.d, plane_code(b.scales, 1, 4, i / 16), iq2_xs_grid[both & 511], full_signs(both >> 9),
                      i);
}

READER(iq2_s) {
    unsigned point = iq2_s_grid[b.qs[i / 8] | plane_code(b.qh, 1, 2, i / 8) << 8];
    return iq2_weight(b.d, plane_code(b.scales, 1, 4, i / 16), point, b.signs[i / 8], i);
}

READER(iq3_xxs) {
    uint32_t word = b.signs_and_scale[i / 32];
    int level =
        signed_by(iq3_xxs_value(iq3_xxs_grid[b.qs[i / 4]], i % 4), full_signs(word >> i / 8 % 4 * 7), i);
    return {half_value(b.d) / 4, level, 2 * (int)(word >> 28) + 1};
}

READER(iq3_s) {
    int level = iq3_s_value(iq3_s_grid[b.qs[i / 4] | plane_code(b.qh, 1, 1, i / 4) << 8], i % 4);
    return {half_value(b.d), signed_by(level, b.signs[i / 8], i), 2 * plane_code(b.scales, 1, 4, i / 32) + 1};
}

/* clang-format off */
#define QUANTIZED_TYPES(X) \
    /* type    block    values layout */ \
    X(Q4_0,    q4_0,    32,    Q4_0) \
    X(Q4_1,    q4_1,    32,    Q4_1) \
    X(Q5_0,    q5_0,    32,    Q5_0) \
    X(Q5_1,    q5_1,    32,    Q5_1) \
    X(Q8_0,    q8_0,    32,    Q8_0) \
    X(Q2_K,    q2_k,    256,   Q2_K) \
    X(Q3_K,    q3_k,    256,   Q3_K) \
    X(Q4_K,    q4_k,    256,   Q4_K) \
    X(Q5_K,    q5_k,    256,   Q5_K) \
    X(Q6_K,    q6_k,    256,   Q6_K) \
    X(IQ4_NL,  iq4_nl,  32,    TABLE_32) \
    X(IQ4_XS,  iq4_xs,  256,   TABLE_K) \
    X(MXFP4,   mxfp4,   32,    TABLE_32) \
    X(NVFP4,   nvfp4,   64,    TABLE_16) \
    X(Q1_0,    q1_0,    128,   Q4_0) \
    X(TQ1_0,   tq1_0,   256,   Q2_K) \
    X(TQ2_0,   tq2_0,   256,   Q2_K) \
    X(IQ1_S,   iq1_s,   256,   TABLE_K) \
    X(IQ1_M,   iq1_m,   256,   TABLE_K) \
    X(IQ2_XXS, iq2_xxs, 256,   TABLE_K) \
    X(IQ2_XS,  iq2_xs,  256,   TABLE_K) \
    X(IQ2_S,   iq2_s,   256,   TABLE_K) \
    X(IQ3_XXS, iq3_xxs, 256,   TABLE_K) \
    X(IQ3_S,   iq3_s,   256,   TABLE_K)
/* clang-format on */

static __device__ __noinline__ stored_weight read_stored(stored_matrix from, size_t row, unsigned k) {
    const uint8_t *data = from.data + row * from.row_bytes;
    switch (from.type) {
#define X(type, block, values, layout)                                                                       \
    case TYPE_##type:                                                                                        \
        return read_block(((const block_##block *)data)[k / values], k % values);
        QUANTIZED_TYPES(X)
#undef X
    case TYPE_F16:
        return {half_value(((const uint16_t *)data)[k])};
    case TYPE_BF16:
        return {__uint_as_float((uint32_t)((const uint16_t *)data)[k] << 16)};
    default:
        return {((const float *)data)[k]};
    }
}
