/* The gate through which n-gram embeddings join the residual streams. */
#include "backend/cuda/kernels/each_value.cuh"
#include "backend/cuda/kernels/ngrams.h"

namespace {

constexpr int THREADS = 1024;

/* A block takes one stream of one row. It adds x to the residual, and leaves y in place of the queries. */
__global__ void __launch_bounds__(THREADS) gate_values(const __grid_constant__ ngram_gating work) {
    await_earlier_kernels();
    size_t row = blockIdx.y, size = work.at.size, first = blockIdx.x * size, width = work.at.streams * size;
    const float *key = work.in + row * (width + size) + first, *value = key - first + width;
    float *query = work.queries + row * width + first, *residual = work.at.residual + row * width + first;
    float match = 0, key_squares = 0, value_squares = 0;
    for (int k = threadIdx.x; k < size; k += THREADS) {
        match = fmaf(key[k] * work.key_norm.weight[first + k], query[k], match);
        key_squares = fmaf(key[k], key[k], key_squares);
        value_squares = fmaf(value[k], value[k], value_squares);
    }
    auto mean = [&](float sum) { return block_reduce<THREADS>(sum, sum_of()) / (float)size; };
    match = mean(match);
    match *= sqrtf((float)size) * rsqrtf(mean(key_squares) + work.key_norm.epsilon);
    float root = match == 0 ? 0 : copysignf(sqrtf(fabsf(match) < 1e-6f ? 1e-6f : fabsf(match)), match);
    float gate = sigmoid(root), scale = rsqrtf(gate * gate * mean(value_squares) + work.value_norm.epsilon);
    for (int k = threadIdx.x; k < size; k += THREADS) {
        float x = value[k] * gate;
        residual[k] += x;
        query[k] = x * scale * work.value_norm.weight[first + k];
    }
}

DEVICE float *state_of(const segment_states &states, const batch_row &at) {
    return (float *)(states.first + at.state * states.stride);
}

} // namespace

void launch_move_states(const gpu *on, const segment_states *states, int32_t *pinned, bool to_host) {
    each_value(on, states->count, states->words, [=, all = *states] __device__(size_t segment, int k) {
        int32_t *kept = (int32_t *)state_of(all, all.rows[all.first_rows[segment]]) + k;
        if (to_host)
            pinned[segment * all.words + k] = *kept;
        else
            *kept = pinned[segment * all.words + k];
    });
}

/* A state is a ring of the last rows of y: that of position p is number p % kept. */
void launch_gate_ngrams(const gpu *on, const ngram_gating *gating) {
    ngram_gating work = *gating;
    int width = work.at.streams * work.at.size, kept = (work.taps - 1) * work.dilation;
    launch<gate_values>(on, dim3(work.at.streams, work.at.rows), THREADS, 0, work);
    each_value(on, work.at.rows, width, [=] __device__(size_t row, int k) {
        const batch_row &at = work.states.rows[row];
        float sum = 0;
        _Pragma("unroll 4") for (int tap = 0; tap < work.taps; tap++) {
            int back = kept - tap * work.dilation, position = at.position - back;
            float y = position < 0          ? 0
                      : position < at.start ? state_of(work.states, at)[position % kept * width + k]
                                            : work.queries[(row - back) * width + k];
            sum = fmaf(work.filter[tap * width + k], y, sum);
        }
        work.at.residual[row * width + k] += activate(sum, ACTIVATION_SILU);
    });
    if (!kept)
        return;
    /* A new sequence zeroes what it does not fill, which another has left. */
    each_value(on, work.states.count, work.states.words, [=] __device__(size_t segment, int k) {
        size_t first = work.states.first_rows[segment];
        const batch_row &at = work.states.rows[first];
        int slot = k / width, position = at.end - 1 - (at.end - 1 + kept - slot) % kept;
        if (slot < kept && position >= at.start)
            state_of(work.states, at)[k] = work.queries[(first + position - at.start) * width + k % width];
        else if (at.start == 0)
            state_of(work.states, at)[k] = 0;
    });
}
