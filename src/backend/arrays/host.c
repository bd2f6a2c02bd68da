/* The CPU's array_device: each primitive, cut into tasks for the threads. */
#include "backend/arrays/host.h"

#include <stdlib.h>
#include <string.h>

#include "base/cpu.h"
#include "base/system.h"
#include "quant/quant.h"

enum {
    BAND = 192,            /* rows or columns of a result that one task computes */
    TASK_VALUES = 1 << 15, /* likewise, for work along rows */
    LEAST_BF16_SIDE = 16,  /* of a product that is worth packing */
    HEADER = 64,           /* before an allocation: its size, and the alignment */
    LEAST_PAGED = 1 << 20,
};

typedef struct host_device {
    array_device base;
    pool *workers;
    span_runner *run_spans;
    fast_product *multiply_bf16; /* or NULL */
    bool out_of_memory;
    buffer space;
} host_device;

/* Huge pages save most of the faults that a large matrix would take. */
static void *allocate(array_device *self, size_t bytes) {
    (void)self;
    size_t size = ROUND_UP(bytes + HEADER, HEADER);
    size_t *start = size < LEAST_PAGED ? aligned_alloc(HEADER, size) : system_alloc_pages(size, true);
    if (!start)
        return NULL;
    *start = size;
    return (char *)start + HEADER;
}

static void release(array_device *self, void *memory) {
    (void)self;
    size_t *start = (size_t *)((char *)memory - HEADER);
    if (*start < LEAST_PAGED)
        free(start);
    else
        system_free_pages(start, *start);
}

static void copy(array_device *self, void *to, const void *from, size_t bytes) {
    (void)self;
    memcpy(to, from, bytes);
}

typedef struct decoding {
    tensor_type type;
    const uint8_t *blocks;
    float *out;
    size_t count;
} decoding;

static void decode_task(void *context, size_t task, int worker) {
    (void)worker;
    const decoding *d = context;
    size_t first = task * TASK_VALUES;
    quant_decode(d->type, d->blocks + type_row_bytes(d->type, first), d->out + first,
                 MIN(TASK_VALUES, d->count - first));
}

static void decode(array_device *base, tensor_type type, const void *blocks, float *out, size_t count) {
    pool_run(((host_device *)base)->workers, CEIL_DIV(count, TASK_VALUES), decode_task,
             &(decoding){type, blocks, out, count});
}

static matrix_view member(matrix_view m, size_t index, size_t count) {
    return rows_of(m, m.rows / count * index, m.rows / count);
}

static matrix_product product_member(matrix_product job, size_t index) {
    size_t count = MAX(job.count, 1);
    job.out = member(job.out, index, count);
    job.a = member(job.a, index, count);
    job.b = member(job.b, index, count);
    return job;
}

/* Tasks divide the longer side of the result. */
static size_t count_bands(const matrix_product *job) {
    return CEIL_DIV(MAX(job->out.rows / MAX(job->count, 1), job->out.columns), BAND);
}

static void multiply_task(void *context, size_t task, int worker) {
    (void)worker;
    size_t bands = count_bands(context), first = task % bands * BAND;
    matrix_product job = product_member(*(const matrix_product *)context, task / bands);
    job = job.out.rows >= job.out.columns ? product_part(job, first, BAND, job.upper ? first : 0, SIZE_MAX)
                                          : product_part(job, 0, SIZE_MAX, first, BAND);
    blas_multiply(&job);
}

static void multiply(array_device *base, const matrix_product *job) {
    host_device *self = (host_device *)base;
    size_t count = MAX(job->count, 1);
    if (!self->multiply_bf16 || MIN(job->out.rows, job->out.columns) < LEAST_BF16_SIDE) {
        pool_run(self->workers, count * count_bands(job), multiply_task, (void *)job);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        matrix_product one = product_member(*job, i);
        self->out_of_memory |= !self->multiply_bf16(&one, &self->space, self->workers);
    }
}

static void solve_task(void *context, size_t task, int worker) {
    (void)worker;
    triangular_solve job = *(const triangular_solve *)context;
    job.x = (job.from_left ? columns_of : rows_of)(job.x, task * BAND, BAND);
    blas_solve(&job);
}

static void solve(array_device *base, const triangular_solve *job) {
    pool_run(((host_device *)base)->workers, CEIL_DIV(job->from_left ? job->x.columns : job->x.rows, BAND),
             solve_task, (void *)job);
}

static void cholesky(array_device *self, matrix_view corner) {
    (void)self;
    blas_cholesky(corner);
}

typedef struct mapping {
    span_runner *run;
    const span_launch *launch;
    size_t rows_each;
} mapping;

static void map_task(void *context, size_t task, int worker) {
    (void)worker;
    const mapping *m = context;
    m->run(m->launch, task * m->rows_each, MIN((task + 1) * m->rows_each, m->launch->rows));
}

static void map(array_device *base, const span_launch *launch) {
    const host_device *self = (host_device *)base;
    mapping m = {self->run_spans, launch, CEIL_DIV(TASK_VALUES, launch->columns)};
    pool_run(self->workers, CEIL_DIV(launch->rows, m.rows_each), map_task, &m);
}

static void round_rows(array_device *base, const rounding_job *job) {
    host_device *self = (host_device *)base;
    self->out_of_memory |= !round_on_host(job, &self->space, self->workers);
}

static bool check(array_device *base, error *err) {
    return !((host_device *)base)->out_of_memory || fail_memory(err);
}

static void destroy(array_device *base) {
    buffer_free(&((host_device *)base)->space);
    free(base);
}

array_device *arrays_on_host(pool *workers, error *err) {
    static const array_calls calls = {allocate, release, copy,       decode, multiply, solve,
                                      cholesky, map,     round_rows, check,  destroy};
    if (!arrays_load_blas(err))
        return NULL;
    host_device *self = malloc(sizeof *self);
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    *self = (host_device){.base = {&calls, .is_host = true, .batch_rows = 1024, .band_values = 1 << 21},
                          .workers = workers,
                          .run_spans = run_spans_c};
#ifdef __x86_64__
    isa tier = isa_active();
    if (tier != ISA_C)
        self->run_spans = tier == ISA_AVX2 || tier == ISA_AVXVNNI ? run_spans_avx2 : run_spans_avx512;
    self->multiply_bf16 = tier == ISA_AVX512VNNI && cpu_has_fast_bf16() ? multiply_avx512bf16 : NULL;
#endif
    return &self->base;
}
