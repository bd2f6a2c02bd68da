/* LoRA adapters, in one kernel a product, since the wait between two would cost more than the work.
 *
 * The grid's first blocks "shrink": each multiplies a slice of a group's inputs by 16 ranks of a. The others
 * "expand": each fetches a slice of b meanwhile, polls for the slices' terms, adds those in order and
 * multiplies. Blocks start in order, so none waits for a block that cannot start. With few rows, some more
 * blocks bring the next site's factors into the L2 cache. */
#include "backend/cuda/kernels/lora.h"

#include "backend/cuda/kernels/common.cuh"

namespace {

constexpr int WARPS = LORA_BLOCK_SPAN / LORA_WARP_SPAN, THREADS = WARPS * WARP;
constexpr int OCTET = 8, SUMS = OCTET * LORA_RANKS; /* of one tensor-core product */
constexpr int TILES = LORA_WARP_SPAN / 16;          /* of a warp's share of a factor */
constexpr int POLLED = 8;                           /* terms that a thread asks for at once */
constexpr int MANY_ROWS = 256;                      /* fewer go in groups of an octet, for more blocks */
constexpr int PREFETCHING_BLOCKS = 12, LINE = 128;
static_assert(THREADS == 2 * SUMS);

struct grouping {
    int size, count;

    /* Each adapter's last group may be short, and so may that of the rows without one. */
    grouping(const lora_memory &memory, int rows)
        : size(rows < MANY_ROWS ? OCTET : LORA_GROUP_ROWS),
          count(MIN(rows, (rows + (memory.adapter_count + 1) * (size - 1)) / size)) {
    }
};

/* It lets no kernel start early, as the next ones read the groups before they wait. */
__global__ void __launch_bounds__(THREADS)
    group_rows(lora_memory memory, grouping plan, const int32_t *adapters, int rows) {
    __shared__ int placed;
    uint32_t epoch = *memory.epoch + memory.site_count;
    if (epoch > UINT32_MAX - memory.site_count) { /* the tags are about to repeat */
        epoch = 0;
        for (size_t i = threadIdx.x; i < memory.term_count; i += THREADS)
            memory.terms[i] = 0;
    }
    lora_group *next = memory.groups;
    for (int adapter = -1; adapter < memory.adapter_count; adapter++) {
        if (threadIdx.x == 0)
            placed = 0;
        __syncthreads();
        for (int row = threadIdx.x; row < rows; row += THREADS) {
            if (adapters[row] != adapter)
                continue;
            int place = atomicAdd(&placed, 1);
            next[place / plan.size].rows[place % plan.size] = row;
        }
        __syncthreads();
        int total = placed, groups = CEIL_DIV(total, plan.size);
        for (int i = threadIdx.x; i < groups; i += THREADS)
            next[i].adapter = adapter, next[i].count = min(total - i * plan.size, plan.size),
            next[i].epoch = epoch;
        next += groups;
        __syncthreads();
    }
    for (lora_group *empty = next + threadIdx.x; empty < memory.groups + plan.count; empty += THREADS)
        empty->adapter = empty->count = 0;
    if (threadIdx.x == 0)
        *memory.epoch = epoch;
}

/* A warp's share of 16 ranks of a factor. */
struct factor_tiles {
    uint32_t words[TILES][4];

    DEVICE void load(const half_bits *factor, int span, int rank, int at) {
        const uint4 *from = (const uint4 *)(factor + lora_place(span, rank, at, 0, threadIdx.x % WARP, 0, 0));
        UNROLL
        for (int i = 0; i < TILES; i++) {
            uint4 tile = at < span ? __ldg(from + i * WARP) : uint4{};
            words[i][0] = tile.x, words[i][1] = tile.y, words[i][2] = tile.z, words[i][3] = tile.w;
        }
    }
};

/* A lane's share of a warp's inputs of eight rows. */
struct octet_inputs {
    uint32_t pairs[TILES / 2][4];

    /* Staging transposes the pairs of four neighbouring lanes. */
    DEVICE void unstage() {
        UNROLL
        for (int distance = 1; distance < 4; distance *= 2) {
            bool is_upper = threadIdx.x & distance;
            UNROLL
            for (int i = 0; i < TILES; i++) {
                int place = i % 2 * (3 - distance);
                uint32_t &low = pairs[i / 2][place], &high = pairs[i / 2][place + distance];
                uint32_t other = __shfl_xor_sync(ALL_LANES, is_upper ? low : high, distance);
                low = is_upper ? other : low, high = is_upper ? high : other;
            }
        }
    }
};

struct block_work {
    const lora_job &job;
    const lora_group &group;
    lora_term *terms;
    int count = group.count, adapter = group.adapter;
    uint32_t tag = group.epoch + job.site.number;
    int slices = CEIL_DIV(job.site.inputs, LORA_BLOCK_SPAN);
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int lane_row = group.rows[lane]; /* any number, past the count */

    /* Places past the last repeat its row. */
    DEVICE size_t row_at(int place) const {
        return __shfl_sync(ALL_LANES, lane_row, min(place, count - 1));
    }

    DEVICE volatile lora_term *term_at(size_t row, int slice, int rank) const {
        return terms + (row * slices + slice) * job.site.ranks + rank;
    }

    DEVICE lora_factors factors_of(int part) const {
        return job.site.factors[(adapter + 1) * MATMUL_MAX_PARTS + part];
    }

    DEVICE void prefetch_following(int block) const {
        lora_factors factors = job.site.following[(adapter + 1) * MATMUL_MAX_PARTS + warp % MATMUL_MAX_PARTS];
        constexpr int SHARING = THREADS / MATMUL_MAX_PARTS;
        for (int line = block * SHARING + warp / MATMUL_MAX_PARTS * WARP + lane; line < factors.bytes / LINE;
             line += PREFETCHING_BLOCKS * SHARING)
            prefetch((const uint8_t *)factors.a + line * LINE);
    }

    DEVICE octet_inputs load_inputs(int first, int stride, int at) const {
        size_t row = row_at(first + lane / 4);
        octet_inputs inputs;
        UNROLL
        for (int i = 0; i < TILES / 2; i++) {
            int unit = at / 8 + 4 * i + lane % 4;
            size_t place = job.is_staged ? ((size_t)(unit / 8) * job.rows + row) * 8 + (unit ^ row) % 8
                                         : row * (stride / 8) + unit;
            uint4 eight = at < stride ? __ldcg((const uint4 *)job.operand + place) : uint4{};
            uint32_t *to = inputs.pairs[i];
            to[0] = eight.x, to[1] = eight.y, to[2] = eight.z, to[3] = eight.w;
        }
        return inputs;
    }

    DEVICE void shrink(int slice, int rank) const {
        __shared__ float4 sums[2][WARPS][WARP];
        int part = 0;
        while (rank >= job.site.parts[part].first_rank + job.site.parts[part].ranks)
            part++;
        lora_factors factors = factors_of(part);
        int stride = operand_stride(job.site.inputs), at = slice * LORA_BLOCK_SPAN + warp * LORA_WARP_SPAN;
        if (rank - job.site.parts[part].first_rank >= factors.ranks)
            return;
        factor_tiles a;
        a.load(factors.a, stride, rank - job.site.parts[part].first_rank, at);
        if (!job.early)
            await_earlier_kernels();
        octet_inputs next = load_inputs(0, stride, at);
#pragma unroll 1
        for (int first = 0, turn = 0; first < count; first += OCTET, turn ^= 1) {
            octet_inputs inputs = next;
            if (first + OCTET < count)
                next = load_inputs(first + OCTET, stride, at);
            if (job.is_staged)
                inputs.unstage();
            float even[4] = {}, odd[4] = {};
            UNROLL
            for (int i = 0; i < TILES / 2; i++) {
                multiply_add(even, a.words[2 * i], inputs.pairs[i][0], inputs.pairs[i][1]);
                multiply_add(odd, a.words[2 * i + 1], inputs.pairs[i][2], inputs.pairs[i][3]);
            }
            sums[turn][warp][lane] = {even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]};
            __syncthreads();
            int place = threadIdx.x / LORA_RANKS % OCTET, own = threadIdx.x % LORA_RANKS;
            float total = 0;
            UNROLL
            for (int w = 0; w < WARPS; w++)
                total += ((const float *)&sums[turn][w][own % 8 * 4 + place / 2])[own / 8 * 2 + place % 2];
            size_t row = row_at(first + place);
            if (threadIdx.x < SUMS && first + place < count)
                *term_at(row, slice, rank + own) = (lora_term)tag << 32 | __float_as_uint(total);
        }
    }

    /* The sum of every second slice's term. */
    DEVICE float await_terms(size_t row, int first_slice, int rank) const {
        float total = 0;
#pragma unroll 1
        for (int slice = first_slice; slice < slices; slice += 2 * POLLED) {
            lora_term seen[POLLED];
            for (;; __nanosleep(0)) {
                bool arrived = true;
                UNROLL
                for (int i = 0; i < POLLED; i++)
                    seen[i] =
                        slice + 2 * i < slices ? *term_at(row, slice + 2 * i, rank) : (lora_term)tag << 32;
                UNROLL
                for (int i = 0; i < POLLED; i++)
                    arrived &= seen[i] >> 32 == tag;
                if (arrived)
                    break;
            }
            UNROLL
            for (int i = 0; i < POLLED; i++)
                total += __uint_as_float((uint32_t)seen[i]);
        }
        return total;
    }

    /* Four neighbours, of which `left` are within the part. Nothing else adds to them; an atomic just need
     * not wait for a load. */
    DEVICE void put(size_t place, int left, float4 values) const {
        if (job.stores_halves) {
            if (left > 0)
                *(uint2 *)((half_bits *)job.out + place) = {to_pair(values.x, values.y),
                                                            to_pair(values.z, values.w)};
            return;
        }
        float *out = (float *)job.out + place;
        if (left >= 4 && (uintptr_t)out % sizeof values == 0) {
            if (!job.adds) {
                *(float4 *)out = values;
                return;
            }
#if __CUDA_ARCH__ >= 900
            atomicAdd((float4 *)out, values);
            return;
#endif
        }
        const float each[4] = {values.x, values.y, values.z, values.w};
        UNROLL
        for (int i = 0; i < 4; i++) {
            if (i < left && job.adds)
                atomicAdd(out + i, each[i]);
            else if (i < left)
                out[i] = each[i];
        }
    }

    DEVICE void expand(int slice) const {
        __shared__ __align__(4) half_bits reduced[2][OCTET][LORA_RANKS];
        int index = 0;
        for (int blocks; slice >= (blocks = CEIL_DIV(job.site.parts[index].outputs, LORA_BLOCK_SPAN));
             index++)
            slice -= blocks;
        const lora_part &part = job.site.parts[index];
        lora_factors factors = factors_of(index);
        if (job.adds && !factors.ranks)
            return;
        int span = ROUND_UP(part.outputs, LORA_WARP_SPAN),
            at = slice * LORA_BLOCK_SPAN + warp * LORA_WARP_SPAN;
        const half_bits *factor = factors.a + (size_t)factors.ranks * operand_stride(job.site.inputs);
        factor_tiles b;
        if (factors.ranks)
            b.load(factor, span, 0, at);
        if (!job.early)
            await_earlier_kernels();
#pragma unroll 1
        for (int first = 0, turn = 0; first < count; first += OCTET) {
            float sums[TILES][4] = {};
            int place = threadIdx.x / (2 * LORA_RANKS), own = threadIdx.x / 2 % LORA_RANKS;
            size_t row = row_at(first + place);
#pragma unroll 1
            for (int rank = 0; rank < factors.ranks; rank += LORA_RANKS, turn ^= 1) {
                if (factors.ranks > LORA_RANKS && (first || rank))
                    b.load(factor, span, rank, at);
                float half_sum =
                    first + place < count ? await_terms(row, lane % 2, part.first_rank + rank + own) : 0;
                half_bits value = to_half(warp_reduce<2>(half_sum, sum_of()));
                if (lane % 2 == 0)
                    reduced[turn][place][own] = value;
                __syncthreads();
                const uint32_t *pairs = (const uint32_t *)reduced[turn][lane / 4] + lane % 4;
                UNROLL
                for (int i = 0; i < TILES; i++)
                    multiply_add(sums[i], b.words[i], pairs[0], pairs[4]);
            }
            await_earlier_kernels();
            UNROLL
            for (int side = 0; side < 2; side++) {
                int mine = first + lane % 4 * 2 + side;
                size_t start = row_at(mine) * job.out_stride + part.column;
                UNROLL
                for (int i = 0; i < TILES; i += 2) {
                    int output = at + 16 * i + lane / 4 * 4;
                    put(start + output, mine < count ? part.outputs - output : 0,
                        {sums[i][side] * job.scale, sums[i][side + 2] * job.scale,
                         sums[i + 1][side] * job.scale, sums[i + 1][side + 2] * job.scale});
                }
            }
        }
    }
};

/* Blocks along x take the groups. */
__global__ void __launch_bounds__(THREADS, 2)
    adapt_rows(const __grid_constant__ lora_job job, const lora_group *groups, lora_term *terms,
               int shrinking, int expanding) {
    static_assert(LORA_GROUP_ROWS == WARP);
    block_work work = {job, groups[blockIdx.x], terms};
    if (work.count && blockIdx.y < shrinking)
        work.shrink(blockIdx.y % work.slices, blockIdx.y / work.slices * LORA_RANKS);
    else if (work.count && blockIdx.y < shrinking + expanding)
        work.expand(blockIdx.y - shrinking);
    else if (work.count)
        work.prefetch_following(blockIdx.y - shrinking - expanding);
    /* The next kernel waits only for this one, so some block must wait for those before it. */
    if (blockIdx.x == 0 && blockIdx.y == 0)
        await_earlier_kernels();
}

} // namespace

void launch_lora_groups(const gpu *on, const lora_memory *memory, const int32_t *adapters, int rows) {
    gpu in_turn = *on;
    in_turn.overlaps = false;
    launch<group_rows>(&in_turn, 1, THREADS, 0, *memory, grouping(*memory, rows), adapters, rows);
}

void launch_lora(const gpu *on, const lora_memory *memory, const lora_job *job) {
    int shrinking = lora_terms(&job->site) / LORA_RANKS, expanding = 0;
    for (int i = 0; i < job->site.part_count; i++)
        expanding += CEIL_DIV(job->site.parts[i].outputs, LORA_BLOCK_SPAN);
    int blocks =
        shrinking + expanding + (job->site.following && job->rows < MANY_ROWS ? PREFETCHING_BLOCKS : 0);
    launch<adapt_rows>(on, dim3(grouping(*memory, job->rows).count, blocks), THREADS, 0, *job, memory->groups,
                       memory->terms, shrinking, expanding);
}
