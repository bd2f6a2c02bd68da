/* Sending rows to experts, and adding up what those return. */
#include "backend/cuda/kernels/common.cuh"

namespace {

constexpr int ROUTE_THREADS = 1024, COMBINE_THREADS = 128;
static_assert(MAX_EXPERTS <= ROUTE_THREADS && MAX_USED_EXPERTS <= WARP);

/* A number that grows with the score. Every score has one, so some experts are chosen even among NaN. */
DEVICE uint32_t order_of(float score) {
    uint32_t bits = __float_as_uint(score + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

/* The expert that ranks next after `previous`, or first if that is -1. */
DEVICE int next_expert(const float *scores, int experts, int previous) {
    uint32_t limit = previous < 0 ? UINT32_MAX : order_of(scores[previous]), best = 0;
    int found = INT32_MAX;
    for (int expert = threadIdx.x % WARP; expert < experts; expert += WARP) {
        uint32_t order = order_of(scores[expert]);
        if ((order < limit || (order == limit && expert > previous)) && (order > best || found == INT32_MAX))
            best = order, found = expert;
    }
    return __reduce_min_sync(ALL_LANES, best == __reduce_max_sync(ALL_LANES, best) ? found : INT32_MAX);
}

/* A warp's work. Lane r returns the row's route of rank r, without its place. */
DEVICE expert_route choose_experts(const routing &work, const float *scores) {
    int lane = threadIdx.x % WARP, mine = 0;
    for (int rank = 0, expert = -1; rank < work.used; rank++) {
        expert = next_expert(scores, work.experts, expert);
        mine = lane == rank ? expert : mine;
    }
    float top = __shfl_sync(ALL_LANES, scores[mine], 0),
          weight = lane < work.used ? expf(scores[mine] - top) : 0;
    float total = work.among_used ? weight : 0;
    for (int expert = lane; !work.among_used && expert < work.experts; expert += WARP)
        total += expf(scores[expert] - top);
    return {mine, 0, weight / warp_reduce(total, sum_of())};
}

/* One block. Places and groups come out in any order, which no row's result depends on. */
__global__ void __launch_bounds__(ROUTE_THREADS) route_rows(routing work, int group_rows, int most_groups) {
    __shared__ int counts[MAX_EXPERTS], next_place[MAX_EXPERTS], places, groups;
    int expert = threadIdx.x, lane = threadIdx.x % WARP;
    counts[expert] = places = groups = 0;
    await_earlier_kernels();
    __syncthreads();
    for (int row = threadIdx.x / WARP; row < work.rows; row += ROUTE_THREADS / WARP) {
        expert_route route = choose_experts(work, work.scores + row * work.experts);
        if (lane < work.used) {
            work.routes[row * work.used + lane] = route;
            atomicAdd(&counts[route.expert], 1);
        }
    }
    __syncthreads();
    if (int count = counts[expert]) {
        int first = next_place[expert] = atomicAdd(&places, count),
            group = atomicAdd(&groups, CEIL_DIV(count, group_rows));
        for (int at = 0; at < count; at += group_rows)
            work.groups[group++] = {expert, first + at, min(group_rows, count - at)};
    }
    __syncthreads();
    for (int i = groups + threadIdx.x; i < most_groups; i += ROUTE_THREADS)
        work.groups[i] = {};
    for (int i = threadIdx.x; i < work.rows * work.used; i += ROUTE_THREADS) {
        int place = work.routes[i].place = atomicAdd(&next_place[work.routes[i].expert], 1);
        work.sources[place] = i / work.used;
    }
}

__global__ void combine_rows(routing work, const float *results, int width, float *out) {
    await_earlier_kernels();
    int k = blockIdx.y * COMBINE_THREADS + threadIdx.x;
    if (k >= width / 4)
        return;
    float4 *target = (float4 *)(out + (size_t)blockIdx.x * width) + k, sum = *target;
#pragma unroll 8
    for (int rank = 0; rank < work.used; rank++) {
        expert_route route = work.routes[blockIdx.x * work.used + rank];
        float4 x = ((const float4 *)(results + (size_t)route.place * width))[k];
        sum = {fmaf(route.share, x.x, sum.x), fmaf(route.share, x.y, sum.y), fmaf(route.share, x.z, sum.z),
               fmaf(route.share, x.w, sum.w)};
    }
    *target = sum;
}

} // namespace

void launch_route(const gpu *on, const routing *work) {
    launch<route_rows>(on, 1, ROUTE_THREADS, 0, *work, routed_group_rows(work), routed_groups(work));
}

void launch_combine(const gpu *on, const routing *work, const float *results, int width, float *out) {
    dim3 grid(work->rows, CEIL_DIV(width / 4, COMBINE_THREADS));
    launch<combine_rows>(on, grid, COMBINE_THREADS, 0, *work, results, width, out);
}
