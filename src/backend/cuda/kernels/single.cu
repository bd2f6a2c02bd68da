/* Matrices times so few rows that the time between kernels counts. The norm before a product is repeated by
 * each block instead of being a kernel of its own. */
#include "backend/cuda/kernels/single.h"

#include "backend/cuda/kernels/norm.cuh"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/tile_stream.cuh"

namespace {

/* Tiles for each processor, times the rows. With more, matmul.cu is faster. */
constexpr size_t ONE_ROW_TILES = 300, MORE_ROWS_TILES = 40;
constexpr int NORMED_ROWS = 2; /* more are normed faster by a block each */
constexpr int EARLY_ROWS = 2;  /* with more, the next kernel gains nothing by starting early */
static_assert(STRANDS * WARP >= NORM_THREADS);

/* A unit is one band, or one of each paired part. */
struct part_units {
    int firsts[MATMUL_MAX_PARTS]; /* the first unit of each part */
    int paired;

    part_units(const product &work) : paired(is_paired(work)) {
        for (int part = 0, unit = 0; part < MATMUL_MAX_PARTS; part++) {
            firsts[part] = unit;
            unit += part < work.part_count ? bands_of(work.parts[part]) : 0;
        }
    }

    DEVICE band_place place_of(int first_unit, int band) const {
        int unit = first_unit + (band >> paired);
        band_place at = {band & paired, unit};
        UNROLL
        for (int part = 1; part < MATMUL_MAX_PARTS; part++)
            if (unit >= firsts[part])
                at = {part, unit - firsts[part]};
        return at;
    }
};

/* What one block does for all: it stores the rows that it has normed, and pads the product's. */
DEVICE void complete_operands(const product &work, const stream_plan &plan, const norm_job &before) {
    int units = (plan.row_bytes - ROW_PADDING) / sizeof(uint4);
#pragma unroll 1
    for (int row = 0; before.in && row < plan.rows; row++)
#pragma unroll 1
        for (int i = threadIdx.x; i < units; i += blockDim.x)
            ((uint4 *)before.operand)[row * units + i] = ((uint4 *)(block_memory + row * plan.row_bytes))[i];
    if (work.end == END_ACTIVATE)
        clear_hidden_padding(work, {0, 0, plan.rows});
}

__global__ void __launch_bounds__(STREAM_WARPS *WARP, 2)
    multiply_rows(const __grid_constant__ product work, const __grid_constant__ stream_plan plan,
                  const __grid_constant__ part_units parts, const __grid_constant__ norm_job before,
                  bool early) {
    if (early)
        start_next_kernel();
    int first = plan.first_unit(), bands = plan.own_units() << parts.paired,
        index = threadIdx.x / TILE_OUTPUTS;
    tile_stream<true> stream(plan, bands, [&](int band) {
        band_place at = parts.place_of(first, band);
        return block_band{work.parts[at.part], at.band};
    });
    /* The norm that is compiled in here is an RMSNorm that only makes the operand. */
    norm_job job = {{before.how.weight, nullptr, before.how.epsilon}, before.in, before.width};
    row_norm norming = {job};
    if (before.in)
        norming.preload();
    for (int i = 0; plan.codebook_bytes && i < work.part_count; i++)
        if (!i || work.parts[i].codebook != work.parts[i - 1].codebook)
            fetch_codebook(work.parts[i], block_memory + plan.codebooks_at);
    stream.start(0, true);
    band_output mine;
    int part = 0;
    if (index < bands) {
        band_place at = parts.place_of(first, index);
        mine.prepare(stream, {work.parts[part = at.part], at.band}, false, 0, work.scale);
        preload_argument(work);
    }
    preload_argument(before);
    await_earlier_kernels_for_next_too();
#pragma unroll 1
    for (int row = 0; before.in && row < plan.rows; row++)
        norming.apply(row, shared_at<half_bits>(stream.memory + row * plan.row_bytes));
    if (!before.in)
        stream.fetch_inputs(work.operand);
    await_copies<0>();
    __syncthreads();
    if (blockIdx.x == gridDim.x - 1) /* the last has the least to multiply */
        complete_operands(work, plan, before);
    stream.multiply();
    __syncthreads();
    /* A warp has both bands of a pair. */
#pragma unroll 1
    for (int row = 0; stream.warp * 2 < bands && row < plan.rows; row++) {
        float value = index < bands ? mine.value(stream, row) : 0;
        float up = parts.paired ? __shfl_down_sync(ALL_LANES, value, TILE_OUTPUTS) : 1;
        if (mine.output >= 0 && !(part & parts.paired))
            put_output(work, part, row, mine.output, value, up);
    }
}

/* Also places the codebooks. A sum into the residual may start beside attention, which fills only some
 * processors. It claims over half of the shared memory, or others would get two of its blocks. */
stream_plan plan_rows(const gpu *on, product &work) {
    bool claims = work.end == END_ADD;
    const packed_matrix &first = work.parts[0];
    return {on,
            {blocks_for(work, 1), is_paired(work) ? 2 : 1, chunks_of(first), largest_tile_of(work),
             place_codebooks(&work), work.rows, operand_stride(first.inputs), 1, STREAM_STAGES,
             claims ? 99 - SHARED_PERCENT : SHARED_PERCENT, claims}};
}

void launch_rows(const gpu *on, product work, norm_job before, bool early) {
    stream_plan plan = plan_rows(on, work);
    /* A small grid gets a block that only completes the operands. */
    launch<multiply_rows>(on, plan.blocks + (2 * plan.blocks <= on->processors), plan.warps * WARP,
                          plan.shared_bytes, work, plan, part_units(work), before, early);
}

} // namespace

bool suits_single(const gpu *on, const product *work) {
    size_t tiles = 0;
    for (int i = 0; i < work->part_count; i++)
        tiles += (size_t)bands_of(work->parts[i]) * chunks_of(work->parts[i]);
    size_t most = on->processors * (work->rows == 1 ? ONE_ROW_TILES : MORE_ROWS_TILES);
    if (work->routed.groups || work->rows > OCTET ||
        (tiles * work->rows > most && blocks_for(*work, 1) > on->processors))
        return false;
    product placed = *work;
    return plan_rows(on, placed).fits();
}

void launch_single(const gpu *on, const product *work, const norm_job *before) {
    bool fuses = before && work->rows <= NORMED_ROWS && !before->how.centered && !before->how.bias;
    if (before && !fuses)
        launch_norm(on, before, work->rows);
    launch_rows(on, *work, fuses ? *before : norm_job{}, false);
}

void launch_single_early(const gpu *on, const product *work) {
    launch_rows(on, *work, {}, work->rows <= EARLY_ROWS);
}
