/* Attention for long segments on sm_90a (FlashAttention-3). One warpgroup fetches pages. Each of two others
 * has 64 queries, and starts one page's scores together with the values of the page before. */
#include "backend/cuda/kernels/queries.cuh"
#include "backend/cuda/kernels/warpgroup.cuh"

namespace {

constexpr int CONSUMERS = 2, QUERIES = 64 * CONSUMERS, THREADS = (1 + CONSUMERS) * WARPGROUP;
constexpr int LINE_BYTES = PAGE_TOKENS * CACHE_LINE_BYTES; /* one line of all a page's rows */

[[maybe_unused]] __device__ uint4 zeros[LINE_BYTES / 16];

template <int D> struct alignas(1024) shared_pages {
    static constexpr int STAGES = D <= 128 ? 4 : 2;
    /* Larger queries have no room in the registers. */
    static constexpr bool HAS_QUERIES = D > 128;
    using rows = uint4[PAGE_TOKENS * D / 8]; /* as in an f16 cache */

    rows stages[2][STAGES]; /* keys, and values */
    uint4 queries[CONSUMERS][HAS_QUERIES ? PAGE_TOKENS * D / 8 : 1];
    /* A quantized cache's pages wait here to be widened. */
    uint4 coded[2][STAGES / 2][PAGE_TOKENS * D / 16 + PAGE_TOKENS * D / 256];
    uint64_t full[2][STAGES], empty[2][STAGES], landed[2][STAGES];
};

#ifdef HAS_WARPGROUPS

constexpr int FETCHERS = WARPGROUP / 2; /* the threads for keys, and those for values */

/* The ring that a block's keys, or its values, pass through. `i` counts pages from the block's first. */
template <int D> struct page_ring {
    static constexpr unsigned STAGES = shared_pages<D>::STAGES, CODED = STAGES / 2;
    shared_pages<D> &memory;
    int is_value;

    DEVICE uint4 *stage(int i) const {
        return memory.stages[is_value][i % STAGES];
    }
    DEVICE uint32_t full(int i) const {
        return shared_address(&memory.full[is_value][i % STAGES]);
    }
    DEVICE uint32_t empty(int i) const {
        return shared_address(&memory.empty[is_value][i % STAGES]);
    }
    DEVICE void await_room(int i) const {
        await_bulk(empty(i), (i / STAGES + 1) % 2);
    }
    DEVICE void await(int i) const {
        await_bulk(full(i), i / STAGES % 2);
    }
    DEVICE void release(int i) const {
        if (threadIdx.x % WARP == 0)
            arrive(empty(i));
    }

    /* Rows past the sequence's end may hold NaN, so zeros take their place. One thread calls this. */
    DEVICE void copy(int i, cached_rows<D> from, int rows) const {
        constexpr int BYTES = D / 64 * LINE_BYTES;
        uint32_t to = shared_address(stage(i));
        await_room(i);
        arrive_expecting(full(i), BYTES);
        if (rows >= PAGE_TOKENS)
            return copy_bytes(to, from.units, BYTES, full(i));
        int kept = rows * CACHE_LINE_BYTES;
        for (int at = 0; at < BYTES; at += LINE_BYTES) {
            copy_bytes(to + at, from.units + at / 16, kept, full(i));
            copy_bytes(to + at + kept, zeros, LINE_BYTES - kept, full(i));
        }
    }

    DEVICE cached_rows<D> coded(unsigned i, int bits) const {
        uint4 *units = memory.coded[is_value][i % CODED];
        return {units, (half_bits *)(units + cached_rows<D>::unit_count(bits)), bits};
    }
    DEVICE uint32_t landed(unsigned i) const {
        return shared_address(&memory.landed[is_value][i % CODED]);
    }

    /* One thread calls this. */
    DEVICE void copy_coded(int i, cached_rows<D> from) const {
        cached_rows<D> to = coded(i, from.bits);
        int codes = from.unit_count(from.bits) * 16, steps = from.step_bytes(from.bits);
        arrive_expecting(landed(i), codes + steps);
        copy_bytes(shared_address(to.units), from.units, codes, landed(i));
        copy_bytes(shared_address(to.steps), from.steps, steps, landed(i));
    }

    /* All of the ring's fetchers call this. Each keeps its place in a line, and so its swizzles. */
    template <int Bits> DEVICE void widen_page(unsigned i, int rows) const {
        constexpr unsigned PLANES = 16 / Bits, WIDTH = MIN(D / 8 / PLANES, 8), ROWS = FETCHERS / WIDTH;
        cached_rows<D> from = coded(i, Bits), to = {stage(i), nullptr, 16};
        unsigned row = threadIdx.x % FETCHERS / WIDTH, unit = threadIdx.x % WIDTH;
        unsigned turn =
            unit * PLANES / 8 % PLANES; /* keeps those that write other lines off the same banks */
        await_bulk(landed(i), i / CODED % 2);
        await_room(i);
#pragma unroll 2
        for (unsigned n = 0; n < D / 8 / PLANES; n++) {
            unsigned down = n % WIDTH * ROWS, line = n / WIDTH;
            uint4 codes = from.unit(row, unit)[n * FETCHERS];
            half_bits step = from.step(row, unit * PLANES)[down * from.ROW_STEPS + line * 2 * PLANES];
            step = (int)(row + down) < rows ? step : (half_bits)0;
            UNROLL
            for (unsigned p = 0; p < PLANES; p++)
                to.unit(row, unit * PLANES + (p ^ turn))[(line * PLANES * PAGE_TOKENS + down) * 8] =
                    widen(codes, p ^ turn, step, Bits);
        }
        publish_shared();
        arrive(full(i));
        meet(1 + CONSUMERS + is_value, FETCHERS);
    }
};

template <int D> DEVICE void produce(const tile_block<QUERIES> &block, shared_pages<D> &memory) {
    page_ring<D> ring = {memory, (int)(threadIdx.x / FETCHERS)};
    int pages = block.end_page - block.first_page, rows = block.at.end - block.first_page * PAGE_TOKENS;
    bool copies = threadIdx.x % FETCHERS == 0;
    with_bits(block.work.cache_bits, [&](auto bits) {
        auto cached = [&](int i) {
            return cached_rows<D>::of(block.cached(block.first_page + i), ring.is_value, bits.value);
        };
        if constexpr (bits.value == 16) {
#pragma unroll 1
            for (int i = 0; copies && i < pages; i++)
                ring.copy(i, cached(i), rows - i * PAGE_TOKENS);
        } else {
#pragma unroll 1
            for (int i = -(int)ring.CODED, next = 0; i < pages; i++, next++) {
                if (i >= 0)
                    ring.template widen_page<bits.value>(i, rows - i * PAGE_TOKENS);
                if (copies && next < pages)
                    ring.copy_coded(next, cached(next));
            }
        }
    });
}

template <int D> struct consumer {
    static constexpr bool SHARED_QUERIES = shared_pages<D>::HAS_QUERIES;
    static constexpr int COLUMNS = MIN(D, 128); /* of the values, in one product */
    using score_sums = float[PAGE_TOKENS / 2];
    using value_sums = float[D / COLUMNS][COLUMNS / 2];

    const tile_block<QUERIES> &block;
    shared_pages<D> &memory;
    int number;
    page_ring<D> keys = {memory, 0}, values = {memory, 1};
    int first_query = number * 64 + threadIdx.x % WARPGROUP / WARP * 16 + threadIdx.x % WARP / 4;
    int pages = block.end_page - block.first_page;
    running_softmax<D, 1, PAGE_TOKENS, D> softmax;
    merged_spans<1, D> spans;
    uint32_t queries[SHARED_QUERIES ? 1 : D / 16][4], weights[PAGE_TOKENS / 16][4];

    DEVICE consumer(const tile_block<QUERIES> &block, shared_pages<D> &memory, int number)
        : block(block), memory(memory), number(number) {
    }

    DEVICE void load_queries() {
        int quarter = threadIdx.x % 4;
        UNROLL
        for (int q = 0; q < 2; q++) {
            const half_bits *from = block.prepared(first_query + 8 * q, D);
            if constexpr (SHARED_QUERIES) {
                cached_rows<D> to = {memory.queries[number], nullptr, 16};
                UNROLL
                for (int unit = 0; unit < D / 8; unit += 4)
                    *to.unit(first_query % 64 + 8 * q, unit + quarter) =
                        ((const uint4 *)from)[unit + quarter];
            } else {
                UNROLL
                for (int unit = 0; unit < D / 8; unit++)
                    queries[unit / 2][unit % 2 * 2 + q] = ((const uint32_t *)from)[unit * 4 + quarter];
            }
        }
        if constexpr (SHARED_QUERIES) {
            publish_shared();
            meet(1 + number, WARPGROUP);
        }
    }

    DEVICE void start_scores(int i) {
        uint64_t lines = describe_lines(shared_address(keys.stage(i)));
        begin_products();
        UNROLL
        for (int k = 0; k < D / 16; k++) {
            int offset = k / 4 * (LINE_BYTES / 16) + k % 4 * 2;
            if constexpr (SHARED_QUERIES)
                start_product((score_sums &)softmax.scores,
                              describe_lines(shared_address(memory.queries[number])) + offset, lines + offset,
                              k > 0);
            else
                start_product((score_sums &)softmax.scores, queries[k], lines + offset, k > 0);
        }
        end_product_group();
    }

    DEVICE void start_values(int i) {
        uint64_t lines = describe_lines(shared_address(values.stage(i)), LINE_BYTES);
        begin_products();
        UNROLL
        for (int n = 0; n < PAGE_TOKENS / 16 * (D / COLUMNS); n++) {
            int k = n / (D / COLUMNS), part = n % (D / COLUMNS);
            start_product<true>(((value_sums &)softmax.results)[part], weights[k],
                                lines + k * CACHE_LINE_BYTES + part * (2 * LINE_BYTES / 16), 1);
        }
        end_product_group();
    }

    /* Once the scores are there. Returns whether the results must shrink. */
    DEVICE bool raise_tops(int i) {
        pin((score_sums &)softmax.scores);
        keys.release(i);
        int page = block.first_page + i;
        if (block.needs_mask(page)) {
            UNROLL
            for (int q = 0; q < 2; q++)
                softmax.mask(q, block.visible(first_query + 8 * q), page * PAGE_TOKENS);
        }
        return softmax.raise_tops(block.work.scale * LOG2_E);
    }

    DEVICE void weigh_scores() {
        softmax.weigh_scores(block.work.scale * LOG2_E);
    }

    DEVICE void pin_results() {
        pin((float(&)[D / 2]) softmax.results);
    }

    DEVICE void round_weights() {
        UNROLL
        for (int k = 0; k < PAGE_TOKENS / 16; k++)
            softmax.round_weights(weights[k], 0, 16 * k);
        pin_results();
    }

    DEVICE void await_next(int i) const {
        values.await(i);
        keys.await(min(i + 1, pages - 1));
    }

    DEVICE void await_values(int i) {
        await_products<0>();
        pin_results();
        values.release(i);
    }

    /* These two weigh page i, once its scores and the values of the page before have been started. This one
     * leaves the tensor cores to the other warpgroup meanwhile, which takes the fewest instructions. */
    DEVICE void weigh_after_values(int i, bool ends_span) {
        await_next(i);
        await_values(i - 1);
        if (ends_span) {
            spans.take_totals(softmax);
            spans.take_results(softmax);
        }
        if (raise_tops(i))
            softmax.shrink_results();
        weigh_scores();
    }

    /* Large heads' values take long enough to hide the weighing. */
    DEVICE void weigh_beside_values(int i, bool ends_span) {
        if (ends_span)
            spans.take_totals(softmax);
        await_products<1>();
        bool shrinks = raise_tops(i);
        weigh_scores();
        pin((score_sums &)softmax.scores);
        await_next(i); /* its loop also keeps ptxas from moving the next wait before the weighing */
        await_values(i - 1);
        if (ends_span)
            spans.take_results(softmax);
        else if (shrinks)
            softmax.shrink_results();
    }

    DEVICE void run() {
        int span_pages = block.span_pages(), next_span = block.second_span_page() - block.first_page;
        load_queries();
        keys.await(0);
        start_scores(0);
        await_products<0>();
        raise_tops(0);
        weigh_scores();
        round_weights();
        await_next(0);
#pragma unroll 1
        for (int i = 1; i < pages; i++) {
            start_scores(i);
            start_values(i - 1);
            if constexpr (D <= 128)
                weigh_after_values(i, i == next_span);
            else
                weigh_beside_values(i, i == next_span);
            next_span += i == next_span ? span_pages : 0;
            round_weights();
        }
        start_values(pages - 1);
        await_products<0>();
        pin_results();
        block.finish(softmax, spans, first_query, 0);
    }
};

#endif

template <int D>
__global__ void __launch_bounds__(THREADS, 1) attend_by_warpgroups(const __grid_constant__ attention work) {
#ifdef HAS_WARPGROUPS
    extern __shared__ __align__(1024) uint4 shared[];
    shared_pages<D> &memory = *(shared_pages<D> *)shared;
    const tile_block<QUERIES> block(work);
    if (threadIdx.x < 2 * memory.STAGES) {
        page_ring<D> ring = {memory, (int)threadIdx.x / memory.STAGES};
        init_barrier(ring.full(threadIdx.x), work.cache_bits == 16 ? 1 : FETCHERS);
        init_barrier(ring.empty(threadIdx.x), CONSUMERS * WARPGROUP / WARP);
        init_barrier(shared_address(memory.landed) + 8 * threadIdx.x, 1);
        publish_shared();
    }
    await_earlier_kernels();
    if (block.count <= 0)
        return;
    __syncthreads();
    int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);
    if (warpgroup == 0) {
        lower_registers<40>();
        produce(block, memory);
    } else {
        raise_registers<232>();
        consumer<D>(block, memory, warpgroup - 1).run();
    }
#endif
}

} // namespace

void launch_warpgroup_attention(const gpu *on, const attention *work) {
    with_size(work->head_size, [&](auto size) {
        if constexpr (size.value < MAX_HEAD_SIZE)
            launch<attend_by_warpgroups<size.value>>(on, tile_grid<QUERIES>(*work), THREADS,
                                                     sizeof(shared_pages<size.value>), *work);
    });
}
