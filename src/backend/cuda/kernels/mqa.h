/* Multi-query attention over a list of cached vectors, which is what latent and sparse attention come to
 * (mqa.cu). */
#pragma once

#include "backend/cuda/kernels/indexer.h"

BEGIN_C

enum {
    MQA_QUERIES = 64, /* in a block */
    MQA_KEYS = 32,    /* that it takes at a time: a tile */
    MQA_MAX_SPLITS = 64,
    MQA_MAX_VALUE_SIZE = 512,
    MQA_MAX_PAIRED_SIZE = 256,
};

/* Compressed attention's sliding window. The batch's own keys wait in scratch space until it has read the
 * earlier ones, and only then enter the ring. */
typedef struct key_window {
    int size;          /* 0 if there is none */
    vector_cache ring; /* an array for each state, with its pages as heads */
    int ring_pages;
    vector_cache fresh; /* by row of the batch */
} key_window;

typedef struct mqa {
    batch_view batch;
    int heads, kv_heads;
    float scale;
    vector_cache keys;
    /* If set, each key's value lies PAGE_TOKENS slots after it. Otherwise a key's start is its value. */
    bool paired;
    int value_size; /* padded */
    selection choice;
    /* With a window a row sees that, and then only one key for each chosen run. */
    key_window window;
    const float *sinks;       /* or NULL */
    const half_bits *queries; /* rows x heads x query_size */
    int query_size;           /* padded */

    /* A row's tiles are dealt to its splits in turn, 2^deal_bits at a time, and each split leaves a result.
     * A row's bits depend on these two numbers and its own sequence alone. */
    int splits, deal_bits;
    int block_rows;     /* of one segment, which may share a block while they see every position */
    half_bits *results; /* rows x heads x splits x value_size */
    float *log_sums;    /* rows x heads x splits: of the softmax's terms, in base 2 */

    const void *next_weights; /* to bring into the L2 cache meanwhile */
    size_t next_bytes;
} mqa;

void launch_mqa(const gpu *on, const mqa *work);

/* Makes an operand from the splits' results (mqa_ending.cu). */
typedef struct mqa_ending {
    int head_size; /* a multiple of 8 */
    bool gated;    /* as in attention_op */
    half_bits *operand;
    int groups; /* equal runs of heads, each of which is a row of the operand */
    /* With a window, the end of each head is rotated back, and the rows enter the state's rings. */
    input_ring inputs;
} mqa_ending;

void launch_end_heads(const gpu *on, const mqa *work, const mqa_ending *ending);

END_C
