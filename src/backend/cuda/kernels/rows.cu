/* Kernels that treat each row by itself. */
#include "backend/cuda/kernels/each_value.cuh"
#include "backend/cuda/kernels/norm.cuh"
#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/rows.h"

namespace {

constexpr int THREADS = 256;

__global__ void __launch_bounds__(NORM_THREADS) norm_rows(const __grid_constant__ norm_job job) {
    row_norm norming = {job};
    preload_argument(job);
    norming.preload();
    await_earlier_kernels();
    size_t row = blockIdx.x;
    norming.apply(row, job.operand ? job.operand + row * operand_stride(job.width) : nullptr);
}

DEVICE void load_eight(float (&values)[8], const half_bits *row, const float *bias, int k) {
    uint4 vector = *(const uint4 *)(row + k);
    uint32_t words[4] = {vector.x, vector.y, vector.z, vector.w};
    UNROLL
    for (int i = 0; i < 8; i++)
        values[i] = half_value(words[i / 2] >> i % 2 * 16) * HIDDEN_SCALE;
    if (bias) {
        UNROLL
        for (int i = 0; i < 8; i++)
            values[i] += bias[k + i];
    }
}

__global__ void activate_rows(const __grid_constant__ product work, const half_bits *parts) {
    await_earlier_kernels();
    int width = work.parts[0].outputs, k = (blockIdx.y * THREADS + threadIdx.x) * 8;
    half_bits *out = (half_bits *)work.out + (size_t)blockIdx.x * work.out_stride;
    if (blockIdx.y == 0)
        clear_padding(out, width, threadIdx.x, THREADS);
    if (k >= width)
        return;
    const half_bits *row = parts + (size_t)blockIdx.x * width * work.part_count;
    float x[8], up[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    load_eight(x, row, work.parts[0].bias, k);
    if (work.part_count == 2)
        load_eight(up, row + width, work.parts[1].bias, k);
    UNROLL
    for (int i = 0; i < 8; i++)
        x[i] = hidden_value(work.function, x[i], up[i]);
    *(uint4 *)(out + operand_place(k)) = {to_pair(x[0], x[1]), to_pair(x[2], x[3]), to_pair(x[4], x[5]),
                                          to_pair(x[6], x[7])};
}

} // namespace

void launch_norm(const gpu *on, const norm_job *job, int rows) {
    launch<norm_rows>(on, rows, NORM_THREADS, 0, *job);
}

void launch_round(const gpu *on, const float *in, int rows, int width, half_bits *operand) {
    int stride = operand_stride(width);
    each_value(on, rows, stride, [=] __device__(size_t row, int k) {
        operand[row * stride + operand_place(k)] = k < width ? to_half(in[row * width + k]) : 0;
    });
}

void launch_pick(const gpu *on, const float *in, const int32_t *picks, int count, int width, float *out) {
    each_value(on, count, width, [=] __device__(size_t row, int k) {
        out[row * width + k] = in[(size_t)picks[row] * width + k];
    });
}

void launch_add_bias(const gpu *on, const float *bias, int count, float *out, int rows, int stride) {
    each_value(on, rows, count, [=] __device__(size_t row, int k) { out[row * stride + k] += bias[k]; });
}

void launch_scale(const gpu *on, float factor, float cap, float *values, int rows, int width) {
    each_value(on, rows, width, [=] __device__(size_t row, int k) {
        float x = values[row * width + k] * factor;
        values[row * width + k] = cap ? cap * tanhf(x / cap) : x;
    });
}

void launch_gate(const gpu *on, activation function, const float *side, int side_stride, float *values,
                 int rows, int width) {
    each_value(on, rows, width, [=] __device__(size_t row, int k) {
        values[row * width + k] = activate(values[row * width + k], function) * side[row * side_stride + k];
    });
}

void launch_inject(const gpu *on, input_embed_rows input_embeds, const batch_row *rows, int count, int width,
                   float *out) {
    each_value(on, count, width, [=] __device__(size_t row, int k) {
        if (rows[row].input_embeds >= 0)
            out[row * width + k] +=
                input_embeds.values[(size_t)rows[row].input_embeds * input_embeds.stride + k];
    });
}

void launch_activate(const gpu *on, const product *work, const half_bits *parts) {
    dim3 grid(work->rows, CEIL_DIV(work->parts[0].outputs, THREADS * 8));
    launch<activate_rows>(on, grid, THREADS, 0, *work, parts);
}

void launch_list_groups(const gpu *on, const routing *routed) {
    int rows = routed->rows, groups = routed->experts, most = routed->group_rows, each = CEIL_DIV(rows, most);
    int count = routed_groups(routed);
    int32_t *sources = routed->sources;
    row_group *list = routed->groups;
    each_value(on, 1, rows * groups, [=] __device__(size_t, int i) {
        int group = i / each, first = i % each * most;
        sources[i] = i % rows * groups + i / rows;
        if (i < count)
            list[i] = group < groups ? row_group{group, group * rows + first, min(rows - first, most), group}
                                     : row_group{};
    });
}

void launch_ungroup(const gpu *on, const routing *routed, const float *results, int width, float *out,
                    half_bits *operand) {
    int rows = routed->rows, each = width / routed->experts, stride = operand_stride(width);
    each_value(on, rows, stride, [=] __device__(size_t row, int k) {
        float value = k < width ? results[(k / each * rows + row) * each + k % each] : 0;
        if (out && k < width)
            out[row * width + k] = value;
        if (operand)
            operand[row * stride + operand_place(k)] = to_half(value);
    });
}
