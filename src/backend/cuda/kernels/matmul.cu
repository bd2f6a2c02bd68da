/* Packed weights times a few rows, on tensor cores.
 *
 * The grid fills the GPU once, and each block owns a range of bands. Warp w multiplies strand w of each,
 * which it streams through its own ring in shared memory, and the block then adds the warps' sums. The rings
 * fill while the kernel before is ending, which keeps memory busy between kernels. */
#include <algorithm>

#include "backend/cuda/kernels/product.cuh"

namespace {

constexpr int WARPS = STRANDS, THREADS = WARPS * WARP;
constexpr int SUMS = TILE_OUTPUTS * OCTET; /* of one tensor-core product */
constexpr int MAX_STAGES = 4, MAX_PASS_BANDS = 8;
constexpr int ROUTED_ROUNDS = 4;
constexpr int RESERVED_BYTES = SYSTEM_SHARED + 640; /* of a block's shared memory, with the static part */

struct schedule {
    int bands;
    int first_band[MATMUL_MAX_PARTS];
    bool paired;  /* gate's and up's bands alternate instead, so that a block has both */
    bool uniform; /* all parts are decoded alike */
    bool pads;    /* see pads_hidden() */

    int chunks;                       /* tiles in a band */
    int pass_bands;                   /* bands that share one load of the input */
    int sums_at;                      /* in shared memory, after the rings */
    int codebooks_at, codebook_bytes; /* after the sums */
};

extern __shared__ __align__(128) uint8_t shared[];

DEVICE band_place place_of(const schedule &plan, int band) {
    if (plan.paired)
        return {band & 1, band >> 1};
    int part = (band >= plan.first_band[1]) + (band >= plan.first_band[2]) + (band >= plan.first_band[3]);
    return {part, band - plan.first_band[part]};
}

/* One warp's tiles of bands `first` to `end`, in the order of multiply_bands()'s loops. */
struct tile_ring {
    const product &work;
    const schedule &plan;
    uint8_t *memory;
    uint32_t barriers;
    int stages, stage_bytes;
    int warp, first, end, expert;
    int chunks = CEIL_DIV(plan.chunks - warp, WARPS), count = (end - first) * chunks;
    int fetched = 0, stage = 0, parity = 0;
    const uint8_t *source; /* lane l works out where tiles l, l + 32, ... are */
    int bytes;

    DEVICE void locate() {
        int index = min(fetched + (int)threadIdx.x % WARP, count - 1), pass_tiles = plan.pass_bands * chunks;
        int pass = first + index / pass_tiles * plan.pass_bands, bands = min(plan.pass_bands, end - pass);
        int within = index % pass_tiles, chunk = warp + within / bands * WARPS;
        band_place at = place_of(plan, pass + within % bands);
        bytes = work.parts[at.part].tile_bytes;
        source = band_at(work.parts[at.part], expert, at.band) + chunk * bytes;
    }

    DEVICE void fetch(int into) {
        if (fetched < count)
            copy_bulk(shared_address(memory + into * stage_bytes), source, bytes, barriers + 8 * into,
                      fetched % WARP);
        fetched++;
    }

    DEVICE void start() {
        if (threadIdx.x % WARP < stages)
            init_copy_barrier(barriers + 8 * (threadIdx.x % WARP));
        __syncwarp();
        if (count)
            locate();
#pragma unroll 1
        for (int i = 0; i < stages; i++)
            fetch(i);
    }

    /* How many tiles can be taken before locate() is due again. */
    DEVICE int located() const {
        return WARP - fetched % WARP;
    }

    DEVICE const uint8_t *take() const {
        await_bulk(barriers + 8 * stage, parity);
        return memory + stage * stage_bytes;
    }

    DEVICE void refill() {
        __syncwarp();
        fetch(stage);
        if (++stage == stages)
            stage = 0, parity ^= 1;
    }
};

/* A lane's 64 inputs of one row of each octet. */
template <int Octets> struct lane_inputs {
    uint4 eights[Octets][LANE_INPUTS / 8];

    int rows[Octets];

    /* Lanes past the last row repeat it. */
    DEVICE lane_inputs(const product &work, row_group group) {
        UNROLL
        for (int n = 0; n < Octets; n++) {
            int row = group.first + min(n * OCTET + (int)threadIdx.x % WARP / 4, group.count - 1);
            rows[n] = work.gathers ? work.routed.sources[row] : row;
        }
    }

    DEVICE void load(const half_bits *operand, int stride, int chunk) {
        UNROLL
        for (int n = 0; n < Octets; n++) {
            const uint4 *from =
                (const uint4 *)(operand + (size_t)rows[n] * stride + chunk * TILE_INPUTS) + threadIdx.x % 4;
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
template <int Octets, class Weights>
DEVICE void multiply_tile(const Weights &w, const lane_inputs<Octets> &inputs, float4 *sums, bool starts) {
    float strand[Octets][4];
    UNROLL
    for (int n = 0; n < Octets; n++) {
        float4 old = starts ? float4{} : sums[n * THREADS];
        strand[n][0] = old.x, strand[n][1] = old.y, strand[n][2] = old.z, strand[n][3] = old.w;
    }
    UNROLL
    for (int k = 0; k < LANE_INPUTS; k += 8) {
        eight_weights eight(w, k);
        UNROLL
        for (int n = 0; n < Octets; n++)
            eight.multiply(strand[n], inputs.eights[n][k / 8]);
    }
    UNROLL
    for (int n = 0; n < Octets; n++)
        sums[n * THREADS] = {strand[n][0], strand[n][1], strand[n][2], strand[n][3]};
}

/* Multiplies one tile of each band from `band` to `end`, choosing the layout once for as many as it can. */
template <int Octets>
DEVICE void multiply_chunk(tile_ring &ring, const lane_inputs<Octets> &inputs, int band, int end,
                           float4 *sums, bool starts) {
    while (band < end) {
        const packed_matrix &matrix = ring.work.parts[place_of(ring.plan, band).part];
        int run_end = ring.plan.uniform ? min(end, band + ring.located()) : band + 1;
        with_decoder(matrix.type, [&](auto tag) {
#pragma unroll 1
            do {
                multiply_tile(read_tile(tag, matrix, ring.take(), shared + ring.plan.codebooks_at), inputs,
                              sums, starts);
                ring.refill();
                sums += Octets * THREADS;
            } while (++band < run_end);
        });
        if (ring.located() == WARP)
            ring.locate();
    }
}

/* Adds up the warps' sums for bands `first` to `end` and writes the results. */
template <int Octets>
DEVICE void finish_pass(const product &work, const schedule &plan, const float *sums, int first, int end,
                        row_group group) {
    constexpr int BAND_SUMS = Octets * WARPS * SUMS;
    int column = threadIdx.x % TILE_OUTPUTS, step = plan.paired ? 2 : 1;
    for (int item = threadIdx.x / TILE_OUTPUTS;; item += THREADS / TILE_OUTPUTS) {
        int row = item % (Octets * OCTET), band = first + item / (Octets * OCTET) * step;
        if (band >= end)
            return;
        band_place at = place_of(plan, band);
        int output = at.band * TILE_OUTPUTS + column;
        if (row >= group.count || output >= work.parts[at.part].outputs)
            continue;
        const float *mine = sums + (band - first) * BAND_SUMS + row / OCTET * WARPS * SUMS +
                            sums_slot(column % 8, row % OCTET / 2) * 4 + column / 8 * 2 + row % 2;
        auto value = [&](const packed_matrix &matrix, const float *strands) {
            return output_value(matrix, group.expert, output, add_strands(strands, SUMS, plan.chunks),
                                scale_of(matrix, group.expert, work.scale));
        };
        float up = plan.paired ? value(work.parts[1], mine + BAND_SUMS) : 1;
        put_output(work, at.part, group.first + row, output, value(work.parts[at.part], mine), up);
    }
}

/* The largest tile of bands `first` to `end`. */
DEVICE int largest_tile(const product &work, const schedule &plan, int first, int end) {
    int bytes = 0;
    for (int part = place_of(plan, first).part, last = place_of(plan, end - 1).part; part <= last; part++)
        bytes = max(bytes, work.parts[part].tile_bytes);
    return bytes;
}

template <int Octets>
__global__ void __launch_bounds__(THREADS, Octets <= 2 ? 2 : 1)
    multiply_bands(const __grid_constant__ product work, const __grid_constant__ schedule plan) {
    int lane = threadIdx.x % WARP, warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    int step = plan.paired ? 2 : 1, units = plan.bands / step;
    int first = blockIdx.x * units / gridDim.x * step, end = (blockIdx.x + 1) * units / gridDim.x * step;

    row_group group = {0, (int)blockIdx.y * Octets * OCTET,
                       min(work.rows - (int)blockIdx.y * Octets * OCTET, Octets * OCTET)};
    if (work.routed.groups) {
        await_earlier_kernels();
        group = work.routed.groups[blockIdx.y];
        /* A group that has more rows than a block takes is divided along z. */
        group.first += blockIdx.z * Octets * OCTET;
        group.count = min(group.count - (int)blockIdx.z * Octets * OCTET, Octets * OCTET);
        if (group.count <= 0)
            return;
    }
    __shared__ uint64_t barriers[WARPS][MAX_STAGES];
    int stage_bytes = largest_tile(work, plan, first, end), stages = 1;
    while (stages < MAX_STAGES && (stages + 1) * WARPS * stage_bytes <= plan.sums_at)
        stages++;
    tile_ring ring = {work,
                      plan,
                      shared + warp * stages * stage_bytes,
                      shared_address(barriers[warp]),
                      stages,
                      stage_bytes,
                      warp,
                      first,
                      end,
                      group.slot};
    ring.start();
    for (int i = 0; plan.codebook_bytes && i < work.part_count; i++)
        if (!i || work.parts[i].codebook != work.parts[i - 1].codebook)
            fetch_codebook(work.parts[i], shared + plan.codebooks_at);
    preload_argument(work);
    await_earlier_kernels_for_next_too(); /* lora.cu reads the operand at once */
    if (plan.codebook_bytes) {
        await_copies<0>();
        __syncthreads();
    }
    if (plan.pads && blockIdx.x == 0)
        clear_hidden_padding(work, group);

    float4 *sums = (float4 *)(shared + plan.sums_at);
    lane_inputs<Octets> inputs(work, group);
    for (int pass = first; pass < end; pass += plan.pass_bands) {
        int pass_end = min(pass + plan.pass_bands, end);
        for (int chunk = warp; chunk < plan.chunks; chunk += WARPS) {
            inputs.load(work.operand, plan.chunks * TILE_INPUTS, chunk);
            multiply_chunk(ring, inputs, pass, pass_end, sums + warp * WARP + sums_slot(lane / 4, lane % 4),
                           chunk == warp);
        }
        __syncthreads();
        finish_pass<Octets>(work, plan, (const float *)sums, pass, pass_end, group);
        __syncthreads();
    }
}

schedule list_bands(product *work) {
    schedule plan = {};
    plan.codebook_bytes = place_codebooks(work);
    plan.paired = is_paired(*work);
    plan.uniform = true;
    plan.pads = pads_hidden(*work);

    plan.chunks = CEIL_DIV(work->parts[0].inputs, TILE_INPUTS);
    for (int i = 0; i < MATMUL_MAX_PARTS; i++) {
        plan.first_band[i] = plan.bands;
        if (i < work->part_count) {
            plan.bands += CEIL_DIV(work->parts[i].outputs, TILE_OUTPUTS);
            plan.uniform &= work->parts[i].type == work->parts[0].type;
        }
    }
    return plan;
}

/* A warp's ring should hold two tiles. One will do for a part that is too small for its speed to matter. */
int least_ring_bytes(const product *work, const schedule &plan) {
    int bytes = 0;
    for (const packed_matrix *part = work->parts; part < work->parts + work->part_count; part++)
        bytes = std::max(bytes, part->tile_bytes * (bands_of(*part) * 64 < plan.bands ? 1 : 2));
    return bytes;
}

/* Divides a block's shared memory: the least rings if they fit, then sums, then more for the rings. */
void divide_shared(schedule *plan, int room, int ring_bytes, int octets, int block_bands) {
    int band_bytes = octets * WARPS * SUMS * sizeof(float);
    room = plan->codebooks_at = (room - plan->codebook_bytes) / 16 * 16;
    int fitting_bands = (room - WARPS * ring_bytes) / band_bytes / 2 * 2;
    plan->pass_bands = std::min(block_bands, std::clamp(fitting_bands, 2, MAX_PASS_BANDS));
    plan->sums_at = (room - plan->pass_bands * band_bytes) / 128 * 128;
}

/* Gives up what full rings leave unused, up to `most` bytes, so that the next kernel's blocks can start
 * beside these and fetch their weights. Returns the bytes. */
int trim_rings(schedule *plan, int tile_bytes, int most) {
    int unused = std::clamp(plan->sums_at - WARPS * MAX_STAGES * tile_bytes, 0, most) / 128 * 128;
    plan->sums_at -= unused;
    plan->codebooks_at -= unused;
    return unused;
}

template <int Octets> void launch_octets(const gpu *on, const product *work, schedule plan) {
    /* Two blocks a processor hide more latency, if each has room for its rings. A block claims so much
     * shared memory that no further one fits, or some processors would get more blocks than others. */
    int ring_bytes = least_ring_bytes(work, plan);
    int wanted = WARPS * (ring_bytes + 2 * SUMS * (int)sizeof(float)) + plan.codebook_bytes + RESERVED_BYTES;
    int sharing = Octets == 1 && wanted <= on->processor_shared / 2 ? 2 : 1;
    int room = on->processor_shared / sharing - RESERVED_BYTES;

    /* Groups run side by side, so that one's weights are in the L2 cache for the others. Experts' groups vary
     * in number, so they come in smaller pieces that even out. */
    int groups = work->routed.groups ? routed_groups(&work->routed) : CEIL_DIV(work->rows, Octets * OCTET);
    int rounds = work->routed.rows > 1 ? ROUTED_ROUNDS : 1, step = plan.paired ? 2 : 1,
        units = plan.bands / step;
    int blocks = std::clamp(on->processors * sharing * rounds / groups, 1, units);
    divide_shared(&plan, room, ring_bytes, Octets, CEIL_DIV(units, blocks) * step);
    if (sharing == 2)
        room -= trim_rings(&plan, largest_tile_of(*work), room - on->processor_shared / 3);
    int pieces = work->routed.groups ? CEIL_DIV(work->routed.group_rows, Octets * OCTET) : 1;
    launch<multiply_bands<Octets>>(on, dim3(blocks, groups, pieces), THREADS, room, *work, plan);
}

} // namespace

void launch_bands(const gpu *on, const product *work) {
    int rows = work->routed.groups ? work->routed.group_rows : work->rows;
    product placed = *work;
    schedule plan = list_bands(&placed);
    /* With 99 KB, f16 tiles and a large codebook leave no room for two bands' sums of four octets. */
    int four_octets = WARPS * (largest_tile_of(*work) + 2 * 4 * SUMS * (int)sizeof(float));
    if (rows <= OCTET)
        launch_octets<1>(on, &placed, plan);
    else if (rows <= 2 * OCTET || four_octets + plan.codebook_bytes + RESERVED_BYTES > on->processor_shared)
        launch_octets<2>(on, &placed, plan);
    else
        launch_octets<4>(on, &placed, plan);
}
