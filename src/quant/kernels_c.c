/* Four lanes, which the compiler maps to SSE2, NEON or plain floats. */
#include <math.h>

#define LANES 4
#include "quant/lanes/vector.h"

ALWAYS_INLINE floats lesser(floats a, floats b) {
    return choose(a < b, a, b);
}

ALWAYS_INLINE floats greater(floats a, floats b) {
    return choose(a > b, a, b);
}

ALWAYS_INLINE floats less_product(floats a, floats b, floats c) {
    return a - b * c;
}

ALWAYS_INLINE floats root(floats v) {
    return (floats){sqrtf(v[0]), sqrtf(v[1]), sqrtf(v[2]), sqrtf(v[3])};
}

ALWAYS_INLINE unsigned lane_bits(ints mask) {
    return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8);
}

ALWAYS_INLINE floats choose_by_sign(ints selector, floats yes, floats no) {
    return choose(selector < 0, yes, no);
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

/* These two are base/half.h's conversions without branches. */
ALWAYS_INLINE floats from_f16(halves v) {
    words bits = __builtin_convertvector(v, words);
    ints rest = (ints)bits & 0x7fff;
    ints normal = ((rest << 13) + (112 << 23)) | ((rest >= 0x7c00) & 0x7f800000);
    floats size = choose(rest < 0x400, to_floats(rest) * 0x1p-24f, (floats)normal);
    return (floats)((words)size | bits >> 15 << 31);
}

ALWAYS_INLINE halves to_f16(floats v) {
    floats size = lesser(splat(65536), magnitude(v)); /* what overflows rounds to infinity's bits */
    words rest = (words)size;
    words normal = (rest - (112 << 23) + 0xfff + (rest >> 13 & 1)) >> 13,
          subnormal = (words)(size + 0.5f) & 0x7ff;
    floats number = choose(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    words bits = (words)choose(size <= INFINITY, number, (floats)((words){0} + 0x7e00));
    return __builtin_convertvector(bits | (words)v >> 31 << 15, halves);
}

#include "quant/lanes/convert.h"
#include "quant/lanes/encode.h"
#include "quant/lanes/search_points.h"

const quant_kernels quant_kernels_c = {encode_rows,  widen_halves, narrow_to_halves, all_finite,
                                       search_group, widen_units,  search_points,    widen_point_units};
