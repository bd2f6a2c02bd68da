/* Decoders for the types that store points of a grid. Each loop makes eight values a turn. */
#include "quant/decode.h"

#include "base/half.h"
#include "quant/grids.h"

enum {
    EIGHTS = SUPER_BLOCK / 8
};

/* Field `i` of a plane 1 x `bits`. */
static int field(const uint8_t *plane, int bits, int i) {
    return plane[i * bits / 8] >> (i * bits % 8) & ((1 << bits) - 1);
}

static float with_sign(float value, unsigned signs, int i) {
    return float_from_bits(float_bits(value) ^ signs >> i << 31);
}

static void expand_iq1(float *out, float d, int scale, int index, int shifted_down) {
    float step = d * (float)(2 * scale + 1), shift = shifted_down ? -0.125f : 0.125f;
    for (int i = 0; i < 8; i++)
        out[i] = step * ((float)iq1_value(iq1_grid[index], i) + shift);
}

void decode_iq1_s(const void *restrict block, float *restrict out) {
    const block_iq1_s *b = block;
    float d = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++) {
        int high = b->qh[e / 4];
        expand_iq1(out + 8 * e, d, high >> 12 & 7, b->qs[e] | (high >> e % 4 * 3 & 7) << 8, high >> 15);
    }
}

void decode_iq1_m(const void *restrict block, float *restrict out) {
    const block_iq1_m *b = block;
    uint16_t half = 0;
    for (int i = 0; i < 4; i++)
        half |= b->scales[i] >> 12 << 4 * i;
    float d = f16_to_f32(half);
    for (int e = 0; e < EIGHTS; e++) {
        int high = field(b->qh, 4, e), scale = b->scales[e / 8] >> e / 2 % 4 * 3 & 7;
        expand_iq1(out + 8 * e, d, scale, b->qs[e] | (high & 7) << 8, high >> 3);
    }
}

static void expand_iq2(float *out, float d, unsigned scale, unsigned point, unsigned signs) {
    float step = d * ((float)scale + 0.5f) * 0.25f;
    for (int i = 0; i < 8; i++)
        out[i] = with_sign(step * (float)iq2_value(point, i), signs, i);
}

void decode_iq2_xxs(const void *restrict block, float *restrict out) {
    const block_iq2_xxs *b = block;
    float d = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++) {
        uint32_t word = b->groups[e / 4].signs_and_scale;
        expand_iq2(out + 8 * e, d, word >> 28, iq2_xxs_grid[b->groups[e / 4].index[e % 4]],
                   full_signs(word >> e % 4 * 7));
    }
}

void decode_iq2_xs(const void *restrict block, float *restrict out) {
    const block_iq2_xs *b = block;
    float d = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++)
        expand_iq2(out + 8 * e, d, field(b->scales, 4, e / 2), iq2_xs_grid[b->qs[e] & 511],
                   full_signs(b->qs[e] >> 9));
}

void decode_iq2_s(const void *restrict block, float *restrict out) {
    const block_iq2_s *b = block;
    float d = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++)
        expand_iq2(out + 8 * e, d, field(b->scales, 4, e / 2), iq2_s_grid[b->qs[e] | field(b->qh, 2, e) << 8],
                   b->signs[e]);
}

void decode_iq3_xxs(const void *restrict block, float *restrict out) {
    const block_iq3_xxs *b = block;
    float d = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++) {
        uint32_t word = b->signs_and_scale[e / 4], signs = full_signs(word >> e % 4 * 7);
        uint32_t points = iq3_xxs_grid[b->qs[2 * e]] | (uint32_t)iq3_xxs_grid[b->qs[2 * e + 1]] << 16;
        float step = d * ((float)(word >> 28) + 0.5f) * 0.5f;
        for (int i = 0; i < 8; i++)
            out[8 * e + i] = with_sign(step * (float)iq3_xxs_value(points, i), signs, i);
    }
}

static uint32_t iq3_s_point(const block_iq3_s *b, int i) {
    return iq3_s_grid[b->qs[i] | field(b->qh, 1, i) << 8];
}

void decode_iq3_s(const void *restrict block, float *restrict out) {
    const block_iq3_s *b = block;
    float d = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++) {
        uint32_t points = iq3_s_point(b, 2 * e) | iq3_s_point(b, 2 * e + 1) << 16;
        float step = d * (float)(2 * field(b->scales, 4, e / 4) + 1);
        for (int i = 0; i < 8; i++)
            out[8 * e + i] = with_sign(step * (float)iq3_s_value(points, i), b->signs[e], i);
    }
}
