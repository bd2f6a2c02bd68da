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

ALWAYS_INLINE int32_t vi_largest(vi x) {
    return _mm512_reduce_max_epi32(x);
}

/* Each lane holds the bits of an f16. */
ALWAYS_INLINE vf vf_from_f16_bits(vi x) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(x));
}

/* The largest codebook that is read with permutes. Gathers are slow on AMD and on older Intel processors, but
 * fast on those with AMX. */
#ifdef __AMX_INT8__
#define MOST_PERMUTED 256
#else
#define MOST_PERMUTED 1024
#endif

ALWAYS_INLINE vi vi_gather(const uint32_t *table, vi indexes) {
    return _mm512_i32gather_epi32(indexes, table, sizeof *table);
}

/* Each 16-bit half of `indexes` picks from a table of `size` entries: 64 at a time, then by its high bits. */
ALWAYS_INLINE vi vi_permute_halves(const uint16_t *table, int size, vi indexes) {
    vi found[1024 / 64];
    __asm__ volatile("" : "+r"(table)); /* or the compiler copies the table to the stack */
#pragma GCC unroll 16
    for (int i = 0; i < size / 64; i++)
        found[i] = _mm512_permutex2var_epi16(_mm512_loadu_si512(table + 64 * i), indexes,
                                             _mm512_loadu_si512(table + 64 * i + 32));
#pragma GCC unroll 4
    for (int level = 0; level < __builtin_ctz(size / 64); level++) {
        __mmask32 upper = _mm512_test_epi16_mask(indexes, _mm512_set1_epi16((short)(64 << level)));
        const int pairs = size / 128 >> level;
#pragma GCC unroll 8
        for (int i = 0; i < pairs; i++)
            found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
    }
    return found[0];
}

/* One half of each lane in both of its halves, the upper copy shifted right by `shift`. */
ALWAYS_INLINE vi vi_unfold(vi x, int half, int shift) {
    const vi order = _mm512_set4_epi32(0x0d0c0d0c, 0x09080908, 0x05040504, 0x01000100);
    vi twice = _mm512_shuffle_epi8(x, _mm512_add_epi32(order, _mm512_set1_epi32(half * 0x02020202)));
    return _mm512_srlv_epi16(twice, _mm512_set1_epi32(shift << 16));
}
#else
#define LANES 8
#define REGISTERS 16
#define MOST_PERMUTED 0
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

ALWAYS_INLINE int32_t vi_largest(vi x) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
    __m128i two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_epi64(two, 32)));
}

ALWAYS_INLINE vf vf_from_f16_bits(vi x) {
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1)));
}

/* With intrinsics, GCC loads all the entries into integer registers first, and spills them. */
ALWAYS_INLINE void insert_entry(__m128i *four, int lane, const uint32_t *entry) {
    if (lane == 0)
        __asm__("vmovd %1, %0" : "=x"(*four) : "m"(*entry));
    else if (lane == 1)
        __asm__("vpinsrd $1, %1, %0, %0" : "+x"(*four) : "m"(*entry));
    else if (lane == 2)
        __asm__("vpinsrd $2, %1, %0, %0" : "+x"(*four) : "m"(*entry));
    else
        __asm__("vpinsrd $3, %1, %0, %0" : "+x"(*four) : "m"(*entry));
}

/* out[i] = table[index i] in each lane. A lane's two indexes, of 8 or 16 `bits`, lie at indexes + 4 * lane.
 * Separate loads are faster than the gather instruction on AMD, and on Intel with the Downfall microcode. */
ALWAYS_INLINE void vi_gather_two(vi out[2], const uint32_t *table, const uint8_t *indexes, int bits) {
    __m128i found[2][2] = {0};
#pragma GCC unroll 8
    for (int lane = 0; lane < LANES; lane++) {
        uint16_t bytes;
        uint32_t halves;
        size_t both = bits == 8 ? *(uint16_t *)memcpy(&bytes, indexes + 4 * lane, sizeof bytes)
                                : *(uint32_t *)memcpy(&halves, indexes + 4 * lane, sizeof halves);
        __asm__("" : "+r"(both)); /* one load and a shift beat two loads */
        insert_entry(&found[0][lane / 4], lane % 4, table + (both & ((1u << bits) - 1)));
        insert_entry(&found[1][lane / 4], lane % 4, table + (both >> bits));
    }
    out[0] = _mm256_set_m128i(found[0][1], found[0][0]);
    out[1] = _mm256_set_m128i(found[1][1], found[1][0]);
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
#define vf_at_least(x, least) V(max_ps)(least, x) /* in this order, a NaN in x is kept */
#define vi_max V(max_epi32)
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

/* Makes bytes below 128 fit for vi_look_up() by their low nibbles. The instruction ignores bits 4 to 6. */
#define vi_as_index(x) (x)

/* Each byte is a base-3 fraction of 256. This gives the digit that multiplying by `power` brings to the
 * front.
 */
ALWAYS_INLINE vi vi_ternary_digits(vi bytes, uint16_t power) {
    const vi factor = V(set1_epi16)((short)power), three = V(set1_epi16)(3);
    vi even = V(mullo_epi16)(V(slli_epi16)(bytes, 8), factor);
    vi odd = V(mullo_epi16)(vi_and(bytes, vi_set((int)0xff00ff00)), factor);
    return vi_or(V(mulhi_epu16)(even, three), V(slli_epi16)(V(mulhi_epu16)(odd, three), 8));
}

/* Of 16 bytes or their magnitudes, the sum of the first two of every four, and that of the last two. */
ALWAYS_INLINE void sum_byte_pairs(const int8_t *p, int sums[2], bool magnitudes) {
    __m128i bytes = _mm_loadu_si128((const void *)p);
    __m128i pairs = _mm_maddubs_epi16(_mm_set1_epi8(1), magnitudes ? _mm_abs_epi8(bytes) : bytes);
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
