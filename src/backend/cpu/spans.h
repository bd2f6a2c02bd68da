/* Attention's arithmetic, for one block of rows and one KV head. attention.c spreads it over threads. */
#pragma once

#include "backend/cpu/attention.h"

/* A partial result holds `padded` weighted sums for each query, then a softmax_total for each query. */
typedef struct head_task {
    const attention_job *job;
    const kernels *tier;
    const query_block *block;
    int kv_head;
    float *queries, *scores, *widened, *latest, *total; /* a worker's scratch space */
    float *queries_across,
        *scores_across; /* more of it, for latent attention: [value][query], [position][query] */
    float *gathered;    /* and for an indexer: a span's keys and values, as the cache holds them */
} head_task;

/* The most rows in a block that starts at this position. That never grows with the position. */
int spans_block_rows(const attention_op *spec, int position);
size_t spans_result_floats(const attention_op *spec, int rows);
/* Divides the scratch space, which may be NULL, and returns the floats that it takes. */
size_t spans_carve(head_task *t, float *scratch, const attention_op *spec);

/* The positions that a block's row sees: the first, and the one after the last. With an indexer these count
 * the selected positions. */
int spans_first_seen(const attention_job *job, const query_block *block, int row);
int spans_end_seen(const attention_job *job, const query_block *block, int row);
/* The first of a segment's pages that does not go straight into a ring. */
int spans_first_spilled(const segment *part);

/* Stores the keys and values of the block's rows that lie within these spans. */
void spans_store(const head_task *t, int first_span, int spans);
/* Normalizes and rotates the queries as the op asks, and zeroes the running result. */
void spans_begin(const head_task *t);
void spans_attend(const head_task *t, int span, float *result);
void spans_merge(const head_task *t, const float *result);
/* Writes the total to the op's output. */
void spans_finish(const head_task *t);
