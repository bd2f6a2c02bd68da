/* The card's two ceilings: a large copy, and a large product of random f16 matrices. */
#include <stdlib.h>

#include "backend/cuda/module/state.h"
#include "base/half.h"
#include "base/system.h"

enum {
    SIDE = 8192,
    PATTERN = 1 << 20, /* random values that repeat through the inputs; zeros would multiply faster */
    TRIES = 4,
    REPEATS = 10,
};

#define MATRIX_VALUES ((size_t)SIDE * SIDE)
#define MATRIX_BYTES (MATRIX_VALUES * sizeof(half_bits))

static void fill_inputs(cuda_backend *self, half_bits *matrices) {
    half_bits *pattern = malloc(PATTERN * sizeof *pattern);
    uint64_t seed = 1;
    note(self, pattern ? cudaSuccess : cudaErrorMemoryAllocation);
    for (int i = 0; pattern && i < PATTERN; i++)
        pattern[i] = f32_to_f16(random_unit(&seed) - 0.5f);
    for (size_t at = 0; pattern && at < 2 * MATRIX_VALUES; at += PATTERN)
        device_copy(self, matrices + at, pattern, PATTERN * sizeof *pattern);
    device_finish(self, NULL);
    free(pattern);
}

static void copy_inputs(cuda_backend *self, half_bits *matrices) {
    device_copy(self, matrices + 2 * MATRIX_VALUES, matrices, 2 * MATRIX_BYTES);
}

static void multiply_inputs(cuda_backend *self, half_bits *matrices) {
    const float one = 1, zero = 0;
    if (cublasGemmEx(self->blas, CUBLAS_OP_T, CUBLAS_OP_N, SIDE, SIDE, SIDE, &one, matrices, CUDA_R_16F, SIDE,
                     matrices + MATRIX_VALUES, CUDA_R_16F, SIDE, &zero, matrices + 2 * MATRIX_VALUES,
                     CUDA_R_16F, SIDE, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT) != CUBLAS_STATUS_SUCCESS)
        note(self, cudaErrorLaunchFailure);
}

static double best_rate(cuda_backend *self, void (*run)(cuda_backend *, half_bits *), half_bits *matrices) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double start = system_seconds();
        for (int i = 0; i < REPEATS; i++)
            run(self, matrices);
        device_finish(self, NULL);
        double rate = REPEATS / (system_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

bool cuda_measure_ceilings(backend *base, ceilings *out, error *err) {
    cuda_backend *self = (cuda_backend *)base;
    void *matrices = NULL;
    /* Offloaded weights are bound by neither, and the matrices must not take the process past its limit. */
    if (self->offload || self->spare_bytes < 4 * MATRIX_BYTES)
        return true;
    if (!self->blas && !start_blas(self, err))
        return false;
    if (cudaMalloc(&matrices, 4 * MATRIX_BYTES) != cudaSuccess) {
        cudaGetLastError();
        return fail_as(err, ERROR_MEMORY,
                       "the GPU has no room left to measure its ceilings; lower --pool-tokens");
    }
    fill_inputs(self, matrices);
    out->bytes_per_second = best_rate(self, copy_inputs, matrices) * 4 * MATRIX_BYTES;
    out->operations_per_second = best_rate(self, multiply_inputs, matrices) * 2 * MATRIX_VALUES * SIDE;
    out->arithmetic = "f16";
    cudaFree(matrices);
    return device_finish(self, err);
}
