/* Kernels that treat each row by itself. */
#include "backend/cuda/kernels/common.cuh"

namespace {

constexpr int THREADS = 256;
constexpr int NORM_BATCH = 4; /* vectors that a thread loads before it uses the first */

/* Each batch reads these weights just once, so they would come from device memory. */
DEVICE void prefetch_norm(const norm_weights &how, int width) {
    for (int k = threadIdx.x * 32; k < width; k += THREADS * 32)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(how.weight + k));
}

/* Calls use(i, a[i], b[i]) for this thread's share of the vectors. */
template <class Use> DEVICE void each_vector(const float *a, const float *b, int width, Use use) {
    for (int first = threadIdx.x; first < width / 4; first += NORM_BATCH * THREADS) {
        float4 of_a[NORM_BATCH], of_b[NORM_BATCH];
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++) {
            int i = min(first + n * THREADS, width / 4 - 1);
            of_a[n] = ((const float4 *)a)[i], of_b[n] = ((const float4 *)b)[i];
        }
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++)
            if (first + n * THREADS < width / 4)
                use(first + n * THREADS, of_a[n], of_b[n]);
    }
}

/* The whole block calls this. `unrounded` may be NULL. */
DEVICE void norm_row(const norm_weights &how, const float *in, int width, half_bits *operand,
                     float *unrounded) {
    float mean = 0, squares = 0;
    if (how.centered) {
        each_vector(in, in, width, [&](int, float4 x, float4) { mean += (x.x + x.y) + (x.z + x.w); });
        mean = block_reduce<THREADS>(mean, sum_of()) / (float)width;
    }
    auto centered = [&](float4 x) { return float4{x.x - mean, x.y - mean, x.z - mean, x.w - mean}; };
    each_vector(in, in, width, [&](int, float4 x, float4) {
        x = centered(x);
        squares = fmaf(x.x, x.x, fmaf(x.y, x.y, fmaf(x.z, x.z, fmaf(x.w, x.w, squares))));
    });
    float scale = rsqrtf(block_reduce<THREADS>(squares, sum_of()) / (float)width + how.epsilon);
    each_vector(in, how.weight, width, [&](int i, float4 x, float4 weight) {
        float4 bias = how.bias ? ((const float4 *)how.bias)[i] : float4{};
        x = centered(x);
        x = {fmaf(x.x * scale, weight.x, bias.x), fmaf(x.y * scale, weight.y, bias.y),
             fmaf(x.z * scale, weight.z, bias.z), fmaf(x.w * scale, weight.w, bias.w)};
        *(uint2 *)(operand + operand_place(4 * i)) = {finite_pair(x.x, x.y), finite_pair(x.z, x.w)};
        if (unrounded)
            ((float4 *)unrounded)[i] = x;
    });
    for (int k = width + threadIdx.x; k < operand_stride(width); k += THREADS)
        operand[operand_place(k)] = 0;
}

__global__ void __launch_bounds__(THREADS)
    norm_rows(norm_weights how, const float *in, int width, half_bits *operand, float *unrounded) {
    prefetch_norm(how, width);
    await_earlier_kernels();
    size_t row = blockIdx.x;
    norm_row(how, in + row * width, width, operand + row * operand_stride(width),
             unrounded ? unrounded + row * width : nullptr);
}

__global__ void pick_rows(const float *in, const int32_t *picks, int width, float *out) {
    await_earlier_kernels();
    int k = blockIdx.y * THREADS + threadIdx.x;
    if (k < width)
        out[(size_t)blockIdx.x * width + k] = in[(size_t)picks[blockIdx.x] * width + k];
}

__global__ void add_bias(const float *bias, int count, float *out, int stride) {
    await_earlier_kernels();
    int k = blockIdx.y * THREADS + threadIdx.x;
    if (k < count)
        out[(size_t)blockIdx.x * stride + k] += bias[k];
}

DEVICE void load_eight(float (&values)[8], const half_bits *row, const float *bias, int k) {
    uint4 vector = *(const uint4 *)(row + k);
    uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL
    for (int i = 0; i < 8; i++)
        values[i] = half_value(words[i / 2] >> i % 2 * 16);
    if (bias) {
        UNROLL
        for (int i = 0; i < 8; i++)
            values[i] += bias[k + i];
    }
}

__global__ void activate_rows(const __grid_constant__ product work, const half_bits *parts) {
    await_earlier_kernels();
    int width = work.parts[0].outputs, k = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (k >= width)
        return;
    const half_bits *row = parts + (size_t)blockIdx.x * width * work.part_count;
    float x[8], up[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    load_eight(x, row, work.parts[0].bias, k);
    if (work.part_count == 2)
        load_eight(up, row + width, work.parts[1].bias, k);
    UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = activate(x[i], work.gelu) * up[i] * (1 / HIDDEN_SCALE);
    *(uint4 *)((half_bits *)work.out + (size_t)blockIdx.x * work.out_stride + operand_place(k)) = {
        finite_pair(x[0], x[1]), finite_pair(x[2], x[3]), finite_pair(x[4], x[5]), finite_pair(x[6], x[7])};
}

} // namespace

void launch_norm(const gpu *on, norm_weights how, const float *in, int rows, int width, half_bits *operand,
                 float *unrounded) {
    launch<norm_rows>(on, rows, THREADS, 0, how, in, width, operand, unrounded);
}

void launch_pick(const gpu *on, const float *in, const int32_t *picks, int count, int width, float *out) {
    launch<pick_rows>(on, dim3(count, CEIL_DIV(width, THREADS)), THREADS, 0, in, picks, width, out);
}

void launch_add_bias(const gpu *on, const float *bias, int count, float *out, int rows, int stride) {
    launch<add_bias>(on, dim3(rows, CEIL_DIV(count, THREADS)), THREADS, 0, bias, count, out, stride);
}

void launch_activate(const gpu *on, const product *work, const half_bits *parts) {
    dim3 grid(work->rows, CEIL_DIV(work->parts[0].outputs, THREADS * 8));
    launch<activate_rows>(on, grid, THREADS, 0, *work, parts);
}
