/* The CPU backend's own state: cpu_backend.c and memory.c set it up, and run.c steps through it. */
#pragma once

#include "backend/cache_layout.h"
#include "backend/cpu/attention.h"
#include "backend/cpu/delta.h"
#include "backend/cpu/lora.h"
#include "backend/cpu/routing.h"
#include "base/util.h"

enum {
    STEP_PARTS = MAX(MATMUL_MAX_PARTS, 4),
};

/* What the backend adds to one op. */
typedef struct step {
    projection parts[STEP_PARTS];     /* for an FFN: the router and the gate if there are any, up, down */
    const tensor *stored[STEP_PARTS]; /* that each is, or is half of */
    int part_count;
    size_t offset;      /* of what the op keeps, within a page or a state */
    size_t state_bytes; /* that are its own */
    size_t page_offset; /* of compressed attention's entries */
    compressed_layout compressed;
    layer_cache cache;
    int last_reader;  /* the last op that reads this one's cache */
    float *constants; /* of the delta rule */
} step;

typedef struct cpu_backend {
    backend base;
    const program *prog;
    kernels table;
    cpu_context cpu;
    cache_type cache_type;
    cache_layout layout;
    step *steps;
    matrix *matrices;
    tensor *views; /* for each matrix: its part of a stored tensor */
    size_t matrix_count;
    uint64_t weight_memory; /* as in the options */
    lora_batch lora;
    arena lora_mem;

    uint8_t *weights, *pages, *states, *scratch; /* four regions of memory; the rest lies in the last */
    size_t packed_bytes, scratch_bytes, page_stride;
    float *slots[SLOT_COUNT];
    row_plan dense;
    routing routes;
    float *expert_outputs; /* the router's, then one row a route */
    operand input, hidden;
    float *hidden_copy;           /* touched only where a step needs plain rows */
    int32_t *positions, *lengths; /* of each row, and of its sequence */
    const segment **row_segments;
    float *rope_table;
    attention_space attention;
    row_plan by_head;                       /* for latent attention's own matrices */
    float *latent_queries, *latent_results; /* what its softmax reads and writes */
    uint8_t *window_keys;                   /* compressed attention's, of the batch's rows, as pages */
    float *index_queries;                   /* [row][head][padded value] */
    float *index_scores, *index_scratch;    /* [row][run], and a part for each thread */
    int32_t *selected;                      /* see attention_job */
    float *delta_scratch;
    float *spare;        /* rows of any slot but the logits', within one op */
    uint8_t *stored_row; /* of an embedding */
    int32_t *ngram_rows; /* [row][head]: in the table */
    float *sample_scratch;
    int32_t *sampled;
    token_scores *scores;
} cpu_backend;

/* Decides where each op's cache or state lies, and the size of a page and of a state. */
void memory_plan(cpu_backend *self);
/* Decides how many there are, given the sizes of weights and scratch space, and maps them. */
bool memory_map(cpu_backend *self, const backend_options *options, error *err);
void memory_unmap(cpu_backend *self);
bool cpu_copy_page(backend *base, int to, int from, error *err);
bool cpu_read_page(backend *base, int page, int filled, void *bytes, error *err);
bool cpu_write_page(backend *base, int page, const void *bytes, error *err);
bool cpu_copy_state(backend *base, int to, int from, error *err);
bool cpu_read_state(backend *base, int state, int position, void *bytes, error *err);
bool cpu_write_state(backend *base, int state, const void *bytes, error *err);

bool cpu_run(backend *base, const batch *work, batch_result *result, error *err);
bool cpu_measure_ceilings(backend *base, ceilings *out, error *err);
