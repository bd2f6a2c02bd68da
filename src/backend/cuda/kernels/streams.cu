/* Hyper-connections. Each of their steps is so small that only its launch counts, so neighbours share a
 * kernel. */
#include "backend/cuda/kernels/each_value.cuh"
#include "backend/cuda/kernels/norm.cuh"
#include "backend/cuda/kernels/streams.h"

namespace {

DEVICE float4 add_scaled(float4 to, float4 x, float scale) {
    return {fmaf(x.x, scale, to.x), fmaf(x.y, scale, to.y), fmaf(x.z, scale, to.z), fmaf(x.w, scale, to.w)};
}

/* Stores value_of(i) as a row's vector i. A thread writes the vectors that it reads in row_norm, so that
 * needs no barrier after this. */
template <class Value> DEVICE void fill_row(float *row, int size, Value value_of) {
    for (int first = threadIdx.x; first < size / 4; first += NORM_BATCH * NORM_THREADS) {
        float4 values[NORM_BATCH];
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++)
            values[n] = value_of(min(first + n * NORM_THREADS, size / 4 - 1));
        UNROLL
        for (int n = 0; n < NORM_BATCH; n++)
            if (first + n * NORM_THREADS < size / 4)
                ((float4 *)row)[first + n * NORM_THREADS] = values[n];
    }
}

/* A block takes one stream of one row. */
__global__ void __launch_bounds__(NORM_THREADS)
    write_streams(stream_rows at, stream_write write, norm_job job) {
    size_t row = blockIdx.y, stream = blockIdx.x, index = row * at.streams + stream;
    job.how.weight += stream * at.size;
    row_norm norming = {job};
    if (job.in)
        norming.preload();
    await_earlier_kernels();
    if (write.branch) {
        float *own = at.residual + index * at.size,
              gate = 2 * sigmoid(write.gates[row * write.gate_stride + stream]);
        fill_row(own, at.size, [&](int i) {
            return add_scaled(((const float4 *)own)[i], ((const float4 *)(write.branch + row * at.size))[i],
                              gate);
        });
    }
    if (job.in)
        norming.apply(index, job.operand ? job.operand + index * at.size : nullptr);
}

constexpr int N = MOST_MIXED_STREAMS, MIX_THREADS = 64;
static_assert(MIX_SLICE == WARP && MIX_SUMS == WARP && MIX_GATES < MIX_SUMS);

/* Lane l gets the warp's total of sums[l]. In each round a lane hands over half of the sums that it has. */
template <int Count = WARP> DEVICE float transpose_sums(const float (&sums)[Count]) {
    if constexpr (Count == 1) {
        return sums[0];
    } else {
        float kept[Count / 2];
        bool upper = threadIdx.x & Count / 2;
        UNROLL
        for (int i = 0; i < Count / 2; i++)
            kept[i] = (upper ? sums[i + Count / 2] : sums[i]) +
                      __shfl_xor_sync(ALL_LANES, upper ? sums[i] : sums[i + Count / 2], Count / 2);
        return transpose_sums(kept);
    }
}

/* One column of every stream of a row, and what is written to it. */
struct mixed_column {
    float x[N], branch;
    float gate; /* lane l has post[l], or from N on comb[l / N - 1][l % N] */

    DEVICE mixed_column(const stream_rows &at, const stream_write &write, size_t row, int column) {
        int lane = threadIdx.x % WARP, n = at.streams;
        UNROLL
        for (int s = 0; s < N; s++)
            x[s] = s < n && column < at.size ? at.residual[(row * n + s) * at.size + column] : 0;
        branch = write.branch && column < at.size ? write.branch[row * at.size + column] : 0;
        gate = write.branch && lane / N <= n && lane % N < n
                   ? write.gates[row * write.gate_stride + (1 + lane / N) * n + lane % N]
                   : 0;
    }

    DEVICE void write(const stream_rows &at, size_t row, int column) {
        float mixed[N];
        UNROLL
        for (int t = 0; t < N; t++) {
            mixed[t] = __shfl_sync(ALL_LANES, gate, t) * branch;
            UNROLL
            for (int s = 0; s < N; s++)
                mixed[t] = fmaf(__shfl_sync(ALL_LANES, gate, (1 + s) * N + t), x[s], mixed[t]);
        }
        UNROLL
        for (int t = 0; t < N; t++) {
            x[t] = mixed[t];
            if (t < at.streams && column < at.size)
                at.residual[(row * at.streams + t) * at.size + column] = x[t];
        }
    }

    DEVICE float score(const float (&weights)[MIX_GATES][N]) const {
        float sums[MIX_SUMS] = {};
        UNROLL
        for (int s = 0; s < N; s++) {
            UNROLL
            for (int i = 0; i < MIX_GATES; i++)
                sums[i] = fmaf(weights[i][s], x[s], sums[i]);
            sums[MIX_GATES] = fmaf(x[s], x[s], sums[MIX_GATES]);
        }
        return transpose_sums(sums);
    }
};

/* A thread keeps one column's weights, and takes it through every gridDim.y-th row. */
__global__ void __launch_bounds__(MIX_THREADS, 6)
    write_mixed(stream_rows at, stream_write write, mix_scoring next) {
    int column = blockIdx.x * MIX_THREADS + threadIdx.x, slices = CEIL_DIV(at.size, MIX_SLICE);
    float weights[MIX_GATES][N];
    UNROLL
    for (int i = 0; i < MIX_GATES * N; i++)
        weights[i / N][i % N] = next.weights && column < at.size ? next.weights[i * at.size + column] : 0;
    await_earlier_kernels();
    if (column / MIX_SLICE >= slices)
        return;
    /* Three rows' loads are in flight while one is worked on. */
    auto load = [&](int row) { return mixed_column(at, write, min(row, at.rows - 1), column); };
    int step = gridDim.y;
    mixed_column now = load(blockIdx.y), second = load(blockIdx.y + step),
                 third = load(blockIdx.y + 2 * step);
#pragma unroll 4
    for (int row = blockIdx.y; row < at.rows; row += step) {
        mixed_column fourth = load(row + 3 * step);
        if (write.branch)
            now.write(at, row, column);
        if (next.weights)
            next.partials[((size_t)row * slices + column / MIX_SLICE) * MIX_SUMS + threadIdx.x % WARP] =
                now.score(weights);
        now = second, second = third, third = fourth;
    }
}

/* Lane l of every warp gets gate l of the row, after its scale and bias. */
DEVICE float gate_of_lane(const stream_rows &at, const mix_reading &work, size_t row) {
    constexpr int WARPS = NORM_THREADS / WARP;
    __shared__ float of_warp[WARPS][MIX_SUMS];
    int lane = threadIdx.x % WARP, gate = min(lane, work.gate_count - 1),
        slices = CEIL_DIV(at.size, MIX_SLICE);
    float scale = work.scales[min(gate / at.streams, 2)], bias = work.bias[gate], sum = 0;
    await_earlier_kernels();
#pragma unroll 16
    for (int slice = threadIdx.x / WARP; slice < slices; slice += WARPS)
        sum += work.scored.partials[(row * slices + slice) * MIX_SUMS + lane];
    of_warp[threadIdx.x / WARP][lane] = sum;
    __syncthreads();
    sum = 0;
    UNROLL
    for (int warp = 0; warp < WARPS; warp++)
        sum += of_warp[warp][lane];
    float squares = __shfl_sync(ALL_LANES, sum, MIX_GATES) / (float)(at.streams * at.size);
    return fmaf(sum * rsqrtf(squares + work.scored.epsilon), scale, bias);
}

/* A warp finishes post and comb. Lane N * s + t has comb[s][t]. */
DEVICE void balance_gates(const mix_reading &work, int n, float gate, float *out) {
    int lane = threadIdx.x, s = lane / N, t = lane % N;
    bool exists = s < n && t < n;
    float x = __shfl_sync(ALL_LANES, gate, (2 + s) * n + t);
    x = exists ? x : -INFINITY;
    float top = warp_reduce<N>(x, max_of());
    x = exists ? __expf(x - top) : 0;
    float total = warp_reduce<N>(x, sum_of());
    x = exists ? x / total + work.epsilon : 0;
    auto divide = [&](int distance) {
        float sum = x + __shfl_xor_sync(ALL_LANES, x, distance);
        sum += __shfl_xor_sync(ALL_LANES, sum, 2 * distance);
        x = exists ? __fdividef(x, sum + work.epsilon) : 0;
    };
    divide(N);
    for (int i = 1; i < work.iterations; i++)
        divide(1), divide(N);
    if (exists)
        out[(2 + s) * n + t] = x;
    if (lane / n == 1)
        out[lane] = 2 * sigmoid(gate);
}

/* One block sums a row's streams. Meanwhile another finishes the gates that only the write needs. */
__global__ void __launch_bounds__(NORM_THREADS)
    read_mixed(stream_rows at, const __grid_constant__ mix_reading work,
               const __grid_constant__ norm_job job) {
    size_t row = blockIdx.y;
    row_norm norming = {job};
    if (job.in && blockIdx.x == 0)
        norming.preload();
    float gate = gate_of_lane(at, work, row), pre[N];
    if (blockIdx.x) {
        if (threadIdx.x < WARP)
            balance_gates(work, at.streams, gate, work.gates + row * work.gate_count);
        return;
    }
    UNROLL
    for (int s = 0; s < N; s++)
        pre[s] = s < at.streams ? sigmoid(__shfl_sync(ALL_LANES, gate, s)) + work.epsilon : 0;
    fill_row(work.out + row * at.size, at.size, [&](int i) {
        float4 sum = {};
        UNROLL
        for (int s = 0; s < N; s++) {
            const float *stream = at.residual + (row * at.streams + min(s, at.streams - 1)) * at.size;
            sum = add_scaled(sum, ((const float4 *)stream)[i], pre[s]);
        }
        return sum;
    });
    if (job.in)
        norming.apply(row, job.operand ? job.operand + row * operand_stride(at.size) : nullptr);
}

} // namespace

void launch_write_streams(const gpu *on, const stream_rows *at, const stream_write *write,
                          const norm_job *norm) {
    launch<write_streams>(on, dim3(at->streams, at->rows), NORM_THREADS, 0, *at, *write, *norm);
}

void launch_low_rank(const gpu *on, const float *in, int stride, int rows, int width, float *out,
                     half_bits *operand) {
    int padded = operand_stride(width);
    each_value(on, rows, padded, [=] __device__(size_t row, int k) {
        float value = k < width ? activate(in[row * stride + k], ACTIVATION_SILU) : 0;
        if (operand)
            operand[row * padded + operand_place(k)] = to_half(value);
        if (k < width)
            out[row * width + k] = value;
    });
}

void launch_read_streams(const gpu *on, const stream_rows *at, const float *gates, float *out,
                         half_bits *operand) {
    const float4 *in = (const float4 *)at->residual;
    int streams = at->streams, vectors = at->size / 4, padded = operand_stride(at->size);
    each_value(on, at->rows, padded / 4, [=] __device__(size_t row, int i) {
        float4 sum = {};
        _Pragma("unroll 4") for (int s = 0; s < (i < vectors ? streams : 0); s++) {
            size_t index = (row * streams + s) * vectors + i;
            float4 x = in[index], gate = ((const float4 *)gates)[index];
            sum = {fmaf(x.x, sigmoid(gate.x), sum.x), fmaf(x.y, sigmoid(gate.y), sum.y),
                   fmaf(x.z, sigmoid(gate.z), sum.z), fmaf(x.w, sigmoid(gate.w), sum.w)};
        }
        if (operand)
            *(uint2 *)(operand + row * padded + operand_place(4 * i)) = {to_pair(sum.x, sum.y),
                                                                         to_pair(sum.z, sum.w)};
        if (i < vectors)
            ((float4 *)out)[row * vectors + i] = sum;
    });
}

void launch_mix_write(const gpu *on, const stream_rows *at, const stream_write *write,
                      const mix_scoring *next) {
    int across = CEIL_DIV(at->size, MIX_THREADS), down = MAX(6 * on->processors / across, 1);
    launch<write_mixed>(on, dim3(across, MIN(down, at->rows)), MIX_THREADS, 0, *at, *write, *next);
}

void launch_mix_read(const gpu *on, const stream_rows *at, const mix_reading *work, const norm_job *norm) {
    dim3 grid(work->gate_count > at->streams ? 2 : 1, at->rows);
    launch<read_mixed>(on, grid, NORM_THREADS, 0, *at, *work, *norm);
}
