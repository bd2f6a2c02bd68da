/* cuBLAS is column-major, so it sees each matrix transposed, and a product's two sides in the other order. */
#include "backend/cuda/module/arrays.h"

#include <cublas_v2.h>
#include <stdlib.h>

#include "backend/cuda/kernels/arrays.h"

enum {
    TRIANGLE_BAND = 1024, /* rows of a symmetric result in one product */
};

typedef struct cuda_arrays {
    array_device base;
    gpu on;
    cublasHandle_t blas;
    const char *failure; /* the first */
} cuda_arrays;

static void note(cuda_arrays *self, cudaError_t status) {
    if (!self->failure && status != cudaSuccess)
        self->failure = cudaGetErrorString(status);
}

static void note_blas(cuda_arrays *self, cublasStatus_t status) {
    if (!self->failure && status != CUBLAS_STATUS_SUCCESS)
        self->failure = cublasGetStatusString(status);
}

static void *allocate(array_device *base, size_t bytes) {
    void *memory = NULL;
    note((cuda_arrays *)base, cudaGetLastError());
    if (cudaMalloc(&memory, bytes) == cudaSuccess)
        return memory;
    cudaGetLastError();
    return NULL;
}

static void release(array_device *base, void *memory) {
    note((cuda_arrays *)base, cudaFree(memory));
}

/* The host's memory is not pinned, so the driver has read or written it when this returns. */
static void copy(array_device *base, void *to, const void *from, size_t bytes) {
    cuda_arrays *self = (cuda_arrays *)base;
    note(self, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, self->on.stream));
}

static void decode(array_device *base, tensor_type type, const void *blocks, float *out, size_t count) {
    launch_decode(&((cuda_arrays *)base)->on, type, blocks, out, count);
}

/* From one matrix of a batch to the next. */
static long long distance_of(matrix_view m) {
    return (long long)m.rows * (long long)m.stride;
}

static void multiply_whole(cuda_arrays *self, matrix_product job) {
    size_t count = MAX(job.count, 1);
    matrix_view out = job.out, a = job.a, b = job.b;
    out.rows /= count, a.rows /= count, b.rows /= count;
    float kept = job.adds;
    note_blas(self,
              cublasGemmStridedBatchedEx(
                  self->blas, job.b_transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                  job.a_transposed ? CUBLAS_OP_T : CUBLAS_OP_N, (int)out.columns, (int)out.rows,
                  (int)(job.a_transposed ? a.rows : a.columns), &job.factor, b.values, CUDA_R_32F,
                  (int)b.stride, distance_of(b), a.values, CUDA_R_32F, (int)a.stride, distance_of(a), &kept,
                  out.values, CUDA_R_32F, (int)out.stride, distance_of(out), (int)count,
                  job.precise ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_GEMM_DEFAULT));
}

static void multiply(array_device *base, const matrix_product *job) {
    if (!job->upper)
        multiply_whole((cuda_arrays *)base, *job);
    for (size_t first = 0; job->upper && first < job->out.rows; first += TRIANGLE_BAND)
        multiply_whole((cuda_arrays *)base, product_part(*job, first, TRIANGLE_BAND, first, SIZE_MAX));
}

static void solve(array_device *base, const triangular_solve *job) {
    cuda_arrays *self = (cuda_arrays *)base;
    const float one = 1;
    note_blas(self, cublasStrsm(self->blas, job->from_left ? CUBLAS_SIDE_RIGHT : CUBLAS_SIDE_LEFT,
                                job->lower ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER,
                                job->transposed ? CUBLAS_OP_T : CUBLAS_OP_N,
                                job->unit ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT, (int)job->x.columns,
                                (int)job->x.rows, &one, job->triangle.values, (int)job->triangle.stride,
                                job->x.values, (int)job->x.stride));
}

static void cholesky(array_device *base, matrix_view corner) {
    launch_cholesky(&((cuda_arrays *)base)->on, corner);
}

static void map(array_device *base, const span_launch *work) {
    launch_spans(&((cuda_arrays *)base)->on, work);
}

/* The paper's lazy batch update: one product brings a panel the errors of all the columns that are done. */
static void round_rows(array_device *base, const rounding_job *job) {
    cuda_arrays *self = (cuda_arrays *)base;
    const size_t n = job->weights.columns;
    const matrix_view U = dense((float *)job->feedback, n, n),
                      inherited = dense(job->scratch, job->weights.rows, SUPER_BLOCK);
    launch_begin_rounding(&self->on, job);
    for (size_t end = n, first; end > 0; end = first) {
        first = (end - 1) / SUPER_BLOCK * SUPER_BLOCK;
        if (end < n)
            multiply_whole(self, (matrix_product){inherited, columns_of(job->weights, end, SIZE_MAX),
                                                  columns_of(rows_of(U, first, SUPER_BLOCK), end, SIZE_MAX),
                                                  .b_transposed = true, .factor = 1});
        launch_round_panel(&self->on, job, first, end);
    }
}

static bool check(array_device *base, error *err) {
    cuda_arrays *self = (cuda_arrays *)base;
    note(self, cudaGetLastError());
    note(self, cudaStreamSynchronize(self->on.stream));
    return !self->failure ||
           fail(err, "the GPU failed: %s; run the command again, or use --device cpu", self->failure);
}

static void destroy(array_device *base) {
    cuda_arrays *self = (cuda_arrays *)base;
    if (self->blas)
        cublasDestroy(self->blas);
    if (self->on.stream)
        cudaStreamDestroy(self->on.stream);
    free(self);
}

array_device *cuda_open_arrays(error *err) {
    static const array_calls calls = {allocate, release, copy,       decode, multiply, solve,
                                      cholesky, map,     round_rows, check,  destroy};
    cuda_arrays *self = calloc(1, sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->base = (array_device){&calls, .batch_rows = 4096, .band_values = 1 << 26};
    note(self, cudaDeviceGetAttribute(&self->on.processors, cudaDevAttrMultiProcessorCount, 0));
    note(self, cudaDeviceGetAttribute(&self->on.block_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
    note(self, cudaStreamCreateWithFlags(&self->on.stream, cudaStreamNonBlocking));
    note_blas(self, cublasCreate(&self->blas));
    if (!self->failure)
        note_blas(self, cublasSetStream(self->blas, self->on.stream));
    if (check(&self->base, err))
        return &self->base;
    destroy(&self->base);
    return NULL;
}
