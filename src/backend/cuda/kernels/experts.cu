/* Sending rows to experts, and adding up what those return. */
#include "backend/cuda/kernels/choice.cuh"

namespace {

constexpr int ROUTE_THREADS = 1024, THREADS = 128;
constexpr int BLOCK_ROWS =
    ROUTE_THREADS / WARP; /* with no more rows, route_rows() also chooses their experts */
static_assert(EXPERTS_MAX <= ROUTE_THREADS);

/* A warp chooses one row's experts. */
DEVICE void choose_for_row(const routing &work, int row) {
    if (row >= work.rows)
        return;
    expert_route route = choose_experts(work, row, work.used);
    if (threadIdx.x % WARP < work.used)
        work.routes[row * work.used + threadIdx.x % WARP] = route;
}

__global__ void choose_for_rows(routing work) {
    await_earlier_kernels();
    choose_for_row(work, (blockIdx.x * THREADS + threadIdx.x) / WARP);
}

/* One block sorts the routes by expert. Places and groups come out in any order, which no row's result
 * depends on. */
__global__ void __launch_bounds__(ROUTE_THREADS) route_rows(routing work, int most_groups) {
    __shared__ int counts[ROUTE_THREADS], next_place[EXPERTS_MAX], places, groups;
    int expert = threadIdx.x, group_rows = work.group_rows;
    counts[expert] = 0;
    if (threadIdx.x == 0)
        places = groups = 0;
    await_earlier_kernels();
    if (work.rows <= BLOCK_ROWS)
        choose_for_row(work, threadIdx.x / WARP);
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < work.rows * work.used; i += ROUTE_THREADS)
        atomicAdd(&counts[work.routes[i].expert], 1);
    __syncthreads();
    if (int count = counts[expert]) {
        int first = next_place[expert] = atomicAdd(&places, count),
            group = atomicAdd(&groups, CEIL_DIV(count, group_rows));
        for (int at = 0; at < count; at += group_rows)
            work.groups[group++] = {expert, first + at, min(group_rows, count - at), expert};
    }
    __syncthreads();
    for (int i = groups + threadIdx.x; i < most_groups; i += ROUTE_THREADS)
        work.groups[i] = {};
    for (int i = threadIdx.x; i < work.rows * work.used; i += ROUTE_THREADS) {
        int place = work.routes[i].place = atomicAdd(&next_place[work.routes[i].expert], 1);
        work.sources[place] = i / work.used;
    }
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
    if (work->rows > BLOCK_ROWS)
        launch<choose_for_rows>(on, CEIL_DIV(work->rows, THREADS / WARP), THREADS, 0, *work);
    launch<route_rows>(on, 1, ROUTE_THREADS, 0, *work, routed_groups(work));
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
