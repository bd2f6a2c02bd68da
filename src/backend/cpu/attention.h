/* The attention op, with an online softmax. A query reads the KV cache a span of positions at a time, each
 * with its own softmax, and the spans' results are merged in order. Spans lie at fixed positions, so the
 * result depends neither on how the batch was cut nor on which thread took which span. */
#pragma once

#include <stdatomic.h>

#include "backend/cpu/cache.h"
#include "backend/cpu/matmul.h"
#include "backend/rope.h"

enum {
    SPAN = 4 * PAGE_TOKENS,
    WIDEN_FROM = 12, /* queries from which widening a page once beats widening it in each product */
};

/* Where one layer's KV cache lies. */
typedef struct layer_cache {
    head_layout layout;
    uint8_t *first; /* the layer's part of page 0; for a sliding window's ring buffer, of state 0 */
    size_t stride;  /* to its part of the next one */
    int ring_pages;
    /* A sliding window's ring buffer has room for two new pages. A segment's further pages wait here until
     * attention_commit(). There is room for the batch's rows / PAGE_TOKENS. */
    uint8_t *spill;
} layer_cache;

/* Rows of one segment whose queries are worked on together. */
typedef struct query_block {
    const segment *part;
    int first_row, rows, position;
    int first_span, spans;
    uint8_t *spill;  /* the segment's part of layer_cache.spill */
    float *partials; /* each span's result, if several tasks share the spans */
    bidirectional_range range;
} query_block;

/* The range of a block's spans that one task computes. */
typedef struct block_piece {
    const query_block *block;
    int first_span, spans;
} block_piece;

/* Scratch space for the layers to share. attention_reserve() works out the sizes. */
typedef struct attention_space {
    size_t worker_floats, partial_floats, piece_count, counter_count;
    float *workers, *partials;
    query_block *blocks; /* one a row */
    block_piece *pieces;
    atomic_int *spans_done; /* for each block and key-value head; zero between runs */
} attention_space;

/* Compressed attention's keys come from several places, so each row has a list of them. */
typedef struct key_lists {
    int (*count)(const void *context, int row);
    /* Copies `count` of a row's keys, from number `first` on, to the start of a page. */
    void (*gather)(const void *context, int row, int first, int count, uint8_t *page);
    const void *context;
} key_lists;

typedef struct attention_job {
    const attention_op *spec;
    bool bidirectional;
    const layer_cache *cache;
    const attention_space *space;
    const float *in;
    int in_width;
    float *out;
    const float *rope_table; /* what rope_fill() wrote, if the op has a rope */
    const int32_t *selected; /* with an indexer: [row][top_k], each row's runs in ascending order */
    key_lists lists;
} attention_job;

/* The bytes of one page of a layer. */
static inline size_t attention_page_bytes(const attention_op *spec, const head_layout *layout) {
    return 2 * (size_t)spec->kv_heads * layout->array_bytes;
}

/* The op as attention_run() takes it: without the norms that come before that, and with latent attention's
 * heads in several groups, which threads can share. Those pose as KV heads, but read one cache.
 * Compressed attention poses as latent attention over its lists. */
attention_op attention_as_run(const attention_op *spec);
/* Grows the sizes in `space` to what this op needs. */
void attention_reserve(attention_space *space, const attention_op *spec, const backend *limits, int threads);
/* Rotates the values at the start of `head` by what rope_fill() wrote. */
void rope_rotate(const float *table, int pairs, bool halves, float *head);
/* Latent attention's keys must be in the cache already. */
void attention_run(const cpu_context *cpu, const attention_job *job, const batch *work);
/* Moves the spilled pages into the ring buffer, once the last op that reads this KV cache has run. */
void attention_commit(const attention_job *job, const batch *work);
