/* The few primitives on f32 matrices that calibration is written in. The CPU and a GPU each fill one table of
 * them, and share everything above it. It is valid as C and as CUDA C++.
 *
 * A device may work after a call has returned, but always in order. It keeps its first failure for `check`.
 */
#pragma once

#include "backend/array_jobs.h"
#include "base/pool.h"
#include "base/util.h"
#include "quant/search.h"

enum {
    ARRAY_CORNER = 96, /* the most rows that `cholesky` takes */
};

static inline matrix_view dense(float *values, size_t rows, size_t columns) {
    matrix_view m = {values, rows, columns, columns};
    return m;
}

/* Up to `count` of a matrix's rows, or of its columns. One without values gives another. */
static inline matrix_view rows_of(matrix_view m, size_t first, size_t count) {
    m.values = m.values ? m.values + first * m.stride : m.values;
    m.rows = MIN(count, m.rows - first);
    return m;
}

static inline matrix_view columns_of(matrix_view m, size_t first, size_t count) {
    m.values = m.values ? m.values + first : m.values;
    m.columns = MIN(count, m.columns - first);
    return m;
}

/* out = factor * a b, where either may be transposed. */
typedef struct matrix_product {
    matrix_view out, a, b;
    bool a_transposed, b_transposed;
    float factor;
    bool adds;    /* out += instead */
    bool precise; /* in f32. Otherwise the inputs may be rounded to bf16 or TF32. */
    bool upper;   /* the result is symmetric, and what lies below its diagonal may be left undefined */
    size_t count; /* if not 0, each matrix is that many of equal height, one below the other */
} matrix_product;

/* The part of a product that gives some rows and columns of its result. */
static inline matrix_product product_part(matrix_product job, size_t row, size_t rows, size_t column,
                                          size_t columns) {
    job.out = columns_of(rows_of(job.out, row, rows), column, columns);
    job.a = (job.a_transposed ? columns_of : rows_of)(job.a, row, rows);
    job.b = (job.b_transposed ? rows_of : columns_of)(job.b, column, columns);
    return job;
}

/* x = x inverse(T), or from the left, x = inverse(T) x, in f32. Only T's triangle is read. */
typedef struct triangular_solve {
    matrix_view x, triangle;
    bool from_left, lower, transposed;
    bool unit; /* the diagonal counts as ones */
} triangular_solve;

/* A group's scale and min, or a block's d and dmin, as search.h describes them. */
typedef struct scale_pair {
    float scale, min;
} scale_pair;

/* GPTQ on some rows, whose columns have the order of the Cholesky factor. See search.h and
 * calibrate/hessian.h.
 */
typedef struct rounding_job {
    tensor_type type;
    matrix_view weights; /* replaced by their errors */
    const float *feedback;
    const int32_t *columns; /* where each lies in the tensor */
    float *scratch;         /* SUPER_BLOCK values a row */
    uint8_t *codes;         /* one a weight */
    scale_pair *groups;     /* one a group */
    scale_pair *units;      /* one a block, in the tensor's order */
    float *losses;          /* one a row */
} rounding_job;

typedef struct array_device array_device;

typedef struct array_calls {
    void *(*allocate)(array_device *self, size_t bytes); /* NULL if there is no room */
    void (*release)(array_device *self, void *memory);
    /* Either side may be the host's memory, which is done with when the call returns. */
    void (*copy)(array_device *self, void *to, const void *from, size_t bytes);
    void (*decode)(array_device *self, tensor_type type, const void *blocks, float *out, size_t count);
    void (*multiply)(array_device *self, const matrix_product *job);
    void (*solve)(array_device *self, const triangular_solve *job);
    /* Replaces the upper triangle of U' U by U. If that is not positive definite, the diagonal gets a NaN. */
    void (*cholesky)(array_device *self, matrix_view corner);
    void (*map)(array_device *self, const span_launch *launch);
    void (*round)(array_device *self, const rounding_job *job);
    bool (*check)(array_device *self, error *err);
    void (*destroy)(array_device *self);
} array_calls;

struct array_device {
    const array_calls *calls;
    bool is_host;
    size_t batch_rows;  /* tokens at a time that suit it */
    size_t band_values; /* and weights to decode at a time */
};

/* Loads BLAS, which other commands then need not pay for. */
bool arrays_load_blas(error *err);
/* Work is cut at fixed places, so the number of threads never changes a result. The pool must outlive it. */
array_device *arrays_on_host(pool *workers, error *err);

/* Sets each row's `used` experts from the router's scores, as the CPU backend does. All of it is in host
 * memory. False when memory runs out. */
struct experts_op;
bool arrays_choose_experts(const struct experts_op *spec, const float *scores, const int32_t *tokens,
                           size_t rows, int32_t *experts, pool *workers);
