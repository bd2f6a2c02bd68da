/* Attention over the paged KV cache. docs/internals/cuda-attention.md has the order of its operations. */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

enum {
    MAX_HEAD_SIZE = 512,
    TILE_ROWS = 128,
    CACHE_LINE_BYTES = 128, /* a cached head's rows are cut into lines of this size, as wgmma reads them */
    USUAL_SPANS = 32,       /* that a long sequence's keys are cut into */
    /* The most rows whose spans may go to different blocks (flash decoding). */
    MOST_DIVIDED_ROWS = 64,
    /* Those rows may reach one span further for a window, and one for a bidirectional range. */
    MOST_SPANS = USUAL_SPANS + 2,
    /* The floats after a span's values. They fill a sector of the L2 cache, since one that is only partly
     * written may be read from device memory. */
    PARTIAL_TAIL = 8,
};

typedef struct attention {
    int heads, kv_heads, head_size;
    int group;              /* the query heads of a KV head */
    uint32_t group_inverse; /* 2^31 / group, rounded up, since a division is slow */
    float scale;
    int window;
    bool bidirectional;
    bool gated, gates_last; /* as in attention_op, and so are the next six */
    bool norms_span_heads;
    float growth;
    int growth_step;
    const float *sinks, *relative_bias;
    int bias_reach;
    bool shared_kv;        /* it reads an earlier layer's KV cache */
    norm_weights norms[3]; /* of queries, keys and values */
    int rope_pairs;
    bool rope_halves;
    const float *rope_table; /* from launch_rope_table() */

    int cache_bits; /* 16, 8 or 4 */
    int ring_pages; /* 0 if it uses the paged KV cache rather than a ring */
    uint8_t *cache; /* this layer's part of page 0, or else of state 0 */
    size_t cache_stride;
    uint8_t *spilled;

    float *qkv;
    int qkv_stride;
    half_bits *queries; /* scratch: rows x heads x padded_head_size() */
    float *partials;    /* scratch: MOST_DIVIDED_ROWS x heads x MOST_SPANS x partial_size() */
    int32_t *arrivals;  /* MOST_DIVIDED_ROWS x heads, zero between launches */
    half_bits *operand;

    const batch_row *rows;
    const int32_t *pages;
    const int32_t *lone_rows; /* those of short segments; tiles cover the others */
    const row_tile *tiles;
    int row_count, segment_count, lone_count, tile_count;
} attention;

HOST_AND_DEVICE int padded_head_size(int head_size) {
    return head_size <= 64 ? 64 : head_size <= 128 ? 128 : head_size <= 256 ? 256 : MAX_HEAD_SIZE;
}

HOST_AND_DEVICE int partial_size(int head_size) {
    return padded_head_size(head_size) + PARTIAL_TAIL;
}

/* A page holds one head's keys and then its values. If they are quantized, an f16 scale for each 32 follows.
 */
HOST_AND_DEVICE int cached_head_bytes(int head_size, int bits) {
    int values = 2 * PAGE_TOKENS * padded_head_size(head_size);
    return values / 8 * bits + (bits < 16 ? values / 16 : 0);
}

/* Whether the GPU has the shared memory to take heads of this size in tiles. Lone rows always fit. */
bool attention_tiles_fit(const gpu *on, int head_size);

typedef struct rope_rule {
    int pairs;
    float scale;
    const float *frequencies;
    const uint8_t *axes;           /* or NULL */
    const float *long_frequencies; /* or NULL; for sequences longer than short_context */
    int short_context;
} rope_rule;

/* Each row's scaled cosine and sine for each pair. */
void launch_rope_table(const gpu *on, const rope_rule *rope, const batch_row *rows, int count,
                       float *rope_table);
void launch_attention(const gpu *on, const attention *work);
/* Its kernels. */
void launch_lone_attention(const gpu *on, const attention *work);
void launch_tile_attention(const gpu *on, const attention *work);
void launch_warpgroup_attention(const gpu *on, const attention *work);
/* `spill_rows` has, for each spilled page, a row of its segment. */
void launch_unspill(const gpu *on, const attention *work, const int32_t *spill_rows, int count);

END_C
