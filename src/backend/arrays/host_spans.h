/* spans.h for the CPU. Each spans_*.c names RUN_SPANS and includes this, and the compiler makes the vectors.
 */
#pragma once

#include "backend/arrays/host.h"
#include "base/half.h"
#include "base/util.h"

#define SPAN_FUNCTION ALWAYS_INLINE
#define PRAGMA(text) _Pragma(#text)
// NOLINTBEGIN(bugprone-macro-parentheses): these declare their arguments
#define EACH(j, count) PRAGMA(omp simd) for (int j = 0; j < (count); j++)
#define EACH_SUM(j, count, ...) PRAGMA(omp simd reduction(+ : __VA_ARGS__)) for (int j = 0; j < (count); j++)
#define EACH_MAX(j, count, most) PRAGMA(omp simd reduction(max : most)) for (int j = 0; j < (count); j++)
// NOLINTEND(bugprone-macro-parentheses)
#define team_sum(value) (value)
#define team_max(value) (value)

/* For x up to 80: a power of two times a Taylor polynomial. Tiny results are 0, so that their products do not
 * become slow subnormal numbers. */
ALWAYS_INLINE float exponential(float x) {
    const float rounder = 0x1.8p23f, shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    const float r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const float tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
    const float value =
        (1 + r + r * r * (0.5f + r * tail)) * float_from_bits((float_bits(shifted) + 127) << 23);
    return x < -60 ? 0 : value;
}

#include "backend/arrays/spans.h"

void RUN_SPANS(const span_launch *launch, size_t first, size_t end) {
    const int spans = (int)(launch->columns / launch->span), count = (int)launch->span;
    switch (launch->kernel) {
#define X(name)                                                                                              \
    case SPAN_##name: {                                                                                      \
        const name##_job job = *(const name##_job *)launch->job;                                             \
        for (size_t row = first; row < end; row++)                                                           \
            for (int index = 0; index < spans; index++)                                                      \
                name##_span(&job, (span){row, index, count});                                                \
        break;                                                                                               \
    }
        SPAN_KERNELS(X)
#undef X
    }
}
