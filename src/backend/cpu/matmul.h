/* Matmuls over a batch: preparing the input for the tiles, sharing the panels among threads, and what
 * happens to the sums. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/pool.h"

typedef struct cpu_context {
    const kernels *tier;
    pool *workers;
} cpu_context;

/* Up to STRIP neighbouring rows that meet the same weights. */
typedef struct strip {
    int first, rows;
    int expert; /* 0 in a dense layer */
} strip;

/* How the rows of a matmul's input are cut into strips. */
typedef struct row_plan {
    strip *strips; /* with room for one a row */
    int strip_count, rows;
    const int32_t *sources; /* the row of the slot that each is read from; NULL if they are in order */
    /* If not 0, each of a slot's `head_rows` rows holds several heads, and a strip's expert is a head. Heads
     * lie `in_step` values apart in the input, and `out_step` in the output. */
    int head_rows, in_step, out_step;
} row_plan;

/* Appends rows, in strips of about equal length. */
void row_plan_add(row_plan *plan, int rows, int expert);

/* A matmul's input, in the forms that its tiles read: strip after strip, each [block][row]. */
typedef struct operand {
    void *forms[FORM_COUNT]; /* each with room for the largest input */
    bool has[FORM_COUNT];
    const row_plan *plan;
    int columns, blocks;
    const hadamard *hadamard; /* NULL, or how its readers want it rotated */
} operand;

typedef struct lora_site lora_site;

typedef struct projection {
    const matrix *weights; /* one an expert */
    const float *bias;     /* NULL, or {outputs, experts} */
    const lora_site *lora; /* or NULL */
} projection;

/* Readies an operand for input to these projections. */
void operand_begin(operand *x, const row_plan *plan, const projection *readers, int count);
/* Fills it from rows that are `width` values apart. With a norm, the normed rows are what goes in, and to
 * `normed`. */
void operand_fill(const cpu_context *cpu, operand *x, const float *in, int width, const norm *how,
                  float *normed);

/* Writes the parts' results side by side into rows of `width` values, or adds them there. */
void matmul_run(const cpu_context *cpu, const operand *x, const projection *parts, int count, float *out,
                int width, bool add);

/* The activate kernel, and the clamped forms too. Those need `ups`, and overwrite them. */
void activate_values(const kernels *tier, float *values, float *ups, int count, activation function);

/* The first half of an FFN: function(parts[0]), times parts[1] if there is one, straight into the begun
 * operand `hidden`. `copy` may be NULL, or receives the same as plain rows. A rotated `hidden` needs it. */
void matmul_activate(const cpu_context *cpu, const operand *x, const projection *parts, int count,
                     activation function, operand *hidden, float *copy);
