/* How fast the GPU turns each type's stored blocks into tiles, in GB of stored bytes a second.
 *
 *   cmake --build build --target cuda_pack && build/cuda_pack
 *
 * Each launch packs 16 MiB, as streamed weights come, from a buffer far larger than the L2 cache. */
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/kernels/weights.h"
#include "quant/quant.h"

enum {
    INPUTS = 4096,
    PIECE_BYTES = 16 << 20,
    PIECES = 32,
    TRIES = 3,
};

static void check(cudaError_t status) {
    if (status == cudaSuccess)
        return;
    fprintf(stderr, "cuda_pack: %s\n", cudaGetErrorString(status));
    exit(1);
}

static double best_rate(const gpu *on, tensor_type type, const uint8_t *from, uint8_t *to) {
    packed_matrix matrix = {.inputs = INPUTS};
    choose_layout(&matrix, type);
    size_t row_bytes = type_row_bytes(type, INPUTS);
    int rows = (int)(PIECE_BYTES / row_bytes / TILE_OUTPUTS * TILE_OUTPUTS);
    cudaEvent_t start, end;
    check(cudaEventCreate(&start));
    check(cudaEventCreate(&end));
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        check(cudaEventRecord(start, on->stream));
        for (size_t at = 0; at < (size_t)PIECES * PIECE_BYTES; at += PIECE_BYTES)
            launch_pack(on, &matrix, (stored_matrix){from + at, type, row_bytes}, rows, to + 2 * at);
        check(cudaGetLastError());
        check(cudaEventRecord(end, on->stream));
        check(cudaEventSynchronize(end));
        float milliseconds;
        check(cudaEventElapsedTime(&milliseconds, start, end));
        best = MAX(best, (double)row_bytes * rows * PIECES / milliseconds / 1e6);
    }
    cudaEventDestroy(start);
    cudaEventDestroy(end);
    return best;
}

int main(void) {
    static uint64_t noise[PIECE_BYTES / sizeof(uint64_t)];
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(noise); i++)
        noise[i] = random_next(&seed);
    gpu on = {0};
    void *from, *to;
    check(cudaDeviceGetAttribute(&on.block_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
    check(cudaMalloc(&from, (size_t)PIECES * PIECE_BYTES));
    check(cudaMalloc(&to, (size_t)PIECES * PIECE_BYTES * 2));
    for (size_t i = 0; i < PIECES; i++)
        check(cudaMemcpy((uint8_t *)from + i * PIECE_BYTES, noise, PIECE_BYTES, cudaMemcpyHostToDevice));
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (type_layout_of(type) && quant_can_decode(type))
            printf("%-8s %5.0f\n", type_name(type), best_rate(&on, type, from, to));
    return 0;
}
