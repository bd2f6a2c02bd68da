/* The vector operations that the kernels are written in, for the x86 tier that this file is compiled for.
 * `vi` is LANES 32-bit integers, or the bytes in them; `vf` is LANES floats. */
#pragma once

#include <immintrin.h>
#include <string.h>

#include "base/util.h"

/* f8_e4m3_half_bits() of 16 bytes. Only a NaN carries into bit 14, which holds a copy of the sign. */
ALWAYS_INLINE __m256i f8_halves(const void *p) {
    __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(_mm_loadu_si128(p)), 7);
    __m256i carried = _mm256_add_epi16(moved, _mm256_set1_epi16(0x80));
    return _mm256_xor_si256(moved, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
}

#ifdef __AVX512F__
#define LANES 16
#define REGISTERS 32
#define V(name) _mm512_##name
#define V_WHOLE(name) _mm512_##name##_si512
typedef __m512i vi;
typedef __m512 vf;

/* These load LANES narrow values and widen them. */
ALWAYS_INLINE vf vf_load_f16(const void *p) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(p));
}

/* Of 16 bytes of f8_e4m3, those from `first` on, over F8_E4M3_FACTOR. */
ALWAYS_INLINE vf vf_load_f8(const void *p, size_t first) {
    (void)first;
    return _mm512_cvtph_ps(f8_halves(p));
}

ALWAYS_INLINE vi vi_load_u16(const void *p) {
    return _mm512_cvtepu16_epi32(_mm256_loadu_si256(p));
}

ALWAYS_INLINE vi vi_load_i8(const void *p) {
    return _mm512_cvtepi8_epi32(_mm_loadu_si128(p));
}

ALWAYS_INLINE void vf_store_f16(void *p, vf x) {
    _mm256_storeu_si256(p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE void vi_store_i8(void *p, vi x) {
    _mm_storeu_si128(p, _mm512_cvtepi32_epi8(x));
}

/* Each byte of `index`, below 16, picks from the table. */
ALWAYS_INLINE vi vi_look_up(const int8_t table[16], vi index) {
    return _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)), index);
}

/* a >= b ? yes : no */
ALWAYS_INLINE vf vf_if_at_least(vf a, vf b, vf yes, vf no) {
    return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_GE_OQ), no, yes);
}

ALWAYS_INLINE float vf_largest(vf x) {
    return _mm512_reduce_max_ps(x);
}
#else
#define LANES 8
#define REGISTERS 16
#define V(name) _mm256_##name
#define V_WHOLE(name) _mm256_##name##_si256
typedef __m256i vi;
typedef __m256 vf;

ALWAYS_INLINE vf vf_load_f16(const void *p) {
    return _mm256_cvtph_ps(_mm_loadu_si128(p));
}

ALWAYS_INLINE vf vf_load_f8(const void *p, size_t first) {
    __m256i halves = f8_halves(p);
    return _mm256_cvtph_ps(first ? _mm256_extracti128_si256(halves, 1) : _mm256_castsi256_si128(halves));
}

ALWAYS_INLINE vi vi_load_u16(const void *p) {
    return _mm256_cvtepu16_epi32(_mm_loadu_si128(p));
}

ALWAYS_INLINE vi vi_load_i8(const void *p) {
    return _mm256_cvtepi8_epi32(_mm_loadl_epi64(p));
}

ALWAYS_INLINE void vf_store_f16(void *p, vf x) {
    _mm_storeu_si128(p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ALWAYS_INLINE void vi_store_i8(void *p, vi x) {
    __m128i words = _mm_packs_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    _mm_storel_epi64(p, _mm_packs_epi16(words, words));
}

ALWAYS_INLINE vi vi_look_up(const int8_t table[16], vi index) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), index);
}

ALWAYS_INLINE vf vf_if_at_least(vf a, vf b, vf yes, vf no) {
    return _mm256_blendv_ps(no, yes, _mm256_cmp_ps(a, b, _CMP_GE_OQ));
}

ALWAYS_INLINE float vf_largest(vf x) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}
#endif

#define vf_set V(set1_ps)
#define vf_set_f16(half) vf_set(_cvtsh_ss(half))
#define vf_load(p) V(loadu_ps)((const void *)(p))
#define vf_store V(storeu_ps)
#define vf_add V(add_ps)
#define vf_sub V(sub_ps)
#define vf_mul V(mul_ps)
#define vf_div V(div_ps)
#define vf_min V(min_ps)
#define vf_max V(max_ps)
#define vf_fma V(fmadd_ps) /* a * b + c */
#define vf_from_int V(cvtepi32_ps)
#define vf_from_bits(x) ((vf)(x))

#define vi_set V(set1_epi32)
#define vi_load(p) V_WHOLE(loadu)((const void *)(p))
#define vi_and V_WHOLE(and)
#define vi_or V_WHOLE(or)
#define vi_xor V_WHOLE(xor)
#define vi_add V(add_epi32)
#define vi_round V(cvtps_epi32)
#define vi_bits(x) ((vi)(x))

/* A shift by a register is two operations on Intel unless each lane has its own count. */
#define V_SHIFT(kind, x, n)                                                                                  \
    (__builtin_constant_p(n) ? V(kind##i_epi32)(x, n) : V(kind##v_epi32)(x, vi_set(n)))
#define vi_left(x, n) V_SHIFT(sll, x, n)
#define vi_right(x, n) V_SHIFT(srl, x, n)
#define vi_right_signed(x, n) V_SHIFT(sra, x, n)

/* Moves bit `from` to `to`, and its neighbours with it. What comes in at the ends is unspecified. */
ALWAYS_INLINE vi vi_slide(vi x, int from, int to) {
#ifdef __AVX512F__
    if (!__builtin_constant_p(from))
        return _mm512_rorv_epi32(x, vi_set(from - to));
#endif
    return from >= to ? vi_right(x, from - to) : vi_left(x, to - from);
}

/* Of 16 bytes, the sum of the first two of every four, and that of the last two. */
ALWAYS_INLINE void sum_byte_pairs(const int8_t *p, int sums[2]) {
    __m128i pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), _mm_loadu_si128((const void *)p));
    pairs = _mm_add_epi16(pairs, _mm_unpackhi_epi64(pairs, pairs));
    int both = _mm_cvtsi128_si32(_mm_add_epi16(pairs, _mm_srli_epi64(pairs, 32)));
    sums[0] = (int16_t)both;
    sums[1] = (int16_t)(both >> 16);
}

/* Makes the compiler treat a value as unknown, so that it neither regroups nor drops what is done with it. */
#define V_OPAQUE(x) __asm__ volatile("" : "+v"(x))

#define BYTE_CENTER 128 /* what makes a whole byte's code fit for a dot */

/* Four inputs, in every lane. */
typedef vi quad_inputs;

ALWAYS_INLINE quad_inputs load_quad(const int8_t *codes, int quad) {
    int32_t bytes;
    memcpy(&bytes, codes + 4 * quad, sizeof bytes);
    return vi_set(bytes);
}

/* dot_add() adds the products of each lane's four unsigned `codes` and four signed `inputs` to a running sum,
 * and dot_total() gives that sum as 32-bit integers, times a `weight` of 1 or 16. dot_origin() makes a
 * running sum of an int8_block's origin, for another center if need be. DOT_LIMIT is the most that a running
 * sum may reach with two products a step; DOT_CHAINS sums in flight keep the multipliers busy. */
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define DOT_LIMIT INT32_MAX
#define DOT_CHAINS (REGISTERS / 4)

ALWAYS_INLINE vi dot_add(vi sum, vi codes, vi inputs) {
    /* With the intrinsic, GCC copies the sum to another register at nearly every step. */
#ifdef __AVX512VNNI__
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(inputs));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(inputs));
#endif
    return sum;
}

ALWAYS_INLINE vi dot_start(vi codes, vi inputs) {
    return dot_add(vi_set(0), codes, inputs);
}

ALWAYS_INLINE vi dot_origin(vi origin, int made_for, int center) {
    vi sum = V(madd_epi16)(origin, V(set1_epi16)((short)MAX(center / made_for, 1)));
    return center < made_for ? vi_right_signed(sum, __builtin_ctz(made_for / center)) : sum;
}

ALWAYS_INLINE vi dot_total(vi sum, int weight) {
    return vi_left(sum, __builtin_ctz(weight));
}
#else
#define DOT_LIMIT INT16_MAX
#define DOT_CHAINS 2
#define REPEAT_8(x) x, x, x, x, x, x, x, x
#define REPEAT_32(x) REPEAT_8(x), REPEAT_8(x), REPEAT_8(x), REPEAT_8(x)

ALWAYS_INLINE vi dot_start(vi codes, vi inputs) {
    vi products;
    __asm__ volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(codes), "v"(inputs));
    return products;
}

ALWAYS_INLINE vi dot_add(vi sum, vi codes, vi inputs) {
    /* With intrinsics, GCC regroups the additions, holds all the products at once, and spills. */
    vi products;
    __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
                     : "+v"(sum), "=v"(products)
                     : "v"(codes), "v"(inputs));
    return sum;
}

ALWAYS_INLINE vi dot_origin(vi origin, int made_for, int center) {
    return center < made_for ? V(srai_epi16)(origin, __builtin_ctz(made_for / center)) : origin;
}

ALWAYS_INLINE vi dot_total(vi sum, int weight) {
    /* From memory, since the tiles have no register to spare. */
    static const struct {
        _Alignas(64) int16_t lanes[32];
    } weights[2] = {{{REPEAT_32(1)}}, {{REPEAT_32(16)}}};
    __asm__ volatile("vpmaddwd %1, %0, %0" : "+v"(sum) : "m"(weights[weight > 1]));
    return sum;
}
#endif

/* The fastest multiply-add, for the ceiling. */
#define dot_peak dot_add
#define DOT_PEAK_PRODUCTS sizeof(vi)
