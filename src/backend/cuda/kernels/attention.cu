/* What comes before and after attention itself, and the choice of its kernels. */
#include "backend/cuda/kernels/queries.cuh"

namespace {

constexpr int THREADS = 256, PAIR_THREADS = 128;

__global__ void compute_rope_table(rope_rule rope, const batch_row *rows, float2 *rope_table) {
    await_earlier_kernels();
    const batch_row &row = rows[blockIdx.x];
    bool is_long = rope.long_frequencies && row.length > rope.short_context;
    float sine, cosine;
    sincosf((float)row.mrope_positions[rope.axes ? rope.axes[threadIdx.x] : 0] *
                (is_long ? rope.long_frequencies : rope.frequencies)[threadIdx.x],
            &sine, &cosine);
    rope_table[(size_t)blockIdx.x * rope.pairs + threadIdx.x] = {cosine * rope.scale, sine * rope.scale};
}

/* A block moves one head of one spilled page, unless a later page takes its place in the ring. */
__global__ void unspill_pages(const __grid_constant__ attention work, const int32_t *spill_rows) {
    await_earlier_kernels();
    batch_row at = work.rows[spill_rows[blockIdx.x]];
    int position = (first_spilled_page(at.start) + (int)blockIdx.x - at.spill) * PAGE_TOKENS;
    if (position + work.ring_pages * PAGE_TOKENS < at.end)
        return;
    const uint4 *from = (const uint4 *)cached_head(work, at, position, blockIdx.y);
    at.start = position;
    uint4 *to = (uint4 *)cached_head(work, at, position, blockIdx.y);
    for (int i = threadIdx.x; i < cached_head_bytes(work.head_size, work.cache_bits) / 16; i += blockDim.x)
        to[i] = from[i];
}

/* A row's heads go in pairs: each key with its value, and then the queries. */
HOST_AND_DEVICE int cached_pairs(const attention &work) {
    return work.shared_kv ? 0 : work.kv_heads;
}

HOST_AND_DEVICE int head_pairs(const attention &work) {
    return cached_pairs(work) + CEIL_DIV(work.heads, 2);
}

/* A warp takes some pairs of one row: queries go to scratch space, keys and values to the KV cache.
 *
 * Earlier rows of a block multiply this row's value by a weight of zero, which would spread a NaN to them and
 * to the requests that share their pages. So a value that f16 cannot hold is stored as zeros, and its key as
 * NaN, which masking does hide. */
template <int D>
__global__ void __launch_bounds__(PAIR_THREADS) prepare_heads(const __grid_constant__ attention work) {
    int row = blockIdx.x, first = (blockIdx.y * PAIR_THREADS + threadIdx.x) / WARP;
    batch_row at = work.rows[row];
    lane_rope<D> rope(work);
    await_earlier_kernels();
    rope.load(work, row);
    if (first == 0)
        clear_padding(result_row(work, row), work.heads * work.head_size, threadIdx.x, WARP);
#pragma unroll 1
    for (int pair = first; pair < head_pairs(work); pair += gridDim.y * (PAIR_THREADS / WARP)) {
        int query = 2 * (pair - cached_pairs(work));
        int heads[] = {query < 0 ? work.heads + pair : query,
                       query < 0 ? work.heads + work.kv_heads + pair : min(query + 1, work.heads - 1)};
        warp_head<D> two[] = {{work, rope, row, heads[0]}, {work, rope, row, heads[1]}};
        uint8_t *cached = query < 0 ? cached_head(work, at, at.position, pair) : nullptr;
        UNROLL
        for (int i = 0; i < 2; i++)
            two[i].prepare(work, rope, row, heads[i]);
        if (cached && !two[1].fits_f16())
            two[0].fill(NAN), two[1].fill(0);
        UNROLL
        for (int i = 0; i < 2; i++) {
            half_bits *out = work.queries + ((size_t)row * work.heads + heads[i]) * D;
            if (cached)
                two[i]
                    .coded(work.cache_bits)
                    .store(cached_rows<D>::of(cached, i, work.cache_bits),
                           (unsigned)at.position % PAGE_TOKENS);
            else
                two[i].each([&](int k, half_bits value) { out[k] = value; });
        }
    }
}

/* A block takes all of a row's queries, or all its keys, in place. */
__global__ void __launch_bounds__(THREADS) norm_across_heads(const __grid_constant__ attention work) {
    await_earlier_kernels();
    const norm_weights &how = work.norms[blockIdx.y];
    float *values = input_head(work, blockIdx.x, blockIdx.y * work.heads), squares = 0;
    int width = (blockIdx.y ? work.kv_heads : work.heads) * work.head_size;
#pragma unroll 8
    for (int k = threadIdx.x; k < width; k += THREADS)
        squares = fmaf(values[k], values[k], squares);
    float scale = rsqrtf(block_reduce<THREADS>(squares, sum_of()) / (float)width + how.epsilon);
#pragma unroll 8
    for (int k = threadIdx.x; k < width; k += THREADS)
        values[k] *= scale * __ldg(how.weight + k);
}

} // namespace

void launch_rope_table(const gpu *on, const rope_rule *rope, const batch_row *rows, int count,
                       float *rope_table) {
    launch<compute_rope_table>(on, count, rope->pairs, 0, *rope, rows, (float2 *)rope_table);
}

static void launch_prepare_heads(const gpu *on, const attention *work) {
    /* With rows enough to fill the processors, a warp takes more pairs for each RoPE that it loads. */
    int blocks = CEIL_DIV(8 * on->processors, work->row_count);
    dim3 grid(work->row_count, MIN(blocks, CEIL_DIV(head_pairs(*work), PAIR_THREADS / WARP)));
    with_size(work->head_size,
              [&](auto size) { launch<prepare_heads<size.value>>(on, grid, PAIR_THREADS, 0, *work); });
}

void launch_attention(const gpu *on, const attention *work) {
    if (work->norms_span_heads)
        launch<norm_across_heads>(on, dim3(work->row_count, work->shared_kv ? 1 : 2), THREADS, 0, *work);
    if (!is_independent(*work))
        launch_prepare_heads(on, work);
    bool suits_warpgroups = on->has_warpgroups && work->head_size <= 256 && !work->relative_bias;
    if (work->tile_count)
        (suits_warpgroups ? launch_warpgroup_attention : launch_tile_attention)(on, work);
    if (work->lone_count)
        launch_lone_attention(on, work);
}

void launch_unspill(const gpu *on, const attention *work, const int32_t *spill_rows, int count) {
    launch<unspill_pages>(on, dim3(count, work->kv_heads), THREADS, 0, *work, spill_rows);
}
