/* Vectors of LANES numbers. The headers in this folder are written once against them; each kernels_*.c sets
 * LANES, defines the primitives declared here and includes the rest.
 *
 * Lanes never mix, and each operation rounds as its scalar form does, so the width cannot change a result. */
#pragma once

#include <string.h>

#include "base/util.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES))); /* a comparison gives a mask: -1 or 0 */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

/* These give `b` on a tie or a NaN. */
ALWAYS_INLINE floats lesser(floats a, floats b);
ALWAYS_INLINE floats greater(floats a, floats b);
/* a - b * c, fused where the CPU can. It is the one exception to the rule above, so the encoders avoid it. */
ALWAYS_INLINE floats less_product(floats a, floats b, floats c);
ALWAYS_INLINE floats root(floats v);
/* A mask as a bit for each lane, the first one lowest. */
ALWAYS_INLINE unsigned lane_bits(ints mask);
/* `yes` where the selector is negative. */
ALWAYS_INLINE floats choose_by_sign(ints selector, floats yes, floats no);
ALWAYS_INLINE floats look_up(const float table[8], ints index);
/* Within each quad (four lanes), these interleave the first or the last two lanes of `a` and `b`. */
ALWAYS_INLINE floats zip_low(floats a, floats b);
ALWAYS_INLINE floats zip_high(floats a, floats b);
/* Quad q comes from sources[4 * q] + at. */
ALWAYS_INLINE floats load_quads(const float *const *sources, size_t at);
ALWAYS_INLINE floats from_f16(halves v);
ALWAYS_INLINE halves to_f16(floats v);

ALWAYS_INLINE bool any(ints mask) {
    return lane_bits(mask);
}

ALWAYS_INLINE floats splat(float value) {
    return value - (floats){0};
}

ALWAYS_INLINE floats load_floats(const float *source) {
    floats v;
    memcpy(&v, source, sizeof v);
    return v;
}

ALWAYS_INLINE floats choose(ints mask, floats yes, floats no) {
    return (floats)((mask & (ints)yes) | (~mask & (ints)no));
}

ALWAYS_INLINE ints choose_ints(ints mask, ints yes, ints no) {
    return (mask & yes) | (~mask & no);
}

ALWAYS_INLINE floats or_zero(ints mask, floats yes) {
    return (floats)(mask & (ints)yes);
}

ALWAYS_INLINE floats magnitude(floats v) {
    return (floats)((ints)v & INT32_MAX);
}

ALWAYS_INLINE floats clamp(floats v, float low, float high) {
    return lesser(greater(v, splat(low)), splat(high));
}

ALWAYS_INLINE floats inverse_or_zero(floats v) {
    return or_zero(v != 0, 1 / v);
}

/* Rounds toward zero. The values must fit. */
ALWAYS_INLINE ints to_ints(floats v) {
    return __builtin_convertvector(v, ints);
}

ALWAYS_INLINE floats to_floats(ints v) {
    return __builtin_convertvector(v, floats);
}

/* The nearest whole number, ties to even. Beyond 2^22, and for NaN, the result is whatever is left in the
 * sum's fraction bits: meaningless, but small, and the same as llama.cpp's, whose searches do go there. */
ALWAYS_INLINE floats nearest(floats v) {
    const float shifter = 0x1.8p23f;
    return (floats)(((ints)(v + shifter) & 0x007fffff) | 0x4b000000) - shifter;
}

/* What storing a whole number in a uint8_t leaves of it. */
ALWAYS_INLINE floats low_byte(floats v) {
    return to_floats(to_ints(v) & 255);
}

ALWAYS_INLINE floats rounded_to_f16(floats v) {
    return from_f16(to_f16(v));
}

/* Transposes the 4 x 4 matrix that each quad of the four vectors forms. */
ALWAYS_INLINE void transpose_quads(floats out[4], floats a, floats b, floats c, floats d) {
    floats ac_low = zip_low(a, c), ac_high = zip_high(a, c), bd_low = zip_low(b, d), bd_high = zip_high(b, d);
    out[0] = zip_low(ac_low, bd_low);
    out[1] = zip_high(ac_low, bd_low);
    out[2] = zip_low(ac_high, bd_high);
    out[3] = zip_high(ac_high, bd_high);
}

/* Gives each lane its own array: out[i][lane] = sources[lane][at + i]. `count` is a multiple of 4. */
static inline void gather(floats *restrict out, const float *const sources[LANES], size_t at, int count) {
    for (int i = 0; i < count; i += 4)
        transpose_quads(out + i, load_quads(sources, at + i), load_quads(sources + 1, at + i),
                        load_quads(sources + 2, at + i), load_quads(sources + 3, at + i));
}

ALWAYS_INLINE floats join_bytes(const ints v[4]) {
    return (floats)((words)v[0] | (words)v[1] << 8 | (words)v[2] << 16 | (words)v[3] << 24);
}

/* The reverse, for bytes: out[lane * stride + i] = v[i][lane]. `count` is a multiple of 16. */
static inline void scatter_bytes(uint8_t *restrict out, size_t stride, const ints *v, int count) {
    for (int i = 0; i < count; i += 16) {
        floats rows[4];
        transpose_quads(rows, join_bytes(v + i), join_bytes(v + i + 4), join_bytes(v + i + 8),
                        join_bytes(v + i + 12));
#pragma GCC unroll 16
        for (int lane = 0; lane < LANES; lane++)
            memcpy(out + lane * stride + i, (const uint8_t *)&rows[lane % 4] + lane / 4 * 16, 16);
    }
}
