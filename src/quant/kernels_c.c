/* Four lanes, which the compiler maps to SSE2, NEON or plain floats. */
#include <math.h>

#include "base/half.h"

#define LANES 4
#include "quant/lanes/vector.h"

ALWAYS_INLINE floats lesser(floats a, floats b) {
    return choose(a < b, a, b);
}

ALWAYS_INLINE floats greater(floats a, floats b) {
    return choose(a > b, a, b);
}

ALWAYS_INLINE floats root(floats v) {
    return (floats){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])};
}

ALWAYS_INLINE bool any(ints mask) {
    return mask[0] | mask[1] | mask[2] | mask[3];
}

ALWAYS_INLINE floats look_up(const float table[8], ints index) {
    return (floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

ALWAYS_INLINE floats zip_low(floats a, floats b) {
    return (floats){a[0], b[0], a[1], b[1]};
}

ALWAYS_INLINE floats zip_high(floats a, floats b) {
    return (floats){a[2], b[2], a[3], b[3]};
}

ALWAYS_INLINE floats load_quads(const float *const *sources, size_t at) {
    return load_floats(sources[0] + at);
}

ALWAYS_INLINE floats from_f16(halves v) {
    return (floats){f16_to_f32(v[0]), f16_to_f32(v[1]), f16_to_f32(v[2]), f16_to_f32(v[3])};
}

ALWAYS_INLINE halves to_f16(floats v) {
    return (halves){f32_to_f16(v[0]), f32_to_f16(v[1]), f32_to_f16(v[2]), f32_to_f16(v[3])};
}

#include "quant/lanes/convert.h"
#include "quant/lanes/encode.h"

const quant_kernels quant_kernels_c = {encode_rows, widen_halves, narrow_to_halves, all_finite};
