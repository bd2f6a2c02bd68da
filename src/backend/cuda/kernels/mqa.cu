/* One kernel for prompts, drafts and decoding. A block has 64 queries, which stay in registers, and gathers
 * their keys into shared memory a tile at a time.
 *
 * The results of 64 queries fill the registers of eight warps, so the block has two halves of four. Each
 * multiplies half of the dimensions of queries and keys. They exchange those partial scores, both take the
 * same softmax, and each sums half of the values' dimensions. */
#include "backend/cuda/kernels/mqa.cuh"
#include "backend/cuda/kernels/warpgroup.cuh"

namespace {

constexpr int THREADS = 2 * WARPGROUP;
/* A tile is cut into chunks of 64 dimensions, each with a swizzled line of 128 bytes a key. */
constexpr int CHUNKS = MAX_VECTOR_SIZE / 64, CHUNK_UNITS = MQA_KEYS * 8, TILE_UNITS = CHUNKS * CHUNK_UNITS;
constexpr int HALF_CHUNKS = MQA_MAX_VALUE_SIZE / 64 / 2;
constexpr int STEPS = MAX_VECTOR_SIZE / 16 / 2; /* products that make a half's scores */
constexpr int SCORES = MQA_KEYS / 2;            /* of a thread */
static_assert(CHUNK_UNITS == THREADS && CHUNKS == 2 * HALF_CHUNKS + 1);
static_assert(MQA_MAX_PAIRED_SIZE == 64 * HALF_CHUNKS && MQA_QUERIES == 2 * MQA_KEYS);

/* Warpgroups' products run behind the code's back, so a tile and the exchanged scores must last longer. */
template <bool Warpgroups> constexpr int STAGES = Warpgroups ? 5 : 2;
constexpr int EXCHANGE_UNITS = THREADS * SCORES / 4;
template <bool Warpgroups>
constexpr int SHARED_BYTES = (STAGES<Warpgroups> * TILE_UNITS + (1 + Warpgroups) * EXCHANGE_UNITS) * 16;

extern __shared__ __align__(1024) uint4 shared[];

DEVICE uint4 *unit_in(uint4 *tile, int chunk, int line, int unit) {
    return tile + chunk * CHUNK_UNITS + line * 8 + (unit ^ line % 8);
}

/* A thread copies the same unit of the same line, in every chunk. */
DEVICE uint4 *own_unit(uint4 *tile, int chunk) {
    return unit_in(tile, chunk, threadIdx.x / 8, threadIdx.x % 8);
}

/* Each half has four chunks to itself, and half of the last. */
struct half_step {
    int chunk, unit;

    DEVICE half_step(int half, int step)
        : chunk(step < 4 * HALF_CHUNKS ? half * HALF_CHUNKS + step / 4 : CHUNKS - 1),
          unit(step % 4 * 2 + (step < 4 * HALF_CHUNKS ? 0 : half * 4)) {
    }
};

/* What a block works on: one split of some heads of one row, or of a KV head's queries in some rows. Later
 * rows see more keys, so they start first. */
struct block_task {
    const mqa &work;
    int row = gridDim.y - 1 - blockIdx.y, kv_head = blockIdx.x % work.kv_heads;
    int group = work.heads / work.kv_heads, skipped = blockIdx.x / work.kv_heads * MQA_QUERIES;
    int position = work.batch.rows[row].position, table = work.batch.rows[row].table;
    int queries, least, keys; /* the last two are what its first and its last row see */

    DEVICE block_task(const mqa &work) : work(work) {
        int unselective = (work.choice.most + 1) * work.choice.run - 1 - position;
        int rows = unselective > 0 ? min(rows_led(work.batch, row, work.block_rows), unselective) : 1;
        queries = min(rows * group - skipped, MQA_QUERIES);
        least = keys_seen(work, position);
        keys = rows ? least + rows - 1 : 0;
    }

    /* A query's number among all those of the rows. */
    DEVICE size_t number_of(int query) const {
        return (size_t)(row + query / group) * work.heads + kv_head * group + skipped + query % group;
    }

    /* The first key of the block's tile number i. */
    DEVICE int first_key(int i) const {
        int deal = (i >> work.deal_bits) * work.splits + blockIdx.z;
        return ((deal << work.deal_bits) + (i & ((1 << work.deal_bits) - 1))) * MQA_KEYS;
    }

    DEVICE cached_vector windowed(int back) const {
        const key_window &window = work.window;
        const batch_row &at = work.batch.rows[row];
        return position - back < at.start
                   ? ring_vector(work, at.state, position - back)
                   : vector_in(window.fresh, 0, 0, work.batch.first + row - back, work.batch.cache_bits);
    }

    /* Without a window, the chosen runs are followed by the incomplete one. */
    DEVICE cached_vector locate(int key) const {
        const selection &choice = work.choice;
        int recent = min(position + 1, work.window.size);
        if (key < recent)
            return windowed(key);
        key = recent ? (key - recent + 1) * choice.run - 1 : key;
        int runs = complete_runs(&choice, position), run = key >> choice.run_bits;
        if (runs > choice.most) {
            int taken = run < choice.most ? choice.chosen[(size_t)row * choice.most + run] : runs;
            key += (taken - run) * choice.run;
        }
        return paged_vector(work.batch, work.keys, table, key, kv_head);
    }

    /* Starts filling a tile with keys. Those past the last, and dimensions past the last, are zeros. */
    DEVICE void fetch_keys(uint4 *tile, int first) const {
        int key = first + threadIdx.x / 8, size = key < keys ? work.keys.size : 0,
            bits = work.batch.cache_bits;
        cached_vector from = locate(min(key, keys - 1));
        int k = threadIdx.x % 8 * 8, second = work.paired ? 0 : MQA_MAX_PAIRED_SIZE;
        /* Calls use(whether this thread's unit exists, its place from the key's start). */
        auto each = [&](int chunk, auto use) {
            int within = (chunk < HALF_CHUNKS ? chunk : chunk - HALF_CHUNKS) * 64;
            if (chunk < HALF_CHUNKS)
                use(within < size - k, k + within);
            else
                use(within < size - k - second,
                    k + within + (work.paired ? PAGE_TOKENS * work.keys.size : second));
        };
        if (bits == 16) {
            UNROLL
            for (int chunk = 0; chunk < CHUNKS; chunk++)
                each(chunk, [&](bool exists, int place) {
                    copy_async(shared_address(own_unit(tile, chunk)), (const half_bits *)from.codes + place,
                               exists ? 16 : 0);
                });
            return;
        }
        auto decode = [&](int known_bits) {
#pragma unroll 3
            for (int chunk = 0; chunk < CHUNKS; chunk++)
                each(chunk, [&](bool exists, int place) {
                    uint4 eight = from.eight(exists ? place : 0, known_bits);
                    *own_unit(tile, chunk) = exists ? eight : uint4{};
                });
        };
        if (bits == 8)
            decode(8);
        else
            decode(4);
    }
};

/* A thread's share of the products. As multiply_add() lays them out, it has two of its warp's 16 queries. */
template <bool Warpgroups> struct running_attention {
    int half, lane = threadIdx.x % WARP;
    uint32_t queries[STEPS][4];
    float scores[SCORES], results[2][64] = {};
    float top[2] = {NO_SCORE, NO_SCORE}, total[2] = {};

    /* The block's queries fill its first two tiles. */
    DEVICE void load_queries() {
        int query = threadIdx.x % WARPGROUP / WARP * 16 + lane % 16;
        UNROLL
        for (int step = 0; step < STEPS; step++) {
            half_step at(half, step);
            load_matrices(queries[step], unit_in(shared + query / MQA_KEYS * TILE_UNITS, at.chunk,
                                                 query % MQA_KEYS, at.unit + lane / 16));
        }
    }

    DEVICE static float (&four_of(float *sums, int i))[4] {
        return *(float(*)[4])(sums + 4 * i);
    }

    DEVICE void start_scores(uint4 *tile) {
        if constexpr (Warpgroups) {
#ifdef HAS_WARPGROUPS
            uint64_t lines = describe_lines(shared_address(tile));
            begin_products();
            UNROLL
            for (int step = 0; step < STEPS; step++) {
                half_step at(half, step);
                start_product(scores, queries[step], lines + at.chunk * CHUNK_UNITS + at.unit, step > 0);
            }
            end_product_group();
#endif
        } else {
            UNROLL
            for (int i = 0; i < SCORES; i++)
                scores[i] = 0;
            UNROLL
            for (int i = 0; i < STEPS * MQA_KEYS / 16; i++) {
                int step = i / 2, n = i % 2 * 2;
                half_step at(half, step);
                uint32_t key[4];
                load_matrices(
                    key, unit_in(tile, at.chunk, 8 * n + lane % 8 + lane / 16 * 8, at.unit + lane / 8 % 2));
                multiply_add(four_of(scores, n), queries[step], key[0], key[1]);
                multiply_add(four_of(scores, n + 1), queries[step], key[2], key[3]);
            }
        }
    }

    DEVICE void await_sums() {
#ifdef HAS_WARPGROUPS
        if constexpr (Warpgroups) {
            await_products<0>();
            pin(scores), pin(results[0]), pin(results[1]);
        }
#endif
    }

    /* Adds the other half's scores. The block meets at a barrier here. */
    DEVICE void exchange(float4 *room) {
        UNROLL
        for (int i = 0; i < SCORES; i += 4)
            room[i / 4 * THREADS + threadIdx.x] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
        __syncthreads();
        UNROLL
        for (int i = 0; i < SCORES; i += 4) {
            float4 other = room[i / 4 * THREADS + (threadIdx.x ^ WARPGROUP)];
            scores[i] += other.x, scores[i + 1] += other.y, scores[i + 2] += other.z,
                scores[i + 3] += other.w;
        }
    }

    /* Query q sees only the tile's first `count` keys. */
    DEVICE void mask(int q, int count) {
        UNROLL
        for (int i = 0; i < SCORES / 2; i++)
            if (i / 2 * 8 + lane % 4 * 2 + i % 2 >= count)
                scores[i / 2 * 4 + 2 * q + i % 2] = -INFINITY;
    }

    /* Turns scores into weights. `scale` is positive and includes log2(e). */
    DEVICE void weigh(float scale) {
        float shrink[2];
        UNROLL
        for (int q = 0; q < 2; q++) {
            float best = -INFINITY, sum = 0;
            UNROLL
            for (int i = 0; i < SCORES / 2; i++)
                best = fmaxf(best, scores[i / 2 * 4 + 2 * q + i % 2]);
            best = fmaxf(top[q], warp_reduce<4>(best, max_of()) * scale);
            UNROLL
            for (int i = 0; i < SCORES / 2; i++) {
                float &score = scores[i / 2 * 4 + 2 * q + i % 2];
                sum += score = power_of_two(fmaf(score, scale, -best));
            }
            shrink[q] = power_of_two(top[q] - best);
            total[q] = fmaf(total[q], shrink[q], sum);
            top[q] = best;
        }
        if (__all_sync(ALL_LANES, shrink[0] == 1 && shrink[1] == 1))
            return;
        UNROLL
        for (int i = 0; i < 128; i++)
            results[i / 64][i % 64] *= shrink[i / 2 % 2];
    }

    DEVICE void start_values(uint4 *tile) {
        uint32_t weights[2][4];
        UNROLL
        for (int i = 0; i < SCORES / 2; i++)
            weights[i / 4][i % 4] = bits_as<uint32_t>(__floats2half2_rn(scores[2 * i], scores[2 * i + 1]));
        tile += half * HALF_CHUNKS * CHUNK_UNITS;
        if constexpr (Warpgroups) {
#ifdef HAS_WARPGROUPS
            uint64_t lines = describe_lines(shared_address(tile), CHUNK_UNITS * 16);
            pin(results[0]), pin(results[1]);
            begin_products();
            UNROLL
            for (int i = 0; i < 4; i++)
                start_product<true>(results[i % 2], weights[i / 2],
                                    lines + i % 2 * 2 * CHUNK_UNITS + i / 2 * 16 * 8, 1);
            end_product_group();
#endif
        } else {
            UNROLL
            for (int i = 0; i < 2 * 16; i++) {
                int step = i / 16, unit = i % 16 * 2;
                uint32_t value[4];
                load_transposed(value, unit_in(tile, unit / 8, 16 * step + lane % 16, unit % 8 + lane / 16));
                multiply_add(four_of(results[unit / 16], unit % 16), weights[step], value[0], value[1]);
                multiply_add(four_of(results[unit / 16], unit % 16 + 1), weights[step], value[2], value[3]);
            }
        }
    }

    /* Leaves query q's f16 results where the queries were, and returns its log_sum. */
    DEVICE float finish(int q, int query) {
        float sum = warp_reduce<4>(total[q], sum_of()), scale = 1 / sum;
        uint4 *tile = shared + query / MQA_KEYS * TILE_UNITS;
        UNROLL
        for (int unit = 0; unit < 32; unit++) {
            const float *pair = &results[unit / 16][unit % 16 * 4 + 2 * q];
            ((uint32_t *)unit_in(tile, half * HALF_CHUNKS + unit / 8, query % MQA_KEYS, unit % 8))[lane % 4] =
                to_pair(pair[0] * scale, pair[1] * scale);
        }
        return top[q] + __log2f(sum);
    }
};

DEVICE void fetch_queries(const block_task &task) {
    const mqa &work = task.work;
    for (int query = threadIdx.x / 8; query < MQA_QUERIES; query += MQA_KEYS) {
        int size = query < task.queries ? work.query_size : 0;
        const half_bits *from = work.queries + task.number_of(size ? query : 0) * work.query_size;
        UNROLL
        for (int chunk = 0, k = threadIdx.x % 8 * 8; chunk < CHUNKS; chunk++, k += 64)
            copy_async(shared_address(own_unit(shared + query / MQA_KEYS * TILE_UNITS, chunk)),
                       from + (k < size ? k : 0), k < size ? 16 : 0);
    }
    end_copy_group();
}

DEVICE void store_results(const block_task &task) {
    const mqa &work = task.work;
    for (int query = threadIdx.x / 8; query < task.queries; query += MQA_KEYS) {
        half_bits *out = work.results + (task.number_of(query) * work.splits + blockIdx.z) * work.value_size;
        for (int k = threadIdx.x % 8 * 8; k < work.value_size; k += 64)
            *(uint4 *)(out + k) =
                *own_unit(shared + query / MQA_KEYS * TILE_UNITS, k / 64 + work.paired * HALF_CHUNKS);
    }
}

DEVICE void prefetch_next_weights(const mqa &work) {
    constexpr size_t PIECE = 8192;
    size_t blocks = (size_t)gridDim.x * gridDim.y * gridDim.z;
    size_t block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    for (size_t at = (threadIdx.x * blocks + block) * PIECE; at < work.next_bytes;
         at += THREADS * blocks * PIECE)
        prefetch_bytes((const uint8_t *)work.next_weights + at, (int)min(PIECE, work.next_bytes - at));
}

/* Waits for this thread's part of all but the newest `Pending` tiles. A barrier must follow. */
template <int Pending> DEVICE void await_tiles() {
    await_copies<Pending>();
#ifdef HAS_WARPGROUPS
    publish_shared();
#endif
}

/* A tile's values and the next one's scores are multiplied together, and a later tile is fetched meanwhile.
 */
template <bool Warpgroups> DEVICE void attend_tiles(const block_task &task) {
    constexpr int COUNT = STAGES<Warpgroups>, AHEAD = COUNT - Warpgroups;
    const mqa &work = task.work;
    /* The queries come first in the ring of tiles. */
    auto tile_at = [](unsigned i) { return shared + (i + 2) % COUNT * TILE_UNITS; };
    auto fetch = [&](int i) {
        if (task.first_key(i) < task.keys)
            task.fetch_keys(tile_at(i), task.first_key(i));
        end_copy_group();
    };
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), query = warp % 4 * 16 + threadIdx.x % WARP / 4;
    running_attention<Warpgroups> running = {warp / 4};
    fetch_queries(task);
#pragma unroll 1
    for (int i = 0; i < AHEAD; i++) {
        if (i == COUNT - 2) {
            await_copies<COUNT - 2>();
            __syncthreads();
            running.load_queries();
            __syncthreads();
        }
        fetch(i);
    }
    await_tiles<AHEAD - 1>();
    __syncthreads();
    prefetch_next_weights(work);

    /* A warpgroup's products need all its warps. */
    bool has_queries = Warpgroups || warp % 4 * 16 < task.queries;
    running.start_scores(tile_at(0));
    running.await_sums();
    for (int i = 0, first; (first = task.first_key(i)) < task.keys; i++) {
        await_tiles<AHEAD - 2>();
        running.exchange((float4 *)(shared + COUNT * TILE_UNITS + (i & Warpgroups) * EXCHANGE_UNITS));
        if (has_queries) {
            UNROLL
            for (int q = 0; q < 2; q++)
                if (first + MQA_KEYS > task.least)
                    running.mask(q, task.least + (query + 8 * q) / task.group - first);
            running.weigh(work.scale * BASE_2_SCALE);
            running.start_values(tile_at(i));
        }
        if constexpr (!Warpgroups) {
            __syncthreads();
            fetch(i + AHEAD);
        }
        /* After the last tile these scores mean nothing, but a branch would make the products wait. */
        if (has_queries)
            running.start_scores(tile_at(i + 1));
        if constexpr (Warpgroups)
            fetch(i + AHEAD);
        running.await_sums();
    }
    __syncthreads();
    UNROLL
    for (int q = 0; q < 2; q++) {
        float log_sum = running.finish(q, query + 8 * q);
        if (query + 8 * q < task.queries && running.half == 0 && threadIdx.x % 4 == 0)
            work.log_sums[task.number_of(query + 8 * q) * work.splits + blockIdx.z] = log_sum;
    }
    __syncthreads();
    store_results(task);
}

template <bool Warpgroups>
__global__ void __launch_bounds__(THREADS, 1) attend_list(const __grid_constant__ mqa work) {
    block_task task(work);
    if (task.first_key(0) >= task.keys)
        return prefetch_next_weights(work); /* it need not wait for earlier kernels, since row 0 does */
    preload_argument(work);
    await_earlier_kernels();
    attend_tiles<Warpgroups>(task);
}

} // namespace

void launch_mqa(const gpu *on, const mqa *work) {
    dim3 grid(work->kv_heads * CEIL_DIV(work->heads / work->kv_heads, MQA_QUERIES), work->batch.count,
              work->splits);
    if (on->has_warpgroups)
        launch<attend_list<true>>(on, grid, THREADS, SHARED_BYTES<true>, *work);
    else
        launch<attend_list<false>>(on, grid, THREADS, SHARED_BYTES<false>, *work);
}
