#include <immintrin.h>

#define LANES 8
#include "quant/lanes/vector.h"

ALWAYS_INLINE floats lesser(floats a, floats b) {
    return _mm256_min_ps(a, b);
}

ALWAYS_INLINE floats greater(floats a, floats b) {
    return _mm256_max_ps(a, b);
}

ALWAYS_INLINE floats less_product(floats a, floats b, floats c) {
    return _mm256_fnmadd_ps(b, c, a);
}

ALWAYS_INLINE floats root(floats v) {
    return _mm256_sqrt_ps(v);
}

ALWAYS_INLINE unsigned lane_bits(ints mask) {
    return _mm256_movemask_ps((__m256)mask);
}

ALWAYS_INLINE floats choose_by_sign(ints selector, floats yes, floats no) {
    return _mm256_blendv_ps(no, yes, (__m256)selector);
}

ALWAYS_INLINE floats look_up(const float table[8], ints index) {
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
}

ALWAYS_INLINE floats zip_low(floats a, floats b) {
    return _mm256_unpacklo_ps(a, b);
}

ALWAYS_INLINE floats zip_high(floats a, floats b) {
    return _mm256_unpackhi_ps(a, b);
}

ALWAYS_INLINE floats load_quads(const float *const *sources, size_t at) {
    return _mm256_loadu2_m128(sources[4] + at, sources[0] + at);
}

ALWAYS_INLINE floats from_f16(halves v) {
    return _mm256_cvtph_ps((__m128i)v);
}

ALWAYS_INLINE halves to_f16(floats v) {
    return (halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

#include "quant/lanes/convert.h"
#include "quant/lanes/encode.h"
#include "quant/lanes/search_points.h"

const quant_kernels quant_kernels_avx2 = {encode_rows,  widen_halves, narrow_to_halves, all_finite,
                                          search_group, widen_units,  search_points,    widen_point_units};
