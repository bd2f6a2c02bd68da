/* Packing weights, and the embedding (weights.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

typedef struct packed_matrix {
    const uint8_t *tiles; /* of one expert after another, if there are any */
    const float *bias;    /* NULL, or one an output of each expert */
    const float *scales;  /* NULL, or one an expert: a factor that the tiles leave out */
    int inputs, outputs;
    int column; /* of its first output, among a product's */
    /* From choose_layout(): */
    tensor_type type; /* whose layout the tiles have */
    int tile_bytes;
    const uint32_t *codebook; /* NULL, or a table that kernels copy to shared memory */
    int codebook_bytes;
    int codebook_at; /* where a kernel's copy starts, among its codebooks; set at each launch */
} packed_matrix;

/* A tensor as its file stores it. */
typedef struct stored_matrix {
    const uint8_t *data;
    tensor_type type;
    size_t row_bytes;
} stored_matrix;

/* For any type that quant_can_decode(). */
void choose_layout(packed_matrix *matrix, tensor_type type);
/* Packs `rows` stored rows of matrix->inputs weights into the tiles that start at `tiles`, with one kernel
 * and no allocation or wait. The rows may be any run of whole bands, of one expert or many, in device or
 * pinned memory; they start a whole number of blocks after a 16-byte boundary. Products fetch their weights
 * early, so the stream's next kernel must be launched without `overlaps`. */
void launch_pack(const gpu *on, const packed_matrix *matrix, stored_matrix from, int rows, uint8_t *tiles);
/* Writes each output's weights as one row of an operand. */
void launch_unpack(const gpu *on, const packed_matrix *matrix, half_bits *out);

typedef struct embedding {
    stored_matrix tokens, positions, types; /* the last two may have no data */
    float scale;
    input_embed_rows input_embeds;
} embedding;

void launch_embed(const gpu *on, const embedding *tables, const batch_row *rows, int count, int width,
                  float *out);

END_C
