#include "calibrate/algebra.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "base/cpu.h"
#include "base/report.h"
#include "base/util.h"

enum {
    BAND = 192, /* rows of a result that one task computes */
};

/* CBLAS's constants. */
enum {
    ROW_MAJOR = 101,
    PLAIN = 111,
    TRANSPOSED = 112,
    UPPER = 121,
    NON_UNIT = 131,
    LEFT = 141,
    RIGHT = 142,
};

static struct {
    void (*gemm)(int order, int a_form, int b_form, int m, int n, int k, float alpha, const float *a,
                 int a_stride, const float *b, int b_stride, float beta, float *c, int c_stride);
    void (*syrk)(int order, int triangle, int a_form, int n, int k, float alpha, const float *a, int a_stride,
                 float beta, float *c, int c_stride);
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
    static const char *const names[] = {"libopenblas.so.0",
                                        "/System/Library/Frameworks/Accelerate.framework/Accelerate"};
    void *library = NULL;
    for (size_t i = 0; !library && i < COUNT_OF(names); i++)
        library = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
    blas.loaded = library && find(library, "cblas_sgemm", &blas.gemm) &&
                  find(library, "cblas_ssyrk", &blas.syrk) && find(library, "cblas_strsm", &blas.trsm) &&
                  find(library, "spotrf_", &blas.potrf);
    if (blas.loaded)
        tune_openblas(library);
}

bool algebra_load(error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return blas.loaded ||
           fail(err, "calibration needs OpenBLAS (libopenblas.so.0); install the package libopenblas0");
}

static matrix_view part(matrix_view m, size_t row, size_t rows, size_t column, size_t columns) {
    return (matrix_view){m.values + row * m.stride + column, MIN(rows, m.rows - row),
                         MIN(columns, m.columns - column), m.stride};
}

static void multiply(matrix_view out, int a_form, matrix_view a, matrix_view b, float factor) {
    if (out.columns && b.rows)
        blas.gemm(ROW_MAJOR, a_form, PLAIN, (int)out.rows, (int)out.columns, (int)b.rows, factor, a.values,
                  (int)a.stride, b.values, (int)b.stride, 1, out.values, (int)out.stride);
}

static void divide(matrix_view x, int side, int form, matrix_view triangle) {
    blas.trsm(ROW_MAJOR, side, UPPER, form, NON_UNIT, (int)x.rows, (int)x.columns, 1, triangle.values,
              (int)triangle.stride, x.values, (int)x.stride);
}

void algebra_add_product(matrix_view out, matrix_view a, matrix_view b) {
    multiply(out, PLAIN, a, b, 1);
}

typedef struct operands {
    matrix_view out, a, b;
    float factor;
} operands;

static void apply_band(void *context, size_t band, int worker) {
    (void)worker;
    const operands *o = context;
    matrix_view out = part(o->out, 0, SIZE_MAX, band * BAND, BAND);
    matrix_view weights = part(o->b, band * BAND, BAND, 0, SIZE_MAX);
    blas.gemm(ROW_MAJOR, PLAIN, TRANSPOSED, (int)out.rows, (int)out.columns, (int)weights.columns, 1,
              o->a.values, (int)o->a.stride, weights.values, (int)weights.stride, 0, out.values,
              (int)out.stride);
}

void algebra_apply(pool *workers, matrix_view out, matrix_view inputs, matrix_view weights) {
    pool_run(workers, CEIL_DIV(out.columns, BAND), apply_band, &(operands){out, inputs, weights, 1});
}

static void cross_band(void *context, size_t band, int worker) {
    (void)worker;
    const operands *o = context;
    multiply(part(o->out, band * BAND, BAND, 0, SIZE_MAX), TRANSPOSED,
             part(o->a, 0, SIZE_MAX, band * BAND, BAND), o->b, 1);
}

void algebra_add_cross(pool *workers, matrix_view out, matrix_view a, matrix_view b) {
    pool_run(workers, CEIL_DIV(out.rows, BAND), cross_band, &(operands){out, a, b, 1});
}

static void gram_band(void *context, size_t band, int worker) {
    (void)worker;
    const operands *o = context;
    size_t first = band * BAND;
    matrix_view a = part(o->a, 0, SIZE_MAX, first, BAND), corner = part(o->out, first, BAND, first, BAND);
    blas.syrk(ROW_MAJOR, UPPER, TRANSPOSED, (int)corner.rows, (int)a.rows, o->factor, a.values, (int)a.stride,
              1, corner.values, (int)corner.stride);
    size_t rest = first + corner.rows;
    multiply(part(o->out, first, BAND, rest, SIZE_MAX), TRANSPOSED, a,
             part(o->a, 0, SIZE_MAX, rest, SIZE_MAX), o->factor);
}

void algebra_add_gram(pool *workers, matrix_view out, matrix_view a, float factor) {
    pool_run(workers, CEIL_DIV(out.rows, BAND), gram_band, &(operands){.out = out, .a = a, .factor = factor});
}

static void divide_band(void *context, size_t band, int worker) {
    (void)worker;
    const operands *o = context;
    divide(part(o->out, 0, SIZE_MAX, band * BAND, BAND), LEFT, TRANSPOSED, o->a);
}

bool algebra_cholesky(pool *workers, matrix_view symmetric) {
    for (size_t first = 0;; first += BAND) {
        matrix_view corner = part(symmetric, first, BAND, first, BAND);
        int size = (int)corner.rows, stride = (int)corner.stride, status;
        blas.potrf("L", &size, corner.values, &stride, &status, 1); /* LAPACK sees the transpose */
        size_t rest = first + corner.rows;
        if (status != 0 || rest == symmetric.rows)
            return status == 0;
        matrix_view beside = part(symmetric, first, BAND, rest, SIZE_MAX);
        pool_run(workers, CEIL_DIV(beside.columns, BAND), divide_band,
                 &(operands){.out = beside, .a = corner});
        algebra_add_gram(workers, part(symmetric, rest, SIZE_MAX, rest, SIZE_MAX), beside, -1);
    }
}

static void solve_band(void *context, size_t band, int worker) {
    (void)worker;
    const operands *o = context;
    matrix_view rows = part(o->out, band * BAND, BAND, 0, SIZE_MAX);
    divide(rows, RIGHT, PLAIN, o->a);
    divide(rows, RIGHT, TRANSPOSED, o->a);
}

void algebra_solve(pool *workers, matrix_view x, matrix_view factor) {
    pool_run(workers, CEIL_DIV(x.rows, BAND), solve_band, &(operands){.out = x, .a = factor});
}
