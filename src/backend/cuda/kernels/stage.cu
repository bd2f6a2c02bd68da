/* Turns an operand into the staged form that wgmma reads (see product.h). */
#include "backend/cuda/kernels/norm.cuh"
#include "backend/cuda/kernels/product.h"

namespace {

constexpr int THREADS = NORM_THREADS, WARPS = THREADS / WARP, WARP_CHUNKS = 4;

/* Unit u of 16 bytes has pair u % 4 of each of four neighbouring units of the operand's row. */
DEVICE uint4 staged_unit(const half_bits *row, int unit) {
    const uint32_t *pairs = (const uint32_t *)row + unit / 4 * 16 + unit % 4;
    return {pairs[0], pairs[4], pairs[8], pairs[12]};
}

DEVICE void put_unit(const product &work, int first, int row, int unit, uint4 values) {
    ((uint4 *)(work.scratch + staged_at(&work, unit / 8, first + row)))[unit % 8 ^ row % 8] = values;
}

/* A warp takes a few chunks of one row. A dense product counts as one group. */
__global__ void __launch_bounds__(THREADS) stage_rows(const __grid_constant__ product work, int stride) {
    await_earlier_kernels();
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0 && threadIdx.x < 2)
        item_counters(&work)[threadIdx.x] = 0;
    row_group group = work.routed.groups ? work.routed.groups[blockIdx.z] : row_group{0, 0, work.rows};
    int row = blockIdx.y * WARPS + threadIdx.x / WARP,
        first_unit = blockIdx.x * WARP_CHUNKS * WARP + threadIdx.x % WARP;
    if (row >= group.count)
        return;
    const half_bits *from =
        work.operand +
        (size_t)(work.gathers ? work.routed.sources[group.first + row] : group.first + row) * stride;
    uint4 units[WARP_CHUNKS];
    UNROLL
    for (int i = 0; i < WARP_CHUNKS; i++)
        units[i] = staged_unit(from, min(first_unit + i * WARP, stride / 8 - 1));
    UNROLL
    for (int i = 0; i < WARP_CHUNKS; i++)
        if (first_unit + i * WARP < stride / 8)
            put_unit(work, group.first, row, first_unit + i * WARP, units[i]);
}

/* A block takes one row. Other products may read the plain operand. */
__global__ void __launch_bounds__(THREADS)
    norm_and_stage(const __grid_constant__ product work, const __grid_constant__ norm_job job) {
    extern __shared__ __align__(16) uint4 normed[];
    row_norm norming = {job};
    norming.preload();
    await_earlier_kernels();
    norming.apply(blockIdx.x, (half_bits *)normed);
    __syncthreads();
    int units = operand_stride(job.width) / 8;
    for (int unit = threadIdx.x; unit < units; unit += THREADS) {
        ((uint4 *)job.operand)[(size_t)blockIdx.x * units + unit] = normed[unit];
        put_unit(work, 0, blockIdx.x, unit, staged_unit((const half_bits *)normed, unit));
    }
}

} // namespace

void launch_stage(const gpu *on, const product *work, const norm_job *before) {
    int stride = operand_stride(work->parts[0].inputs);
    bool routed = work->routed.groups;
    dim3 grid(CEIL_DIV(stride, WARP_CHUNKS * TILE_INPUTS),
              CEIL_DIV(routed ? work->routed.group_rows : work->rows, WARPS),
              routed ? routed_groups(&work->routed) : 1);
    if (before)
        launch<norm_and_stage>(on, work->rows, THREADS, stride * sizeof(half_bits), *work, *before);
    else
        launch<stage_rows>(on, grid, THREADS, 0, *work, stride);
}
