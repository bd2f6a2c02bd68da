/* Calibration's work along rows, with a block for each span; decoding weights; and a small Cholesky factor.
 */
#include "backend/cuda/kernels/arrays.h"
#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/stored.cuh"

namespace {

constexpr int MOST_THREADS = 1024, DECODE_THREADS = 256, DECODED_EACH = 4;

/* As block_reduce(), for a size that is known only at the launch. */
template <class Combine> DEVICE float team_reduce(float value, float neutral, Combine combine) {
    __shared__ float of_warp[MOST_THREADS / WARP];
    value = warp_reduce(value, combine);
    if (blockDim.x == WARP)
        return value;
    __syncthreads();
    if (threadIdx.x % WARP == 0)
        of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    return warp_reduce(threadIdx.x % WARP < blockDim.x / WARP ? of_warp[threadIdx.x % WARP] : neutral,
                       combine);
}

#define SPAN_FUNCTION DEVICE
#define EACH(j, count) for (int j = threadIdx.x; j < (count); j += blockDim.x)
#define EACH_SUM(j, count, ...) EACH (j, count)
#define EACH_MAX(j, count, most) EACH (j, count)
#define team_sum(value) team_reduce(value, 0, sum_of())
#define team_max(value) team_reduce(value, -INFINITY, max_of())
#define exponential(x) expf(x)
#include "backend/arrays/spans.h"

/* A block takes a few spans, since short ones would otherwise wait for the launch of blocks. */
#define X(name)                                                                                              \
    __global__ void __launch_bounds__(MOST_THREADS)                                                          \
        name##_spans(name##_job job, size_t total, int spans, int count) {                                   \
        await_earlier_kernels();                                                                             \
        for (size_t at = blockIdx.x; at < total; at += gridDim.x)                                            \
            name##_span(&job, span{at / spans, (int)(at % spans), count});                                   \
    }
SPAN_KERNELS(X)
#undef X

template <class Form> __global__ void decode_values(const uint8_t *blocks, float *out, size_t count) {
    await_earlier_kernels();
    size_t first = ((size_t)blockIdx.x * DECODE_THREADS + threadIdx.x) * DECODED_EACH;
    const uint8_t *block = blocks + first / Form::VALUES * sizeof(typename Form::block);
    UNROLL
    for (int i = 0; i < DECODED_EACH; i++)
        if (first + i < count)
            out[first + i] = stored_value<Form>(block, (unsigned)(first % Form::VALUES) + i);
}

/* A thread owns a column, and each step finishes one row. The root of a negative pivot is NaN. */
__global__ void factor_corner(matrix_view corner) {
    __shared__ float U[ARRAY_CORNER][ARRAY_CORNER];
    __shared__ float pivot;
    const int n = (int)corner.rows, j = threadIdx.x;
    await_earlier_kernels();
    for (int k = 0; k <= j && j < n; k++)
        U[k][j] = corner.values[k * corner.stride + j];
    for (int k = 0; k < n; k++) {
        const bool is_mine = j >= k && j < n;
        float left = is_mine ? U[k][j] : 0;
        for (int i = 0; is_mine && i < k; i++)
            left = fmaf(-U[i][k], U[i][j], left);
        if (j == k)
            pivot = sqrtf(left);
        __syncthreads();
        if (is_mine)
            corner.values[k * corner.stride + j] = U[k][j] = left / pivot;
        __syncthreads();
    }
}

} // namespace

void launch_spans(const gpu *on, const span_launch *work) {
    const int spans = (int)(work->columns / work->span), count = (int)work->span;
    const int threads = MIN(ROUND_UP(CEIL_DIV(count, 4), WARP), MOST_THREADS);
    const size_t total = work->rows * spans;
    const unsigned blocks = (unsigned)MIN(total, (size_t)on->processors * 128);
    switch (work->kernel) {
#define X(name)                                                                                              \
    case SPAN_##name:                                                                                        \
        return launch<name##_spans>(on, blocks, threads, 0, *(const name##_job *)work->job, total, spans,    \
                                    count);
        SPAN_KERNELS(X)
#undef X
    }
}

void launch_decode(const gpu *on, tensor_type type, const void *blocks, float *out, size_t count) {
    const unsigned grid = (unsigned)CEIL_DIV(count, DECODE_THREADS * DECODED_EACH);
    switch (type) {
#define X(type, name, values, ...)                                                                           \
    case TYPE_##type:                                                                                        \
        return launch<decode_values<stored_form<TYPE_##type, block_##name, values>>>(                        \
            on, grid, DECODE_THREADS, 0, (const uint8_t *)blocks, out, count);
        WEIGHT_TYPES(X)
#undef X
    default:
        return;
    }
}

void launch_cholesky(const gpu *on, matrix_view corner) {
    launch<factor_corner>(on, 1, ARRAY_CORNER, 0, corner);
}
