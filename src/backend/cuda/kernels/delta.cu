/* The gated delta rule, a token at a time, with a head's matrix in registers.
 *
 * If every segment is one row, one kernel does it all. Otherwise the rows are prepared in parallel, each
 * segment is walked by several blocks a head, and the results are finished in parallel. Both ways call the
 * same functions with the same lanes, so they give the same bits. */
#include "backend/cuda/kernels/common.cuh"
#include "backend/cuda/kernels/delta.h"

namespace {

constexpr int COUNT = DELTA_SIZE / WARP;
constexpr int COLUMN_LANES = 8, WARP_COLUMNS = 2 * WARP / COLUMN_LANES;
constexpr int HEAD_THREADS = DELTA_SIZE / WARP_COLUMNS * WARP;
constexpr int THREADS = 128, BLOCK_COLUMNS = THREADS / WARP * WARP_COLUMNS;
constexpr int STAGE_ROWS = 16;

DEVICE float *state_of(const recurrence &work, const batch_row &row) {
    return (float *)(work.states + row.state * work.state_stride);
}

/* One head of q, k or v, spread over a warp: lane l has channels l, l + 32, ... `head` counts through all. */
struct head_channels {
    const recurrence &work;
    int row, head;
    batch_row at = work.rows[row];
    int size = work.rule.head_size, taps = work.rule.taps, lane = threadIdx.x % WARP;
    float sums[COUNT], last_taps[COUNT];

    /* Lanes past the head's end repeat its last channel. */
    DEVICE int channel(int i) const {
        return min(lane + i * WARP, size - 1);
    }
    DEVICE const float *inputs(int back) const {
        return work.in + (size_t)(row - back) * work.in_stride + head * size;
    }
    DEVICE float tap(int index, int i) const {
        return work.rule.filter[(index * delta_heads(&work.rule) + head) * size + channel(i)];
    }
    DEVICE float *kept(int position) const {
        int row = position % DELTA_KEPT_ROWS * delta_heads(&work.rule);
        return state_of(work, at) + (work.rule.value_heads * DELTA_SIZE + row + head) * DELTA_SIZE;
    }

    /* Sums the convolution over earlier positions. For a segment's first row, this reads nothing that the
     * batch writes. */
    DEVICE void filter_past() {
        UNROLL
        for (int i = 0; i < COUNT; i++)
            sums[i] = 0, last_taps[i] = tap(taps - 1, i);
        UNROLL
        for (int back = DELTA_KEPT_ROWS - 1; back > 0; back--) {
            int position = at.position - back;
            bool counts = back < taps && position >= 0;
            const float *past = position >= at.start ? inputs(back) : kept(max(position, 0));
            UNROLL
            for (int i = 0; i < COUNT; i++) {
                float x = past[channel(i)], weight = tap(max(taps - 1 - back, 0), i);
                sums[i] = fmaf(weight, counts ? x : 0, sums[i]);
            }
        }
    }

    DEVICE void finish(float *out) {
        float squares = 0;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            float x = activate(fmaf(last_taps[i], inputs(0)[channel(i)], sums[i]), ACTIVATION_SILU);
            sums[i] = lane + i * WARP < size ? x : 0;
            squares = fmaf(sums[i], sums[i], squares);
        }
        float scale = 1;
        if (head < 2 * work.rule.key_heads)
            scale = rsqrtf(warp_reduce(squares, sum_of()) + 1e-6f) *
                    (head < work.rule.key_heads ? rsqrtf((float)size) : 1);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            out[lane + i * WARP] = sums[i] * scale;
    }

    DEVICE void keep() const {
        float values[COUNT];
        UNROLL
        for (int i = 0; i < COUNT; i++)
            values[i] = inputs(0)[channel(i)];
        UNROLL
        for (int i = 0; i < COUNT; i++)
            kept(at.position)[lane + i * WARP] = values[i];
    }
};

/* What follows q, k and v in a row: z, b and a. */
DEVICE const float *gates_of(const recurrence &work, int row) {
    return work.in + (size_t)row * work.in_stride + delta_heads(&work.rule) * work.rule.head_size;
}

struct head_rates {
    float decay, bias;

    DEVICE head_rates(const delta_rule &rule, int head)
        : decay(rule.decay[head]), bias(rule.decay_bias[head]) {
    }

    /* The state's decay (alpha), and how strongly the row is written into it (beta). */
    DEVICE float2 of_row(const recurrence &work, int row, int head) const {
        const delta_rule &rule = work.rule;
        int together = rule.grouped ? rule.value_heads / rule.key_heads : rule.value_heads;
        const float *b =
            gates_of(work, row) + rule.value_heads * rule.head_size + head / together * together + head;
        float x = b[together] + bias;
        return {expf(decay * (x > 20 ? x : log1pf(expf(x)))), sigmoid(*b)};
    }
};

/* The norm and the gate of one value head's result, by a warp. */
struct head_ending {
    const recurrence &work;
    int row, head, size = work.rule.head_size, lane = threadIdx.x % WARP;
    float weights[COUNT], gates[COUNT];

    DEVICE void load() {
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            int k = min(lane + i * WARP, size - 1);
            weights[i] = work.rule.out_norm.weight[k];
            gates[i] = gates_of(work, row)[head * size + k];
        }
    }

    DEVICE void finish(const float *results) const {
        float values[COUNT], squares = 0;
        UNROLL
        for (int i = 0; i < COUNT; i++) {
            values[i] = results[lane + i * WARP];
            squares = fmaf(values[i], values[i], squares);
        }
        float scale =
            rsqrtf(__fdividef(warp_reduce(squares, sum_of()), (float)size) + work.rule.out_norm.epsilon);
        half_bits *out = work.operand + (size_t)row * operand_stride(work.rule.value_heads * size);
        if (head == 0)
            clear_padding(out, work.rule.value_heads * size, lane, WARP);
        UNROLL
        for (int i = 0; i < COUNT; i++)
            if (lane + i * WARP < size)
                out[operand_place(head * size + lane + i * WARP)] = to_half(
                    values[i] * scale * weights[i] *
                    (work.rule.sigmoid_gate ? sigmoid(gates[i]) : activate(gates[i], ACTIVATION_SILU)));
    }
};

/* Two columns of a head's matrix lie over eight lanes, and no column affects another. */
struct column_pair {
    static constexpr int VECTORS = DELTA_SIZE / 4 / COLUMN_LANES;
    float4 columns[2][VECTORS], *home;
    int first, part = threadIdx.x % COLUMN_LANES;

    /* `thread` counts through the head's. */
    DEVICE column_pair(const recurrence &work, const batch_row &at, int head, int thread)
        : home((float4 *)(state_of(work, at) + head * DELTA_SIZE * DELTA_SIZE) + thread),
          first(thread / COLUMN_LANES * 2) {
        UNROLL
        for (int i = 0; i < 2 * VECTORS; i++)
            columns[i / VECTORS][i % VECTORS] = at.start ? __ldcs(home + i * HEAD_THREADS) : float4{};
    }

    DEVICE void store() const {
        UNROLL
        for (int i = 0; i < 2 * VECTORS; i++)
            __stcs(home + i * HEAD_THREADS, columns[i / VECTORS][i % VECTORS]);
    }

    DEVICE static float dot(const float4 (&a)[VECTORS], const float4 (&b)[VECTORS]) {
        float even = 0, odd = 0;
        UNROLL
        for (int i = 0; i < VECTORS; i++) {
            even = fmaf(a[i].z, b[i].z, fmaf(a[i].x, b[i].x, even));
            odd = fmaf(a[i].w, b[i].w, fmaf(a[i].y, b[i].y, odd));
        }
        return warp_reduce<COLUMN_LANES>(even + odd, sum_of());
    }

    /* Takes in one token, and returns these columns' results. */
    DEVICE float2 step(const float *query, const float *key, float2 values, float2 rates) {
        float4 q[VECTORS], k[VECTORS];
        UNROLL
        for (int i = 0; i < VECTORS; i++)
            q[i] = ((const float4 *)query)[i * COLUMN_LANES + part],
            k[i] = ((const float4 *)key)[i * COLUMN_LANES + part];
        float known[2] = {dot(columns[0], k), dot(columns[1], k)};
        UNROLL
        for (int c = 0; c < 2; c++) {
            float change = fmaf(-rates.x, known[c], c ? values.y : values.x) * rates.y;
            UNROLL
            for (int i = 0; i < VECTORS; i++) {
                float4 &s = columns[c][i];
                s = {fmaf(k[i].x, change, s.x * rates.x), fmaf(k[i].y, change, s.y * rates.x),
                     fmaf(k[i].z, change, s.z * rates.x), fmaf(k[i].w, change, s.w * rates.x)};
            }
        }
        return {dot(columns[0], q), dot(columns[1], q)};
    }
};

/* The head of q (0), k (1) or v (2) that a value head uses. */
DEVICE int source_head(const delta_rule &rule, int which, int value_head) {
    int key_head =
        rule.grouped ? value_head / (rule.value_heads / rule.key_heads) : value_head % rule.key_heads;
    return which * rule.key_heads + (which < 2 ? key_head : value_head);
}

/* Whether no earlier value head uses the same q and k. */
DEVICE bool is_first_user(const delta_rule &rule, int value_head) {
    return rule.grouped ? value_head % (rule.value_heads / rule.key_heads) == 0 : value_head < rule.key_heads;
}

/* The next layer's blocks start too late to wait for device memory, so this block fetches its share of their
 * state and filter. Those outlast the weights in between, which are marked to leave the L2 cache first. */
DEVICE void prefetch_next_layer(const recurrence &work, const batch_row &at) {
    if (!work.next_states || work.segment_count > 1)
        return;
    int thread = (blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
    auto fetch = [&](const uint8_t *from, int bytes) {
        for (int i = thread * 128; i < bytes; i += gridDim.y * gridDim.x * blockDim.x * 128)
            prefetch(from + i);
    };
    fetch(work.next_states + at.state * work.state_stride, (int)delta_state_bytes(&work.rule));
    fetch((const uint8_t *)work.next_filter,
          delta_heads(&work.rule) * work.rule.head_size * work.rule.taps * 4);
}

/* A block takes one value head of one row. Three warps prepare q, k and v, and a fourth finishes. */
__global__ void __launch_bounds__(HEAD_THREADS) step_rows(const __grid_constant__ recurrence work) {
    __shared__ __align__(16) float heads[4][DELTA_SIZE];
    __shared__ float2 rates;
    int head = blockIdx.x, row = blockIdx.y, warp = threadIdx.x / WARP;
    preload_argument(work);
    column_pair pair(work, work.rows[row], head, threadIdx.x);
    head_ending ending = {work, row, head};
    if (warp < 3) {
        head_channels channels = {work, row, source_head(work.rule, warp, head)};
        channels.filter_past();
        await_earlier_kernels_for_next_too();
        channels.finish(heads[warp]);
        if (warp == 2 || is_first_user(work.rule, head))
            channels.keep();
    } else if (warp == 3) {
        head_rates own(work.rule, head);
        prefetch(work.rule.out_norm.weight + threadIdx.x % WARP * work.rule.head_size / WARP);
        await_earlier_kernels_for_next_too();
        ending.load();
        float2 now = own.of_row(work, row, head);
        if (threadIdx.x % WARP == 0)
            rates = now;
    } else {
        await_earlier_kernels_for_next_too();
    }
    __syncthreads();
    float2 results = pair.step(heads[0], heads[1], *(const float2 *)&heads[2][pair.first], rates);
    if (pair.part == 0)
        *(float2 *)&heads[3][pair.first] = results;
    __syncthreads();
    if (warp == 3)
        ending.finish(heads[3]);
    pair.store();
    prefetch_next_layer(work, work.rows[row]);
}

/* A value head's rates follow its values. Its results then replace the values. */
DEVICE float *prepared_head(const recurrence &work, int row, int head) {
    return work.prepared + ((size_t)row * delta_heads(&work.rule) + head) * PREPARED_SIZE;
}

__global__ void __launch_bounds__(THREADS) prepare_rows(const __grid_constant__ recurrence work) {
    int row = blockIdx.y, head = (blockIdx.x * THREADS + threadIdx.x) / WARP,
        value_head = head - 2 * work.rule.key_heads;
    head_channels channels = {work, row, head};
    head_rates rates(work.rule, min(max(value_head, 0), work.rule.value_heads - 1));
    preload_argument(work);
    await_earlier_kernels();
    if (value_head >= work.rule.value_heads)
        return;
    float *out = prepared_head(work, row, head);
    channels.filter_past();
    channels.finish(out);
    if (value_head >= 0 && threadIdx.x % WARP == 0)
        *(float2 *)(out + DELTA_SIZE) = rates.of_row(work, row, value_head);
}

struct staged_row {
    float query[DELTA_SIZE], key[DELTA_SIZE], values[BLOCK_COLUMNS];
    float2 rates, unused;
};

/* Each warp starts copying its share of up to STAGE_ROWS rows. */
DEVICE void fetch_rows(const recurrence &work, int head, int first_column, int first, int end,
                       staged_row *to) {
    int lane = threadIdx.x % WARP;
    for (int i = threadIdx.x / WARP; i < min(end - first, STAGE_ROWS); i += THREADS / WARP) {
        auto from = [&](int which) {
            return prepared_head(work, first + i, source_head(work.rule, which, head));
        };
        copy_async(shared_address(to[i].query + 4 * lane), from(0) + 4 * lane);
        copy_async(shared_address(to[i].key + 4 * lane), from(1) + 4 * lane);
        if (4 * lane <= BLOCK_COLUMNS)
            copy_async(shared_address(to[i].values) + 16 * lane,
                       from(2) + (4 * lane < BLOCK_COLUMNS ? first_column + 4 * lane : DELTA_SIZE));
    }
    end_copy_group();
}

/* A block takes some columns of one value head through one segment. */
__global__ void __launch_bounds__(THREADS) walk_segments(const __grid_constant__ recurrence work) {
    __shared__ __align__(16) staged_row stages[2][STAGE_ROWS];
    int head = blockIdx.y, first_column = blockIdx.x * BLOCK_COLUMNS, first = work.first_rows[blockIdx.z];
    batch_row at = work.rows[first];
    int end = first + at.end - at.start;
    column_pair pair(work, at, head, blockIdx.x * THREADS + threadIdx.x);
    await_earlier_kernels();
    fetch_rows(work, head, first_column, first, end, stages[0]);
    float *out = prepared_head(work, first, source_head(work.rule, 2, head)) + pair.first;
    for (int stage = 0; first < end; first += STAGE_ROWS, stage ^= 1) {
        await_copies<0>();
        __syncthreads();
        fetch_rows(work, head, first_column, first + STAGE_ROWS, end, stages[stage ^ 1]);
#pragma unroll 4
        for (int i = 0; i < min(end - first, STAGE_ROWS); i++) {
            const staged_row &row = stages[stage][i];
            float2 results = pair.step(row.query, row.key,
                                       *(const float2 *)&row.values[pair.first - first_column], row.rates);
            if (pair.part == 0)
                *(float2 *)out = results;
            out += delta_heads(&work.rule) * PREPARED_SIZE;
        }
    }
    pair.store();
    prefetch_next_layer(work, at);
}

/* walk_segments() starts only when all earlier kernels have ended, so just its results need waiting for. */
__global__ void __launch_bounds__(THREADS) finish_rows(const __grid_constant__ recurrence work) {
    int row = blockIdx.y, head = (blockIdx.x * THREADS + threadIdx.x) / WARP;
    if (head >= work.rule.value_heads)
        return;
    head_ending ending = {work, row, head};
    ending.load();
    if (work.rows[row].end - work.rows[row].position <= DELTA_KEPT_ROWS)
        for (int kept = head; kept < delta_heads(&work.rule); kept += work.rule.value_heads)
            head_channels{work, row, kept}.keep();
    await_earlier_kernels();
    ending.finish(prepared_head(work, row, source_head(work.rule, 2, head)));
}

} // namespace

void launch_delta(const gpu *on, const recurrence *work) {
    int heads = work->rule.value_heads, rows = work->row_count;
    if (work->segment_count == rows)
        return launch<step_rows>(on, dim3(heads, rows), HEAD_THREADS, 0, *work);
    launch<prepare_rows>(on, dim3(CEIL_DIV(delta_heads(&work->rule), THREADS / WARP), rows), THREADS, 0,
                         *work);
    /* Blocks that started early would crowd onto the processors that came free first. */
    gpu in_turn = *on;
    in_turn.overlaps = false;
    launch<walk_segments>(&in_turn, dim3(HEAD_THREADS / THREADS, heads, work->segment_count), THREADS, 0,
                          *work);
    launch<finish_rows>(on, dim3(CEIL_DIV(heads, THREADS / WARP), rows), THREADS, 0, *work);
}
