/* The attention op. A query takes in the cache a page at a time, in order, with a running softmax. Pages lie
 * at fixed positions, so its result does not depend on how the batch was cut. */
#pragma once

#include "backend/cpu/cache.h"
#include "backend/cpu/matmul.h"

/* Rows of one segment whose queries are worked on together. */
typedef struct query_block {
    int first_row, rows, position;
    int sequence_end;
    const int32_t *pages;
} query_block;

typedef struct attention_job {
    const attention_op *spec;
    bool bidirectional;
    cache_layout layout;
    uint8_t *cache; /* this layer's part of page 0 */
    size_t page_bytes;
    float *qkv, *out;
    const float *turns;  /* what rope_fill() wrote, if the op has a rope */
    query_block *blocks; /* scratch, one a row */
    float *scratch;      /* attention_scratch() floats a worker */
} attention_job;

size_t attention_scratch(const attention_op *spec);
/* A row's cosines, then its sines. */
void rope_fill(const rope *turn, int position, float *out);
void attention_run(const cpu_context *cpu, const attention_job *job, const batch *work);
