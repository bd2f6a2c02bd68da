/* The norm of one row, which both its own kernel and the matmul kernel compute. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

constexpr int NORM_THREADS = 256;
constexpr int NORM_BATCH = 4; /* vectors that a thread loads before it uses the first */

/* Each batch reads these weights just once, so they would come from device memory. */
DEVICE void prefetch_norm(const norm_weights &how, int width) {
    for (int k = threadIdx.x * 32; k < width; k += NORM_THREADS * 32)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(how.weight + k));
}

/* Calls use(i, a[i], b[i]) for this thread's share of the vectors. */
template <class Use> DEVICE void each_vector(const float *a, const float *b, int width, Use use) {
    for (int first = threadIdx.x; first < width / 4; first += NORM_BATCH * NORM_THREADS) {
        float4 of_a[NORM_BATCH], of_b[NORM_BATCH];
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++) {
            int i = min(first + n * NORM_THREADS, width / 4 - 1);
            of_a[n] = ((const float4 *)a)[i], of_b[n] = ((const float4 *)b)[i];
        }
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++)
            if (first + n * NORM_THREADS < width / 4)
                use(first + n * NORM_THREADS, of_a[n], of_b[n]);
    }
}

/* The whole block calls this. `unrounded` may be NULL. */
DEVICE void norm_row(const norm_weights &how, const float *in, int width, half_bits *operand,
                     float *unrounded) {
    float mean = 0, squares = 0;
    if (how.centered) {
        each_vector(in, in, width, [&](int, float4 x, float4) { mean += (x.x + x.y) + (x.z + x.w); });
        mean = block_reduce<NORM_THREADS>(mean, sum_of()) / (float)width;
    }
    auto centered = [&](float4 x) { return float4{x.x - mean, x.y - mean, x.z - mean, x.w - mean}; };
    each_vector(in, in, width, [&](int, float4 x, float4) {
        x = centered(x);
        squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
    });
    float scale = rsqrtf(block_reduce<NORM_THREADS>(squares, sum_of()) / (float)width + how.epsilon);
    each_vector(in, how.weight, width, [&](int i, float4 x, float4 weight) {
        float4 bias = how.bias ? ((const float4 *)how.bias)[i] : float4{};
        x = centered(x);
        x = {fmaf(x.x * scale, weight.x, bias.x), fmaf(x.y * scale, weight.y, bias.y),
             fmaf(x.z * scale, weight.z, bias.z), fmaf(x.w * scale, weight.w, bias.w)};
        *(uint2 *)(operand + operand_place(4 * i)) = {finite_pair(x.x, x.y), finite_pair(x.z, x.w)};
        if (unrounded)
            ((float4 *)unrounded)[i] = x;
    });
    for (int k = width + threadIdx.x; k < operand_stride(width); k += NORM_THREADS)
        operand[operand_place(k)] = 0;
}
