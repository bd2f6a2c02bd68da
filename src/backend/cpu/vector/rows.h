/* The kernels that work along one row: quantizing, norms and activations. */
#pragma once

#include "backend/cpu/scalar.h"
#include "backend/cpu/vector/unpack.h"

enum {
    BLOCK_VECTORS = BLOCK / LANES,
    PARTIAL_VECTORS = NORM_PARTIALS / LANES,
};

/* Rounds a block to codes of at most `limit`, and returns its scale. See largest_magnitude(). */
ALWAYS_INLINE float round_codes(const float *in, int8_t *codes, float limit) {
    vi magnitudes = vi_set(0);
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++)
        magnitudes = vi_max(magnitudes, vi_and(vi_load(in + v * LANES), vi_set(INT32_MAX)));
    float largest = float_from_bits((uint32_t)vi_largest(magnitudes));
    vf inverse = vf_set(largest < QUANTIZE_SMALLEST ? 0 : limit / largest);
    UNROLL
    for (int v = 0; v < BLOCK_VECTORS; v++)
        vi_store_i8(codes + v * LANES, vi_round(vf_mul(vf_load(in + v * LANES), inverse)));
    return largest * (1 / limit);
}

ALWAYS_INLINE void sum_pairs(const int8_t *codes, int sums[2][2], bool magnitudes) {
    sum_byte_pairs(codes, sums[0], magnitudes);
    sum_byte_pairs(codes + BLOCK / 2, sums[1], magnitudes);
}

static void quantize(const float *in, int blocks, int8_block *out, size_t stride, bool bounded) {
    for (int block = 0; block < blocks; block++, in += BLOCK, out += stride) {
        float scale = round_codes(in, out->codes, 127);
        int sums[2][2];
        if (bounded) {
            sum_pairs(out->codes, sums, true);
            if (breaks_bound(sums))
                scale = round_codes(in, out->codes, BOUNDED_CODE);
        }
        sum_pairs(out->codes, sums, false);
        finish_block(out, scale, sums, bounded);
    }
}

/* The partial sums of (in - mean), or of its squares, over a multiple of NORM_PARTIALS values. */
ALWAYS_INLINE void gather_partials(float partials[NORM_PARTIALS], const float *in, int count, float mean,
                                   bool squares) {
    UNROLL
    for (int v = 0; v < PARTIAL_VECTORS; v++) {
        vf sum = vf_set(0);
        for (int i = v * LANES; i < count; i += NORM_PARTIALS) {
            vf x = vf_sub(vf_load(in + i), vf_set(mean));
            sum = squares ? vf_fma(x, x, sum) : vf_add(sum, x);
        }
        vf_store(partials + v * LANES, sum);
    }
}

static void normalize(const float *in, float *out, int count, const norm *how) {
    int whole = count - count % NORM_PARTIALS;
    float partials[NORM_PARTIALS], mean = 0;
    if (how->centered) {
        gather_partials(partials, in, whole, 0, false);
        mean = norm_mean(partials, in, whole, count);
    }
    gather_partials(partials, in, whole, mean, true);
    float scale = norm_scale(partials, in, whole, count, mean, how->epsilon);
    const float *weight = how->weight, *bias = how->bias;
    for (int i = 0; i < whole; i += LANES) {
        vf x = vf_mul(vf_mul(vf_sub(vf_load(in + i), vf_set(mean)), vf_set(scale)), vf_load(weight + i));
        vf_store(out + i, bias ? vf_add(x, vf_load(bias + i)) : x);
    }
    norm_apply(in, out, whole, count, mean, scale, how);
}

ALWAYS_INLINE vf exponential(vf x) {
    vf clamped = vf_min(vf_max(x, vf_set(EXP_LOWEST)), vf_set(EXP_HIGHEST));
    vf rounded = vf_fma(clamped, vf_set(EXP_LOG2_E), vf_set(EXP_ROUNDER));
    vf n = vf_sub(rounded, vf_set(EXP_ROUNDER));
    vf r = vf_fma(n, vf_set(-EXP_LN2_LOW), vf_fma(n, vf_set(-EXP_LN2_HIGH), clamped));
    vf sum = vf_set(exp_terms[0]);
    UNROLL
    for (size_t i = 1; i < COUNT_OF(exp_terms); i++)
        sum = vf_fma(sum, r, vf_set(exp_terms[i]));
    vf result = vf_from_bits(vi_add(vi_bits(sum), vi_left(vi_bits(rounded), 23)));
    return vf_if_at_least(x, vf_set(EXP_LOWEST), result, vf_set(0));
}

ALWAYS_INLINE vf gelu_erf_slope(vf x) {
    vf square = vf_min(vf_mul(x, x), vf_set(GELU_ERF_LIMIT)), sum = vf_set(gelu_erf_terms[0]);
    UNROLL
    for (size_t i = 1; i < COUNT_OF(gelu_erf_terms); i++)
        sum = vf_fma(sum, square, vf_set(gelu_erf_terms[i]));
    return sum;
}

static void activate(float *values, const float *gates, int count, activation function) {
    for (int i = 0; i < count; i += LANES) {
        vf x = vf_load(values + i), t = x;
        if (function == ACTIVATION_GELU_TANH)
            t = vf_mul(x, vf_fma(vf_mul(x, x), vf_set(GELU_CUBIC), vf_set(GELU_LINEAR)));
        else if (function == ACTIVATION_GELU_ERF)
            t = vf_mul(x, gelu_erf_slope(x));
        vf y = vf_div(x, vf_add(vf_set(1), exponential(vf_mul(t, vf_set(-1)))));
        vf_store(values + i, gates ? vf_mul(y, vf_load(gates + i)) : y);
    }
}

static void logistic(float *values, int count, const logistic_activation *function) {
    vf slope = vf_set(-function->slope), height = vf_set(function->height), base = vf_set(function->base);
    for (int i = 0; i < count; i += LANES) {
        vf x = vf_load(values + i), y = vf_div(height, vf_add(vf_set(1), exponential(vf_mul(x, slope))));
        vf_store(values + i, vf_add(y, vf_fma(x, vf_set(0), base)));
    }
}
