/* Packed weights times a few rows, on tensor cores.
 *
 * Each processor runs one block, which owns a range of "bands": the tiles of 16 outputs. Warp w multiplies
 * tiles w, w + 8, ... of each band, which it streams through its own ring in shared memory, and the block
 * then adds the eight warps' sums in order. None of that depends on the number of rows, so neither do a row's
 * bits. The rings fill while the kernel before is still running, which keeps memory busy between kernels. */
#include "backend/cuda/kernels/layouts.cuh"
#include "backend/cuda/kernels/norm.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * WARP;
constexpr int OCTET = 8;                   /* rows in one tensor-core product */
constexpr int SUMS = TILE_OUTPUTS * OCTET; /* its results */
constexpr int MAX_STAGES = 6;
constexpr int NORMED_BYTES = 16 << 10;     /* the most that a block norms for itself */
constexpr int RESERVED_BYTES = 1024 + 128; /* of a block's shared memory: the system's, and static */
static_assert(THREADS == NORM_THREADS);

struct schedule {
    int bands;
    int first_band[PRODUCT_MAX_PARTS];
    bool paired;    /* the bands of two parts alternate instead, to meet in the activation */
    int chunks;     /* tiles in a band */
    int pass_bands; /* bands that share one load of the input */
    int stages, stage_bytes;
    int sums_at, normed_at; /* in shared memory, after the rings */
};

struct band_place {
    int part, band;
};

DEVICE band_place place_of(const schedule &plan, int band) {
    if (plan.paired)
        return {band & 1, band >> 1};
    int part = (band >= plan.first_band[1]) + (band >= plan.first_band[2]);
    return {part, band - plan.first_band[part]};
}

/* One warp's tiles, in the order of multiply_bands()'s loops. */
struct tile_ring {
    const product &work;
    const schedule &plan;
    uint8_t *memory;
    int warp, lane, end;
    int pass, band, chunk; /* of the next tile to fetch */
    int stage = 0;

    /* Refills the oldest stage. */
    DEVICE void fetch() {
        if (pass < end) {
            band_place at = place_of(plan, band);
            int bytes = work.parts[at.part].tile_bytes;
            const uint8_t *from =
                work.parts[at.part].tiles + (size_t)(at.band * plan.chunks + chunk) * bytes + lane * 16;
            uint32_t to = shared_address(oldest()) + lane * 16;
            bytes -= lane * 16;
#pragma unroll 1
            for (; bytes > 0; bytes -= 8 * 512, from += 8 * 512, to += 8 * 512) {
                UNROLL
                for (int offset = 0; offset < 8 * 512; offset += 512)
                    if (offset < bytes)
                        copy_async(to + offset, from + offset);
            }
            advance();
        }
        end_copy_group();
        stage = stage + 1 == plan.stages ? 0 : stage + 1;
    }

    DEVICE void advance() {
        if (++band < min(pass + plan.pass_bands, end))
            return;
        chunk += WARPS;
        if (chunk >= plan.chunks)
            chunk = warp, pass += plan.pass_bands;
        band = pass;
    }

    DEVICE uint8_t *oldest() const {
        return memory + stage * plan.stage_bytes;
    }

    template <int Stages = MAX_STAGES> DEVICE void await_oldest() const {
        if (plan.stages == Stages)
            await_copies<Stages - 1>();
        else if constexpr (Stages > 1)
            await_oldest<Stages - 1>();
    }
};

/* A lane's 64 inputs of one row of each octet. */
template <int Octets> struct lane_inputs {
    uint4 eights[Octets][LANE_INPUTS / 8];

    /* Lanes past the last row repeat it. */
    DEVICE void load(const half_bits *operand, int stride, int rows, int chunk, int lane) {
        UNROLL
        for (int n = 0; n < Octets; n++) {
            int row = min(n * OCTET + lane / 4, rows - 1);
            const uint4 *from = (const uint4 *)(operand + row * stride + chunk * TILE_INPUTS) + lane % 4;
            UNROLL
            for (int i = 0; i < LANE_INPUTS / 8; i++)
                eights[n][i] = from[4 * i];
        }
    }
};

/* Where the lane that holds outputs g and g + 8 of rows 2t and 2t + 1 keeps them, free of bank conflicts. */
DEVICE int sums_slot(int g, int t) {
    return t * 8 + (g ^ 2 * t);
}

/* Adds a tile's products to this lane's sums, or starts them. */
template <int Octets>
DEVICE void multiply_tile(const packed_matrix &matrix, const uint8_t *tile, const lane_inputs<Octets> &inputs,
                          int lane, float4 *sums, bool starts) {
    float even[Octets][4] = {}, odd[Octets][4] = {}; /* two chains hide the tensor cores' latency */
    with_tile(matrix, tile, lane, [&](auto w) {
        UNROLL
        for (int k = 0; k < LANE_INPUTS; k += 8) {
            uint32_t first[4] = {w.pair(k, 0), w.pair(k, 1), w.pair(k + 2, 0), w.pair(k + 2, 1)};
            uint32_t second[4] = {w.pair(k + 4, 0), w.pair(k + 4, 1), w.pair(k + 6, 0), w.pair(k + 6, 1)};
            UNROLL
            for (int n = 0; n < Octets; n++) {
                uint4 x = inputs.eights[n][k / 8];
                multiply_add(even[n], first, x.x, x.y);
                multiply_add(odd[n], second, x.z, x.w);
            }
        }
    });
    UNROLL
    for (int n = 0; n < Octets; n++) {
        float4 &sum = sums[n * WARPS * WARP], old = starts ? float4{} : sum;
        sum = {old.x + (even[n][0] + odd[n][0]), old.y + (even[n][1] + odd[n][1]),
               old.z + (even[n][2] + odd[n][2]), old.w + (even[n][3] + odd[n][3])};
    }
}

DEVICE float total_of(const product &work, const schedule &plan, const float *sums, int part, int output) {
    float total = 0;
    UNROLL
    for (int warp = 0; warp < WARPS; warp++)
        total += warp < plan.chunks ? sums[warp * SUMS] : 0;
    const float *bias = work.parts[part].bias;
    return fmaf(total, work.scale, bias ? bias[output] : 0);
}

/* Adds up the warps' sums for bands `first` to `end` and writes the results. */
template <int Octets>
DEVICE void finish_pass(const product &work, const schedule &plan, const float *sums, int first, int end,
                        int first_row, int rows) {
    constexpr int BAND_SUMS = Octets * WARPS * SUMS;
    int column = threadIdx.x % TILE_OUTPUTS, step = plan.paired ? 2 : 1;
    for (int item = threadIdx.x / TILE_OUTPUTS;; item += THREADS / TILE_OUTPUTS) {
        int row = item % (Octets * OCTET), band = first + item / (Octets * OCTET) * step;
        if (band >= end)
            return;
        band_place at = place_of(plan, band);
        int output = at.band * TILE_OUTPUTS + column;
        if (row >= rows || output >= work.parts[at.part].outputs)
            continue;
        const float *mine = sums + (band - first) * BAND_SUMS + row / OCTET * WARPS * SUMS +
                            sums_slot(column % 8, row % OCTET / 2) * 4 + column / 8 * 2 + row % 2;
        float value = total_of(work, plan, mine, at.part, output);
        size_t row_start = (size_t)(first_row + row) * work.out_stride;
        if (work.end == END_ACTIVATE) {
            float up = plan.paired ? total_of(work, plan, mine + BAND_SUMS, 1, output) : 1;
            ((half_bits *)work.out)[row_start + operand_place(output)] =
                finite_half(activate(value, work.gelu) * up * (1 / HIDDEN_SCALE));
            continue;
        }
        output += (at.part > 0 ? work.parts[0].outputs : 0) + (at.part > 1 ? work.parts[1].outputs : 0);
        float *out = (float *)work.out + row_start + output;
        if (work.end == END_ADD)
            atomicAdd(out, value); /* the only addition to it, and one that need not wait for a load */
        else
            *out = value;
    }
}

template <int Octets>
__global__ void __launch_bounds__(THREADS, Octets <= 2 ? 2 : 1)
    multiply_bands(const __grid_constant__ product work, const __grid_constant__ schedule plan) {
    extern __shared__ __align__(128) uint8_t shared[];
    int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    int step = plan.paired ? 2 : 1, units = plan.bands / step;
    int first = blockIdx.x * units / gridDim.x * step, end = (blockIdx.x + 1) * units / gridDim.x * step;
    int first_row = blockIdx.y * Octets * OCTET, rows = min(work.rows - first_row, Octets * OCTET);
    int width = work.parts[0].inputs, stride = plan.chunks * TILE_INPUTS;

    uint8_t *ring_memory = shared + warp * plan.stages * plan.stage_bytes;
    tile_ring ring = {work,  plan,  ring_memory, warp, lane, warp < plan.chunks ? end : first,
                      first, first, warp};
    if (Octets == 1 && work.norm.weight)
        prefetch_norm(work.norm, width);
    for (int stage = 0; stage < plan.stages; stage++)
        ring.fetch();
    await_earlier_kernels();

    const half_bits *operand = work.operand + (size_t)first_row * stride;
    if (Octets == 1 && work.norm.weight) {
        half_bits *normed = (half_bits *)(shared + plan.normed_at);
        for (int row = 0; row < rows; row++)
            norm_row(work.norm, work.unnormed + row * width, width, normed + row * stride, nullptr);
        __syncthreads();
        operand = normed;
    }

    float4 *sums = (float4 *)(shared + plan.sums_at);
    for (int pass = first; pass < end; pass += plan.pass_bands) {
        int pass_end = min(pass + plan.pass_bands, end);
        for (int chunk = warp; chunk < plan.chunks; chunk += WARPS) {
            lane_inputs<Octets> inputs;
            inputs.load(operand, stride, rows, chunk, lane);
            float4 *mine = sums + warp * WARP + sums_slot(lane / 4, lane % 4);
            for (int band = pass; band < pass_end; band++, mine += Octets * WARPS * WARP) {
                ring.await_oldest();
                __syncwarp();
                multiply_tile(work.parts[place_of(plan, band).part], ring.oldest(), inputs, lane, mine,
                              chunk == warp);
                __syncwarp();
                ring.fetch();
            }
        }
        __syncthreads();
        finish_pass<Octets>(work, plan, (const float *)sums, pass, pass_end, first_row, rows);
        __syncthreads();
    }
}

schedule list_bands(const product *work) {
    schedule plan = {};
    plan.paired = work->end == END_ACTIVATE && work->part_count == 2;
    plan.chunks = CEIL_DIV(work->parts[0].inputs, TILE_INPUTS);
    for (int i = 0; i < PRODUCT_MAX_PARTS; i++) {
        plan.first_band[i] = plan.bands;
        if (i < work->part_count) {
            plan.bands += CEIL_DIV(work->parts[i].outputs, TILE_OUTPUTS);
            plan.stage_bytes = MAX(plan.stage_bytes, work->parts[i].tile_bytes);
        }
    }
    return plan;
}

template <int Octets> void launch_octets(const gpu *on, const product *work) {
    schedule plan = list_bands(work);
    int step = plan.paired ? 2 : 1, row_groups = CEIL_DIV(work->rows, Octets * OCTET);
    /* Groups of rows run side by side, so that one's weights are in the L2 cache for the others. */
    int blocks = MIN(plan.bands / step, MAX(1, on->processors / row_groups));
    int block_bands = CEIL_DIV(plan.bands / step, blocks) * step;

    /* Half of the shared memory is left for the next kernel, if registers let it in too. */
    bool shares = on->overlaps && Octets <= 2 && on->processor_shared > 200 << 10;
    int room = on->processor_shared / (shares ? 2 : 1) - RESERVED_BYTES;
    int band_bytes = Octets * WARPS * SUMS * sizeof(float), stage_bytes = WARPS * plan.stage_bytes;
    int normed_bytes = work->norm.weight ? work->rows * plan.chunks * TILE_INPUTS * sizeof(half_bits) : 0;
    room -= normed_bytes;
    int most_bands = MIN(Octets <= 2 ? TUNE("P1", 4) : TUNE("P4", 8), (room - stage_bytes) / band_bytes);
    plan.pass_bands = MIN(block_bands, most_bands / step * step);
    plan.stages = MIN(TUNE("STAGES", MAX_STAGES), (room - plan.pass_bands * band_bytes) / stage_bytes);
    plan.sums_at = plan.stages * stage_bytes;
    plan.normed_at = plan.sums_at + plan.pass_bands * band_bytes;
    launch<multiply_bands<Octets>>(on, dim3(blocks, row_groups), THREADS, plan.normed_at + normed_bytes,
                                   *work, plan);
}

} // namespace

bool product_can_norm(int rows, int width) {
    return rows <= TUNE("NORMROWS", 2) && rows * operand_stride(width) * sizeof(half_bits) <= NORMED_BYTES;
}

void launch_product(const gpu *on, const product *work) {
    if (work->rows <= OCTET)
        launch_octets<1>(on, work);
    else if (work->rows <= 2 * OCTET)
        launch_octets<2>(on, work);
    else
        launch_octets<4>(on, work);
}
