/* Reverse-mode differentiation. Each call computes its result at once, and if the tape records, notes how to
 * carry the result's gradient back to the inputs. Rows are whole sequences of tokens, one after another. */
#pragma once

#include "calibrate/algebra.h"

enum {
    TAPE_MAX_WEIGHTS = 12,
};

/* A zeroed one is absent. */
typedef struct variable {
    matrix_view value;
    float *gradient; /* laid out as the value is; NULL for a constant */
} variable;

#define NO_VARIABLE ((variable){.gradient = NULL})

static inline variable constant(matrix_view value) {
    return (variable){value, NULL};
}

static inline matrix_view gradient_of(variable v) {
    return (matrix_view){v.gradient, v.value.rows, v.value.columns, v.value.stride};
}

static inline variable slice(variable v, size_t first, size_t count) {
    return (variable){columns_of(v.value, first, count), v.gradient ? v.gradient + first : NULL};
}

/* The matrices that are being calibrated. Any other tensor that an op names is read from the host. */
typedef struct tape_weights {
    int count;
    tensor tensors[TAPE_MAX_WEIGHTS];
    const uint8_t *resident[TAPE_MAX_WEIGHTS]; /* NULL, or a copy of the data on the device */
    /* NULL, or [row][block]. Going backward adds the gradient of the logarithm of a factor on each block. */
    float *gain_gradients[TAPE_MAX_WEIGHTS];
} tape_weights;

/* A norm's weights that stand in for the model's. Going backward adds to `gradient`. Both are on the host. */
typedef struct tuned_norm {
    const float *original;
    float *values, *gradient;
    size_t count;
} tuned_norm;

/* One use of one of the tape's weights. */
typedef struct weight_use {
    int weight;
    size_t matrix;
    matrix_view input; /* of a table, the rows that were looked up */
    variable output;
    bool is_table;
} weight_use;

typedef struct tape_step tape_step;

typedef struct tape {
    device_arena mem;
    size_t length; /* of a sequence */
    bool records;
    bool precise; /* see matrix_product */
    const tape_weights *weights;
    const tuned_norm *norms;
    size_t norm_count;
    void (*watch)(void *context, const weight_use *use); /* NULL, or sees each use while its input lasts */
    void *context;
    const tensor *until; /* NULL, or a weight at whose first use the rest may be left out */
    bool halted;
    const tensor
        *unread; /* NULL, or a weight whose product is needed only for its gradient, and is left as zeros */
    ARRAY(weight_use) uses; /* Unless the tape records, only those outside tape_rewind()'s reach last. */
    ARRAY(tape_step) steps;
    matrix_view narrowed_from, narrowed; /* the latest input that was rounded to 8 bits */
} tape;

/* Forgets all variables, and keeps the settings. */
void tape_clear(tape *t);
void tape_close(tape *t);
/* Carries the gradients that the results have been given back through every step. */
void tape_backward(tape *t);

/* Unless the tape records, tape_rewind() releases the variables that were made since tape_mark(). */
static inline size_t tape_mark(const tape *t) {
    return t->mem.blocks.count;
}

void tape_rewind(tape *t, size_t mark);

/* Its value is not initialised. */
variable tape_new(tape *t, size_t rows, size_t columns);
/* A constant. */
variable tape_filled(tape *t, size_t rows, size_t columns, float value);

/* out = factor * a * b, or out += that, with `b` as in algebra_set(). Nothing may have read `out` yet. */
void tape_set(tape *t, variable out, float factor, variable a, variable b);
void tape_add(tape *t, variable out, float factor, variable a, variable b);
/* The same into a new variable. */
variable tape_times(tape *t, float factor, variable a, variable b);
/* In place. No earlier step may need the value to go backward. */
void tape_scale(tape *t, variable v, float factor);
/* Adds one row from the host, unless that is NULL, to every row. */
void tape_add_bias(tape *t, variable out, const float *bias);
/* The sum of factor * a * b over each run of `span` columns. */
variable tape_dot(tape *t, float factor, variable a, variable b, size_t span);
/* 1 / (sums + epsilon). Nothing else may read `sums`. */
variable tape_reciprocal(tape *t, variable sums, float epsilon);
/* Divides each such run by its sum + epsilon. */
variable tape_shares(tape *t, variable in, size_t span, float epsilon);

/* out = `in` times one of a tensor's matrices. The input of quantized weights is first rounded to 8 bits, as
 * CPU kernels do. */
void tape_linear(tape *t, variable out, variable in, const tensor *weight, size_t matrix);
/* The index of a tensor among the tape's weights, or -1. */
int tape_find_weight(const tape *t, const tensor *weight);
/* Some rows of a tensor, decoded. They count through all its matrices. */
matrix_view tape_decode(const tape *t, device_arena *mem, const tensor *weight, size_t first, size_t count);
/* How many rows to decode at a time. */
size_t tape_band_rows(const tape *t, const tensor *weight);

/* For each sequence, out (+)= factor * a b. Its `out`, `a`, `b` and `count` are ignored, and `a` cannot be
 * transposed. */
void tape_product(tape *t, variable out, variable a, variable b, matrix_product how);
/* For each sequence, x = inverse(I + lower) x in place, where `lower` is zero from its diagonal on. */
void tape_solve(tape *t, variable x, variable lower);

/* Norms each run of `span` columns. A norm without a weight leaves the input as it is. */
variable tape_norm(tape *t, variable in, const norm *how, size_t span);
/* The same with weights of 1. */
variable tape_normalize(tape *t, variable in, size_t span, float epsilon, bool centered);
/* function(in) * times, which may be absent. */
variable tape_activate(tape *t, pointwise function, variable in, variable times);
/* In place, as tape_scale(). Their views are ignored. */
void tape_rotate(tape *t, variable v, size_t span, rotate_job how);
void tape_softmax(tape *t, variable v, softmax_job how);

/* `rows` is on the device. See gather_job and scatter_job. */
variable tape_gather(tape *t, variable in, const int32_t *rows, size_t count);
void tape_scatter(tape *t, variable out, variable in, const int32_t *rows);
