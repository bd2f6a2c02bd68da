#include <immintrin.h>

#define LANES 16
#include "quant/lanes/vector.h"

ALWAYS_INLINE floats lesser(floats a, floats b) {
    return _mm512_min_ps(a, b);
}

ALWAYS_INLINE floats greater(floats a, floats b) {
    return _mm512_max_ps(a, b);
}

ALWAYS_INLINE floats less_product(floats a, floats b, floats c) {
    return _mm512_fnmadd_ps(b, c, a);
}

ALWAYS_INLINE floats root(floats v) {
    return _mm512_sqrt_ps(v);
}

ALWAYS_INLINE unsigned lane_bits(ints mask) {
    return _mm512_movepi32_mask((__m512i)mask);
}

ALWAYS_INLINE floats choose_by_sign(ints selector, floats yes, floats no) {
    return _mm512_mask_blend_ps(_mm512_movepi32_mask((__m512i)selector), no, yes);
}

ALWAYS_INLINE floats look_up(const float table[8], ints index) {
    return _mm512_permutexvar_ps((__m512i)index, _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
}

ALWAYS_INLINE floats zip_low(floats a, floats b) {
    return _mm512_unpacklo_ps(a, b);
}

ALWAYS_INLINE floats zip_high(floats a, floats b) {
    return _mm512_unpackhi_ps(a, b);
}

ALWAYS_INLINE floats load_quads(const float *const *sources, size_t at) {
    __m512 v = _mm512_broadcast_f32x4(_mm_loadu_ps(sources[0] + at));
    v = _mm512_insertf32x4(v, _mm_loadu_ps(sources[4] + at), 1);
    v = _mm512_insertf32x4(v, _mm_loadu_ps(sources[8] + at), 2);
    return _mm512_insertf32x4(v, _mm_loadu_ps(sources[12] + at), 3);
}

ALWAYS_INLINE floats from_f16(halves v) {
    return _mm512_cvtph_ps((__m256i)v);
}

ALWAYS_INLINE halves to_f16(floats v) {
    return (halves)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}

#include "quant/lanes/convert.h"
#include "quant/lanes/encode.h"
#include "quant/lanes/search_points.h"

const quant_kernels quant_kernels_avx512 = {encode_rows,  widen_halves, narrow_to_halves, all_finite,
                                            search_group, widen_units,  search_points,    widen_point_units};
