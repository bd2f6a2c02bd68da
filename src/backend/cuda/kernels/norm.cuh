/* The norm of one row, by one block. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

constexpr int NORM_THREADS = 256;
constexpr int NORM_BATCH = 4; /* vectors that a thread loads before it uses the first */

/* Each batch reads these weights just once, so they would come from device memory. */
DEVICE void prefetch_norm(const norm_job &job) {
    for (int k = threadIdx.x * 32; k < job.width; k += NORM_THREADS * 32)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(job.how.weight + k));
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

/* `operand` is NULL, or where this row of it goes. */
DEVICE void norm_row(const norm_job &job, size_t row, half_bits *operand) {
    const norm_weights &how = job.how;
    int width = job.width;
    const float *in = job.in + row * width;
    float4 *out = job.out ? (float4 *)(job.out + row * width) : nullptr;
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
        if (job.adds)
            x = {x.x + out[i].x, x.y + out[i].y, x.z + out[i].z, x.w + out[i].w};
        if (operand)
            *(uint2 *)(operand + operand_place(4 * i)) = {saturated_pair(x.x, x.y), saturated_pair(x.z, x.w)};
        if (out)
            out[i] = x;
    });
    for (int k = width + threadIdx.x; operand && k < operand_stride(width); k += NORM_THREADS)
        operand[operand_place(k)] = 0;
}
