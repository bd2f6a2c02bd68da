/* Matrix products. A row's bits depend neither on the other rows nor on which of these kernels runs. */
#pragma once

#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/weights.h"

BEGIN_C

typedef enum product_end {
    END_STORE,    /* stores the parts side by side, as f32 */
    END_ADD,      /* adds them to what is there */
    END_ACTIVATE, /* an operand: activation(part 0), times part 1 if there is one, over HIDDEN_SCALE */
} product_end;

typedef struct product {
    packed_matrix parts[MATMUL_MAX_PARTS];
    int part_count;
    float scale; /* of the input */
    product_end end;
    activation function;
    int rows;
    const half_bits *operand;
    void *out;
    int out_stride;
    /* NULL, or for each row and column a term that is added to the product, before any activation. */
    const float *addends;
    int addend_stride;
    routing routed; /* if it has groups, the product's rows are the routes' places */
    bool gathers;   /* the operand still has the batch's rows, found through routed.sources */
    /* Only for launch_wgmma(): */
    half_bits *scratch;   /* for the staged input */
    bool input_is_staged; /* the operand is staged already, by the product before */
    bool stages_output;   /* of END_ACTIVATE */
} product;

enum {
    WGMMA_ROWS = 128, /* the most in a group */
    STAGED_LINE = 64,
    SCRATCH_LEAD = 512, /* values before a product's scratch, for its counters */
};

/* wgmma reads its inputs from shared memory, in another order than a lane's own loads take. A "staged"
 * operand is ready to be copied there. It has the first line of 64 values of every row, then every second
 * line, and so on. Within each 32 values, the pairs of the four lanes alternate. A line's units of 16 bytes
 * are swizzled by the row's number within its group. */
HOST_AND_DEVICE size_t staged_at(const product *work, int line, int row) {
    int rows = work->routed.groups ? work->routed.rows * work->routed.used : work->rows;
    return ((size_t)line * rows + row) * STAGED_LINE;
}

/* How many items blocks have taken, of the product that staged its input and of the one after it. */
HOST_AND_DEVICE int *item_counters(const product *work) {
    return (int *)(work->scratch - SCRATCH_LEAD);
}

/* A few rows that share each reading of the weights (matmul.cu). */
void launch_bands(const gpu *on, const product *work);
/* Many rows (panels.cu). */
bool suits_panels(const gpu *on, const product *work);
void launch_panels(const gpu *on, const product *work);
/* The same if gpu.has_warpgroups (wgmma.cu), and its first half (stage.cu). `before` is as below. */
void launch_wgmma(const gpu *on, const product *work, const norm_job *before);
void launch_stage(const gpu *on, const product *work, const norm_job *before);
/* Products so small that only latency counts (single.cu). Unless `before` is NULL, that norm makes the
 * operand in the same kernel; it must write nothing else. */
bool suits_single(const gpu *on, const product *work);
void launch_single(const gpu *on, const product *work, const norm_job *before);
/* END_ACTIVATE for a product that cuBLAS left in `parts`: f16 over HIDDEN_SCALE, side by side, without
 * biases. */
void launch_activate(const gpu *on, const product *work, const half_bits *parts);

END_C
