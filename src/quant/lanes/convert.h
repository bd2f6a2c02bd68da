/* Rows of f16 and bf16, to and from f32. */
#pragma once

#include <math.h>

#include "format/tensor.h"
#include "quant/lanes/vector.h"

ALWAYS_INLINE floats from_bf16(halves v) {
    return (floats)(__builtin_convertvector(v, words) << 16);
}

ALWAYS_INLINE halves to_bf16(floats v) {
    words bits = (words)v;
    floats rounded = (floats)(bits + 0x7fff + (bits >> 16 & 1)), quiet_nan = (floats)(bits | 0x400000);
    return __builtin_convertvector((words)choose(magnitude(v) <= INFINITY, rounded, quiet_nan) >> 16, halves);
}

/* Up to LANES values. */
ALWAYS_INLINE void widen_some(tensor_type type, const uint8_t *source, float *out, size_t count) {
    halves narrow = {0};
    memcpy(&narrow, source, 2 * count);
    floats wide = type == TYPE_F16 ? from_f16(narrow) : from_bf16(narrow);
    memcpy(out, &wide, 4 * count);
}

ALWAYS_INLINE void narrow_some(tensor_type type, const float *values, uint8_t *out, size_t count) {
    floats wide = {0};
    memcpy(&wide, values, 4 * count);
    halves narrow = type == TYPE_F16 ? to_f16(wide) : to_bf16(wide);
    memcpy(out, &narrow, 2 * count);
}

static void widen_halves(tensor_type type, const void *source, float *out, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        widen_some(type, (const uint8_t *)source + 2 * i, out + i, LANES);
    if (i < count)
        widen_some(type, (const uint8_t *)source + 2 * i, out + i, count % LANES);
}

static void narrow_to_halves(tensor_type type, const float *values, void *out, size_t count) {
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        narrow_some(type, values + i, (uint8_t *)out + 2 * i, LANES);
    if (i < count)
        narrow_some(type, values + i, (uint8_t *)out + 2 * i, count % LANES);
}

static bool all_finite(const float *values, size_t count) {
    words carries = {0}; /* adding one to an exponent of all ones carries into the sign */
    size_t i = 0;
    for (; i + LANES <= count; i += LANES)
        carries |= ((words)load_floats(values + i) & 0x7f800000) + 0x00800000;
    for (; i < count; i++)
        if (!isfinite(values[i]))
            return false;
    return !any((ints)carries < 0);
}
