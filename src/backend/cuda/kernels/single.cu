/* Products for one row at a time, where so few weights are read that the wait between kernels counts for
 * more. Blocks are small, so that the next kernel's fit beside them and fetch their weights meanwhile. The
 * steps around a product (the norm, the choice of experts, their sum) are repeated by each block instead of
 * being kernels of their own. */
#include <algorithm>

#include "backend/cuda/kernels/choice.cuh"
#include "backend/cuda/kernels/mixture.h"
#include "backend/cuda/kernels/norm.cuh"
#include "backend/cuda/kernels/product.cuh"

namespace {

constexpr int THREADS = NORM_THREADS, WARPS = THREADS / WARP;
constexpr int MAX_STAGES = 4, EXPERT_RING_BYTES = 8 << 10, ROW_RING_BYTES = 16 << 10; /* of a warp */
constexpr int MAX_ROWS = 8;
constexpr int PROCESSOR_TILES = 32; /* with more tiles for each processor, matmul.cu is faster */
constexpr int MAX_SLOTS = 12;       /* the most experts for one row, with the shared one */
constexpr int STATIC_BYTES = 9 << 10;
static_assert(MAX_SLOTS <= 2 * WARPS);

typedef float band_sums[STRANDS][TILE_OUTPUTS];

/* A block's shared memory holds its inputs, a ring of tiles for each warp, and the codebooks. */
struct block_plan {
    int input_bytes, warps, stages, stage_bytes, codebook_bytes;
    int ways; /* warps that share a band */

    block_plan(int inputs, int bands, int chunks, int tile_bytes, int codebooks,
               int ring_bytes = EXPERT_RING_BYTES)
        : input_bytes(inputs * (int)sizeof(half_bits)), stage_bytes(tile_bytes), codebook_bytes(codebooks) {
        ways = std::max(WARPS / bands, 1);
        warps = bands * ways;
        stages = std::clamp(std::min(CEIL_DIV(chunks, ways), ring_bytes / tile_bytes), 1, MAX_STAGES);
    }
    __host__ __device__ int codebooks_at() const {
        return input_bytes + warps * stages * stage_bytes;
    }
    int shared_bytes() const {
        return codebooks_at() + codebook_bytes;
    }
    bool fits(const gpu *on) const {
        return shared_bytes() + STATIC_BYTES <= on->block_shared;
    }
};

extern __shared__ __align__(128) uint8_t shared[];

/* One warp's strands of one band: `way`, and every plan.ways-th after it. */
struct strand_ring {
    const packed_matrix &matrix;
    const block_plan &plan;
    const uint8_t *band;
    int way, chunks, fetching;
    uint8_t *memory;
    uint32_t barriers;

    DEVICE strand_ring(const packed_matrix &matrix, const block_plan &plan, int way)
        : matrix(matrix), plan(plan), way(way), chunks(chunks_of(matrix)), fetching(way) {
        __shared__ uint64_t all_barriers[MAX_SLOTS][MAX_STAGES];
        int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
        memory = shared + plan.input_bytes + warp * plan.stages * plan.stage_bytes;
        barriers = shared_address(all_barriers[warp]);
        if (lane < plan.stages)
            init_copy_barrier(barriers + 8 * lane);
    }

    DEVICE void start(int expert, int index) {
        band = band_at(matrix, expert, index);
#pragma unroll 1
        for (int i = 0; i < plan.stages; i++)
            fetch(i);
    }

    /* Brings the tiles that the ring has no room for into the L2 cache. */
    DEVICE void prefetch_rest() const {
        for (int chunk = fetching; chunk < chunks; chunk = next_chunk(chunk, chunks, plan.ways))
            for (int at = threadIdx.x % WARP * 128; at < matrix.tile_bytes; at += WARP * 128)
                prefetch(band + chunk * matrix.tile_bytes + at);
    }

    DEVICE void fetch(int stage) {
        if (fetching >= chunks)
            return;
        __syncwarp();
        copy_bulk(shared_address(memory + stage * plan.stage_bytes), band + fetching * matrix.tile_bytes,
                  matrix.tile_bytes, barriers + 8 * stage, 0);
        fetching = next_chunk(fetching, chunks, plan.ways);
    }

    DEVICE void multiply(const half_bits *inputs, band_sums &sums) {
        int lane = threadIdx.x % WARP, stage = 0, parity = 0;
        with_decoder(matrix.type, [&](auto tag) {
#pragma unroll 1
            for (int first = way; first < min(chunks, STRANDS); first += plan.ways) {
                float strand[4] = {};
#pragma unroll 1
                for (int chunk = first; chunk < chunks; chunk += STRANDS) {
                    const uint4 *eights = (const uint4 *)(inputs + chunk * TILE_INPUTS) + lane % 4;
                    await_bulk(barriers + 8 * stage, parity);
                    auto weights = read_tile(tag, matrix, memory + stage * plan.stage_bytes,
                                             shared + plan.codebooks_at());
                    UNROLL
                    for (int k = 0; k < LANE_INPUTS; k += 8)
                        eight_weights(weights, k).multiply(strand, eights[k / 2]);
                    fetch(stage);
                    if (++stage == plan.stages)
                        stage = 0, parity ^= 1;
                }
                if (lane % 4 == 0)
                    sums[first][lane / 4] = strand[0], sums[first][lane / 4 + 8] = strand[2];
            }
        });
    }
};

/* Starts copying the block's inputs; await_inputs() ends that. */
DEVICE void fetch_inputs(const block_plan &plan, const half_bits *operand, int row) {
    const uint8_t *from = (const uint8_t *)operand + (size_t)row * plan.input_bytes;
    for (int at = threadIdx.x * 16; at < plan.input_bytes; at += blockDim.x * 16)
        copy_async(shared_address(shared + at), from + at);
    end_copy_group();
}

DEVICE void await_inputs() {
    await_copies<0>();
    __syncthreads();
}

/* The band's output that belongs to this lane. */
DEVICE float lane_value(const packed_matrix &matrix, int expert, int band, const band_sums &sums,
                        float scale) {
    int column = threadIdx.x % TILE_OUTPUTS, output = min(band * TILE_OUTPUTS + column, matrix.outputs - 1);
    return output_value(matrix, expert, output,
                        add_strands(&sums[0][column], TILE_OUTPUTS, chunks_of(matrix)),
                        scale_of(matrix, expert, scale));
}

DEVICE bool has_output(const packed_matrix &matrix, int band) {
    return threadIdx.x < TILE_OUTPUTS && band * TILE_OUTPUTS + (int)threadIdx.x < matrix.outputs;
}

/* A block takes one row and one band, or one of each paired part. */
__global__ void __launch_bounds__(THREADS, 4)
    multiply_row(const __grid_constant__ product work, const __grid_constant__ block_plan plan,
                 const __grid_constant__ norm_job before) {
    __shared__ band_sums sums[2];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), second = warp / plan.ways, row = blockIdx.y;
    band_place at = place_of_block(work, blockIdx.x, 1);
    strand_ring ring(work.parts[at.part + second], plan, warp % plan.ways);
    ring.start(0, at.band);
    preload_argument(work);
    preload_argument(before);
    row_norm norming = {before};
    if (before.in)
        norming.preload();
    if (plan.codebook_bytes)
        fetch_codebooks(work.parts[at.part], work.parts[at.part + is_paired(work)],
                        shared + plan.codebooks_at());
    await_earlier_kernels_for_next_too();
    if (before.in)
        norming.apply(row, (half_bits *)shared);
    else
        fetch_inputs(plan, work.operand, row);
    await_inputs();
    ring.multiply((const half_bits *)shared, sums[second]);
    __syncthreads();
    if (has_output(work.parts[at.part], at.band))
        put_output(work, at.part, row, at.band * TILE_OUTPUTS + threadIdx.x,
                   lane_value(work.parts[at.part], 0, at.band, sums[0], work.scale),
                   is_paired(work) ? lane_value(work.parts[1], 0, at.band, sums[1], work.scale) : 1);
    /* Meanwhile the first block's other warps store the norm's result, and pad the product's. */
    if (blockIdx.x || !warp)
        return;
#pragma unroll 1
    for (int i = threadIdx.x - WARP; before.in && i < plan.input_bytes / 16; i += THREADS - WARP)
        ((uint4 *)before.operand)[row * (plan.input_bytes / 16) + i] = ((const uint4 *)shared)[i];
    if (work.end == END_ACTIVATE)
        clear_padding((half_bits *)work.out + (size_t)row * work.out_stride, work.parts[0].outputs,
                      threadIdx.x - WARP, THREADS - WARP);
}

HOST_AND_DEVICE int slots_of(const mixture &work) {
    return work.routed.used + work.has_shared;
}

/* Negative if the GPU does not hold the expert. */
DEVICE int tiles_of(const mixture &work, int expert, bool is_shared) {
    return work.slots && !is_shared ? work.slots[expert] : expert;
}

/* A block takes one band of the gate and of up, for one of a row's experts. */
__global__ void __launch_bounds__(THREADS, 4)
    enter_experts(const __grid_constant__ mixture work, const __grid_constant__ block_plan plan) {
    __shared__ band_sums sums[2];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), second = warp / plan.ways;
    int band = blockIdx.x, slot = blockIdx.y, row = blockIdx.z;
    __shared__ int expert;
    bool is_shared = slot == work.routed.used;
    const packed_matrix &gate = work.kinds[is_shared].gate, &up = work.kinds[is_shared].up;
    preload_argument(work);
    strand_ring ring(second ? up : gate, plan, warp % plan.ways);
    await_earlier_kernels_for_next_too();
    if (band >= bands_of(gate))
        return;
    fetch_inputs(plan, work.operand, row);
    if (plan.codebook_bytes)
        fetch_codebooks(gate, up, shared + plan.codebooks_at());
    if (warp == 0) {
        int found = is_shared ? 0 : choose_experts(work.routed, row, scores_of(work.routed, row), slot + 1);
        if (threadIdx.x == slot)
            expert = found;
    }
    await_inputs();
    int held = tiles_of(work, expert, is_shared);
    if (held < 0)
        return;
    ring.start(held, band);
    ring.multiply((const half_bits *)shared, sums[second]);
    __syncthreads();
    half_bits *hidden = work.hidden + (size_t)(row * slots_of(work) + slot) * work.hidden_stride;
    if (warp && band == 0)
        clear_padding(hidden, gate.outputs, threadIdx.x - WARP, THREADS - WARP);
    if (has_output(gate, band))
        put_hidden(hidden, band * TILE_OUTPUTS + threadIdx.x, work.function,
                   lane_value(gate, expert, band, sums[0], 1), lane_value(up, expert, band, sums[1], 1));
}

/* A block takes one band of down, for all of a row's experts. The scores are there before it starts. */
__global__ void __launch_bounds__(2 * THREADS, 2)
    leave_experts(const __grid_constant__ mixture work, const __grid_constant__ block_plan plan) {
    __shared__ band_sums sums[MAX_SLOTS];
    __shared__ float2 results[MAX_SLOTS][TILE_OUTPUTS];
    const routing &routed = work.routed;
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), slot = warp / plan.ways;
    int band = blockIdx.x, row = blockIdx.y, width = work.kinds[0].down.outputs;
    int chosen = choose_experts(routed, row, scores_of(routed, row), routed.used);
    strand_ring ring(work.kinds[slot == routed.used].down, plan, warp % plan.ways);
    int expert = __shfl_sync(ALL_LANES, chosen, slot);
    int held = tiles_of(work, expert, slot == routed.used);
    if (held < 0)
        ring.chunks = 0;
    ring.start(max(held, 0), band);
    ring.prefetch_rest();
    if (plan.codebook_bytes)
        fetch_codebooks(work.kinds[0].down, work.kinds[work.has_shared].down, shared + plan.codebooks_at());
    float routing_weight = __shfl_sync(ALL_LANES, weigh_experts(routed, row, chosen), slot);
    if (slot == routed.used)
        routing_weight = work.gates_shared ? sigmoid(__ldcg(scores_of(routed, row) + routed.experts)) : 1;
    float *out = work.out + (size_t)row * width + band * TILE_OUTPUTS + threadIdx.x;
    bool writes = has_output(work.kinds[0].down, band);
    preload_argument(work);
    await_earlier_kernels_for_next_too();
    fetch_inputs(plan, work.hidden, row);
    float sum = writes && work.adds ? *out : 0;
    await_inputs();
    ring.multiply((const half_bits *)shared + slot * work.hidden_stride, sums[slot]);
    __syncthreads();
    if (warp % plan.ways == 0 && threadIdx.x % WARP < TILE_OUTPUTS)
        results[slot][threadIdx.x % WARP] = {
            routing_weight, held < 0 ? 0 : lane_value(ring.matrix, expert, band, sums[slot], HIDDEN_SCALE)};
    __syncthreads();
    if (!writes)
        return;
    UNROLL
    for (int i = 0; i < MAX_SLOTS; i++) {
        float2 result = results[min(i, slots_of(work) - 1)][threadIdx.x];
        sum = i < slots_of(work) ? fmaf(result.x, result.y, sum) : sum;
    }
    *out = sum;
}

/* Each plan also places the codebooks. */
block_plan plan_row(product &work) {
    const packed_matrix &first = work.parts[0];
    return {operand_stride(first.inputs), is_paired(work) ? 2 : 1, chunks_of(first),
            largest_tile_of(work),        place_codebooks(&work),  ROW_RING_BYTES};
}

block_plan plan_entering(mixture &work) {
    auto &routed = work.kinds[0], &other = work.kinds[work.has_shared];
    packed_matrix *matrices[] = {&routed.gate, &routed.up, &other.gate, &other.up};
    return {
        operand_stride(routed.gate.inputs), 2, chunks_of(routed.gate),
        std::max({routed.gate.tile_bytes, routed.up.tile_bytes, other.gate.tile_bytes, other.up.tile_bytes}),
        place_codebooks(matrices, 4)};
}

block_plan plan_leaving(mixture &work) {
    packed_matrix *downs[] = {&work.kinds[0].down, &work.kinds[work.has_shared].down};
    return {slots_of(work) * work.hidden_stride, slots_of(work), work.hidden_stride / TILE_INPUTS,
            std::max(downs[0]->tile_bytes, downs[1]->tile_bytes), place_codebooks(downs, 2)};
}

} // namespace

bool suits_single(const gpu *on, const product *work) {
    size_t tiles = 0;
    for (int i = 0; i < work->part_count; i++)
        tiles += (size_t)bands_of(work->parts[i]) * chunks_of(work->parts[i]);
    product placed = *work;
    block_plan plan = plan_row(placed);
    /* With at most a block for each processor, all weights arrive while the kernel before is running. */
    bool is_small = tiles * work->rows <= (size_t)on->processors * PROCESSOR_TILES ||
                    blocks_for(*work, 1) * work->rows <= on->processors;
    return !work->routed.groups && work->rows <= MAX_ROWS && is_small &&
           chunks_of(work->parts[0]) <= plan.ways * plan.stages && plan.fits(on);
}

void launch_single(const gpu *on, const product *work, const norm_job *before) {
    product placed = *work;
    block_plan plan = plan_row(placed);
    launch<multiply_row>(on, dim3(blocks_for(*work, 1), work->rows), THREADS, plan.shared_bytes(), placed,
                         plan, before ? *before : norm_job{});
}

bool suits_mixture(const gpu *on, const mixture *work) {
    const routing &routed = work->routed;
    mixture placed = *work;
    return routed.rows <= MAX_ROWS && (routed.rows == 1 || 2 * routed.rows * routed.used <= routed.experts) &&
           slots_of(*work) <= MAX_SLOTS && work->hidden_stride <= 16 * TILE_INPUTS &&
           plan_entering(placed).fits(on) && plan_leaving(placed).fits(on);
}

void launch_mixture(const gpu *on, const mixture *work) {
    mixture placed = *work;
    block_plan entering = plan_entering(placed), leaving = plan_leaving(placed);
    int bands = std::max(bands_of(work->kinds[0].gate), bands_of(work->kinds[work->has_shared].gate));
    launch<enter_experts>(on, dim3(bands, slots_of(*work), work->routed.rows), THREADS,
                          entering.shared_bytes(), placed, entering);
    launch<leave_experts>(on, dim3(bands_of(work->kinds[0].down), work->routed.rows), leaving.warps * WARP,
                          leaving.shared_bytes(), placed, leaving);
}
