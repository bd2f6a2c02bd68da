/* RMSNorm or LayerNorm of one row, by one block. */
#pragma once

#include "backend/cuda/kernels/common.cuh"

constexpr int NORM_THREADS = 256;
constexpr int NORM_BATCH = 4; /* vectors that a thread loads before it uses the first */

/* A thread takes every NORM_THREADS-th vector of a row, and keeps the first NORM_BATCH in registers. A block
 * may have further threads, which take none. */
struct row_norm {
    const norm_job &job;
    int vectors = threadIdx.x < NORM_THREADS ? job.width / 4 : 0;
    float4 weights[NORM_BATCH], kept[NORM_BATCH];

    DEVICE void load(float4 (&to)[NORM_BATCH], const float *from, int first) const {
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++)
            to[n] = first + n * NORM_THREADS < vectors ? ((const float4 *)from)[first + n * NORM_THREADS]
                                                       : float4{};
    }

    /* The weights are read once a step, so no cache has them. Call this before waiting for earlier kernels.
     */
    DEVICE void preload() {
        load(weights, job.how.weight, threadIdx.x);
        for (int k = 4 * NORM_BATCH * NORM_THREADS + threadIdx.x * 32; k < job.width; k += NORM_THREADS * 32)
            prefetch(job.how.weight + k);
    }

    /* Calls use(i, in[i], its weight if wanted). */
    template <bool Weighs, class Use> DEVICE void each(const float *in, Use use) {
#pragma unroll 1
        for (int first = threadIdx.x; first < vectors; first += NORM_BATCH * NORM_THREADS) {
            if (vectors > NORM_BATCH * NORM_THREADS)
                load(kept, in, first);
            if (Weighs && vectors > NORM_BATCH * NORM_THREADS)
                load(weights, job.how.weight, first);
            UNROLL
            for (int n = 0; n < NORM_BATCH; n++)
                if (first + n * NORM_THREADS < vectors)
                    use(first + n * NORM_THREADS, kept[n], weights[n]);
        }
    }

    /* `operand` is NULL, or where this row of it goes. */
    DEVICE void apply(size_t row, half_bits *operand) {
        const norm_weights &how = job.how;
        int width = job.width;
        const float *in = job.in + row * width;
        float4 *out = job.out ? (float4 *)(job.out + row * width) : nullptr;
        float mean = 0, squares = 0;
        load(kept, in, threadIdx.x);
        if (how.centered) {
            each<false>(in, [&](int, float4 x, float4) { mean += (x.x + x.y) + (x.z + x.w); });
            mean = block_reduce<NORM_THREADS>(mean, sum_of()) / (float)width;
        }
        auto centered = [&](float4 x) { return float4{x.x - mean, x.y - mean, x.z - mean, x.w - mean}; };
        each<false>(in, [&](int, float4 x, float4) {
            x = centered(x);
            squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
        });
        float scale =
            rsqrtf(__fdividef(block_reduce<NORM_THREADS>(squares, sum_of()), (float)width) + how.epsilon);
        each<true>(in, [&](int i, float4 x, float4 weight) {
            float4 bias = how.bias ? ((const float4 *)how.bias)[i] : float4{};
            x = centered(x);
            x = {fmaf(x.x * scale, weight.x, bias.x), fmaf(x.y * scale, weight.y, bias.y),
                 fmaf(x.z * scale, weight.z, bias.z), fmaf(x.w * scale, weight.w, bias.w)};
            if (job.adds)
                x = {x.x + out[i].x, x.y + out[i].y, x.z + out[i].z, x.w + out[i].w};
            if (operand)
                *(uint2 *)(operand + operand_place(4 * i)) = {to_pair(x.x, x.y), to_pair(x.z, x.w)};
            if (out)
                out[i] = x;
        });
        if (operand)
            clear_padding(operand, width, threadIdx.x, NORM_THREADS);
    }
};
