/* Attention for the rows of short segments. Many blocks may divide a row's spans (flash decoding), and a few
 * rows of one sequence share a block. Within a span nothing may be reordered, so the warps divide the keys to
 * score them, exchange the weights, and then divide the values' dimensions. One more warp fetches the keys,
 * and another the values. */
#include "backend/cuda/kernels/queries.cuh"
#include "backend/cuda/kernels/warpgroup.cuh"

namespace {

constexpr unsigned WARPS = 8, WORKERS = WARPS * WARP, THREADS = WORKERS + 2 * WARP;
constexpr int UNDIVIDED_PAGES = 6; /* these take one block less time than a merge through global memory */
constexpr unsigned PREFETCHED_PAGES = 4;

/* The pages of one round, which divides every span. */
template <int D> constexpr unsigned PAGES = D <= 128 ? 2 : 1;
/* Blocks that share a processor, if each has 8 * G queries. */
template <int D, int G> constexpr int RESIDENTS = D <= 256 / G ? 2 : 1;

/* Whether the kernel itself stores a row's key and value. */
DEVICE bool stores_own(const attention &work) {
    return is_independent(work) && !work.shared_kv;
}

DEVICE int lone_row(const attention &work, int lone) {
    return is_independent(work) ? lone : work.lone_rows[lone];
}

/* This block's queries, and their spans. Each lone row brings enough blocks for its own queries, and those
 * that its segment does not need are empty. */
struct lone_block : query_block {
    unsigned first_page, end_page, span_size; /* in pages */
    unsigned first_span, spans, splits;
    int number; /* of its first query, among those of all lone rows */

    DEVICE lone_block(const attention &work, int lone, int size, unsigned most_splits)
        : query_block(work, lone_row(work, lone), blockIdx.x % work.kv_heads, size, [&](const batch_row &at) {
              return (int)(((at.position - at.start) * gridDim.x + blockIdx.x) / work.kv_heads);
          }) {
        first_page = visible(0).first / PAGE_TOKENS, end_page = visible(count - 1).last / PAGE_TOKENS + 1;
        span_size = span_pages();
        first_span = first_page / span_size, spans = (end_page - 1) / span_size + 1 - first_span;
        splits = end_page - first_page <= UNDIVIDED_PAGES ? 1 : min(most_splits, spans);
        number =
            (lone - (at.position - at.start)) * work.heads + kv_head * group * (at.end - at.start) + first;
    }

    /* Each query has room for the results of MOST_SPANS. */
    template <int D> DEVICE float *partials(unsigned query) const {
        return work.partials + (size_t)(number + query) * (MOST_SPANS * partial_result<D>::SIZE);
    }

    /* Writes values k and k + 1 of a result. Neighbouring lanes have neighbouring pairs. */
    DEVICE void put(unsigned query, unsigned k, float2 pair, weight_sum sum) const {
        if (work.cache_bits == 4) { /* the steps of running_softmax::rotate() */
            float low = butterfly(butterfly(pair.x, 1), 2), high = butterfly(butterfly(pair.y, 1), 2);
            pair = {butterfly(butterfly(low + high, 4), 8) * ROTATION_SCALE,
                    butterfly(butterfly(low - high, 4), 8) * ROTATION_SCALE};
        }
        result_place to = place(query, sum);
        to.put(k, to.gates ? to.gated(k, pair) : pair);
    }

    /* The same from the spans' results in global memory. `i` counts through all the queries' values. */
    template <int D> DEVICE void merge(unsigned i) const {
        partial_result<D> all(partials<D>(i / D), spans, i % D);
        put(i / D, i % D, all.pair, all);
    }
};

/* The pages that one block takes of those, and the buffers that they pass through. `turn` counts its rounds.
 */
template <int D> struct page_stream {
    uint64_t (*barriers)[2][2]; /* full and empty; of keys and values; of each stage */
    uint4 *buffers;
    bool shares; /* keys and values take one buffer in turn */
    unsigned first_page, end_page;

    HOST_AND_DEVICE unsigned page_units(int bits) {
        return cached_rows<D>::unit_count(bits) + cached_rows<D>::step_bytes(bits) / 16;
    }
    HOST_AND_DEVICE unsigned stages(int bits) {
        return PAGES<D> * D * bits <= 2048 ? 2 : 1;
    }
    HOST_AND_DEVICE unsigned ring_units(int bits) {
        return stages(bits) * PAGES<D> * page_units(bits);
    }

    DEVICE unsigned page(unsigned turn, unsigned p) const {
        return (first_page / PAGES<D> + turn) * PAGES<D> + p;
    }
    DEVICE unsigned turns() const {
        return (end_page - 1) / PAGES<D> + 1 - first_page / PAGES<D>;
    }
    DEVICE bool has(unsigned page) const {
        return page >= first_page && page < end_page;
    }
    /* Where a page lies, from the start of its ring. */
    DEVICE static unsigned offset(unsigned turn, unsigned p, int bits) {
        return ((turn & (stages(bits) - 1)) * PAGES<D> + p) * page_units(bits);
    }
    DEVICE cached_rows<D> buffer(int is_value, unsigned turn, unsigned p, int bits) const {
        uint4 *units = buffers + (is_value && !shares ? ring_units(bits) : 0) + offset(turn, p, bits);
        return {units, (half_bits *)(units + cached_rows<D>::unit_count(bits)), bits};
    }
    DEVICE uint32_t barrier(bool empty, int is_value, unsigned turn, int bits) const {
        return shared_address(&barriers[empty][is_value][turn & (stages(bits) - 1)]);
    }
    DEVICE void await(bool empty, int is_value, unsigned turn, int bits) const {
        await_bulk(barrier(empty, is_value, turn, bits), turn >> (stages(bits) - 1) & 1);
    }
    /* Every lane arrives. If one did for its warp, racecheck could not follow. */
    DEVICE void signal(bool empty, int is_value, unsigned turn, int bits) const {
        arrive(barrier(empty, is_value, turn, bits));
    }
};

/* A whole warp starts a copy. The barrier's phase waits for it, if end_copies() comes before the arrival. */
DEVICE void start_copy(void *to, const void *from, int bytes, [[maybe_unused]] uint32_t barrier,
                       [[maybe_unused]] bool is_read_once) {
#ifdef HAS_WARPGROUPS
    if (threadIdx.x % WARP == 0 && bytes) {
        asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
        copy_bytes(shared_address(to), from, bytes, barrier, cache_policy(is_read_once));
    }
#else
#pragma unroll 4
    for (int at = threadIdx.x % WARP * 16; at < bytes; at += WARP * 16)
        copy_async(shared_address(to) + at, (const uint8_t *)from + at);
#endif
}

DEVICE void end_copies() {
#ifndef HAS_WARPGROUPS
    end_copy_group();
    await_copies<0>();
#endif
}

/* A whole warp starts copying the first `rows` of a page. The others, which may hold NaN, read as zeros. */
template <int D>
DEVICE void fetch_page(cached_rows<D> to, cached_rows<D> from, int rows, uint32_t barrier,
                       bool is_read_once) {
    int bits = from.bits, lane = threadIdx.x % WARP, width = from.line_units();
    if (rows >= PAGE_TOKENS) {
        start_copy(to.units, from.units, from.unit_count(bits) * 16, barrier, is_read_once);
        return start_copy(to.steps, from.steps, from.step_bytes(bits), barrier, is_read_once);
    }
#pragma unroll 1
    for (int line = 0; line < from.unit_count(bits); line += PAGE_TOKENS * width)
        start_copy(to.units + line, from.units + line, rows * width * 16, barrier, is_read_once);
    if (bits < 16) {
        UNROLL
        for (int n = 0; n < from.ROW_STEPS; n++) {
            int i = n * WARP + lane;
            ((uint32_t *)to.steps)[i] =
                2 * i < rows * from.ROW_STEPS ? __ldcg((const uint32_t *)from.steps + i) : 0;
        }
        return;
    }
#pragma unroll 1
    for (int i = rows * width + lane; i < PAGE_TOKENS * width; i += WARP) {
        UNROLL
        for (int line = 0; line < D / 64; line++)
            to.units[line * PAGE_TOKENS * width + i] = {};
    }
}

/* The warp that fetches a block's keys, or its values. */
template <int D> struct fetcher {
    const lone_block &block;
    const page_stream<D> &pages;
    int is_value;
    const attention &work = block.work;
    int bits = work.cache_bits;
    int end = block.at.end - stores_own(work); /* of the positions in the cache */
    /* A long sequence's pages would push all else out of the L2 cache. */
    bool is_read_once = block.splits > 1;

    /* What earlier batches wrote is fetched without waiting for earlier kernels. */
    DEVICE void fetch(unsigned turn) const {
        uint8_t *heads[PAGES<D>];
        UNROLL
        for (unsigned p = 0; p < PAGES<D>; p++)
            heads[p] = block.cached(min(max(pages.page(turn, p), pages.first_page), pages.end_page - 1));
        if (turn == pages.stages(bits) ||
            (!stores_own(work) && pages.page(turn + 1, 0) * PAGE_TOKENS > block.at.start))
            await_earlier_kernels_for_next_too();
        if (pages.shares && (is_value || turn))
            pages.await(true, !is_value, turn - !is_value, bits);
        else if (turn >= pages.stages(bits))
            pages.await(true, is_value, turn - pages.stages(bits), bits);
        UNROLL
        for (unsigned p = 0; p < PAGES<D>; p++)
            if (pages.has(pages.page(turn, p)))
                fetch_page(pages.buffer(is_value, turn, p, bits),
                           cached_rows<D>::of(heads[p], is_value, bits),
                           end - pages.page(turn, p) * PAGE_TOKENS,
                           pages.barrier(false, is_value, turn, bits), is_read_once);
        end_copies();
        pages.signal(false, is_value, turn, bits);
    }

    DEVICE void prefetch_page([[maybe_unused]] uint8_t *head) const {
#ifdef HAS_WARPGROUPS
        cached_rows<D> from = cached_rows<D>::of(head, is_value, bits);
        prefetch_bytes(from.units, from.unit_count(bits) * 16, cache_policy(is_read_once));
#endif
    }

    /* A round takes less time than a copy from device memory, so the first pages that find no room in the
     * ring come as far as the L2 cache. */
    DEVICE void prefetch_later_rounds() const {
        unsigned lane = threadIdx.x % WARP, page = pages.page(pages.stages(bits), lane);
        if (lane < PREFETCHED_PAGES && page < pages.end_page)
            prefetch_page(block.cached(page));
    }

    /* Blocks of equal length start and end together, and memory would be idle in between. So this brings the
     * first round of the block that will take this one's place into the L2 cache. */
    DEVICE void prefetch_successor(int lone, int size) const {
        lone_block next(work, lone, size, 1);
        unsigned page = next.first_page + threadIdx.x % WARP;
        if (next.count > 0 && threadIdx.x % WARP < PAGES<D> && page + 1 < next.end_page)
            prefetch_page(next.cached(page));
    }

    /* Writes what the workers have prepared to the cache. Their release of the last keys shows that it is
     * there. */
    DEVICE void store_own(const coded_head<D> &own) const {
        cached_rows<D> to = cached_rows<D>::of(block.cached(pages.end_page - 1), is_value, bits);
        pages.await(true, 0, pages.turns() - 1, bits);
        own.store(to, (unsigned)end % PAGE_TOKENS);
    }
};

/* The start of shared memory, for 8 * G queries. The buffers for keys and values follow. */
template <int D, int G> struct alignas(128) exchange {
    uint4 queries[G * D];
    float4 bests[8 * G][WARPS / 4]; /* each warp's best score */
    /* For each 32 keys: the weights as multiply() takes them, and for each 8 queries the sums of a lane's
     * pairs. */
    uint4 weights[G][2 * PAGES<D>][WARP];
    float4 sums[G][2 * PAGES<D>][WARP];
    float merged[8 * G][partial_result<D>::SIZE]; /* if the block has all the spans */
    coded_head<D> own[2][WARP];                   /* the row's key and value */
    uint64_t barriers[2][2][2];
    bool is_last;
};

DEVICE void meet_workers() {
    meet(1, WORKERS);
}

/* A warp's share of one span. A lane has queries lane / 4 + 8 * q, for q below G. */
template <int D, int G, int Bits> struct span_worker {
    static constexpr int M = (G + 1) / 2, PLANES = 16 / Bits;
    static constexpr int UNITS = D / 8 / WARPS; /* of the values */
    static constexpr int ROW_UNITS = MIN(D / 8 / PLANES, 8), LINE_UNITS = PAGE_TOKENS * ROW_UNITS;

    const lone_block &block;
    const page_stream<D> &pages;
    exchange<D, G> &memory;
    const key_range (&visible)[G];
    bool has_own; /* the row's own key and value belong in the last round */

    unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    unsigned first_key = warp * 8 * PAGES<D>; /* in a round, of those that this warp scores */
    float scores[M][PAGES<D>][4] = {};
    float top[G] = {}, shrink[PAGES<D>][G] = {};
    float total[G] = {}; /* only warp 0 keeps it */
    float results[M][UNITS][4] = {};

    /* Multiplies 32 columns of the queries' rows by 32 rows, in two steps. `left` has each 16 queries' two
     * fragments. If there are only 8 queries, its one fragment has the second step in the rows of the others.
     */
    template <int Count>
    DEVICE static void multiply(float (&sums)[M][Count][4], int n, const uint32_t (&left)[G][4],
                                const uint32_t (&right)[4]) {
        UNROLL
        for (int i = 0; i < G; i++)
            multiply_add(sums[i / 2][n], left[i], right[i % 2 * 2], right[i % 2 * 2 + 1]);
        if (G == 1)
            multiply_add(sums[0][n], {left[0][1], left[0][1], left[0][3], left[0][3]}, right[2], right[3]);
    }

    /* The swizzles repeat after 8 rows and 8 units, so few addresses need registers. */
    DEVICE void score(unsigned turn) {
        cached_rows<D> keys = pages.buffer(0, turn, first_key / PAGE_TOKENS, Bits);
        const half_bits *steps = keys.step(first_key % PAGE_TOKENS + lane / 4, 0);
        shared_rows<D> queries = {memory.queries};
        uint32_t codes[PAGES<D>][4];
        UNROLL
        for (int i = 0; i < M * PAGES<D> * 4; i++)
            scores[i / 4 / PAGES<D>][i / 4 % PAGES<D>][i % 4] = 0;
        UNROLL
        for (int unit = 0; unit < D / 8; unit += 4) {
            uint32_t query[G][4];
            UNROLL
            for (int i = 0; i < G; i++) {
                unsigned column = unit % 8 + lane / 16 + 2 * (G > 1 ? i % 2 : lane / 8 % 2);
                load_matrices(query[i],
                              queries.unit(lane % (G > 1 ? 16 : 8), column) + i / 2 * 2 * D + unit / 8 * 8);
            }
            UNROLL
            for (int n = 0; n < PAGES<D>; n++) {
                int stored = unit / PLANES;
                if (unit / 4 % PLANES == 0)
                    load_matrices(codes[n], keys.unit(lane % 8, (stored + lane / 8) % ROW_UNITS) +
                                                (first_key % PAGE_TOKENS + 8 * n) * ROW_UNITS +
                                                stored / 8 * LINE_UNITS);
                uint32_t step = Bits < 16 ? repeat_half(steps[8 * n * keys.ROW_STEPS + unit / 4], 0) : 0,
                         key[4];
                UNROLL
                for (int i = 0; i < 4; i++)
                    key[i] = widen(codes[n][(unit + i) / PLANES % 4], i % PLANES, step, Bits);
                multiply(scores, n, query, key);
            }
        }
    }

    /* Masks the scores, and tells the other warps the best. */
    DEVICE void share_bests(unsigned turn) {
        int first = pages.page(turn, 0) * PAGE_TOKENS + first_key + lane % 4 * 2;
        auto each_score = [&](int q, auto change) {
            UNROLL
            for (int i = 0; i < 2 * PAGES<D>; i++)
                change(first + i / 2 * 8 + i % 2, scores[q / 2][i / 2][q % 2 * 2 + i % 2]);
        };
        if (block.work.relative_bias) {
            UNROLL
            for (int q = 0; q < G; q++) {
                position_bias biased = block.bias(lane / 4 + 8 * q);
                each_score(q, [&](int key, float &score) { score = biased(key, score); });
            }
        }
        UNROLL
        for (int q = 0; q < G; q++) {
            float best = -INFINITY;
            each_score(q, [&](int key, float &score) {
                score = visible[q].has(key) ? score : -INFINITY;
                best = fmaxf(best, score);
            });
            best = warp_reduce<4>(best, max_of());
            if (lane % 4 == 0)
                ((float *)memory.bests[lane / 4 + 8 * q])[warp] = best;
        }
    }

    DEVICE void share_weights() {
        float scale = block.work.scale * LOG2_E;
        UNROLL
        for (int q = 0; q < G; q++) {
            float bests[2], own_top = 0;
            UNROLL
            for (int i = 0; i < 2; i++) {
                float4 four = memory.bests[lane / 4 + 8 * q][i];
                bests[i] = fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w));
            }
            UNROLL
            for (int p = 0; p < PAGES<D>; p++) {
                float raised =
                    raised_top(top[q], (PAGES<D> == 2 ? bests[p] : fmaxf(bests[0], bests[1])) * scale);
                shrink[p][q] = power_of_two(top[q] - raised);
                top[q] = raised;
                own_top = first_key / PAGE_TOKENS == p ? raised : own_top;
            }
            unsigned step = first_key / 16 % 2, fragment = G > 1 ? q / 2 * 2 + step : 0,
                     side = G > 1 ? q % 2 : step;
            UNROLL
            for (int n = 0; n < PAGES<D>; n++) {
                const float *pair = &scores[q / 2][n][q % 2 * 2];
                float low = weight_of(pair[0], scale, own_top), high = weight_of(pair[1], scale, own_top);
                unsigned eighth = first_key / 8 % 4 + n;
                ((uint32_t *)&memory.weights[fragment][first_key / 32][lane])[eighth % 2 * 2 + side] =
                    weight_pair(low, high);
                ((float *)&memory.sums[q][first_key / 32][lane])[eighth] = low + high;
            }
        }
    }

    DEVICE void add_values(unsigned turn, unsigned p, const float (&factors)[G]) {
        cached_rows<D> values = pages.buffer(1, turn, p, Bits);
        UNROLL
        for (int i = 0; i < 2 * G * UNITS; i++) {
            int q = i / (2 * UNITS);
            results[q / 2][i / 2 % UNITS][q % 2 * 2 + i % 2] *= factors[q];
        }
        UNROLL
        for (int row = 0; row < PAGE_TOKENS; row += 32) {
            uint32_t weights[G][4], codes[4], steps[4] = {};
            UNROLL
            for (int q = 0; q < G; q++) {
                uint4 four = memory.weights[q][2 * p + row / 32][lane];
                weights[q][0] = four.x, weights[q][1] = four.y, weights[q][2] = four.z,
                weights[q][3] = four.w;
            }
            UNROLL
            for (int n = 0; n < UNITS; n++) {
                unsigned unit = warp * UNITS + n;
                if (n % PLANES == 0)
                    load_transposed(codes, values.unit(lane, unit / PLANES) + row * ROW_UNITS);
                uint32_t value[4];
                UNROLL
                for (int i = 0; i < 4; i++) {
                    const half_bits *step =
                        values.step(lane % 4 * 2, unit) + (row + 8 * i) * values.ROW_STEPS;
                    if (Bits < 16 && n % 4 == 0)
                        steps[i] = pick_bytes(step[0], step[values.ROW_STEPS], 0x5410);
                    value[i] = widen(codes[i], unit % PLANES, steps[i], Bits);
                }
                multiply(results, n, weights, value);
            }
        }
    }

    DEVICE void add_totals() {
        UNROLL
        for (int i = 0; i < 2 * PAGES<D> * G; i++) {
            int q = i % G, part = i / G;
            float4 four = memory.sums[q][part][lane];
            total[q] =
                (part % 2 ? total[q] : total[q] * shrink[part / 2][q]) + four.x + four.y + four.z + four.w;
        }
    }

    DEVICE void insert_own(int is_value, unsigned turn) const {
        unsigned position = block.at.position;
        if (warp == WARPS - 1)
            memory.own[is_value][lane].store(
                pages.buffer(is_value, turn, position / PAGE_TOKENS % PAGES<D>, Bits),
                position % PAGE_TOKENS);
    }

    /* Without the fence, the next copy could overtake loads that nothing has used yet. */
    DEVICE void release(int is_value, unsigned turn) const {
#ifdef HAS_WARPGROUPS
        if (turn + 1 < pages.turns() || pages.shares)
            publish_shared();
#endif
        pages.signal(true, is_value, turn, Bits);
    }

    DEVICE void attend(unsigned turn) {
        bool inserts = has_own && turn + 1 == pages.turns();
        pages.await(false, 0, turn, Bits);
        if (inserts) {
            insert_own(0, turn);
            meet_workers();
        }
        score(turn);
        release(0, turn);
        share_bests(turn);
        meet_workers();
        share_weights();
        pages.await(false, 1, turn, Bits);
        if (inserts)
            insert_own(1, turn);
        meet_workers();
        if (pages.has(pages.page(turn, 0)) && pages.has(pages.page(turn, PAGES<D> - 1))) {
            UNROLL
            for (int p = 0; p < PAGES<D>; p++)
                add_values(turn, p, shrink[p]);
        } else if (PAGES<D> > 1) {
            bool second = !pages.has(pages.page(turn, 0));
            float factors[G];
            UNROLL
            for (int q = 0; q < G; q++)
                factors[q] = second ? shrink[PAGES<D> - 1][q] : shrink[0][q];
            add_values(turn, second, factors);
        }
        release(1, turn);
        if (warp == 0)
            add_totals();
    }

    /* Writes a query's partial result, merged into the earlier spans' if that is there already. */
    DEVICE void end_span(int q, float *to, weight_sum &sum, bool merges) const {
        merge_factors factors = sum.merge(top[q], warp_reduce<4>(total[q], sum_of()));
        if (lane / 4 + 8 * q >= block.count)
            return;
        float2 *pairs = (float2 *)to + warp * UNITS * 4 + lane % 4;
        UNROLL
        for (int n = 0; n < UNITS; n++) {
            const float *pair = &results[q / 2][n][q % 2 * 2];
            float2 earlier = merges ? pairs[4 * n] : float2{};
            pairs[4 * n] = {factors(earlier.x, pair[0]), factors(earlier.y, pair[1])};
        }
        if (warp == 0)
            ((float2 *)(to + D))[lane % 4] = {sum.top, sum.total};
    }

    /* Goes through the block's spans, of which the first is number `span` of its queries'. */
    DEVICE void run(unsigned span) {
        weight_sum sums[G];
        unsigned turns = pages.turns();
#pragma unroll 1
        for (unsigned turn = 0; turn < turns; span++) {
            UNROLL
            for (int q = 0; q < G; q++)
                top[q] = NO_SCORE, total[q] = 0;
            UNROLL
            for (int i = 0; i < M * UNITS * 4; i++)
                results[i / 4 / UNITS][i / 4 % UNITS][i % 4] = 0;
            unsigned end = min(turns, (block.first_span + span + 1) * block.span_size / PAGES<D> -
                                          pages.first_page / PAGES<D>);
#pragma unroll 1
            do
                attend(turn);
            while (++turn < end);
            UNROLL
            for (int q = 0; q < G; q++) {
                weight_sum alone;
                if (block.splits == 1)
                    end_span(q, memory.merged[lane / 4 + 8 * q], sums[q], span);
                else
                    end_span(q, block.partials<D>(lane / 4 + 8 * q) + span * partial_result<D>::SIZE, alone,
                             false);
            }
        }
    }
};

/* Waits for earlier kernels, and brings the block's queries to shared memory. Independent rows skip
 * prepare_heads(), so `own` may ask for their key and value too. */
template <int D>
DEVICE void load_queries(const lone_block &block, shared_rows<D> to, coded_head<D> (*own)[WARP]) {
    const attention &work = block.work;
    if (!is_independent(work)) {
        await_earlier_kernels_for_next_too();
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < block.count * (D / 8); i += WORKERS)
            *to.unit(i / (D / 8), i % (D / 8)) =
                __ldcg((const uint4 *)block.prepared(i / (D / 8), D) + i % (D / 8));
        return;
    }
    lane_rope<D> rope(work);
    int row = block.first_row, first_head = block.head(0);
    /* The key and the value count as -2 and -1. */
    int i = (int)(threadIdx.x / WARP) - (own ? 2 : 0);
    auto head_at = [&](int i) {
        return i < 0 ? work.heads + (i + 2) * work.kv_heads + block.kv_head
                     : first_head + min(i, block.count - 1);
    };
    await_earlier_kernels_for_next_too();
    rope.load(work, row);
    warp_head<D> prepared(work, rope, row, head_at(i));
#pragma unroll 1
    for (; i < block.count; i += WARPS) {
        int head = head_at(i);
        warp_head<D> next(work, rope, row, head_at(i + WARPS)); /* its loads overlap with this head's work */
        prepared.prepare(work, rope, row, head);
        if (i < 0)
            own[i + 2][threadIdx.x % WARP] = prepared.coded(work.cache_bits);
        else
            prepared.each([&](unsigned k, half_bits value) { to.value(i, k) = value; });
        prepared = next;
    }
}

/* Whether the block's other splits have all written their results. */
DEVICE bool is_last_to_arrive(const lone_block &block, bool &answer) {
    meet_workers();
    if (threadIdx.x == 0) {
        unsigned before;
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(before)
                     : "l"(block.work.arrivals + block.number), "r"(block.splits - 1)
                     : "memory");
        answer = before == block.splits - 1;
    }
    meet_workers();
    return answer;
}

/* Blocks with nothing to do need not wait for earlier kernels, since the grid's first block does. */
template <int D, int G>
__global__ void __launch_bounds__(THREADS, RESIDENTS<D, G>)
    attend_alone(const __grid_constant__ attention work, bool shares_buffer, int resident_rows) {
    extern __shared__ __align__(128) uint4 shared[];
    exchange<D, G> &memory = *(exchange<D, G> *)shared;
    /* Most splits of a short sequence have nothing to do, and the next kernel is waiting for their place. */
    if (blockIdx.z && blockIdx.z * LEAST_SPAN >= work.rows[lone_row(work, blockIdx.y)].end)
        return;
    if (threadIdx.x < 8) /* a fetcher fills a buffer, and every worker empties it */
        init_barrier(shared_address(memory.barriers) + 8 * threadIdx.x, threadIdx.x < 4 ? WARP : WORKERS);
    const lone_block block(work, blockIdx.y, 8 * G, gridDim.z);
    if (block.count <= 0 || blockIdx.z >= block.splits)
        return;
    unsigned span = 0, end_span = block.spans;
    if (block.splits > 1)
        span = blockIdx.z * block.spans / block.splits,
        end_span = (blockIdx.z + 1) * block.spans / block.splits;
    const page_stream<D> pages = {memory.barriers, (uint4 *)(&memory + 1), shares_buffer,
                                  max(block.first_page, (block.first_span + span) * block.span_size),
                                  min(block.end_page, (block.first_span + end_span) * block.span_size)};
    __syncthreads();
    unsigned warp =
        __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0); /* so that ptxas knows that it is uniform */
    bool has_own = stores_own(work) && pages.end_page == block.end_page;
    if (warp >= WARPS) {
        const fetcher<D> fetching = {block, pages, (int)(warp - WARPS)};
#pragma unroll 1
        for (unsigned turn = 0; turn < pages.turns(); turn++)
            fetching.fetch(turn);
        if (gridDim.z == 1 && blockIdx.y + resident_rows < gridDim.y)
            fetching.prefetch_successor(blockIdx.y + resident_rows, 8 * G);
        await_earlier_kernels_for_next_too();
        if (has_own)
            fetching.store_own(memory.own[warp - WARPS][threadIdx.x % WARP]);
        return;
    }

    if (warp >= WARPS - 2 && work.segment_count == 1)
        fetcher<D>{block, pages, (int)(warp % 2)}.prefetch_later_rounds();
    for (unsigned i = block.count * (D / 8) + threadIdx.x; i < G * D; i += WORKERS)
        memory.queries[i] = {};
    key_range visible[G];
    UNROLL
    for (int q = 0; q < G; q++)
        visible[q] = block.visible(threadIdx.x % WARP / 4 + 8 * q);
    preload_argument(work);
    if (threadIdx.x < 3 * WARP && work.norms[threadIdx.x / WARP].weight)
        prefetch(work.norms[threadIdx.x / WARP].weight + threadIdx.x % WARP * work.head_size / WARP);
    load_queries<D>(block, {memory.queries}, has_own ? memory.own : nullptr);
    meet_workers();
    with_bits(work.cache_bits, [&](auto bits) {
        span_worker<D, G, bits.value>{block, pages, memory, visible, has_own}.run(span);
    });
    if (block.splits == 1) {
        meet_workers();
#pragma unroll 1
        for (unsigned i = 2 * threadIdx.x; i < block.count * D; i += 2 * WORKERS) {
            const float *all = memory.merged[i / D];
            block.put(i / D, i % D, *(const float2 *)(all + i % D), {all[D], all[D + 1]});
        }
    } else if (is_independent(work) && is_last_to_arrive(block, memory.is_last)) {
#pragma unroll 1
        for (unsigned i = 2 * threadIdx.x; i < block.count * D; i += 2 * WORKERS)
            block.merge<D>(i);
    }
    if (work.heads * work.head_size % TILE_INPUTS && is_independent(work) && blockIdx.x + blockIdx.z == 0)
        clear_padding(result_row(work, block.first_row), work.heads * work.head_size, threadIdx.x, WORKERS);
}

/* The queries of several rows have too many partial results for one block to merge. */
template <int D>
__global__ void __launch_bounds__(WORKERS)
    merge_spans(const __grid_constant__ attention work, int size, int splits) {
    const lone_block block(work, blockIdx.y, size, splits);
    await_earlier_kernels();
    int i = 2 * (blockIdx.z * WORKERS + threadIdx.x);
    if (block.splits > 1 && i < block.count * D)
        block.merge<D>(i);
}

/* As many blocks for each sequence as the processors hold at once. */
int splits_for(const gpu *on, const attention &work, int queries, int residents) {
    if (work.bidirectional || work.lone_count > MOST_DIVIDED_ROWS)
        return 1;
    int blocks =
        MAX(MIN(work.lone_count, work.segment_count), CEIL_DIV(work.lone_count * work.group, queries));
    return MAX(1, MIN(residents * on->processors / (blocks * work.kv_heads), USUAL_SPANS));
}

template <int D, int G> void launch_sized(const gpu *on, const attention &work) {
    int ring = page_stream<D>::ring_units(work.cache_bits) * 16, fixed = sizeof(exchange<D, G>);
    bool shares = fixed + 2 * ring > on->block_shared;
    int splits = splits_for(on, work, 8 * G, RESIDENTS<D, G>);
    dim3 grid(work.kv_heads * CEIL_DIV(work.group, 8 * G), work.lone_count, splits);
    int resident_rows = CEIL_DIV((RESIDENTS<D, G>)*on->processors, (int)grid.x);
    launch<attend_alone<D, G>>(on, grid, THREADS, fixed + (shares ? 1 : 2) * ring, work, shares,
                               resident_rows);
    grid.z = 8 * G * D / (2 * WORKERS);
    if (splits > 1 && !is_independent(work))
        launch<merge_spans<D>>(on, grid, WORKERS, 0, work, 8 * G, splits);
}

} // namespace

void launch_lone_attention(const gpu *on, const attention *work) {
    /* A block suits the average segment. Beside a prompt, the others are taken to have a row each. */
    int queries = work->group * (work->tile_count ? 1 : CEIL_DIV(work->lone_count, work->segment_count));
    with_size(work->head_size, [&](auto size) {
        constexpr int D = size.value, MOST = D <= 256 ? 2 : 1;
        (queries <= 8 ? launch_sized<D, 1> : launch_sized<D, MOST>)(on, *work);
    });
}
