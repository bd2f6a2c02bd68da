/* The rows of a batch as GPU kernels read them. It is valid as C and as CUDA C++. */
#pragma once

#include "backend/constants.h"
#include "base/util.h"

typedef struct batch_row {
    int32_t token, type;
    int32_t input_embeds; /* its number among the rows that have input embeddings, or -1 */
    int32_t position, mrope_positions[ROPE_AXES];
    /* Of its segment: */
    int32_t start, end; /* the first position, and one past the last */
    int32_t length;     /* of the whole sequence */
    int32_t table;      /* where the pages start in the batch's list */
    int32_t state;
    int32_t spill;                                      /* the first of its spilled pages */
    int32_t range_start, range_end, range_needs_window; /* its bidirectional_range */
} batch_row;

/* Neighbouring rows of one segment, which attend together. */
typedef struct row_tile {
    int32_t first, count;
} row_tile;

/* A sliding window's KV cache is a ring of pages. It has room for the page that a segment starts in and for
 * the next. Later ones are "spilled": they lie in scratch space until the batch has read them, and then the
 * last of them enter the ring. */
HOST_AND_DEVICE int first_spilled_page(int start) {
    return start / PAGE_TOKENS + 2;
}
