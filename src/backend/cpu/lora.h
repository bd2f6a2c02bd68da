/* LoRA adapters beside the weights. An op first reduces each row to its adapter's rank, and each tile then
 * adds that times the other factor to its sums. */
#pragma once

#include "backend/cpu/matmul.h"
#include "base/arena.h"

/* One adapter's factors for one matrix, as `product` reads them. */
typedef struct packed_lora {
    int rank; /* 0 if the adapter leaves the matrix alone */
    bool is_f16;
    void *down; /* [input][rank, padded to a BLOCK] */
    void *up;   /* [panel][rank][PANEL] */
} packed_lora;

/* What the matrices of a backend share. */
typedef struct lora_batch {
    bool active;           /* some row of this batch has an adapter */
    int32_t *row_adapters; /* an index into the program's, or -1 */
    float *reduced;        /* [row][width] */
    int width;
} lora_batch;

/* All adapters of one matrix. */
struct lora_site {
    const lora_batch *batch;
    int column; /* of `reduced` */
    packed_lora by_adapter[];
};

/* Gives `part` its site if any adapter changes it. The part is the rows of `stored` from `first_row` on.
 * *column is where its reduced values go, and is advanced past them. */
bool lora_attach(projection *part, const tensor *stored, size_t first_row, const program *prog, bool exact,
                 const lora_batch *rows, int *column, arena *mem);

static inline bool lora_applies(const projection *part) {
    return part->lora && part->lora->batch->active;
}

/* Comes before the matmul of these parts, whose input it reads as rows that are `width` values apart. */
void lora_reduce(const cpu_context *cpu, const projection *parts, int count, const float *in, int rows,
                 int width);
/* Adds to one tile. */
void lora_expand(const kernels *tier, const lora_site *site, const strip *piece, int panel,
                 float (*sums)[PANEL]);
