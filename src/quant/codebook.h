/* The codebooks of grids.h, prepared for encoding.
 *
 * A cell is the 4 or 8 values that one index stands for. Rounding each of them to a level gives a pattern,
 * which is seldom a point of the codebook. So each pattern has a list of the points nearest to it, and an
 * encoder compares only those. */
#pragma once

#include "format/tensor.h"

/* A member of such a list is a point as grids.h stores it, with its index and these flags above. */
enum {
    CANDIDATE_INDEX_SHIFT = 16,
    CANDIDATE_INDEX_MASK = 0x7ff,
    CANDIDATE_INEXACT = 1 << 29, /* the pattern is not a point itself */
    CANDIDATE_NOT_LAST = 1 << 30,
};

typedef struct codebook {
    const uint16_t *points;
    int size;
    int cell;   /* values in a point */
    int levels; /* that a value can take: 3 in a cell of 8, and 8 in a cell of 4 */
    int shells; /* a list holds the points at this many of the least distances */
    /* Where each pattern's list starts. A pattern's number has its levels as digits, the first one lowest. */
    uint32_t *starts;
    /* The lists, each ordered by distance and then index. Reading may run on past the last one's end for as
     * long as any list is. */
    uint32_t *candidates;
} codebook;

/* Builds the lists on first use, in any thread. The type is one of IQ1 to IQ3. */
const codebook *codebook_of(tensor_type type);
