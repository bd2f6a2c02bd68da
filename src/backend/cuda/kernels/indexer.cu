/* Scores runs of positions on the tensor cores, and selects each row's best with a radix select. Grids depend
 * only on the number of rows, so a recorded graph serves every depth. */
#include <algorithm>

#include "backend/cuda/kernels/indexer.h"
#include "backend/cuda/kernels/vectors.cuh"

namespace {

constexpr int THREADS = 256, WARPS = THREADS / WARP, MOST_BLOCK_ROWS = 16;

/* A warp's keys, in registers as the left side of its products. Of each 32 values a lane takes eight
 * neighbours, from keys and queries alike, which leaves their products as they are. */
template <int Size> struct warp_keys {
    static constexpr int STEPS = Size / VECTOR_BLOCK, TILES = MAX_INDEXER_SIZE / Size, COUNT = 16 * TILES;
    uint4 eights[2 * TILES][STEPS];
    int lane = threadIdx.x % WARP;

    /* Runs from `end` on repeat the last. */
    DEVICE warp_keys(const indexing &work, int table, int first, int end) {
        auto load = [&](int bits) {
            UNROLL
            for (int i = 0; i < 2 * TILES; i++) {
                int position = min(first + 8 * i + lane / 4 + 1, end) * work.choice.run - 1;
                cached_vector key = paged_vector(work.batch, work.keys, table, position);
                UNROLL
                for (int s = 0; s < STEPS; s++)
                    eights[i][s] =
                        key.eight(min(s * VECTOR_BLOCK, work.keys.size - VECTOR_BLOCK) + lane % 4 * 8, bits);
            }
        };
        /* With the type a constant, no branch separates the loads. */
        if (work.batch.cache_bits == 16)
            load(16);
        else if (work.batch.cache_bits == 8)
            load(8);
        else
            load(4);
    }

    /* One row's scores, of which this lane gets that of key lane / 4 + 8 * (lane % 4), if there is one. */
    DEVICE float score(const uint4 *queries, const float *weights, int octets) const {
        float totals[2 * TILES] = {}, mine = 0;
#pragma unroll 2
        for (int octet = 0; octet < octets; octet++) {
            float sums[TILES][4] = {};
            UNROLL
            for (int s = 0; s < STEPS; s++) {
                uint4 query = queries[(octet * STEPS + s) * WARP + lane];
                UNROLL
                for (int m = 0; m < TILES; m++) {
                    const uint4 &low = eights[2 * m][s], &high = eights[2 * m + 1][s];
                    multiply_add(sums[m], {low.x, high.x, low.y, high.y}, query.x, query.y);
                    multiply_add(sums[m], {low.z, high.z, low.w, high.w}, query.z, query.w);
                }
            }
            float2 weight = ((const float2 *)weights)[octet * 4 + lane % 4];
            UNROLL
            for (int i = 0; i < 4 * TILES; i++)
                totals[i / 2] =
                    fmaf(i % 2 ? weight.y : weight.x, fmaxf(sums[i / 4][i % 4], 0), totals[i / 2]);
        }
        UNROLL
        for (int i = 0; i < 2 * TILES; i++) {
            float total = warp_reduce<4>(totals[i], sum_of());
            mine = lane % 4 == i ? total : mine;
        }
        return mine;
    }
};

/* A score as a word that grows as the score falls. */
DEVICE uint32_t rank_of(float score) {
    uint32_t bits = __float_as_uint(score);
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

/* Brings some rows' queries to shared memory, in the order of warp_keys::score(), and their heads' weights.
 */
template <int Steps>
DEVICE void load_queries(const indexing &work, int row, int rows, uint4 *queries, float *weights) {
    int octets = CEIL_DIV(work.heads, 8), lane = threadIdx.x % WARP;
    for (int i = threadIdx.x / WARP; i < rows * octets; i += WARPS) {
        int own = row + i / octets, head = i % octets * 8 + lane / 4;
        const half_bits *query = work.queries + ((size_t)own * work.heads + head) * work.keys.size;
        UNROLL
        for (int s = 0; s < Steps; s++) {
            bool exists = head < work.heads && s * VECTOR_BLOCK < work.keys.size;
            copy_async(shared_address(queries + (i * Steps + s) * WARP + lane),
                       exists ? query + s * VECTOR_BLOCK + lane % 4 * 8 : work.queries, exists ? 16 : 0);
        }
    }
    end_copy_group();
    for (int i = threadIdx.x; i < rows * octets * 8; i += THREADS) {
        int own = row + i / (octets * 8), head = i % (octets * 8);
        const float *given = work.batch.in + (size_t)own * work.batch.in_stride + work.weight_column;
        weights[i] = head >= work.heads ? 0 : work.weight_column < 0 ? 1 : given[head];
    }
    await_copies<0>();
    __syncthreads();
}

/* A block keeps the queries of some rows of one segment in shared memory, and takes every gridDim.y-th
 * stretch of their keys. */
template <int Size>
__global__ void __launch_bounds__(THREADS, 2)
    score_runs(const __grid_constant__ indexing work, int most_rows) {
    using keys = warp_keys<Size>;
    constexpr int STRETCH = WARPS * keys::COUNT;
    extern __shared__ __align__(128) uint4 shared[];
    int row = blockIdx.x, rows = rows_led(work.batch, row, most_rows), lane = threadIdx.x % WARP;
    const batch_row &at = work.batch.rows[row];
    int table = at.table, end = complete_runs(&work.choice, at.position + rows - 1),
        start = blockIdx.y * STRETCH;
    bool is_idle = !rows || end <= work.choice.most || start >= end;
    /* Keys of earlier batches can be read at once. One block always waits, so that the next kernel does. */
    if (is_idle ? row + start == 0 : start + STRETCH > complete_runs(&work.choice, at.start - 1))
        await_earlier_kernels();
    if (is_idle)
        return;
    int octets = CEIL_DIV(work.heads, 8), row_units = octets * keys::STEPS * WARP;
    float *weights = (float *)(shared + rows * row_units);
    for (int first = start; first < end; first += gridDim.y * STRETCH) {
        int warp_first = first + threadIdx.x / WARP * keys::COUNT, mine = lane / 4 + 8 * (lane % 4);
        keys held(work, table, warp_first, end);
        if (first == start) {
            await_earlier_kernels();
            load_queries<keys::STEPS>(work, row, rows, shared, weights);
        }
        for (int i = 0; i < rows && warp_first < end; i++) {
            float score = held.score(shared + i * row_units, weights + i * octets * 8, octets);
            if (mine < keys::COUNT && warp_first + mine < end)
                work.scores[(size_t)(row + i) * work.score_stride + warp_first + mine] = rank_of(score);
        }
    }
}

constexpr int SELECT_THREADS = 1024, DIGIT_BITS = 12, DIGITS = 1 << DIGIT_BITS;
static_assert(DIGITS == 4 * SELECT_THREADS);

/* The sum over the threads before this one. */
DEVICE int sum_before(int value) {
    __shared__ int of_warp[SELECT_THREADS / WARP];
    int lane = threadIdx.x % WARP, sum = value;
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        int other = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane >= distance ? other : 0;
    }
    __syncthreads();
    if (lane == WARP - 1)
        of_warp[threadIdx.x / WARP] = sum;
    __syncthreads();
    return sum - value + __reduce_add_sync(ALL_LANES, lane < threadIdx.x / WARP ? of_warp[lane] : 0);
}

constexpr uint32_t LAST_RANK = 0xffffffff;

/* A row's ranks. A thread keeps its first batch of them in registers, which is all of a short row's. */
struct row_ranks {
    static constexpr int BATCH = 4;
    const uint4 *ranks;
    int count;
    uint4 kept[BATCH];

    DEVICE row_ranks(const uint32_t *ranks, int count) : ranks((const uint4 *)ranks), count(count) {
        load(kept, threadIdx.x);
    }

    DEVICE void load(uint4 (&fours)[BATCH], int first) const {
        UNROLL
        for (int i = 0; i < BATCH; i++)
            fours[i] = __ldcg(ranks + min(first + i * SELECT_THREADS, (count - 1) / 4));
    }

    /* Calls use(rank, number) for this thread's runs. Up to three that do not exist come last, as the worst.
     */
    template <class Use> DEVICE void each(Use use) const {
        uint4 fours[BATCH];
        memcpy(fours, kept, sizeof fours);
        for (int first = threadIdx.x; 4 * first < count; first += BATCH * SELECT_THREADS) {
            if (first >= SELECT_THREADS)
                load(fours, first);
            UNROLL
            for (int i = 0; i < BATCH; i++) {
                int number = 4 * (first + i * SELECT_THREADS);
                if (number >= count)
                    break;
                UNROLL
                for (int k = 0; k < 4; k++)
                    use(!k || number + k < count ? (&fours[i].x)[k] : LAST_RANK, number + k);
            }
        }
    }
};

struct threshold {
    uint32_t last;
    int wanted, equal; /* of the runs whose key is `last`, if they differ */
};

/* Finds the key that the `wanted` runs with the lowest key_of(rank, number) do not exceed. Each pass finds
 * one more digit of it, until all the runs that share its digits are wanted. */
template <class Key> DEVICE threshold find_threshold(const row_ranks &ranks, int wanted, Key key_of) {
    __shared__ int3 found; /* a digit, the runs with a lower one, and those with it */
    extern __shared__ __align__(128) uint4 shared[];
    int *counts = (int *)shared;
    uint32_t prefix = 0;
#pragma unroll 1
    for (int open = 32, shift;; open = shift) {
        shift = max(open - DIGIT_BITS, 0);
        uint32_t span = LAST_RANK >> (32 - open);
        shared[threadIdx.x] = {};
        __syncthreads();
        ranks.each([&](uint32_t rank, int number) {
            uint32_t offset = key_of(rank, number) - prefix;
            if (offset <= span)
                atomicAdd(counts + (offset >> shift), 1);
        });
        __syncthreads();
        int4 mine = ((const int4 *)counts)[threadIdx.x];
        int before = sum_before(mine.x + mine.y + mine.z + mine.w);
        UNROLL
        for (int i = 0; i < 4; before += (&mine.x)[i++])
            if (before < wanted && wanted <= before + (&mine.x)[i])
                found = {4 * (int)threadIdx.x + i, before, (&mine.x)[i]};
        __syncthreads();
        prefix += (uint32_t)found.x << shift;
        wanted -= found.y;
        if (wanted == found.z || !shift)
            return {prefix + ((1u << shift) - 1), wanted, found.z};
    }
}

__global__ void __launch_bounds__(SELECT_THREADS) select_runs(const __grid_constant__ indexing work) {
    size_t row = blockIdx.x;
    int count = complete_runs(&work.choice, work.batch.rows[row].position);
    await_earlier_kernels();
    if (count <= work.choice.most)
        return;
    row_ranks ranks(work.scores + row * work.score_stride, count);
    threshold best = find_threshold(ranks, work.choice.most, [](uint32_t rank, int) { return rank; });
    /* Of the runs that tie for the last places, the earliest win. */
    uint32_t last_tied = LAST_RANK;
    if (best.wanted < best.equal)
        last_tied = find_threshold(ranks, best.wanted, [&](uint32_t rank, int number) {
                        return rank == best.last ? number : LAST_RANK;
                    }).last;
    auto is_chosen = [&](uint32_t rank, uint32_t number) {
        return rank < best.last || (rank == best.last && number <= last_tied);
    };
    int mine = 0;
    ranks.each([&](uint32_t rank, int number) { mine += is_chosen(rank, number); });
    int32_t *out = work.choice.chosen + row * work.choice.most;
    int place = sum_before(mine);
    ranks.each([&](uint32_t rank, int number) {
        if (is_chosen(rank, number))
            out[place++] = number;
    });
}

template <int Size> void launch_scores(const gpu *on, const indexing &work) {
    int values = indexer_row_values(work.heads, work.keys.size);
    int rows = work.has_long_segments ? std::min(MAX_INDEXER_VALUES / values, MOST_BLOCK_ROWS) : 1;
    int stretches = CEIL_DIV(work.score_stride, WARPS * warp_keys<Size>::COUNT);
    int splits = std::min(CEIL_DIV((rows > 1 ? 8 : 2) * on->processors * rows, work.batch.count), stretches);
    size_t bytes = rows * (values * sizeof(half_bits) + ROUND_UP(work.heads, 8) * sizeof(float));
    launch<score_runs<Size>>(on, dim3(work.batch.count, splits), THREADS, bytes, work, rows);
}

} // namespace

void launch_indexer(const gpu *on, const indexing *work) {
    if (work->keys.size <= MAX_INDEXER_SIZE / 2)
        launch_scores<MAX_INDEXER_SIZE / 2>(on, *work);
    else
        launch_scores<MAX_INDEXER_SIZE>(on, *work);
    launch<select_runs>(on, work->batch.count, SELECT_THREADS, DIGITS * sizeof(int), *work);
}
