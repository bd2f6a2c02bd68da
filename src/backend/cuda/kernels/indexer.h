/* Sparse attention's indexer: scores, and the choice of the best (indexer.cu). */
#pragma once

#include "backend/cuda/kernels/vectors.h"

BEGIN_C

enum {
    MAX_INDEXER_SIZE = 256,
    MAX_INDEXER_VALUES = 1 << 15, /* in all of a row's queries, as indexer_row_values() counts them */
};

/* A query sees `most` of the complete runs of positions up to its own. */
typedef struct selection {
    int run, run_bits, most; /* a run is 2^run_bits positions */
    int32_t *chosen; /* rows x most: numbers of runs. Valid only for the rows that have more than `most`. */
} selection;

HOST_AND_DEVICE int complete_runs(const selection *choice, int position) {
    return (position + 1) >> choice->run_bits;
}

/* The kernel pads a row's heads, and their size. */
HOST_AND_DEVICE int indexer_row_values(int heads, int size) {
    return ROUND_UP(heads, 8) * (size <= MAX_INDEXER_SIZE / 2 ? MAX_INDEXER_SIZE / 2 : MAX_INDEXER_SIZE);
}

typedef struct indexing {
    batch_view batch;
    selection choice;
    vector_cache keys; /* a run's lies at its last position */
    int heads;
    const half_bits *queries; /* rows x heads x keys.size */
    int weight_column;        /* of the heads' weights in the input; negative if all are 1 */
    uint32_t *scores;         /* scratch */
    int score_stride;         /* a multiple of 4, and at least the most runs that a sequence can have */
    bool has_long_segments;
} indexing;

/* Fills choice.chosen, in an order that depends on the row's scores alone. */
void launch_indexer(const gpu *on, const indexing *work);

END_C
