/* Packed weights times many rows: for experts' prompts, and for all prompts under --exact.
 *
 * A block takes up to 64 rows, whose inputs pass through shared memory a tile's length at a time. Each warp
 * takes a "panel" of two bands of one matrix, so that a load of inputs feeds two products and each weight is
 * unpacked once for all the rows. In a paired product, half of the warps take each part. */
#include <type_traits>

#include "backend/cuda/kernels/product.cuh"

namespace {

constexpr int WARPS = 4, THREADS = WARPS * WARP, PANEL = 2;
constexpr int BLOCK_OUTPUTS = WARPS * PANEL * TILE_OUTPUTS;
constexpr int TOTALS_STRIDE = BLOCK_OUTPUTS + 4; /* free of bank conflicts */
constexpr int CHUNK_UNITS = TILE_INPUTS / 8;     /* of 16 bytes, in one row's inputs to a tile */
constexpr int ROW_UNITS = CHUNK_UNITS + 4;       /* padded, so that two rows' loads share no bank */
constexpr int STATIC_BYTES = 512;

template <int Octets> struct panel_sums {
    float values[PANEL][Octets][4] = {};

    /* Calls use(sum, its index, output within the panel, row within the block). */
    template <class Use> DEVICE void each(Use use) {
        int lane = threadIdx.x % WARP;
        UNROLL
        for (int i = 0; i < PANEL * Octets * 4; i++) {
            int band = i / 4 / Octets, octet = i / 4 % Octets;
            use(values[band][octet][i % 4], i, band * TILE_OUTPUTS + i / 2 % 2 * 8 + lane / 4,
                octet * OCTET + lane % 4 * 2 + i % 2);
        }
    }

    DEVICE void take(panel_sums &strand) {
        strand.each([&](float &sum, int i, int, int) {
            values[i / 4 / Octets][i / 4 % Octets][i % 4] += sum;
            sum = 0;
        });
    }
};

/* One warp's two tiles in shared memory. */
struct panel_tiles {
    const packed_matrix &matrix;
    const uint8_t *bands[PANEL];
    uint8_t *memory;
    uint32_t barriers;
    const uint8_t *codebooks;

    DEVICE void fetch(int chunk) const {
        __syncwarp();
        if (chunk == chunks_of(matrix))
            return;
        UNROLL
        for (int i = 0; i < PANEL; i++)
            copy_bulk(shared_address(memory + i * matrix.tile_bytes), bands[i] + chunk * matrix.tile_bytes,
                      matrix.tile_bytes, barriers + 8 * i, 0);
    }

    /* Also starts fetching tile `next`: at once, if the registers can hold these tiles meanwhile. */
    template <int Octets>
    DEVICE void multiply(panel_sums<Octets> &strand, const uint4 *inputs, int parity, int next) const {
        int lane = threadIdx.x % WARP;
        UNROLL
        for (int i = 0; i < PANEL; i++)
            await_bulk(barriers + 8 * i, parity);
        with_decoder(matrix.type, [&](auto tag) {
            auto first = read_tile(tag, matrix, memory, codebooks);
            auto second = read_tile(tag, matrix, memory + matrix.tile_bytes, codebooks);
            constexpr bool IN_REGISTERS = !std::is_same_v<decltype(first), lane_weights<TYPE_F16>>;
            if constexpr (IN_REGISTERS)
                fetch(next);
            UNROLL
            for (int k = 0; k < LANE_INPUTS; k += 8) {
                eight_weights eights[PANEL] = {{first, k}, {second, k}};
                UNROLL
                for (int n = 0; n < Octets; n++) {
                    uint4 x = inputs[(n * OCTET + lane / 4) * ROW_UNITS + k / 2 + lane % 4];
                    UNROLL
                    for (int i = 0; i < PANEL; i++)
                        eights[i].multiply(strand.values[i][n], x);
                }
            }
            if constexpr (!IN_REGISTERS)
                fetch(next);
        });
    }
};

template <int Octets>
DEVICE void fetch_inputs(const product &work, const int *rows, int chunk, int chunks, uint4 *to) {
    int lane = threadIdx.x % WARP;
    const uint4 *from = (const uint4 *)work.operand + chunk * CHUNK_UNITS + lane;
    if (chunk < chunks) {
        UNROLL
        for (int i = 0, row = threadIdx.x / WARP; i < Octets * OCTET / WARPS; i++, row += WARPS)
            copy_async(shared_address(to + row * ROW_UNITS + lane),
                       from + (size_t)rows[row] * (chunks * CHUNK_UNITS));
    }
    end_copy_group();
}

/* Writes the block's results from its totals, four neighbours a thread. `at` is the block's first band. */
DEVICE void finish_block(const product &work, band_place at, row_group group, const float *totals) {
    const packed_matrix &matrix = work.parts[at.part];
    bool paired = is_paired(work);
    int row_threads = BLOCK_OUTPUTS / (paired ? 8 : 4), column = threadIdx.x % row_threads * 4;
    int first = at.band * TILE_OUTPUTS + column, count = min(matrix.outputs - first, 4);
    bool stores_vectors = count == 4 && work.end == END_STORE && (work.out_stride | matrix.column) % 4 == 0;
    float scale = scale_of(matrix, group.expert, work.scale);
    float up_scale = paired ? scale_of(work.parts[1], group.expert, work.scale) : 1;
    auto values_at = [&](int part, int row, float factor, int from, float(&values)[4]) {
        *(float4 *)values = *(const float4 *)(totals + row * TOTALS_STRIDE + from);
        UNROLL
        for (int i = 0; i < 4; i++) {
            int output = first + min(i, count - 1);
            values[i] = with_addend(work, part, group.first + row, output,
                                    output_value(work.parts[part], group.expert, output, values[i], factor));
        }
    };
#pragma unroll 1
    for (int row = threadIdx.x / row_threads; count > 0 && row < group.count; row += THREADS / row_threads) {
        __align__(16) float values[4], ups[4] = {1, 1, 1, 1};
        values_at(at.part, row, scale, column, values);
        if (paired)
            values_at(1, row, up_scale, column + BLOCK_OUTPUTS / 2, ups);
        size_t start = (size_t)(group.first + row) * work.out_stride;
        if (stores_vectors) {
            *(float4 *)((float *)work.out + start + matrix.column + first) = *(const float4 *)values;
        } else if (work.end == END_ACTIVATE) {
            auto hidden = [&](int i) {
                return i < count ? hidden_value(work.function, values[i], ups[i]) : 0;
            };
            *(uint2 *)((half_bits *)work.out + start +
                       operand_place(first)) = {to_pair(hidden(0), hidden(1)), to_pair(hidden(2), hidden(3))};
        } else {
            UNROLL
            for (int i = 0; i < 4; i++)
                if (i < count)
                    put_sum(work, at.part, group.first + row, first + i, values[i]);
        }
    }
}

/* Blocks that run together share an expert's inputs, or else a dense matrix's weights. */
template <int Octets>
__global__ void __launch_bounds__(THREADS, Octets == 4 ? 3 : 2)
    multiply_panels(const __grid_constant__ product work, int tile_bytes, bool pads) {
    constexpr int ROWS = Octets * OCTET, STAGE_UNITS = ROWS * ROW_UNITS;
    extern __shared__ __align__(128) uint4 shared[];
    __shared__ uint64_t barriers[WARPS][PANEL];
    __shared__ int rows[ROWS];
    int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (threadIdx.x % WARP < PANEL)
        init_copy_barrier(shared_address(&barriers[warp][threadIdx.x % WARP]));
    await_earlier_kernels();

    bool routed = work.routed.groups;
    row_group group =
        routed ? work.routed.groups[blockIdx.y]
               : row_group{0, (int)blockIdx.x * ROWS, min(work.rows - (int)blockIdx.x * ROWS, ROWS)};
    if (!group.count)
        return;
    int part_warps = is_paired(work) ? WARPS / 2 : WARPS;
    band_place first = place_of_block(work, routed ? blockIdx.x : blockIdx.y, part_warps * PANEL);
    band_place at = {first.part + warp / part_warps, first.band + warp % part_warps * PANEL};
    const packed_matrix &matrix = work.parts[at.part];
    int chunks = chunks_of(matrix), last_band = bands_of(matrix) - 1;
    const uint8_t *codebooks = (uint8_t *)(shared + 2 * STAGE_UNITS) + WARPS * PANEL * tile_bytes;
    panel_tiles tiles = {matrix,
                         {band_at(matrix, group.slot, min(at.band, last_band)),
                          band_at(matrix, group.slot, min(at.band + 1, last_band))},
                         (uint8_t *)(shared + 2 * STAGE_UNITS) + warp * PANEL * tile_bytes,
                         shared_address(barriers[warp]),
                         codebooks};
    tiles.fetch(0);
    if (threadIdx.x < ROWS) {
        int row = group.first + min((int)threadIdx.x, group.count - 1);
        rows[threadIdx.x] = work.gathers ? work.routed.sources[row] : row;
    }
    __syncthreads();
    fetch_inputs<Octets>(work, rows, 0, chunks, shared);
    fetch_codebooks(work.parts[first.part], work.parts[first.part + is_paired(work)], codebooks);
    if (pads && first.band == 0)
        clear_hidden_padding(work, group);

    panel_sums<Octets> total, strand;
    for (int chunk = 0, stage = 0; chunk < chunks; stage ^= 1) {
        int next = next_chunk(chunk, chunks, 1);
        await_copies<0>();
        __syncthreads();
        fetch_inputs<Octets>(work, rows, next, chunks, shared + (stage ^ 1) * STAGE_UNITS);
        tiles.multiply(strand, shared + stage * STAGE_UNITS, stage, next);
        if (chunk + STRANDS >= chunks)
            total.take(strand);
        chunk = next;
    }
    float *totals = (float *)shared;
    __syncthreads();
    total.each([&](float &sum, int, int output, int row) {
        totals[row * TOTALS_STRIDE + warp * PANEL * TILE_OUTPUTS + output] = sum;
    });
    __syncthreads();
    finish_block(work, first, group, totals);
}

struct panel_plan {
    product work;
    int rows, groups, blocks, shared_bytes;

    panel_plan(const product &given) : work(given) {
        rows = work.routed.groups ? work.routed.group_rows : 64;
        groups = work.routed.groups ? routed_groups(&work.routed) : CEIL_DIV(work.rows, rows);
        blocks = blocks_for(work, (is_paired(work) ? WARPS / 2 : WARPS) * PANEL);
        shared_bytes = 2 * rows * ROW_UNITS * (int)sizeof(uint4) + WARPS * PANEL * largest_tile_of(work) +
                       place_codebooks(&work);
    }
};

} // namespace

bool suits_panels(const gpu *on, const product *work) {
    panel_plan plan(*work);
    if (plan.shared_bytes + STATIC_BYTES > on->block_shared)
        return false;
    if (work->routed.groups)
        return plan.rows >= 32;
    return work->rows > 32 && plan.groups * plan.blocks * 2 >= on->processors;
}

void launch_panels(const gpu *on, const product *work) {
    panel_plan plan(*work);
    dim3 grid = work->routed.groups ? dim3(plan.blocks, plan.groups) : dim3(plan.groups, plan.blocks);
    if (plan.rows == 32)
        launch<multiply_panels<4>>(on, grid, THREADS, plan.shared_bytes, plan.work, largest_tile_of(*work),
                                   pads_hidden(*work));
    else
        launch<multiply_panels<8>>(on, grid, THREADS, plan.shared_bytes, plan.work, largest_tile_of(*work),
                                   pads_hidden(*work));
}
