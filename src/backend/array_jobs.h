/* The work along rows that an array_device maps over a matrix. arrays/spans.h has the one implementation. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Row-major. With a stride of 0, one row stands for all. */
typedef struct matrix_view {
    float *values;
    size_t rows, columns, stride;
} matrix_view;

/* out = factor * a * b, where one without values counts as 1. */
typedef struct combine_job {
    matrix_view out, a, b;
    float factor;
    bool adds;      /* out += instead */
    bool b_by_span; /* b has one value for each span */
} combine_job;

/* Each span gives one value of `out`: factor times the sum of a * b, and of c unless that has no values. */
typedef struct dot_job {
    matrix_view out, a, b, c;
    float factor;
    bool adds;
} dot_job;

/* out[i][j] = in[rows[i]][columns[j]]. NULL keeps the order, and a negative row gives zeros. */
typedef struct gather_job {
    matrix_view out, in;
    const int32_t *rows, *columns;
    bool symmetric; /* only the upper triangle of `in` is read */
} gather_job;

/* out[rows[i]] += in[i], unless that row is negative. No row may be named twice. */
typedef struct scatter_job {
    matrix_view out, in;
    const int32_t *rows;
} scatter_job;

/* The jobs from here on go backward if they have a `gradient`, which is that of their result. They then add
 * to their inputs' gradients, or where they work in place, turn the gradient into their input's. */

/* RMSNorm of each span, or LayerNorm, without weights. Going backward, `out` is the input's gradient. */
typedef struct normalize_job {
    matrix_view out, in, gradient;
    float epsilon;
    bool centered;
} normalize_job;

typedef enum pointwise {
    POINTWISE_SILU,
    POINTWISE_GELU_TANH,
    POINTWISE_GELU_ERF,
    POINTWISE_SIGMOID,
    POINTWISE_TANH,
    POINTWISE_SOFTPLUS,
    POINTWISE_CLAMPED_GATE, /* the two factors of ACTIVATION_CLAMPED_SWIGLU */
    POINTWISE_CLAMPED_UP,
    POINTWISE_LIMITED_GATE, /* and of ACTIVATION_CLAMPED_SILU */
    POINTWISE_LIMITED_UP,
    POINTWISE_RECIPROCAL,
    POINTWISE_SIGNED_ROOT, /* as in GATE_NGRAMS */
    POINTWISE_DECAY,       /* exp(min(x, 0)) */
} pointwise;

/* out = function(in) * times, which counts as 1 if it has no values. Going backward, `out` is the gradient of
 * `in`. */
typedef struct activate_job {
    matrix_view out, in, times, gradient;
    pointwise function;
} activate_job;

/* RoPE in place, on each span from `offset` on. A position's row of the table has its cosines, then its
 * sines. Going backward, `values` is the gradient. */
typedef struct rotate_job {
    matrix_view values, table;
    int offset;
    bool halves, backward;
} rotate_job;

/* In place, over whole rows. With `causal`, row i is position i % columns, and sees no later one. */
typedef struct softmax_job {
    matrix_view values, gradient;
    bool causal;
    int window; /* as in attention_op */
    float sink; /* one more score; -INFINITY for none */
} softmax_job;

/* What is left of each span after rounding it to 8 bits, as kernels for quantized weights do. */
typedef struct narrow_job {
    matrix_view out, in;
} narrow_job;

/* The KL of each row of `logits` from that of `teacher`. With a `gradient`, that is set to the KL's times
 * `factor`. */
typedef struct divergence_job {
    matrix_view out, teacher, logits, gradient;
    float factor;
} divergence_job;

/* Sets each row of `out` to a random gradient of the logits whose covariance is their Fisher information,
 * times the row's one value of `factors`. Drawing a token would do too, but its tails are heavier. */
typedef struct sketch_job {
    matrix_view out, logits, factors;
    size_t first_row; /* seeds the signs */
} sketch_job;

#define SPAN_KERNELS(X)                                                                                      \
    X(combine)                                                                                               \
    X(dot)                                                                                                   \
    X(gather) X(scatter) X(normalize) X(activate) X(rotate) X(softmax) X(narrow) X(divergence) X(sketch)

typedef enum span_kernel {
#define X(name) SPAN_##name,
    SPAN_KERNELS(X)
#undef X
} span_kernel;

/* A kernel runs once for each span of each row. The span divides the columns. */
typedef struct span_launch {
    span_kernel kernel;
    const void *job;
    size_t rows, columns, span;
} span_launch;
