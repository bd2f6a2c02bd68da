/* Reading blocks as their file stores them (see quant/blocks.h), for packing and for the embedding. A
 * quantized type has scales_at() for weight i, and either codes_at() or grid_at(). */
#pragma once

#include "backend/cuda/kernels/codebooks.cuh"

/* A weight is d * scale * level - dmin * min. For FIELDS_ODD, `scale` is that form's n. */
struct stored_scales {
    float d;
    int scale = 1;
    float dmin = 0;
    int min = 1;
};

/* The index that covers weight i, and the signs of its octet, the first weight's in the lowest bit. */
struct grid_point {
    uint32_t index, signs;
};

/* Code i of a plane `width` x `bits`. */
DEVICE int plane_code(const uint8_t *plane, unsigned width, unsigned bits, unsigned i) {
    unsigned run = width * 8 / bits;
    return plane[i / run * width + i % width] >> (i % run / width * bits) & ((1 << bits) - 1);
}

/* Four bytes of an array of blocks, in the widest loads that the blocks' size keeps aligned. */
template <int BlockBytes> DEVICE uint32_t word_at(const uint8_t *at) {
    if constexpr (BlockBytes % 4 == 0)
        return *(const uint32_t *)at;
    else if constexpr (BlockBytes % 2 == 0)
        return ((const uint16_t *)at)[0] | (uint32_t)((const uint16_t *)at)[1] << 16;
    else
        return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

/* Codes i to i + 3 of one of a block's planes, a byte each; i is a multiple of 4. */
template <unsigned Width, unsigned Bits, class Block>
DEVICE uint32_t plane_codes(const Block &, const uint8_t *plane, unsigned i) {
    constexpr unsigned RUN = Width * 8 / Bits, MASK = ((1u << Bits) - 1) * 0x01010101;
    if constexpr (Width == 1) {
        uint32_t four = plane[i / RUN] >> i % RUN * Bits & ((1 << 4 * Bits) - 1);
        return (four | four << (8 - Bits) | four << 2 * (8 - Bits) | four << 3 * (8 - Bits)) & MASK;
    } else {
        return word_at<sizeof(Block)>(plane + i / RUN * Width + i % Width) >> (i % RUN / Width * Bits) & MASK;
    }
}

DEVICE uint32_t power_of_three(unsigned exponent) {
    return exponent == 4 ? 81 : 0x1b090301 >> 8 * exponent & 255;
}

/* Types without blocks count as blocks of 16 values. */
struct block_f32 {
    float values[16];
};
struct block_f16 {
    half_bits values[16];
};
struct block_bf16 {
    uint16_t values[16];
};
struct block_f8_e4m3 {
    uint8_t values[16];
};

DEVICE float float_at(const block_f32 &b, unsigned i) {
    return b.values[i];
}

DEVICE float float_at(const block_f16 &b, unsigned i) {
    return half_value(b.values[i]);
}

DEVICE float float_at(const block_bf16 &b, unsigned i) {
    return bits_as<float>((uint32_t)b.values[i] << 16);
}

DEVICE float float_at(const block_f8_e4m3 &b, unsigned i) {
    return half_value(f8_e4m3_half_bits(b.values[i])) * F8_E4M3_FACTOR;
}

#define CODES(type) DEVICE uint32_t codes_at(const block_##type &b, unsigned i)
#define GRID(type) DEVICE grid_point grid_at(const block_##type &b, unsigned i)
#define SCALES(type) DEVICE stored_scales scales_at(const block_##type &b, [[maybe_unused]] unsigned i)

/* For the types that have only `d`. */
template <class Block> DEVICE stored_scales scales_at(const Block &b, unsigned) {
    return {half_value(b.d)};
}

/* For the types whose codes are one plane 16 x 4. */
template <class Block> DEVICE uint32_t codes_at(const Block &b, unsigned i) {
    return plane_codes<16, 4>(b, b.qs, i);
}

CODES(f8_e4m3) {
    return word_at<1>(b.values + i);
}

CODES(q8_0) {
    return word_at<sizeof b>((const uint8_t *)b.qs + i) ^ 0x80808080;
}

SCALES(q4_1) {
    return {half_value(b.d), 1, -half_value(b.m)};
}

CODES(q5_0) {
    return plane_codes<16, 4>(b, b.qs, i) | plane_codes<1, 1>(b, b.qh, i) << 4;
}

CODES(q5_1) {
    return plane_codes<16, 4>(b, b.qs, i) | plane_codes<1, 1>(b, b.qh, i) << 4;
}

SCALES(q5_1) {
    return {half_value(b.d), 1, -half_value(b.m)};
}

CODES(q2_k) {
    return plane_codes<32, 2>(b, b.qs, i);
}

SCALES(q2_k) {
    return {half_value(b.d), b.scales[i / 16] & 15, half_value(b.dmin), b.scales[i / 16] >> 4};
}

CODES(q3_k) {
    return plane_codes<32, 2>(b, b.qs, i) | plane_codes<32, 1>(b, b.hmask, i) << 2;
}

SCALES(q3_k) {
    int scale = plane_code(b.scales, 8, 4, i / 16) | plane_code(b.scales + 8, 4, 2, i / 16) << 4;
    return {half_value(b.d), scale - 32};
}

CODES(q4_k) {
    return plane_codes<32, 4>(b, b.qs, i);
}

SCALES(q4_k) {
    return {half_value(b.d), k_scale(b.scales, i / 32), half_value(b.dmin), k_min(b.scales, i / 32)};
}

CODES(q5_k) {
    return plane_codes<32, 4>(b, b.qs, i) | plane_codes<32, 1>(b, b.qh, i) << 4;
}

SCALES(q5_k) {
    return {half_value(b.d), k_scale(b.scales, i / 32), half_value(b.dmin), k_min(b.scales, i / 32)};
}

CODES(q6_k) {
    return plane_codes<64, 4>(b, b.ql, i) | plane_codes<32, 2>(b, b.qh, i) << 4;
}

SCALES(q6_k) {
    return {half_value(b.d), b.scales[i / 16]};
}

SCALES(iq4_xs) {
    int scale = plane_code(b.scales_l, 1, 4, i / 32) | plane_code(b.scales_h, 1, 2, i / 32) << 4;
    return {half_value(b.d), scale - 32};
}

SCALES(mxfp4) {
    return {bits_as<float>(mxfp4_scale_bits(b.e))};
}

CODES(nvfp4) {
    return plane_codes<8, 4>(b, b.qs, i);
}

SCALES(nvfp4) {
    int bits = b.scales[i / 16]; /* E4M3 is f16 with a bias 8 lower */
    return {bits == 0x7f ? 0 : half_value((bits & 0x7f) << 7) * 128};
}

CODES(q1_0) {
    return plane_codes<1, 1>(b, b.qs, i);
}

CODES(q2_0) {
    return plane_codes<1, 2>(b, b.qs, i);
}

CODES(tq2_0) {
    return plane_codes<32, 2>(b, b.qs, i);
}

/* Multiplying a base-3 fraction by 3 moves its next digit above the point. Two bytes go at a time. */
CODES(tq1_0) {
    uint32_t fractions = word_at<sizeof b>(i < 160 ? b.qs + i % 32 : i < 240 ? b.qs + 32 + i % 16 : b.qh);
    uint32_t power = power_of_three(i < 160 ? i / 32 : i < 240 ? i / 16 - 10 : i / 4 - 60);
    auto digits = [&](uint32_t bytes) { return ((bytes & 0xff00ff) * power & 0xff00ff) * 3 & 0x3000300; };
    return digits(fractions) >> 8 | digits(fractions >> 8);
}

GRID(iq1_s) {
    uint32_t high = b.qh[i / 32];
    return {b.qs[i / 8] | (high >> i / 8 % 4 * 3 & 7) << 8, (high >> 15) * 255};
}

SCALES(iq1_s) {
    return {half_value(b.d), b.qh[i / 32] >> 12 & 7};
}

GRID(iq1_m) {
    uint32_t high = plane_code(b.qh, 1, 4, i / 8);
    return {b.qs[i / 8] | (high & 7) << 8, (high >> 3) * 255};
}

SCALES(iq1_m) {
    int d = 0;
    for (int part = 0; part < 4; part++)
        d |= b.scales[part] >> 12 << 4 * part;
    return {half_value(d), b.scales[i / 64] >> i / 16 % 4 * 3 & 7};
}

GRID(iq2_xxs) {
    return {b.groups[i / 32].index[i / 8 % 4], full_signs(b.groups[i / 32].signs_and_scale >> i / 8 % 4 * 7)};
}

SCALES(iq2_xxs) {
    return {half_value(b.d), (int)(b.groups[i / 32].signs_and_scale >> 28)};
}

GRID(iq2_xs) {
    return {b.qs[i / 8] & 511u, full_signs(b.qs[i / 8] >> 9)};
}

SCALES(iq2_xs) {
    return {half_value(b.d), plane_code(b.scales, 1, 4, i / 16)};
}

GRID(iq2_s) {
    return {b.qs[i / 8] | (uint32_t)plane_code(b.qh, 1, 2, i / 8) << 8, b.signs[i / 8]};
}

SCALES(iq2_s) {
    return {half_value(b.d), plane_code(b.scales, 1, 4, i / 16)};
}

GRID(iq3_xxs) {
    return {b.qs[i / 4], full_signs(b.signs_and_scale[i / 32] >> i / 8 % 4 * 7)};
}

SCALES(iq3_xxs) {
    return {half_value(b.d), (int)(b.signs_and_scale[i / 32] >> 28)};
}

GRID(iq3_s) {
    return {b.qs[i / 4] | (uint32_t)plane_code(b.qh, 1, 1, i / 4) << 8, b.signs[i / 8]};
}

SCALES(iq3_s) {
    return {half_value(b.d), plane_code(b.scales, 1, 4, i / 32)};
}

#undef CODES
#undef GRID
#undef SCALES

/* A type with its block. */
template <tensor_type Type, class Block, unsigned Values> struct stored_form {
    using block = Block;
    static constexpr tensor_type TYPE = Type;
    static constexpr unsigned VALUES = Values;
};

/* Weight k of a row, in full precision. */
template <class Form> DEVICE float stored_value(const uint8_t *row, unsigned k) {
    constexpr layout L = layout_of(Form::TYPE);
    const typename Form::block &block = ((const typename Form::block *)row)[k / Form::VALUES];
    unsigned i = k % Form::VALUES;
    if constexpr (L.codes == CODES_F16 || L.codes == CODES_E4M3) {
        return float_at(block, i);
    } else if constexpr (L.fields == FIELDS_ODD) {
        constexpr int START = codebook_start(Form::TYPE);
        grid_point point = grid_at(block, i);
        int minus = point.signs >> i % 8 & 1;
        uint32_t entry = all_codebooks.words[START + point.index];
        int level = L.codes == CODES_GRID_4
                        ? (int)(entry >> i % 4 * 8 & 255) / 4 * (1 - 2 * minus)
                        : level_of(Form::TYPE, (entry >> 4 * nibble_of(L.codes, i % 8) & 3) + 4 * minus);
        stored_scales by = scales_at(block, i);
        return by.d / (1 << L.odd_shift) * (float)(2 * by.scale + 1) * (float)level;
    } else {
        int code = codes_at(block, i & ~3u) >> i % 4 * 8 & 255;
        int level = L.codes == CODES_INTEGER ? code - L.middle() : level_of(Form::TYPE, code);
        stored_scales by = scales_at(block, i);
        return by.d * (float)by.scale * (float)level - by.dmin * (float)by.min;
    }
}
