/* BLAS and LAPACK, loaded on first use. */
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "backend/arrays/host.h"
#include "base/cpu.h"
#include "base/report.h"
#include "base/util.h"

/* CBLAS's constants. */
#ifdef __APPLE__
#define BLAS_LIBRARY "/System/Library/Frameworks/Accelerate.framework/Accelerate"
#else
#define BLAS_LIBRARY "libopenblas.so.0"
#endif

enum {
    ROW_MAJOR = 101,
    PLAIN = 111,
    TRANSPOSED = 112,
    UPPER = 121,
    LOWER = 122,
    NON_UNIT = 131,
    UNIT = 132,
    LEFT = 141,
    RIGHT = 142,
};

static struct {
    void (*gemm)(int order, int a_form, int b_form, int m, int n, int k, float alpha, const float *a,
                 int a_stride, const float *b, int b_stride, float beta, float *c, int c_stride);
    void (*trsm)(int order, int side, int triangle, int a_form, int diagonal, int m, int n, float alpha,
                 const float *a, int a_stride, float *b, int b_stride);
    void (*potrf)(const char *triangle, const int *n, float *a, const int *stride, int *status,
                  size_t triangle_length);
    bool loaded;
} blas;

static bool find(void *library, const char *name, void *function_pointer) {
    void *address = dlsym(library, name);
    memcpy(function_pointer, &address, sizeof address);
    return address != NULL;
}

static void tune_openblas(void *library) {
    void (*set_threads)(int);
    const char *(*core_name)(void);
    if (find(library, "openblas_set_num_threads", &set_threads))
        set_threads(1);
    if (find(library, "openblas_get_corename", &core_name) && strcmp(core_name(), "Prescott") == 0 &&
        isa_supported(ISA_AVX2))
        log_line(LOG_WARN, "OpenBLAS does not know this CPU and will be slow; set OPENBLAS_CORETYPE=%s",
                 isa_supported(ISA_AVX512) ? "SkylakeX" : "Haswell");
}

static void load_once(void) {
    void *library = dlopen(BLAS_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    blas.loaded = library && find(library, "cblas_sgemm", &blas.gemm) &&
                  find(library, "cblas_strsm", &blas.trsm) && find(library, "spotrf_", &blas.potrf);
    if (blas.loaded)
        tune_openblas(library);
}

bool arrays_load_blas(error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return blas.loaded ||
           fail(err, "calibration needs OpenBLAS (libopenblas.so.0); install the package libopenblas0");
}

void blas_multiply(const matrix_product *job) {
    const matrix_view out = job->out, a = job->a, b = job->b;
    blas.gemm(ROW_MAJOR, job->a_transposed ? TRANSPOSED : PLAIN, job->b_transposed ? TRANSPOSED : PLAIN,
              (int)out.rows, (int)out.columns, (int)(job->a_transposed ? a.rows : a.columns), job->factor,
              a.values, (int)a.stride, b.values, (int)b.stride, job->adds, out.values, (int)out.stride);
}

void blas_solve(const triangular_solve *job) {
    blas.trsm(ROW_MAJOR, job->from_left ? LEFT : RIGHT, job->lower ? LOWER : UPPER,
              job->transposed ? TRANSPOSED : PLAIN, job->unit ? UNIT : NON_UNIT, (int)job->x.rows,
              (int)job->x.columns, 1, job->triangle.values, (int)job->triangle.stride, job->x.values,
              (int)job->x.stride);
}

void blas_cholesky(matrix_view corner) {
    int size = (int)corner.rows, stride = (int)corner.stride, status;
    blas.potrf("L", &size, corner.values, &stride, &status, 1); /* LAPACK sees the transpose */
    if (status != 0)
        corner.values[0] = NAN;
}
