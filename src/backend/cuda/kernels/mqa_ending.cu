/* The end of sparse and of compressed attention, whose results go through no matrix for each head. */
#include "backend/cuda/kernels/mqa.cuh"

namespace {

constexpr int THREADS = 256;

/* Undoes the 4-bit cache's Hadamard rotation of a block, which lies in four lanes. */
DEVICE void rotate_back(float (&x)[8]) {
    butterflies_within(x);
    UNROLL
    for (int k = 0; k < 8; k++)
        x[k] = butterfly(butterfly(x[k], 1), 2) * ROTATION_SCALE;
}

/* `first` is the number of x's first pair, which is negative before the rotated values. */
DEVICE void undo_rope(const batch_view &batch, int row, int first, float (&x)[8]) {
    UNROLL
    for (int i = 0; i < 4; i++) {
        if (first + i < 0)
            continue;
        float2 turn = ((const float2 *)batch.rope_table)[(size_t)row * batch.rope_pairs + first + i];
        float even = x[2 * i], odd = x[2 * i + 1];
        x[2 * i] = even * turn.x + odd * turn.y;
        x[2 * i + 1] = odd * turn.x - even * turn.y;
    }
}

/* Rings take only the rows that no later one of the segment replaces. */
DEVICE void keep_row(const mqa &work, const input_ring &inputs, int row) {
    const batch_view &batch = work.batch;
    const batch_row &at = batch.rows[row];
    if (at.end - at.position <= work.window.ring_pages * PAGE_TOKENS) {
        cached_vector from = vector_in(work.window.fresh, 0, 0, batch.first + row, batch.cache_bits),
                      to = ring_vector(work, at.state, at.position);
        int size = work.window.ring.size, i = threadIdx.x;
        if (i < size * batch.cache_bits / 128)
            ((uint4 *)to.codes)[i] = ((const uint4 *)from.codes)[i];
        if (batch.cache_bits < 16 && i < size / VECTOR_BLOCK)
            to.steps[i] = from.steps[i];
    }
    if (at.end - at.position > inputs.rows)
        return;
    const float *__restrict__ from = batch.in + (size_t)row * batch.in_stride + inputs.column;
    float *__restrict__ to = kept_inputs(inputs, at.state, at.position);
#pragma unroll 5
    for (int k = threadIdx.x; k < inputs.width; k += THREADS)
        to[k] = from[k];
}

/* A thread takes eight values. With a window, a row has one more block, for the rings. */
template <bool Splits>
__global__ void __launch_bounds__(THREADS)
    end_heads(const __grid_constant__ mqa work, const __grid_constant__ mqa_ending ending) {
    preload_argument(work);
    await_earlier_kernels();
    int row = blockIdx.y, size = ending.head_size;
    if (work.window.size && blockIdx.x == gridDim.x - 1)
        return keep_row(work, ending.inputs, row);
    int index = merged_eight<Splits>::index_of(blockIdx.x * THREADS + threadIdx.x) * 8,
        head = index / work.value_size, k = index % work.value_size;
    merged_eight<Splits> result(work, row, min(head, work.heads - 1), k);
    if (work.batch.cache_bits == 4)
        rotate_back(result.values);
    if (head >= work.heads || k >= size || !result.is_first_way())
        return;
    if (work.window.size)
        undo_rope(work.batch, row, (k - size) / 2 + work.batch.rope_pairs, result.values);
    if (ending.gated) {
        const float *gates = work.batch.in + (size_t)row * work.batch.in_stride + (2 * head + 1) * size + k;
        UNROLL
        for (int i = 0; i < 8; i++)
            result.values[i] *= sigmoid(gates[i]);
    }
    int heads = work.heads / ending.groups, width = heads * size;
    size_t place = (size_t)row * ending.groups + head / heads;
    half_bits *out = ending.operand + place * operand_stride(width);
    *(uint4 *)(out + operand_place(head % heads * size + k)) = result.rounded();
    if (head % heads == 0)
        clear_padding(out, width, k / 8, size / 8);
}

template <bool Splits> void launch_ending(const gpu *on, const mqa &work, const mqa_ending &ending) {
    int threads = ROUND_UP(work.heads * work.value_size / 8, 8) * merged_eight<Splits>::WAYS;
    dim3 grid(CEIL_DIV(threads, THREADS) + (work.window.size != 0), work.batch.count);
    launch<end_heads<Splits>>(on, grid, THREADS, 0, work, ending);
}

} // namespace

void launch_end_heads(const gpu *on, const mqa *work, const mqa_ending *ending) {
    (work->splits > 1 ? launch_ending<true> : launch_ending<false>)(on, *work, *ending);
}
