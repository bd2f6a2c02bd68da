/* Turns the heads of an op's input into f16 queries and cached keys, for mqa.h and indexer.h (vectors.cu). */
#pragma once

#include "backend/cuda/kernels/kernels.h"

BEGIN_C

enum {
    VECTOR_BLOCK = 32, /* values that share a scale, and what vectors are padded to */
    MAX_VECTOR_SIZE = 576,
    MAX_VECTOR_JOBS = 6,
};

/* An array of vectors in each page: all their codes and then, if those are quantized, their f16 scales. */
typedef struct vector_cache {
    uint8_t *first; /* the array of page 0 */
    size_t stride;
    int head_bytes; /* to the next head's array */
    int size;       /* padded */
    int slots;      /* vectors in an array */
    int slot_bits;  /* 2^slot_bits positions of a page share a slot */
} vector_cache;

/* What all the kernels of one op read of the batch. */
typedef struct batch_view {
    const batch_row *rows;
    const int32_t *pages;
    int count;
    int first; /* of these rows, within the whole batch */
    const float *in;
    int in_stride;
    int cache_bits;          /* 16, 8 or 4; with 4, queries and keys are Hadamard-rotated in blocks */
    const float *rope_table; /* from launch_rope_table() */
    int rope_pairs;
} batch_view;

/* Some heads of each row, which are normed and then rotated by RoPE. */
typedef struct vector_job {
    int heads, size;
    int column, step; /* in the input: of the first head, and to the next */
    norm_weights norm;
    int norm_size; /* only the first so many values are normed */
    bool rotates, rope_halves;
    int rope_at;
    /* If not 0, there is one head, and each run of so many positions makes one key: their mean as in
     * indexer_spec, or with a `bias` as a compressor does. */
    int run;
    const float *bias;
    bool overlaps;

    /* They go to `queries`, which has `query_size` values a head, or if that is NULL to the cache. */
    half_bits *queries;
    int query_size;
    vector_cache cache;
    int first_slot; /* that of a page's first position */
    bool by_row;    /* the cache is scratch space instead: one array, with a slot for each row of the batch */
} vector_job;

/* Some columns of the op's input, which a state keeps for the last `rows` positions. */
typedef struct input_ring {
    uint8_t *first; /* in state 0 */
    size_t stride;
    int column, width, rows;
} input_ring;

typedef struct preparation {
    batch_view batch;
    vector_job jobs[MAX_VECTOR_JOBS];
    int job_count;
    int run_jobs; /* those with a `run` come first */
    input_ring inputs;
    /* For a run's key, which is rotated as its first position is: */
    const float *frequencies;
    float rope_scale;
} preparation;

/* The next kernel may read what earlier ones wrote without waiting. */
void launch_prepare(const gpu *on, const preparation *work);

END_C
