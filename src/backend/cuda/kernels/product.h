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
} product;

/* A few rows that share each reading of the weights (matmul.cu). */
void launch_bands(const gpu *on, const product *work);
/* Many rows (panels.cu). */
bool suits_panels(const gpu *on, const product *work);
void launch_panels(const gpu *on, const product *work);
/* Products so small that only latency counts (single.cu). Unless `before` is NULL, that norm makes the
 * operand in the same kernel; it must write nothing else. */
bool suits_single(const gpu *on, const product *work);
void launch_single(const gpu *on, const product *work, const norm_job *before);
/* END_ACTIVATE for a product that cuBLAS left in `parts`: f16 over HIDDEN_SCALE, side by side, without
 * biases. */
void launch_activate(const gpu *on, const product *work, const half_bits *parts);

END_C
