/* Prepares queries and keys, a warp for each head of each row. */
#include "backend/cuda/kernels/vectors.cuh"

namespace {

constexpr int WARPS = 8;

/* This lane's value of a block, as a quantized cache has it. */
struct coded_value {
    int code;
    half_bits step;

    /* Comparing the bits lets a NaN be the largest. */
    DEVICE coded_value(float value, int bits) {
        uint32_t size = __float_as_uint(fabsf(value)), largest = __reduce_max_sync(ALL_LANES, size);
        float extreme = __shfl_sync(ALL_LANES, value, __ffs(__ballot_sync(ALL_LANES, size == largest)) - 1);
        float exact = bits == 8 ? fabsf(extreme) / 127 : half_value(to_half(extreme / -8));
        code = __float2int_rn(exact ? value / exact : 0);
        code = bits == 8 ? code : min(max(code, -8), 7);
        step = to_half(exact);
    }
};

/* The Hadamard rotation of a 4-bit cache, which is its own inverse. A warp holds each block. */
template <int Count> DEVICE void rotate_blocks(float (&x)[Count], int bits) {
#pragma unroll 1
    for (int distance = 1; bits == 4 && distance < WARP; distance *= 2) {
        UNROLL
        for (int i = 0; i < Count; i++)
            x[i] = butterfly(x[i], distance) * (distance == WARP / 2 ? ROTATION_SCALE : 1);
    }
}

/* Lane l has values l, l + 32, ..., so that each i is one block of the cache. */
template <int Count> struct warp_vector {
    const preparation &work;
    const vector_job &job;
    int lane = threadIdx.x % WARP, bits = work.batch.cache_bits, blocks = CEIL_DIV(job.size, VECTOR_BLOCK);
    float values[Count];

    DEVICE void load(float (&to)[Count], const float *from, int size) const {
        UNROLL
        for (int i = 0; i < Count; i++)
            to[i] = lane + i * WARP < size ? from[lane + i * WARP] : 0;
    }

    DEVICE void normalize() {
        float weights[Count], mean = 0, squares = 0;
        load(weights, job.norm.weight, job.norm_size);
        auto counts = [&](int i) { return lane + i * WARP < job.norm_size; };
        if (job.norm.centered) {
            UNROLL
            for (int i = 0; i < Count; i++)
                mean += counts(i) ? values[i] : 0;
            mean = warp_reduce(mean, sum_of()) / (float)job.norm_size;
        }
        UNROLL
        for (int i = 0; i < Count; i++)
            squares = counts(i) ? fmaf(values[i] - mean, values[i] - mean, squares) : squares;
        float scale = rsqrtf(warp_reduce(squares, sum_of()) / (float)job.norm_size + job.norm.epsilon);
        UNROLL
        for (int i = 0; i < Count; i++)
            values[i] = counts(i) ? (values[i] - mean) * scale * weights[i] : values[i];
        if (!job.norm.bias)
            return;
        load(weights, job.norm.bias, job.norm_size);
        UNROLL
        for (int i = 0; i < Count; i++)
            values[i] += weights[i];
    }

    /* The two values of a pair may lie in any lanes, so they meet in shared memory. turn_of(pair) gives the
     * scaled cosine and sine. */
    template <class Turn> DEVICE void apply_rope(float *shared, Turn turn_of) {
        UNROLL
        for (int i = 0; i < Count; i++)
            shared[lane + i * WARP] = values[i];
        __syncwarp();
        for (int pair = lane, pairs = work.batch.rope_pairs; pair < pairs; pair += WARP) {
            float *first = shared + job.rope_at + (job.rope_halves ? pair : 2 * pair);
            float *second = first + (job.rope_halves ? pairs : 1), x = *first, y = *second;
            float2 turn = turn_of(pair);
            *first = x * turn.x - y * turn.y;
            *second = y * turn.x + x * turn.y;
        }
        __syncwarp();
        UNROLL
        for (int i = 0; i < Count; i++)
            values[i] = shared[lane + i * WARP];
    }

    /* A block's earlier rows multiply a later row's latent by a weight of zero, which would spread a NaN to
     * them. So a vector that f16 cannot hold is cached as zeros, with NaN in its last block. That block is
     * only part of the key, which masking does hide. */
    DEVICE void confine_overflow() {
        bool fits = true;
        UNROLL
        for (int i = 0; i < Count; i++)
            fits &= fabsf(values[i]) <= 65504;
        if (__all_sync(ALL_LANES, fits))
            return;
        UNROLL
        for (int i = 0; i < Count; i++)
            values[i] = i == blocks - 1 ? NAN : 0;
    }

    DEVICE void store_halves(half_bits *to) const {
        UNROLL
        for (int i = 0; i < Count; i++)
            if (i < blocks)
                to[lane + i * WARP] = to_half(values[i]);
    }

    DEVICE void store_codes(cached_vector to, int block, float value) const {
        coded_value rounded(value, bits);
        int k = lane + block * WARP, next = __shfl_xor_sync(ALL_LANES, rounded.code, 1);
        if (bits == 8)
            to.codes[k] = (uint8_t)rounded.code;
        else if (lane % 2 == 0)
            to.codes[k / 2] = (rounded.code & 15) | (next & 15) << 4;
        if (lane == 0)
            to.steps[block] = rounded.step;
    }

    /* The codes go through shared memory so that the loop need not be unrolled. */
    DEVICE void store(cached_vector to, float *shared) {
        confine_overflow();
        if (bits == 16)
            return store_halves((half_bits *)to.codes);
        UNROLL
        for (int i = 0; i < Count; i++)
            shared[lane + i * WARP] = values[i];
#pragma unroll 2
        for (int i = 0; i < blocks; i++)
            store_codes(to, i, shared[lane + i * WARP]);
    }

    /* `in` is the head's values, and may be `shared`. */
    DEVICE void prepare(int row, int head, const float *in, float *shared) {
        const batch_view &batch = work.batch;
        const batch_row &at = batch.rows[row];
        const float2 *turns = (const float2 *)batch.rope_table + (size_t)row * batch.rope_pairs;
        bool is_raw = job.run && (at.position + 1) % job.run;
        load(values, in, job.size);
        if (job.norm.weight && !is_raw)
            normalize();
        if (job.rotates && !is_raw)
            apply_rope(shared, [&](int pair) {
                if (!job.run)
                    return turns[pair];
                float sine, cosine;
                sincosf((float)(at.position + 1 - job.run) * work.frequencies[pair], &sine, &cosine);
                return float2{cosine * work.rope_scale, sine * work.rope_scale};
            });
        rotate_blocks(values, bits);
        if (job.queries)
            store_halves(job.queries + ((size_t)row * job.heads + head) * job.query_size);
        else
            store(job.by_row ? vector_in(job.cache, 0, 0, batch.first + row, bits)
                             : paged_vector(batch, job.cache, at.table, at.position, head, job.first_slot),
                  shared);
    }
};

/* Value k of the entry whose run ends at this row, before its norm. */
DEVICE float compress_value(const preparation &work, const vector_job &job, int row, int k) {
    constexpr int BATCH = 8;
    const batch_row &at = work.batch.rows[row];
    int width = job.overlaps ? 2 * job.size : job.size, own = at.position + 1 - job.run;
    const float *kept = kept_inputs(work.inputs, at.state, 0) - work.inputs.column;
    float top = -INFINITY, total = 0, sum = 0;
    for (int first = job.overlaps && own ? own - job.run : own; first <= at.position; first += BATCH) {
        float values[BATCH], scores[BATCH], best = top;
        int slot = first % work.inputs.rows;
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            int position = min(first + i, at.position), column = position < own ? k : width - job.size + k;
            const float *in =
                position < at.start
                    ? kept + (slot + i - (slot + i < work.inputs.rows ? 0 : work.inputs.rows)) *
                                 work.inputs.width
                    : work.batch.in + (ptrdiff_t)(row + position - at.position) * work.batch.in_stride;
            values[i] = in[job.column + column];
            scores[i] =
                in[job.column + width + column] + job.bias[(position & (job.run - 1)) * width + column];
        }
        UNROLL
        for (int i = 0; i < BATCH; i++)
            best = fmaxf(best, scores[i]);
        float shrink = __expf(top - best);
        top = best, total *= shrink, sum *= shrink;
        UNROLL
        for (int i = 0; i < BATCH; i++) {
            float weight = first + i <= at.position ? __expf(scores[i] - top) : 0;
            total += weight, sum = fmaf(weight, values[i], sum);
        }
    }
    return sum / total;
}

/* Value k of the mean key of the run that ends at this row. The run's earlier keys count as the cache rounds
 * them, also those of this batch, so it does not matter where batches were cut. */
DEVICE float pool_value(const preparation &work, const vector_job &job, int row, int k) {
    const batch_view &batch = work.batch;
    const batch_row &at = batch.rows[row];
    auto input = [&](int back) {
        return k < job.size ? batch.in[(ptrdiff_t)(row - back) * batch.in_stride + job.column + k] : 0;
    };
    if ((at.position + 1) % job.run)
        return input(0);
    float sum[1] = {}, own = input(0);
    for (int back = job.run - 1, bits = batch.cache_bits; back > 0; back--) {
        if (at.position - back < at.start) {
            uint4 eight = paged_vector(batch, job.cache, at.table, at.position - back).eight(k & ~7, bits);
            sum[0] += half_value((k & 4   ? (k & 2 ? eight.w : eight.z)
                                  : k & 2 ? eight.y
                                          : eight.x) >>
                                 k % 2 * 16);
            continue;
        }
        float value[1] = {input(back)};
        rotate_blocks(value, bits);
        if (bits < 16) {
            coded_value rounded(value[0], bits);
            value[0] = (float)rounded.code * half_value(rounded.step);
        }
        sum[0] += half_value(to_half(value[0]));
    }
    rotate_blocks(sum, batch.cache_bits);
    return (sum[0] + own) / (float)job.run;
}

/* The whole block leaves in `out` what the row caches for its run, and returns whether there is anything.
 * Where a compressor's runs are longer than a page, a page in which none ends gets an entry of zeros. */
DEVICE bool gather_run(const preparation &work, const vector_job &job, int row, float *out) {
    int next = work.batch.rows[row].position + 1;
    if (job.bias && next % min(job.run, PAGE_TOKENS))
        return false;
    __syncthreads();
    for (int k = threadIdx.x; k < job.cache.size; k += WARPS * WARP)
        out[k] = !job.bias                         ? pool_value(work, job, row, k)
                 : next % job.run || k >= job.size ? 0
                                                   : compress_value(work, job, row, k);
    __syncthreads();
    return true;
}

/* A block takes some heads of `block_rows` rows. Each job with a run has a block of its own, whose first warp
 * then goes on as the others do. A compressor's rows are slow, so the batch's last rows start first. */
__global__ void __launch_bounds__(WARPS *WARP, 4)
    prepare_vectors(const __grid_constant__ preparation work, int block_rows) {
    constexpr int FEW = 4, MOST = MAX_VECTOR_SIZE / WARP;
    __shared__ float shared[WARPS][MAX_VECTOR_SIZE];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;
    int first = (gridDim.y - 1 - blockIdx.y) * block_rows, end = min(first + block_rows, work.batch.count);
    int which = min((int)blockIdx.x, work.run_jobs), head = (blockIdx.x - which) * WARPS + warp;
    bool has_run = which < work.run_jobs;
    while (!has_run && which < work.job_count - 1 && head >= work.jobs[which].heads)
        head -= work.jobs[which++].heads;
    const vector_job &job = work.jobs[which];
    auto input = [&](size_t row) {
        return work.batch.in + row * work.batch.in_stride + job.column + head * job.step;
    };
    if (job.norm.weight && lane * WARP < job.norm_size)
        prefetch(job.norm.weight + lane * WARP);
    await_earlier_kernels_for_next_too();
    for (int row = first + 1; row < end && !has_run && head < job.heads; row++)
        for (int k = lane * 16; k < job.size; k += WARP * 16)
            prefetch(input(row) + k);
#pragma unroll 1
    for (int row = first; row < end; row++) {
        if ((has_run && !gather_run(work, job, row, shared[0])) || head >= job.heads)
            continue;
        const float *in = has_run ? shared[0] : input(row);
        if (job.size <= FEW * WARP)
            warp_vector<FEW>{work, job}.prepare(row, head, in, shared[warp]);
        else
            warp_vector<MOST>{work, job}.prepare(row, head, in, shared[warp]);
    }
}

} // namespace

void launch_prepare(const gpu *on, const preparation *work) {
    int heads = 0, rows = work->batch.count;
    for (int i = work->run_jobs; i < work->job_count; i++)
        heads += work->jobs[i].heads;
    int blocks = work->run_jobs + CEIL_DIV(heads, WARPS),
        block_rows = blocks * rows > 32 * on->processors ? 4 : 1;
    launch<prepare_vectors>(on, dim3(blocks, CEIL_DIV(rows, block_rows)), WARPS * WARP, 0, *work, block_rows);
}
