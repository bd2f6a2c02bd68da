/* Matmuls over a batch: preparing the input for the tiles, sharing the panels among threads, and what
 * happens to the sums. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/pool.h"

typedef struct cpu_context {
    const kernels *tier;
    pool *workers;
} cpu_context;

/* A matmul's input, in the forms that its tiles read: strips of rows, each [block][row]. */
typedef struct operand {
    int8_block *int8s;   /* room for the largest input */
    float_block *floats; /* likewise */
    bool has_int8s, has_floats;
    int rows, blocks, strip_rows;
} operand;

typedef struct projection {
    const matrix *weights;
    const float *bias; /* or NULL */
} projection;

/* Readies an operand for `rows` rows of input to these projections. */
void operand_begin(operand *x, int rows, const projection *readers, int count);
/* Fills it from rows of `width` values. With a norm, the normed rows are what goes in, and to `normed`. */
void operand_fill(const cpu_context *cpu, operand *x, const float *in, int width, const norm *how,
                  float *normed);

/* Writes the parts' results side by side into rows of `width` values, or adds them there. */
void matmul_run(const cpu_context *cpu, const operand *x, const projection *parts, int count, float *out,
                int width, bool add);

/* The first half of an FFN: function(parts[0]), times parts[1] if there is one, straight into the begun
 * operand `hidden`. `copy` may be NULL, or receives the same as plain rows. */
void matmul_activate(const cpu_context *cpu, const operand *x, const projection *parts, int count,
                     activation function, operand *hidden, float *copy);
