/* Kernels that treat each row by itself. */
#include "backend/cuda/kernels/norm.cuh"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(NORM_THREADS)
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
    launch<norm_rows>(on, rows, NORM_THREADS, 0, how, in, width, operand, unrounded);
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
