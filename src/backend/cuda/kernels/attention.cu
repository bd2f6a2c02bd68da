/* Attention over the paged KV cache. Long segments go through attend_tiles(), where many queries share each
 * page (FlashAttention). Other rows go through attend_alone(), where many blocks divide a row's pages (flash
 * decoding); its bits depend only on the row's own sequence and the number of splits. */
#include <type_traits>

#include "backend/cuda/kernels/softmax.cuh"

namespace {

constexpr int PREPARE_THREADS = 256, LONE_THREADS = 256;
constexpr float LOG2_E = 1.44269504f;

/* Pages that a block holds at once. */
template <int D> constexpr int STAGES = D <= 128 ? 2 : 1;
template <int D> constexpr int TILE_QUERIES = D <= 128 ? 128 : 64;
/* Warps that share a tile's queries, and divide the values between them. */
template <int D> constexpr int TILE_SHARES = D <= 256 ? 1 : 2;
template <int D> constexpr int TILE_THREADS = 128 * TILE_SHARES<D>;
template <int D>
constexpr int TILE_BYTES = (TILE_QUERIES<D> + STAGES<D> * 2 * PAGE_TOKENS) * D * sizeof(half_bits);

DEVICE unsigned window_of(const attention &work) {
    return work.window ? work.window : INT32_MAX;
}

/* The last position that the query of row `at`, or `later` rows on, sees. */
DEVICE int last_visible(const attention &work, const batch_row &at, int later = 0) {
    return work.bidirectional ? at.end - 1 : at.position + later;
}

DEVICE int first_visible(const attention &work, int position) {
    return max(0, position + 1 - (int)window_of(work));
}

DEVICE half_bits *result_row(const attention &work, int row) {
    return work.operand + (size_t)row * operand_stride(work.heads * work.head_size);
}

DEVICE void put_result(const attention &work, int row, int head, int k, float2 pair, float scale) {
    if (k >= work.head_size)
        return;
    pair = {pair.x * scale, pair.y * scale};
    if (work.gated) {
        const float *gates = input_head(work, row, head) + work.head_size + k;
        pair = {pair.x * sigmoid(gates[0]), pair.y * sigmoid(gates[1])};
    }
    *(uint32_t *)(result_row(work, row) + operand_place(head * work.head_size + k)) = to_pair(pair.x, pair.y);
}

/* What turns a query's weighted sum of values into their mean. A sink is one more weight. */
DEVICE float result_scale(const attention &work, int head, float top, float total) {
    return 1 / (work.sinks ? total + power_of_two(fmaf(work.sinks[head], LOG2_E, -top)) : total);
}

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

HOST_AND_DEVICE int input_heads(const attention &work) {
    return work.heads + (work.shared_kv ? 0 : 2 * work.kv_heads);
}

/* A warp takes one head of a row: queries go to scratch space, keys and values to the KV cache.
 *
 * Earlier rows of a tile multiply this row's value by a weight of zero, which would spread a NaN to them and
 * to the requests that share their pages. So a value that f16 cannot hold is stored as zeros, and its key as
 * NaN, which masking does hide. Each key and its value go to neighbouring warps, and so to one block. */
template <int D>
__global__ void __launch_bounds__(PREPARE_THREADS) prepare_heads(const __grid_constant__ attention work) {
    await_earlier_kernels();
    int row = blockIdx.x, index = (blockIdx.y * PREPARE_THREADS + threadIdx.x) / WARP;
    int query = min(index, input_heads(work) - 1) - (input_heads(work) - work.heads);
    int is_value = index % 2, kv_head = index / 2;
    batch_row at = work.rows[row];
    uint8_t *cached = cached_head(work, at, at.position, min(kv_head, work.kv_heads - 1));
    warp_head<D> prepared(work, row, query >= 0 ? query : work.heads + is_value * work.kv_heads + kv_head);
    if (__syncthreads_or(query < 0 && is_value && !prepared.fits_f16()))
        prepared.fill(query < 0 && is_value ? 0 : NAN);
    if (index >= input_heads(work))
        return;
    if (query >= 0) {
        half_bits *out = work.queries + ((size_t)row * work.heads + query) * D;
        prepared.each([&](int k, half_bits value) { out[k] = value; });
        if (query == 0)
            clear_padding(result_row(work, row), work.heads * work.head_size, threadIdx.x % WARP, WARP);
        return;
    }
    prepared.store(cached, is_value * PAGE_TOKENS + at.position % PAGE_TOKENS, work.cache_bits);
}

/* Pages first, first + step, ... of one head, passing through shared memory. If `Keys` is less than a page's,
 * each piece of that size counts as a page. */
template <int D, int Threads, int Keys = PAGE_TOKENS> struct page_queue {
    const attention &work;
    shared_rows<D> memory;
    const batch_row &row;
    int kv_head, first, step, count;
    int end; /* positions from here on read as zeros */

    DEVICE int position_of(int i) const {
        return (first + i * step) * Keys;
    }
    DEVICE shared_rows<D> page(int i) const {
        return memory.after(i % STAGES<D> * 2 * Keys);
    }
    DEVICE void fetch(int i) const {
        if (i < count)
            fetch_page<D, Threads, Keys>(page(i), cached_head(work, row, position_of(i), kv_head),
                                         Keys < PAGE_TOKENS ? position_of(i) % PAGE_TOKENS : 0,
                                         end - position_of(i), work.cache_bits);
        end_copy_group();
    }
    DEVICE void start() const {
#pragma unroll 1
        for (int i = 0; i < STAGES<D>; i++)
            fetch(i);
    }
    /* Calls use(page, its first position) for each. */
    template <class Use> DEVICE void each(Use use) const {
        for (int i = 0; i < count; i++) {
            await_copies<STAGES<D> - 1>();
            __syncthreads();
            use(page(i), position_of(i));
            __syncthreads();
            fetch(i + STAGES<D>);
        }
    }
};

/* The blocks for each tile of rows and each KV head. Queries are counted row by row over the heads of a GQA
 * group. */
template <int D> HOST_AND_DEVICE int tile_blocks(const attention &work) {
    return work.heads / work.kv_heads * (TILE_ROWS / TILE_QUERIES<D>);
}

template <int D>
__global__ void __launch_bounds__(TILE_THREADS<D>, 2 / TILE_SHARES<D>)
    attend_tiles(const __grid_constant__ attention work) {
    constexpr int THREADS = TILE_THREADS<D>, QUERIES = TILE_QUERIES<D>, WARP_QUERIES = QUERIES / 4,
                  M = WARP_QUERIES / 16, DIMS = D / TILE_SHARES<D>;
    extern __shared__ __align__(128) uint4 shared[];
    await_earlier_kernels();
    int kv_head = blockIdx.x % work.kv_heads, group = work.heads / work.kv_heads;
    int block = blockIdx.x / work.kv_heads, blocks = tile_blocks<D>(work);
    row_tile tile = work.tiles[block / blocks];
    int first_query = (blocks - 1 - block % blocks) * QUERIES, last_query = tile.count * group - 1;
    if (first_query > last_query)
        return;
    auto row_of = [&](int query) { return min(first_query + query, last_query) / group; };
    auto head_of = [&](int query) { return kv_head * group + (first_query + query) % group; };

    shared_rows<D> queries = {shared};
    for (int i = threadIdx.x; i < QUERIES * D / 8; i += THREADS) {
        int query = i / (D / 8), unit = i % (D / 8);
        size_t head = (size_t)(tile.first + row_of(query)) * work.heads + head_of(query);
        copy_async(shared_address(queries.unit(query, unit)), work.queries + head * D + unit * 8);
    }
    const batch_row &start = work.rows[tile.first];
    int lowest = last_visible(work, start, row_of(0)),
        highest = last_visible(work, start, row_of(QUERIES - 1));
    int first_page = first_visible(work, lowest) / PAGE_TOKENS,
        page_count = highest / PAGE_TOKENS - first_page + 1;
    page_queue<D, THREADS> pages = {
        work, queries.after(QUERIES), start, kv_head, first_page, 1, page_count, highest + 1};
    pages.start();

    int warp_first = threadIdx.x / WARP % 4 * WARP_QUERIES, lane_first = warp_first + threadIdx.x % WARP / 4;
    int first_dim = TILE_SHARES<D> > 1 ? threadIdx.x / WARP / 4 * DIMS : 0;
    running_softmax<D, M, PAGE_TOKENS, DIMS> softmax;
    pages.each([&](shared_rows<D> page, int position) {
        softmax.score(queries.after(warp_first), page);
        if (position + PAGE_TOKENS - 1 > lowest || highest - position >= (int)window_of(work)) {
            UNROLL
            for (int q = 0; q < 2 * M; q++)
                softmax.mask(q, last_visible(work, start, row_of(lane_first + 8 * q)) - position,
                             window_of(work));
        }
        softmax.weigh(work.scale * LOG2_E);
        softmax.add_values(page.after(PAGE_TOKENS), first_dim);
    });
    if (work.cache_bits == 4)
        softmax.rotate();
    UNROLL
    for (int q = 0; q < 2 * M; q++) {
        int query = lane_first + 8 * q, row = tile.first + row_of(query), head = head_of(query);
        float scale = result_scale(work, head, softmax.top[q], softmax.whole_total(q));
        if (first_query + query <= last_query)
            softmax.each_result(
                q, [&](int k, float2 pair) { put_result(work, row, head, first_dim + k, pair, scale); });
    }
}

/* Whether attend_alone() itself stores a row's key and value. */
DEVICE bool stores_own(const attention &work) {
    return work.independent && !work.shared_kv;
}

/* One block's part of a lone row: some heads of a GQA group, and every `splits`-th page. */
template <int D, int Keys> struct lone_block {
    /* A page is cut into slices of keys. The warps that share a slice divide the values' dimensions. */
    static constexpr int SLICE_KEYS = 16, SLICES = Keys / SLICE_KEYS, DIMS = D * SLICES * WARP / LONE_THREADS;
    static constexpr int SIZE = partial_result<D>::SIZE;
    static constexpr int BYTES = (BLOCK_HEADS + 8 + STAGES<D> * 2 * Keys) * D * sizeof(half_bits);

    const attention &work;
    shared_rows<D> queries; /* then the row's own key and value, then pages */
    int lone, row, kv_head, first_head, heads, split, splits;
    batch_row at;

    /* For independent rows, which skip prepare_heads(). The block with the last page stores the key and
     * value. */
    DEVICE void prepare(bool stores, uint8_t *cached) const {
        constexpr int WARPS = LONE_THREADS / WARP;
        int first = threadIdx.x / WARP - (stores ? 2 : 0); /* the key and the value count as -2 and -1 */
        for (int i = first; i < heads; i += WARPS) {
            int own = i + 2;
            warp_head<D> prepared(work, row,
                                  i < 0 ? work.heads + own * work.kv_heads + kv_head : first_head + i);
            if (i < 0)
                prepared.store(cached, own * PAGE_TOKENS + at.position % PAGE_TOKENS, work.cache_bits);
            prepared.each(
                [&](int k, half_bits value) { queries.value(i < 0 ? BLOCK_HEADS + own : i, k) = value; });
        }
    }

    DEVICE void load_queries() const {
        const uint4 *from = (const uint4 *)(work.queries + ((size_t)row * work.heads + first_head) * D);
        for (int i = threadIdx.x; i < heads * D / 8; i += LONE_THREADS)
            *queries.unit(i / (D / 8), i % (D / 8)) = from[i];
    }

    DEVICE void insert_own(shared_rows<D> page) const {
        int own = threadIdx.x / (D / 8), unit = threadIdx.x % (D / 8);
        if (own < 2)
            *page.unit(own * Keys + at.position % Keys, unit) = *queries.unit(BLOCK_HEADS + own, unit);
        __syncthreads();
    }

    /* Leaves a partial result for each head and slice in `out`, which is all of the shared memory. */
    DEVICE void attend(const page_queue<D, LONE_THREADS, Keys> &pages, float *out) const {
        int warp = threadIdx.x / WARP, slice = warp % SLICES, first_dim = warp / SLICES * DIMS;
        running_softmax<D, 1, SLICE_KEYS, DIMS> softmax;
        pages.each([&](shared_rows<D> page, int position) {
            if (stores_own(work) && at.position - position < Keys)
                insert_own(page);
            softmax.score(queries, page.after(slice * SLICE_KEYS));
            UNROLL
            for (int q = 0; q < 2; q++)
                softmax.mask(q, last_visible(work, at) - position - slice * SLICE_KEYS, window_of(work));
            softmax.weigh(work.scale * LOG2_E);
            softmax.add_values(page.after(Keys + slice * SLICE_KEYS), first_dim);
        });
        if (work.cache_bits == 4)
            softmax.rotate();
        UNROLL
        for (int q = 0; q < 2; q++) {
            int head = softmax.lane / 4 + 8 * q;
            float *to = out + (head * SLICES + slice) * SIZE, total = softmax.whole_total(q);
            if (head >= heads)
                continue;
            softmax.each_result(q, [&](int k, float2 pair) { *(float2 *)(to + first_dim + k) = pair; });
            if (first_dim == 0 && softmax.lane % 4 == 0)
                *(float2 *)(to + D) = {softmax.top[q], total};
        }
        __syncthreads();
    }

    /* Whether every other split's partial results are now in memory. */
    DEVICE bool is_last_to_arrive() const {
        __syncthreads();
        bool last = false;
        if (threadIdx.x == 0) {
            __threadfence();
            last = atomicInc((unsigned *)work.arrivals + lone * work.heads + first_head, splits - 1) ==
                   splits - 1;
            __threadfence();
        }
        return __syncthreads_or(last);
    }

    DEVICE void finish(const float *slices) const {
        float *partials = work.partials + ((size_t)lone * work.heads + first_head) * work.splits * SIZE;
        for (int i = 2 * threadIdx.x; i < heads * D; i += 2 * LONE_THREADS) {
            partial_result<D> mine(slices + i / D * SLICES * SIZE, SLICES, SIZE, i % D);
            if (splits == 1)
                put_result(work, row, first_head + i / D, i % D, mine.pair,
                           result_scale(work, first_head + i / D, mine.top, mine.total));
            else
                mine.store(partials + (i / D * work.splits + split) * SIZE, i % D);
        }
        if (splits == 1 || !is_last_to_arrive())
            return;
        for (int i = 2 * threadIdx.x; i < heads * D; i += 2 * LONE_THREADS) {
            partial_result<D> all(partials + i / D * work.splits * SIZE, splits, SIZE, i % D);
            put_result(work, row, first_head + i / D, i % D, all.pair,
                       result_scale(work, first_head + i / D, all.top, all.total));
        }
    }
};

template <int D, int Keys>
__global__ void __launch_bounds__(LONE_THREADS, D <= 256 ? 2 : 1)
    attend_alone(const __grid_constant__ attention work) {
    extern __shared__ __align__(128) uint4 shared[];
    int group = work.heads / work.kv_heads, kv_head = blockIdx.x % work.kv_heads;
    int skipped = blockIdx.x / work.kv_heads * BLOCK_HEADS, lone = blockIdx.y, split = blockIdx.z;
    int row = work.lone_rows[lone];
    batch_row at = work.rows[row];
    int last = last_visible(work, at), first_page = first_visible(work, last) / Keys;
    int page_count = last / Keys - first_page + 1;
    int splits = min(work.splits, CEIL_DIV(page_count, STAGES<D>));
    if (split >= splits)
        return; /* it need not wait for earlier kernels, since the first split does */

    shared_rows<D> queries = {shared};
    lone_block<D, Keys> block = {
        work,  queries, lone, row, kv_head, kv_head * group + skipped, min(group - skipped, BLOCK_HEADS),
        split, splits,  at};
    page_queue<D, LONE_THREADS, Keys> pages = {work,
                                               queries.after(BLOCK_HEADS + 8),
                                               at,
                                               kv_head,
                                               first_page + split,
                                               splits,
                                               CEIL_DIV(page_count - split, splits),
                                               last + !stores_own(work)};
    for (int i = block.heads * D / 8 + threadIdx.x; i < BLOCK_HEADS * D / 8; i += LONE_THREADS)
        shared[i] = {};
    preload_argument(work);
    if (threadIdx.x < 3 * WARP && work.norms[threadIdx.x / WARP].weight)
        prefetch(work.norms[threadIdx.x / WARP].weight + threadIdx.x % WARP * work.head_size / WARP);
    uint8_t *cached = cached_head(work, at, at.position, kv_head);
    /* A row that stores its own key reads only what earlier batches wrote, so it can fetch before waiting. */
    if (!stores_own(work))
        await_earlier_kernels_for_next_too();
    pages.start();
    if (stores_own(work))
        await_earlier_kernels_for_next_too();
    if (work.independent)
        block.prepare(stores_own(work) && (page_count - 1) % splits == split, cached);
    else
        block.load_queries();
    block.attend(pages, (float *)shared);
    if (work.heads * work.head_size % TILE_INPUTS && work.independent && blockIdx.x == 0 && split == 0)
        clear_padding(result_row(work, row), work.heads * work.head_size, threadIdx.x, LONE_THREADS);
    block.finish((const float *)shared);
}

template <int D> void launch_sized(const gpu *on, const attention &work) {
    if (!work.independent) {
        dim3 grid(work.row_count, CEIL_DIV(input_heads(work), PREPARE_THREADS / WARP));
        launch<prepare_heads<D>>(on, grid, PREPARE_THREADS, 0, work);
    }
    if (work.tile_count)
        launch<attend_tiles<D>>(on, work.tile_count * tile_blocks<D>(work) * work.kv_heads, TILE_THREADS<D>,
                                TILE_BYTES<D>, work);
    if (work.lone_count) {
        dim3 grid(work.kv_heads * CEIL_DIV(work.heads / work.kv_heads, BLOCK_HEADS), work.lone_count,
                  work.splits);
        /* A page of the largest heads is more than a consumer card's shared memory, so it goes in halves. */
        constexpr int FEWER = D == MAX_HEAD_SIZE ? PAGE_TOKENS / 2 : PAGE_TOKENS;
        if (lone_block<D, PAGE_TOKENS>::BYTES <= on->block_shared)
            launch<attend_alone<D, PAGE_TOKENS>>(on, grid, LONE_THREADS, lone_block<D, PAGE_TOKENS>::BYTES,
                                                 work);
        else
            launch<attend_alone<D, FEWER>>(on, grid, LONE_THREADS, lone_block<D, FEWER>::BYTES, work);
    }
}

/* Calls use() with the padded head size, as a constant. */
template <class Use> auto with_size(int head_size, Use use) {
    switch (padded_head_size(head_size)) {
    case 64:
        return use(std::integral_constant<int, 64>());
    case 128:
        return use(std::integral_constant<int, 128>());
    case 256:
        return use(std::integral_constant<int, 256>());
    default:
        return use(std::integral_constant<int, MAX_HEAD_SIZE>());
    }
}

} // namespace

bool attention_tiles_fit(const gpu *on, int head_size) {
    return with_size(head_size, [&](auto size) { return TILE_BYTES<size.value> <= on->block_shared; });
}

void launch_rope_table(const gpu *on, const rope_rule *rope, const batch_row *rows, int count,
                       float *rope_table) {
    launch<compute_rope_table>(on, count, rope->pairs, 0, *rope, rows, (float2 *)rope_table);
}

void launch_attention(const gpu *on, const attention *work) {
    with_size(work->head_size, [&](auto size) { launch_sized<size.value>(on, *work); });
}

void launch_unspill(const gpu *on, const attention *work, const int32_t *spill_rows, int count) {
    launch<unspill_pages>(on, dim3(count, work->kv_heads), PREPARE_THREADS, 0, *work, spill_rows);
}
