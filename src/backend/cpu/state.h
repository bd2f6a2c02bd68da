/* The CPU backend's own state: cpu_backend.c sets it up, and run.c steps through it. */
#pragma once

#include "backend/cpu/attention.h"
#include "backend/cpu/routing.h"

/* What the backend adds to one op. */
typedef struct step {
    projection parts[4]; /* for an FFN: the router and the gate if there are any, up, down */
    int part_count;
    size_t cache_offset; /* attention: within a page */
} step;

typedef struct cpu_backend {
    backend base;
    const program *prog;
    cpu_context cpu;
    cache_type cache_type;
    step *steps;
    matrix *matrices;
    tensor *views; /* for each matrix: its part of a stored tensor */
    size_t matrix_count;

    uint8_t *weights, *cache, *scratch; /* three regions of pages; the rest lies in the last */
    size_t packed_bytes, scratch_bytes;
    float *slots[SLOT_COUNT];
    row_plan dense;
    routing routes;
    float *expert_outputs; /* the router's, then one row a route */
    operand input, hidden;
    float *hidden_copy; /* touched only for a tap */
    int32_t *positions;
    float *turns;
    query_block *blocks;
    float *attention_scratch;
    uint8_t *stored_row; /* of an embedding */
    float *draw_scratch;
    int32_t *drawn;
} cpu_backend;

bool cpu_run(backend *base, const batch *work, batch_result *result, error *err);
bool cpu_measure_ceilings(backend *base, ceilings *out, error *err);
