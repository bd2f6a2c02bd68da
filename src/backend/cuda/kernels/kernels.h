/* The kernels, as the module's C code calls them. Pointers are the device's, `half_bits` are f16, and a
 * launch reports failure through cudaGetLastError(). */
#pragma once

#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "base/util.h"
#include "format/tensor.h"

typedef uint16_t half_bits;

enum {
    TILE_OUTPUTS = 16, /* weights are packed in tiles of this many outputs by this many inputs */
    TILE_INPUTS = 256,
    PRODUCT_MAX_PARTS = 3,
    MAX_EXPERTS = 1024,
    MAX_USED_EXPERTS = 32,
    PAGE_KEYS = 64,
    MAX_HEAD_SIZE = 256,
    MAX_SPLITS = 32,  /* blocks that share one query's keys */
    BLOCK_HEADS = 16, /* query heads that one such block serves */
};

/* A feed-forward block's hidden values can pass f16's range, so they are stored divided by this. */
#define HIDDEN_SCALE 16.0f

typedef struct gpu {
    cudaStream_t stream;
    int processors;
    int block_shared, processor_shared; /* the most shared memory, in bytes */
    bool overlaps;                      /* a kernel may start before the one before it has ended */
} gpu;

/* An "operand" is a matmul's input: f16 rows, padded with finite values to whole tiles, with value k at this
 * place. The order lets a lane multiply 64 neighbouring weights, which share their scales, while the warp's
 * loads stay contiguous. */
HOST_AND_DEVICE int operand_place(int k) {
    return (k & ~0xf8) | (k & 0x38) << 2 | (k & 0xc0) >> 3;
}

HOST_AND_DEVICE int operand_stride(int width) {
    return (width + TILE_INPUTS - 1) / TILE_INPUTS * TILE_INPUTS;
}

/* Weights (weights.cu) */

typedef struct packed_matrix {
    const uint8_t *tiles; /* of one expert after another, if there are any */
    const float *bias;    /* or NULL */
    int inputs, outputs;
    int layout, tile_bytes;
    uint32_t levels[4]; /* for layouts that look codes up: 16 bytes, each a level plus 128 */
} packed_matrix;

/* A tensor as its file stores it. */
typedef struct stored_matrix {
    const uint8_t *data;
    tensor_type type;
    size_t row_bytes;
} stored_matrix;

/* Sets the last three fields, for any type that quant_can_decode(). */
void choose_layout(packed_matrix *matrix, tensor_type type);
/* Packs `rows` stored rows into the tiles that start at `tiles`. */
void launch_pack(const gpu *on, const packed_matrix *matrix, stored_matrix from, int rows, uint8_t *tiles);
/* Writes each output's weights as one row of an operand. */
void launch_unpack(const gpu *on, const packed_matrix *matrix, half_bits *out);

typedef struct batch_row {
    int32_t token, position;
    int32_t table; /* where its sequence's pages start in the batch's list */
} batch_row;

/* `positions.data` may be NULL. */
void launch_embed(const gpu *on, stored_matrix tokens, stored_matrix positions, const batch_row *rows,
                  int count, int width, float *out);

/* Work on single rows (rows.cu) */

typedef struct norm_weights {
    const float *weight, *bias; /* no weight: no norm */
    float epsilon;
    bool centered;
} norm_weights;

/* `unrounded` is NULL, or also gets the result. */
void launch_norm(const gpu *on, norm_weights how, const float *in, int rows, int width, half_bits *operand,
                 float *unrounded);
void launch_pick(const gpu *on, const float *in, const int32_t *picks, int count, int width, float *out);
void launch_add_bias(const gpu *on, const float *bias, int count, float *out, int rows, int stride);

/* Routing to experts (experts.cu) */

typedef struct expert_route {
    int32_t expert;
    int32_t place; /* the row of the experts' products that it takes */
    float share;
} expert_route;

/* Consecutive rows of a product, which use the same weights. */
typedef struct row_group {
    int32_t expert, first, count;
} row_group;

typedef struct routing {
    int rows, experts, used;
    bool among_used;
    const float *scores;  /* rows x experts */
    expert_route *routes; /* rows x used */
    int32_t *sources;     /* the row that each place belongs to */
    row_group *groups;    /* routed_groups() of them; the last may be empty */
} routing;

/* The most rows in a group: more than the average expert gets, if the matmul kernel has such a size. */
HOST_AND_DEVICE int routed_group_rows(const routing *work) {
    int average = work->rows * work->used / work->experts;
    return average < 5 ? 8 : average < 12 ? 16 : 32;
}

HOST_AND_DEVICE int routed_groups(const routing *work) {
    int routes = work->rows * work->used, firsts = MIN(routes, work->experts);
    return firsts + (routes - firsts) / routed_group_rows(work);
}

/* Fills the routes, sources and groups. */
void launch_route(const gpu *on, const routing *work);
/* Adds to each row its experts' results, times their shares. */
void launch_combine(const gpu *on, const routing *work, const float *results, int width, float *out);

/* Matrix products (matmul.cu) */

typedef enum product_end {
    END_STORE,    /* the parts side by side, as f32 */
    END_ADD,      /* likewise, added to what is there */
    END_ACTIVATE, /* an operand: activation(part 0), times part 1 if there is one, over HIDDEN_SCALE */
} product_end;

typedef struct product {
    packed_matrix parts[PRODUCT_MAX_PARTS];
    int part_count;
    float scale; /* of the input */
    product_end end;
    bool gelu; /* rather than SiLU */
    int rows;
    const half_bits *operand;
    void *out;
    int out_stride;
    routing routed; /* if it has groups, rows are its places */
    bool gathers;   /* but the operand still has the batch's rows */
} product;

/* A row's result does not depend on the other rows or on their number. */
void launch_product(const gpu *on, const product *work);
/* END_ACTIVATE for a product that cuBLAS left in `parts`: f16, side by side, without biases. */
void launch_activate(const gpu *on, const product *work, const half_bits *parts);

/* Attention (attention.cu) */

/* Up to attention_tile_size() queries of one segment, counted row by row over the heads that share keys. */
typedef struct query_tile {
    int32_t first_row, rows; /* the segment's */
    int32_t first_query;
} query_tile;

typedef struct attention {
    int heads, kv_heads, head_size;
    float scale;
    int window;
    norm_weights query_norm, key_norm;
    int turned_pairs;
    bool turns_halves;
    const float *turns; /* from launch_turns() */

    uint8_t *cache; /* this layer's part of page 0 */
    size_t page_bytes;
    bool quantized;

    const float *qkv;
    half_bits *queries; /* scratch: rows x heads x padded_head_size() */
    float *partials;    /* scratch: lone rows x heads x splits x partial_size() */
    int32_t *arrivals;  /* lone rows x heads, zero between launches */
    half_bits *operand;

    const batch_row *rows;
    const int32_t *pages;
    const int32_t *lone_rows; /* those that attend one at a time; tiles cover the others */
    const query_tile *tiles;
    int row_count, lone_count, tile_count;
    int splits;
    bool independent; /* every row is a lone one, and of a different sequence */
} attention;

HOST_AND_DEVICE int padded_head_size(int head_size) {
    return head_size <= 64 ? 64 : head_size <= 128 ? 128 : MAX_HEAD_SIZE;
}

HOST_AND_DEVICE int partial_size(int head_size) {
    return padded_head_size(head_size) + 4;
}

HOST_AND_DEVICE int attention_tile_size(int head_size) {
    return head_size <= 128 ? 128 : 64;
}

/* One head's keys and then its values. If they are quantized, an f16 scale for each 32 follows. */
HOST_AND_DEVICE int cached_head_bytes(int head_size, bool quantized) {
    int values = 2 * PAGE_KEYS * padded_head_size(head_size);
    return quantized ? values + values / 16 : values * 2;
}

/* Each row's scaled cosine and sine for each pair. */
void launch_turns(const gpu *on, const float *frequencies, int pairs, float scale, const batch_row *rows,
                  int count, float *turns);
void launch_attention(const gpu *on, const attention *work);

/* Sampling (draw.cu) */

typedef struct draw_rule {
    float temperature, top_p, min_p;
    int32_t top_k;
    uint64_t key;
} draw_rule;

void launch_draw(const gpu *on, const draw_rule *rules, const float *logits, int rows, int vocabulary,
                 int32_t *drawn);

/* The compute capability, times ten, that the code which this device runs was compiled for; 0 if none runs.
 */
int kernels_architecture(void);

#ifdef __cplusplus
}
#endif
