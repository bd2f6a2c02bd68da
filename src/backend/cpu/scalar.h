/* Arithmetic that the plain C kernels and the vector ones must do alike. */
#pragma once

#include <math.h>

#include "backend/cpu/kernels.h"
#include "base/half.h"
#include "base/util.h"

/* exp(x) = 2^n * exp(r), with n = round(x / ln 2) and a Taylor polynomial in what is left. Below EXP_LOWEST
 * the result is exactly 0, so that nothing is ever subnormal. */
#define EXP_LOWEST (-80.0f)
#define EXP_HIGHEST 80.0f
#define EXP_LOG2_E 0x1.715476p+0f
#define EXP_LN2_HIGH 0x1.62e4p-1f
#define EXP_LN2_LOW 0x1.7f7d1cp-20f
#define EXP_ROUNDER 0x1.8p23f /* adding it leaves round(x) in the low bits */
static const float exp_terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};

/* Attention's softmax has a cheaper one: 2^x = 2^n * p(x - n) for x <= 0, fitted to within 1e-7. At
 * EXP2_LOWEST the exponent's bits run out, which leaves exactly 0. */
#define EXP2_LOWEST (-127.0f)
static const float exp2_terms[] = {0.00132647273f, 0.00967151299f, 0.0555073358f,
                                   0.240222424f,   0.693147004f,   1};

/* GELU's tanh form is x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x^2)). */
#define GELU_LINEAR 1.5957691216f
#define GELU_CUBIC (1.5957691216f * 0.044715f)

/* GELU's erf form has the same shape, with a longer polynomial in min(x^2, GELU_ERF_LIMIT), fitted to within
 * 1e-6. */
#define GELU_ERF_LIMIT 30.25f
static const float gelu_erf_terms[] = {3.4681753e-09f,   -2.61222596e-07f, 7.85793054e-06f, -0.000109978959f,
                                       -6.76232012e-05f, 0.0726698637f,    1.59576833f};

/* A block whose values are all below this counts as zero: 127 / largest must stay finite. */
#define QUANTIZE_SMALLEST 1e-30f

#define F16_LARGEST 65504.0f

/* Rounds to f16, saturating: a masked position is multiplied by zero, and infinity would give NaN. */
static inline uint16_t finite_half(float value) {
    return f32_to_f16(MAX(MIN(value, F16_LARGEST), -F16_LARGEST));
}

/* NaN if any value is: as integers, the bits of magnitudes keep their order, and NaN comes last. `count` is a
 * multiple of BLOCK. */
static inline float largest_magnitude(const float *values, int count) {
    int32_t largest = 0;
    for (int at = 0; at < count; at += BLOCK)
        for (int i = 0; i < BLOCK; i++)
            largest = MAX(largest, (int32_t)(float_bits(values[at + i]) & INT32_MAX));
    return float_from_bits((uint32_t)largest);
}

static inline float add_partials(const float partials[NORM_PARTIALS]) {
    float sums[NORM_PARTIALS / 2];
    for (int i = 0; i < NORM_PARTIALS / 2; i++)
        sums[i] = partials[i] + partials[i + NORM_PARTIALS / 2];
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

static inline float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static inline float softplus(float x) {
    return x > 20 ? x : log1pf(expf(x));
}

static inline float dot(const float *a, const float *b, int count) {
    float partials[NORM_PARTIALS] = {0};
    int at = 0;
    for (; at + NORM_PARTIALS <= count; at += NORM_PARTIALS)
        for (int i = 0; i < NORM_PARTIALS; i++)
            partials[i] += a[at + i] * b[at + i];
    for (; at < count; at++)
        partials[0] += a[at] * b[at];
    return add_partials(partials);
}

static inline void multiply_values(float *restrict out, const float *restrict in, size_t count) {
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        for (size_t i = 0; i < BLOCK; i++)
            out[at + i] *= in[at + i];
    for (; at < count; at++)
        out[at] *= in[at];
}

/* These three finish a norm from value `from` on: all of it in plain C, the ragged end after vectors. */
static inline float norm_mean(float partials[NORM_PARTIALS], const float *in, int from, int count) {
    for (int i = from; i < count; i++)
        partials[i % NORM_PARTIALS] += in[i];
    return add_partials(partials) / (float)count;
}

static inline float norm_scale(float partials[NORM_PARTIALS], const float *in, int from, int count,
                               float mean, float epsilon) {
    for (int i = from; i < count; i++)
        partials[i % NORM_PARTIALS] = fmaf(in[i] - mean, in[i] - mean, partials[i % NORM_PARTIALS]);
    return 1 / sqrtf(add_partials(partials) / (float)count + epsilon);
}

static inline void norm_apply(const float *in, float *out, int from, int count, float mean, float scale,
                              const norm *how) {
    for (int i = from; i < count; i++) {
        float value = (in[i] - mean) * scale * how->weight[i];
        out[i] = how->bias ? value + how->bias[i] : value;
    }
}

/* Loops that are the same on every tier. A fixed count lets the compiler use vectors. */
static inline void add_scaled(float *restrict out, const float *restrict in, size_t count, float factor) {
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        for (size_t i = 0; i < BLOCK; i++)
            out[at + i] += factor * in[at + i];
    for (; at < count; at++)
        out[at] += factor * in[at];
}

static inline void scale_values(float *values, size_t count, float factor) {
    size_t at = 0;
    for (; at + BLOCK <= count; at += BLOCK)
        for (size_t i = 0; i < BLOCK; i++)
            values[at + i] *= factor;
    for (; at < count; at++)
        values[at] *= factor;
}

static inline int32_t origin_of(int first, int second, int center) {
    return (int32_t)((uint16_t)(-center * first) | (uint32_t)(-center * second) << 16);
}

/* Fills all but the codes, from the sums of each half's even and odd pairs of them. */
static inline void finish_block(int8_block *out, float scale, int pair_sums[2][2], bool bounded) {
    int even = pair_sums[0][0] + pair_sums[1][0], odd = pair_sums[0][1] + pair_sums[1][1];
    out->scale = scale;
    if (bounded)
        out->bounded_origin = -BOUNDED_CENTER * (even + odd);
    else
        out->total = scale * (float)(even + odd);
    out->origin_8 = origin_of(even, odd, 8);
    out->origin_16 = origin_of(even, odd, 16);
    for (int half = 0; half < 2; half++) {
        int sum = pair_sums[half][0] + pair_sums[half][1];
        if (bounded)
            out->bounded_half_origins[half] = -BOUNDED_CENTER * sum;
        else
            out->half_totals[half] = scale * (float)sum;
        out->half_origins[half] =
            origin_of(pair_sums[half][0], pair_sums[half][1], bounded ? BOUNDED_CENTER : 32);
    }
}

/* Whether the same sums of the codes' magnitudes are too large for a bounded block. */
static inline bool breaks_bound(int magnitudes[2][2]) {
    return MAX(MAX(magnitudes[0][0], magnitudes[0][1]), MAX(magnitudes[1][0], magnitudes[1][1])) >
           BOUNDED_SUM;
}
