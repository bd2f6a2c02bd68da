/* Reading the CPU's packed weights, handing rows to the CPU and back, and running a part of the experts. */
#include "backend/cuda/kernels/offload.h"

#include "backend/cuda/kernels/choice.cuh"

namespace {

constexpr int THREADS = 256, COLLECT_THREADS = 1024;
constexpr int RUN_WORDS = 8;    /* neighbouring words of a row, so that a warp writes whole sectors */
constexpr int THREAD_WORDS = 4; /* independent loads in flight */
constexpr int PASS_WORDS = THREADS / BAND_ROWS, BLOCK_WORDS = PASS_WORDS * THREAD_WORDS;

/* A unit is aligned only as its size is. */
DEVICE void store_word(uint8_t *unit, int unit_bytes, int index, uint32_t bits) {
    int at = 4 * index, count = min(unit_bytes - at, 4);
    if (unit_bytes % 4 == 0) {
        *(uint32_t *)(unit + at) = bits;
    } else if (unit_bytes % 2 == 0) {
        for (int i = 0; i < count; i += 2)
            *(uint16_t *)(unit + at + i) = (uint16_t)(bits >> 8 * i);
    } else {
        for (int i = 0; i < count; i++)
            unit[at + i] = (uint8_t)(bits >> 8 * i);
    }
}

/* A block takes BLOCK_WORDS words of each row of one band. */
__global__ void __launch_bounds__(THREADS) restore_bands(band_run run, uint8_t *__restrict__ out) {
    await_earlier_kernels();
    int matrix = blockIdx.x / run.bands, band = blockIdx.x % run.bands;
    int row = threadIdx.x / RUN_WORDS % BAND_ROWS, unit_words = CEIL_DIV(run.unit_bytes, 4);
    int first = blockIdx.y * BLOCK_WORDS + threadIdx.x / (RUN_WORDS * BAND_ROWS) * RUN_WORDS +
                threadIdx.x % RUN_WORDS;
    size_t row_bytes = (size_t)run.row_units * run.unit_bytes;
    const uint8_t *packed =
        run.from + ((2 * matrix + band % 2) * run.panels + band / 2) * BAND_ROWS * row_bytes;
    uint8_t *stored = out + ((size_t)blockIdx.x * BAND_ROWS + row) * row_bytes;
    UNROLL
    for (int i = 0; i < THREAD_WORDS; i++) {
        int unit = (first + i * PASS_WORDS) / unit_words, index = (first + i * PASS_WORDS) % unit_words;
        if (unit < run.row_units)
            store_word(stored + unit * run.unit_bytes, run.unit_bytes, index,
                       band_read_word(run.code, packed + unit * BAND_ROWS * run.unit_bytes, row, index));
    }
}

/* A block takes a row. */
__global__ void __launch_bounds__(THREADS) post_rows(const __grid_constant__ posting work) {
    await_earlier_kernels();
    int row = blockIdx.x, used = work.routed.used;
    const half_bits *operand = work.operand + (size_t)row * operand_stride(work.width);
    if (used && threadIdx.x < WARP) {
        expert_route route = route_row(work.routed, row);
        if (threadIdx.x < used)
            work.routes[row * used + threadIdx.x] = {route.expert, route.routing_weight};
    } else if (work.inputs) {
        int skipped = used ? WARP : 0;
#pragma unroll 4
        for (int k = threadIdx.x - skipped; k < work.width; k += THREADS - skipped)
            work.inputs[(size_t)row * work.width + k] = half_value(operand[operand_place(k)]);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence_system();
        *(volatile int *)&work.posted[row] = work.ticket;
    }
}

/* The host's answer depends on no kernel that may still run, so the wait for it comes first. That also keeps
 * the next kernel from starting, and from holding the processors that transfers could use meanwhile. */
__global__ void __launch_bounds__(COLLECT_THREADS)
    collect_rows(const int *answered, int ticket, const float *results, int width, int stride, float *out,
                 bool adds) {
    if (threadIdx.x == 0) {
        while (*(const volatile int *)answered < ticket)
            continue;
        __threadfence_system();
    }
    __syncthreads();
    int k = blockIdx.x * COLLECT_THREADS + threadIdx.x;
    size_t i = (size_t)blockIdx.y * stride + k;
    float result = k < width ? __ldcv(results + i) : 0;
    await_earlier_kernels();
    if (k < width)
        out[i] = adds ? out[i] + result : result;
}

__global__ void select_groups(const row_group *groups, int group_count, const int32_t *places, int first,
                              int count, row_group *out) {
    await_earlier_kernels();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i >= group_count)
        return;
    row_group group = groups[i];
    group.slot = group.count ? __ldcv(places + group.expert) - first : -1;
    out[i] = group.slot >= 0 && group.slot < count ? group : row_group{};
}

__global__ void drop_routes(expert_route *routes, int count, const int32_t *places) {
    await_earlier_kernels();
    int i = blockIdx.x * THREADS + threadIdx.x;
    if (i < count && __ldcv(places + routes[i].expert) < 0)
        routes[i].place = -1;
}

} // namespace

void launch_restore(const gpu *on, const band_run *run, uint8_t *out) {
    int row_words = run->row_units * CEIL_DIV(run->unit_bytes, 4);
    launch<restore_bands>(on, dim3(run->matrices * run->bands, CEIL_DIV(row_words, BLOCK_WORDS)), THREADS, 0,
                          *run, out);
}

void launch_post(const gpu *on, const posting *work) {
    launch<post_rows>(on, work->rows, THREADS, 0, *work);
}

void launch_collect(const gpu *on, const int *answered, int ticket, const float *results, int rows, int width,
                    int stride, float *out, bool adds) {
    launch<collect_rows>(on, dim3(CEIL_DIV(width, COLLECT_THREADS), rows), COLLECT_THREADS, 0, answered,
                         ticket, results, width, stride, out, adds);
}

void launch_select_groups(const gpu *on, const routing *work, const int32_t *places, int first, int count,
                          row_group *out) {
    int groups = routed_groups(work);
    launch<select_groups>(on, CEIL_DIV(groups, THREADS), THREADS, 0, (const row_group *)work->groups, groups,
                          places, first, count, out);
}

void launch_drop_routes(const gpu *on, const routing *work, const int32_t *places) {
    int routes = work->rows * work->used;
    launch<drop_routes>(on, CEIL_DIV(routes, THREADS), THREADS, 0, work->routes, routes, places);
}
