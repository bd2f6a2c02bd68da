/* Which ops of a program keep their matrices in host memory. */
#pragma once

#include "backend/program.h"

/* In the order in which they leave the GPU: those that a token reads the least of go first, and then those
 * that need the fewest trips to the CPU for their size. The output matrix, routers and gated shared experts
 * never leave. */
typedef enum offload_kind {
    OFFLOAD_EXPERTS,
    OFFLOAD_FFN,
    OFFLOAD_PROJECTIONS,
    OFFLOAD_KINDS,
} offload_kind;

/* For each kind, the number of layers whose matrices of that kind are offloaded. */
typedef struct offload_counts {
    int layers[OFFLOAD_KINDS];
} offload_counts;

typedef struct offload_totals {
    offload_counts found; /* less than was asked for where a layer has nothing of a kind */
    uint64_t bytes;
} offload_totals;

/* Sets one flag an op. The layers are spread evenly, so that the bus works while the others compute. */
offload_totals offload_select(const program *prog, offload_counts counts, bool *offloaded);
