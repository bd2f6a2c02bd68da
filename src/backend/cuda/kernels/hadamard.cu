/* Walsh-Hadamard transforms of a row's runs, in shared memory. */
#include "backend/cuda/kernels/hadamard.h"

#include "backend/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int LEAST_SPAN = 4 * THREADS; /* of a block, which takes one run or several short ones */

extern __shared__ float values[];

HOST_AND_DEVICE int span_of(const rotation &how) {
    return MAX(how.block, LEAST_SPAN);
}

/* Calls write(k, value) with the transform of read(k), for this block's columns. A run has at least a warp's
 * values, so the first five rounds are shuffles. */
template <class Read, class Write> DEVICE void transform(const rotation &how, Read read, Write write) {
    int first = blockIdx.y * span_of(how), count = min(span_of(how), how.width - first);
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += THREADS)
        values[i] = read(first + i);
    for (int i = threadIdx.x; i < count; i += THREADS) {
        float value = values[i];
        UNROLL
        for (int distance = 1; distance < WARP; distance *= 2) {
            float other = __shfl_xor_sync(ALL_LANES, value, distance);
            value = i & distance ? other - value : value + other;
        }
        values[i] = value;
    }
    for (int distance = WARP; distance < how.block; distance *= 2) {
        __syncthreads();
        for (int pair = threadIdx.x; pair < count / 2; pair += THREADS) {
            int low = 2 * pair - (pair & (distance - 1));
            float a = values[low], b = values[low + distance];
            values[low] = a + b, values[low + distance] = a - b;
        }
    }
    __syncthreads();
    float scale = 1 / sqrtf((float)how.block);
    for (int i = threadIdx.x; i < count; i += THREADS)
        write(first + i, values[i] * scale);
}

DEVICE float sign_at(const rotation &how, int k) {
    return how.signs ? how.signs[k] : 1;
}

__global__ void __launch_bounds__(THREADS) rotate_rows(rotation how, const half_bits *in, half_bits *out) {
    await_earlier_kernels();
    size_t start = (size_t)blockIdx.x * operand_stride(how.width);
    transform(
        how,
        [&](int k) {
            return half_value(in[start + operand_place(how.order ? how.order[k] : k)]) * sign_at(how, k);
        },
        [&](int k, float value) { out[start + operand_place(k)] = to_half(value); });
    if (blockIdx.y == 0)
        clear_padding(out + start, how.width, threadIdx.x, THREADS);
}

__global__ void __launch_bounds__(THREADS) add_restored(rotation how, const float *in, const batch_row *rows,
                                                        bool skips_embeds, int out_width, float *out) {
    await_earlier_kernels();
    size_t row = blockIdx.x;
    if (skips_embeds && rows[row].input_embeds >= 0)
        return;
    transform(
        how, [&](int k) { return in[row * how.width + k]; },
        [&](int k, float value) {
            for (int at = k; at < out_width; at += how.width)
                out[row * out_width + at] += value * sign_at(how, k);
        });
}

template <auto Kernel, class... Arguments>
void launch_transform(const gpu *on, const rotation &how, int rows, Arguments... arguments) {
    launch<Kernel>(on, dim3(rows, CEIL_DIV(how.width, span_of(how))), THREADS, span_of(how) * sizeof(float),
                   how, arguments...);
}

} // namespace

void launch_rotate(const gpu *on, const rotation *how, const half_bits *in, int rows, half_bits *out) {
    launch_transform<rotate_rows>(on, *how, rows, in, out);
}

void launch_add_restored(const gpu *on, const rotation *how, const float *in, const batch_row *rows,
                         int count, bool skips_embeds, int out_width, float *out) {
    launch_transform<add_restored>(on, *how, count, in, rows, skips_embeds, out_width, out);
}
