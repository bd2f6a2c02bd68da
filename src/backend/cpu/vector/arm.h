/* The operations of x86.h, for NEON with the dot product extension and, where this file is compiled with
 * it, i8mm. */
#pragma once

#include <arm_neon.h>
#include <string.h>

#include "base/util.h"

#define LANES 4
#define REGISTERS 32
#define MOST_PERMUTED 0
typedef int32x4_t vi;
typedef float32x4_t vf;

#define vf_set vdupq_n_f32
#define vf_set_f16(half) vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half)))
#define vf_load(p) vreinterpretq_f32_u8(vld1q_u8((const void *)(p)))
#define vf_store vst1q_f32
#define vf_add vaddq_f32
#define vf_sub vsubq_f32
#define vf_mul vmulq_f32
#define vf_div vdivq_f32
#define vf_min vminnmq_f32
#define vf_max vmaxnmq_f32
#define vf_at_least vmaxq_f32 /* unlike vf_max, it keeps a NaN */
#define vi_max vmaxq_s32
#define vi_largest vmaxvq_s32
#define vf_fma(a, b, c) vfmaq_f32(c, a, b)
#define vf_from_int vcvtq_f32_s32
#define vf_from_bits vreinterpretq_f32_s32
#define vf_largest vmaxnmvq_f32

#define vi_set vdupq_n_s32
#define vi_load(p) vreinterpretq_s32_u8(vld1q_u8((const void *)(p)))
#define vi_and vandq_s32
#define vi_or vorrq_s32
#define vi_xor veorq_s32
#define vi_add(a, b) ((vi)((uint32x4_t)(a) + (uint32x4_t)(b)))
#define vi_round vcvtnq_s32_f32
#define vi_bits vreinterpretq_s32_f32
#define vi_left(x, n) ((vi)((uint32x4_t)(x) << (n)))
#define vi_right(x, n) ((vi)((uint32x4_t)(x) >> (n)))
#define vi_right_signed(x, n) ((x) >> (n))

ALWAYS_INLINE vf vf_load_f16(const void *p) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p)));
}

ALWAYS_INLINE vf vf_load_f8(const void *p, size_t first) {
    int16x8_t moved = vshll_n_s8(vld1_s8((const int8_t *)p + first / 8 * 8), 7);
    int16x8_t carried = vandq_s16(vaddq_s16(moved, vdupq_n_s16(0x80)), vdupq_n_s16(0x4000));
    float16x8_t halves = vreinterpretq_f16_s16(veorq_s16(moved, carried));
    return first % 8 ? vcvt_high_f32_f16(halves) : vcvt_f32_f16(vget_low_f16(halves));
}

ALWAYS_INLINE void vf_store_f16(void *p, vf x) {
    vst1_u8(p, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

ALWAYS_INLINE vi vi_load_u16(const void *p) {
    return vreinterpretq_s32_u32(vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))));
}

ALWAYS_INLINE vi vi_load_i8(const void *p) {
    int32_t bytes;
    memcpy(&bytes, p, sizeof bytes);
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_s32(vdup_n_s32(bytes)))));
}

ALWAYS_INLINE void vi_store_i8(void *p, vi x) {
    int16x4_t halves = vmovn_s32(x);
    int32_t bytes = vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0);
    memcpy(p, &bytes, sizeof bytes);
}

ALWAYS_INLINE vi vi_look_up(const int8_t table[16], vi index) {
    return vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_s32(index)));
}

ALWAYS_INLINE vf vf_if_at_least(vf a, vf b, vf yes, vf no) {
    return vbslq_f32(vcgeq_f32(a, b), yes, no);
}

ALWAYS_INLINE vi vi_slide(vi x, int from, int to) {
    return from >= to ? vi_right(x, from - to) : vi_left(x, to - from);
}

ALWAYS_INLINE vf vf_from_f16_bits(vi x) {
    return vcvt_f32_f16(vreinterpret_f16_s16(vmovn_s32(x)));
}

ALWAYS_INLINE void vi_gather_two(vi out[2], const uint32_t *table, const uint8_t *indexes, int bits) {
    out[0] = out[1] = vi_set(0);
#pragma GCC unroll 4
    for (int lane = 0; lane < LANES; lane++) {
        uint32_t both = 0;
        memcpy(&both, indexes + 4 * lane, (size_t)bits / 4);
        out[0][lane] = (int)table[both & ((1u << bits) - 1)];
        out[1][lane] = (int)table[both >> bits];
    }
}

#define vi_as_index(x) vi_and(x, vi_set(0x0f0f0f0f))

ALWAYS_INLINE vi vi_ternary_digits(vi bytes, uint16_t power) {
    uint8x16_t fractions = vmulq_u8(vreinterpretq_u8_s32(bytes), vdupq_n_u8((uint8_t)power));
    /* Three quarters of each, rounded down, has the digit in its top two bits. */
    return vreinterpretq_s32_u8(vshrq_n_u8(vhaddq_u8(fractions, vshrq_n_u8(fractions, 1)), 6));
}

ALWAYS_INLINE void sum_byte_pairs(const int8_t *p, int sums[2], bool magnitudes) {
    int16x8_t pairs = vpaddlq_s8(magnitudes ? vabsq_s8(vld1q_s8(p)) : vld1q_s8(p));
    int16x4_t four = vadd_s16(vget_low_s16(pairs), vget_high_s16(pairs));
    sums[0] = four[0] + four[2];
    sums[1] = four[1] + four[3];
}

#define V_OPAQUE(x) __asm__ volatile("" : "+w"(x))

/* Both operands of a dot are signed here, so whole bytes need no center. */
#define BYTE_CENTER 0
#define DOT_LIMIT INT32_MAX
#define DOT_CHAINS 8

/* The instruction picks its four inputs from a register of sixteen. */
typedef struct quad_inputs {
    int8x16_t bytes;
    int lane;
} quad_inputs;

ALWAYS_INLINE quad_inputs load_quad(const int8_t *codes, int quad) {
    return (quad_inputs){vld1q_s8(codes + quad / 4 * 16), quad % 4};
}

ALWAYS_INLINE vi dot_add(vi sum, vi codes, quad_inputs inputs) {
    int8x16_t bytes = vreinterpretq_s8_s32(codes);
    return inputs.lane == 0   ? vdotq_laneq_s32(sum, bytes, inputs.bytes, 0)
           : inputs.lane == 1 ? vdotq_laneq_s32(sum, bytes, inputs.bytes, 1)
           : inputs.lane == 2 ? vdotq_laneq_s32(sum, bytes, inputs.bytes, 2)
                              : vdotq_laneq_s32(sum, bytes, inputs.bytes, 3);
}

ALWAYS_INLINE vi dot_start(vi codes, quad_inputs inputs) {
    return dot_add(vi_set(0), codes, inputs);
}

ALWAYS_INLINE vi dot_origin(vi origin, int made_for, int center) {
    vi sum = vpaddlq_s16(vreinterpretq_s16_s32(origin));
    return center < made_for ? vi_right_signed(sum, __builtin_ctz(made_for / center)) : sum;
}

ALWAYS_INLINE vi dot_total(vi sum, int weight) {
    return vi_left(sum, __builtin_ctz(weight));
}

#ifdef __ARM_FEATURE_MATMUL_INT8
#define DOT_TWO_ROWS
#define DOT_PEAK_PRODUCTS 32

ALWAYS_INLINE vi dot_peak(vi sum, vi codes, vi inputs) {
    return vmmlaq_s32(sum, vreinterpretq_s8_s32(inputs), vreinterpretq_s8_s32(codes));
}

ALWAYS_INLINE vi zip_halves(vi a, vi b, int half) {
    int64x2_t first = vreinterpretq_s64_s32(a), second = vreinterpretq_s64_s32(b);
    return vreinterpretq_s32_s64(half ? vzip2q_s64(first, second) : vzip1q_s64(first, second));
}

/* totals[row] = `count` quads of `codes` times those of inputs[row]. One instruction multiplies two rows by
 * two outputs, eight codes deep. The codes' shuffles are the same for all rows, so they leave the loop. */
ALWAYS_INLINE void dot_two_rows(vi totals[2], const vi *codes, const int8_t *const inputs[2], int count) {
    vi early = vi_set(0), late = vi_set(0);
#pragma GCC unroll 4
    for (int q = 0; q < count; q += 2) {
        vi both = zip_halves(vi_load(inputs[0] + q / 4 * 16), vi_load(inputs[1] + q / 4 * 16), q / 2 % 2);
        early = dot_peak(early, vzip1q_s32(codes[q], codes[q + 1]), both);
        late = dot_peak(late, vzip2q_s32(codes[q], codes[q + 1]), both);
    }
    totals[0] = zip_halves(early, late, 0);
    totals[1] = zip_halves(early, late, 1);
}
#else
#define DOT_PEAK_PRODUCTS 16

ALWAYS_INLINE vi dot_peak(vi sum, vi codes, vi inputs) {
    return dot_add(sum, codes, (quad_inputs){vreinterpretq_s8_s32(inputs), 0});
}
#endif
