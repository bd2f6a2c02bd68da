/* Unpacking the types that store points of a codebook (grids.h). Each loop makes eight levels a turn. */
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

/* Sets the step of the group that holds eight `e` to unit * (2 * scale + 1), and returns that eight's levels.
 */
static int8_t *begin_eight(coded_block *out, int e, int group, float unit, unsigned scale) {
    out->count = SUPER_BLOCK;
    out->group = group;
    out->has_offsets = false;
    out->steps[8 * e / group] = unit * (float)(2 * scale + 1);
    return out->levels + 8 * e;
}

static int8_t with_sign(int magnitude, unsigned signs, int i) {
    int negative = -(int)(signs >> i & 1);
    return (int8_t)((magnitude ^ negative) - negative);
}

/* The levels are eight times the values, so that the shift of 1/8 is an integer too. */
static void expand_iq1(int8_t *levels, int index, int shifted_down) {
    for (int i = 0; i < 8; i++)
        levels[i] = (int8_t)(8 * iq1_value(iq1_grid[index], i) + 1 - 2 * shifted_down);
}

void unpack_iq1_s(const void *restrict block, coded_block *restrict out) {
    const block_iq1_s *b = block;
    float unit = f16_to_f32(b->d) / 8;
    for (int e = 0; e < EIGHTS; e++) {
        int high = b->qh[e / 4];
        expand_iq1(begin_eight(out, e, 32, unit, high >> 12 & 7), b->qs[e] | (high >> e % 4 * 3 & 7) << 8,
                   high >> 15);
    }
}

void unpack_iq1_m(const void *restrict block, coded_block *restrict out) {
    const block_iq1_m *b = block;
    uint16_t half = 0;
    for (int i = 0; i < 4; i++)
        half |= b->scales[i] >> 12 << 4 * i;
    float unit = f16_to_f32(half) / 8;
    for (int e = 0; e < EIGHTS; e++) {
        int high = field(b->qh, 4, e), scale = b->scales[e / 8] >> e / 2 % 4 * 3 & 7;
        expand_iq1(begin_eight(out, e, 16, unit, scale), b->qs[e] | (high & 7) << 8, high >> 3);
    }
}

static void expand_iq2(int8_t *levels, unsigned point, unsigned signs) {
    for (int i = 0; i < 8; i++)
        levels[i] = with_sign(iq2_value(point, i), signs, i);
}

void unpack_iq2_xxs(const void *restrict block, coded_block *restrict out) {
    const block_iq2_xxs *b = block;
    float unit = f16_to_f32(b->d) / 8;
    for (int e = 0; e < EIGHTS; e++) {
        uint32_t word = b->groups[e / 4].signs_and_scale;
        expand_iq2(begin_eight(out, e, 32, unit, word >> 28), iq2_xxs_grid[b->groups[e / 4].index[e % 4]],
                   full_signs(word >> e % 4 * 7));
    }
}

void unpack_iq2_xs(const void *restrict block, coded_block *restrict out) {
    const block_iq2_xs *b = block;
    float unit = f16_to_f32(b->d) / 8;
    for (int e = 0; e < EIGHTS; e++)
        expand_iq2(begin_eight(out, e, 16, unit, field(b->scales, 4, e / 2)), iq2_xs_grid[b->qs[e] & 511],
                   full_signs(b->qs[e] >> 9));
}

void unpack_iq2_s(const void *restrict block, coded_block *restrict out) {
    const block_iq2_s *b = block;
    float unit = f16_to_f32(b->d) / 8;
    for (int e = 0; e < EIGHTS; e++)
        expand_iq2(begin_eight(out, e, 16, unit, field(b->scales, 4, e / 2)),
                   iq2_s_grid[b->qs[e] | field(b->qh, 2, e) << 8], b->signs[e]);
}

/* The codebook's values are all even, and halving them keeps the kernels' 16-bit sums in range. */
void unpack_iq3_xxs(const void *restrict block, coded_block *restrict out) {
    const block_iq3_xxs *b = block;
    float unit = f16_to_f32(b->d) / 2;
    for (int e = 0; e < EIGHTS; e++) {
        uint32_t word = b->signs_and_scale[e / 4], signs = full_signs(word >> e % 4 * 7);
        uint32_t points = iq3_xxs_grid[b->qs[2 * e]] | (uint32_t)iq3_xxs_grid[b->qs[2 * e + 1]] << 16;
        int8_t *levels = begin_eight(out, e, 32, unit, word >> 28);
        for (int i = 0; i < 8; i++)
            levels[i] = with_sign(iq3_xxs_value(points, i) / 2, signs, i);
    }
}

static uint32_t iq3_s_point(const block_iq3_s *b, int i) {
    return iq3_s_grid[b->qs[i] | field(b->qh, 1, i) << 8];
}

void unpack_iq3_s(const void *restrict block, coded_block *restrict out) {
    const block_iq3_s *b = block;
    float unit = f16_to_f32(b->d);
    for (int e = 0; e < EIGHTS; e++) {
        uint32_t points = iq3_s_point(b, 2 * e) | iq3_s_point(b, 2 * e + 1) << 16;
        int8_t *levels = begin_eight(out, e, 32, unit, field(b->scales, 4, e / 4));
        for (int i = 0; i < 8; i++)
            levels[i] = with_sign(iq3_s_value(points, i), b->signs[e], i);
    }
}
