/* Sending rows to experts, and adding up what those return. */
#include "backend/cuda/kernels/choice.cuh"

namespace {

constexpr int ROUTE_THREADS = 1024, ROUTE_WARPS = ROUTE_THREADS / WARP, THREADS = 128;
constexpr int MAX_ROUTE_BLOCKS = 64; /* each block reads every other's counts */
static_assert(EXPERTS_MAX <= ROUTE_THREADS);

DEVICE int2 warp_sums_through(int2 value) {
    UNROLL
    for (int distance = 1; distance < WARP; distance *= 2) {
        int x = __shfl_up_sync(ALL_LANES, value.x, distance),
            y = __shfl_up_sync(ALL_LANES, value.y, distance);
        if (threadIdx.x % WARP >= distance)
            value = {value.x + x, value.y + y};
    }
    return value;
}

/* Two exclusive prefix sums over the block's threads. */
DEVICE int2 sums_before(int2 value) {
    __shared__ int2 of_warp[ROUTE_WARPS];
    int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    int2 through = warp_sums_through(value);
    if (lane == WARP - 1)
        of_warp[warp] = through;
    __syncthreads();
    int2 earlier = lane < warp ? of_warp[lane] : int2{};
    return {__reduce_add_sync(ALL_LANES, earlier.x) + through.x - value.x,
            __reduce_add_sync(ALL_LANES, earlier.y) + through.y - value.y};
}

/* Routes are sorted by expert with a counting sort. A block takes a run of rows, and thread e keeps the
 * counts of expert e. */
struct route_sorter {
    const routing &work;
    int block_rows;
    int first = blockIdx.x * block_rows, end = min(first + block_rows, work.rows);

    /* Chooses the rows' experts. A route's place counts from the block's first route to that expert. */
    DEVICE int count_routes() const {
        __shared__ int counts[ROUTE_THREADS];
        int lane = threadIdx.x % WARP;
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (int row = first + threadIdx.x / WARP; row < end; row += ROUTE_WARPS) {
            expert_route route = route_row(work, row);
            if (lane >= work.used)
                continue;
            route.place = atomicAdd(&counts[route.expert], 1);
            work.routes[row * work.used + lane] = route;
        }
        __syncthreads();
        return counts[threadIdx.x];
    }

    /* Between the two kernels, a block's counts lie over its first row of scores. */
    DEVICE int *count_of(int block) const {
        return (int *)scores_of(work, block * block_rows) + threadIdx.x;
    }

    /* `total` is the expert's count in all blocks, and `before` in those before this one. */
    DEVICE void place_routes(int total, int before) const {
        __shared__ int first_places[ROUTE_THREADS];
        int expert = threadIdx.x, group_rows = work.group_rows, groups = CEIL_DIV(total, group_rows);
        int2 start = sums_before({total, groups});
        first_places[expert] = start.x + before;
        __shared__ int all_groups;
        if (expert == ROUTE_THREADS - 1)
            all_groups = start.y + groups;
        __syncthreads();
        for (int i = first * work.used + threadIdx.x; i < end * work.used; i += ROUTE_THREADS)
            work.sources[work.routes[i].place += first_places[work.routes[i].expert]] = i / work.used;
        for (int i = blockIdx.x; i < groups; i += gridDim.x)
            work.groups[start.y + i] = {expert, start.x + i * group_rows,
                                        min(group_rows, total - i * group_rows), expert};
        for (int i = all_groups + threadIdx.x; !blockIdx.x && i < routed_groups(&work); i += ROUTE_THREADS)
            work.groups[i] = {};
    }
};

__global__ void __launch_bounds__(ROUTE_THREADS)
    count_routes(const __grid_constant__ routing work, int block_rows) {
    route_sorter sorter = {work, block_rows};
    await_earlier_kernels();
    int count = sorter.count_routes();
    if (gridDim.x == 1)
        sorter.place_routes(count, 0);
    else if (threadIdx.x < work.experts)
        *sorter.count_of(blockIdx.x) = count;
}

__global__ void __launch_bounds__(ROUTE_THREADS)
    place_routes(const __grid_constant__ routing work, int block_rows) {
    route_sorter sorter = {work, block_rows};
    await_earlier_kernels();
    int total = 0, before = 0, blocks = threadIdx.x < work.experts ? gridDim.x : 0;
#pragma unroll 16
    for (int block = 0; block < blocks; block++) {
        int count = *sorter.count_of(block);
        total += count;
        before += block < blockIdx.x ? count : 0;
    }
    sorter.place_routes(total, before);
}

/* route_of(rank) gives the row's routes. */
template <class Routes>
DEVICE void combine_row(int count, Routes route_of, const float *results, int width, float *out, bool adds) {
    await_earlier_kernels();
    int k = blockIdx.y * THREADS + threadIdx.x;
    if (k >= width / 4)
        return;
    float4 *target = (float4 *)(out + (size_t)blockIdx.x * width) + k, sum = adds ? *target : float4{};
#pragma unroll 8
    for (int rank = 0; rank < count; rank++) {
        expert_route route = route_of(rank);
        float4 x = route.place < 0 ? float4{} : ((const float4 *)(results + (size_t)route.place * width))[k];
        sum = {fmaf(route.routing_weight, x.x, sum.x), fmaf(route.routing_weight, x.y, sum.y),
               fmaf(route.routing_weight, x.z, sum.z), fmaf(route.routing_weight, x.w, sum.w)};
    }
    *target = sum;
}

__global__ void combine_routed(routing work, const float *results, int width, float *out, bool adds) {
    auto route_of = [&](int rank) { return work.routes[blockIdx.x * work.used + rank]; };
    combine_row(work.used, route_of, results, width, out, adds);
}

__global__ void combine_shared(const float *scores, const float *results, int width, float *out, bool adds) {
    auto route_of = [&](int) { return expert_route{0, (int)blockIdx.x, sigmoid(scores[blockIdx.x])}; };
    combine_row(1, route_of, results, width, out, adds);
}

} // namespace

void launch_route(const gpu *on, const routing *work) {
    int block_rows = ROUND_UP(CEIL_DIV(work->rows, MAX_ROUTE_BLOCKS), ROUTE_WARPS);
    int blocks = CEIL_DIV(work->rows, block_rows);
    launch<count_routes>(on, blocks, ROUTE_THREADS, 0, *work, block_rows);
    if (blocks > 1)
        launch<place_routes>(on, blocks, ROUTE_THREADS, 0, *work, block_rows);
}

void launch_combine(const gpu *on, const routing *work, const float *results, int width, float *out,
                    bool adds) {
    dim3 grid(work->rows, CEIL_DIV(width / 4, THREADS));
    launch<combine_routed>(on, grid, THREADS, 0, *work, results, width, out, adds);
}

void launch_combine_shared(const gpu *on, const float *scores, const float *results, int rows, int width,
                           float *out, bool adds) {
    launch<combine_shared>(on, dim3(rows, CEIL_DIV(width / 4, THREADS)), THREADS, 0, scores, results, width,
                           out, adds);
}
