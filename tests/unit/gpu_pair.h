/* A program on the CUDA backend and on the CPU's, which gets the same weights as f32. */
#pragma once

#include "backend/devices.h"
#include "backend/offloaded_ops.h"
#include "op_builder.h"

enum {
    SEQUENCES = 4,
    SEQUENCE_PAGES = 20,
    CONTEXT = SEQUENCE_PAGES * PAGE_TOKENS,
    PAGES = SEQUENCES * SEQUENCE_PAGES,
    MAX_ROWS = 400,
    VOCABULARY = 5003,
};

/* Relative errors. f16 weights and inputs give about 5e-4. */
#define TOLERANCE 3e-3

/* A backend, and the sequences that it has seen. Each row's input follows from its sequence and position. */
typedef struct runner {
    op_builder built;
    backend *on;
    int lengths[SEQUENCES], states[SEQUENCES];
    int32_t pages[SEQUENCES][SEQUENCE_PAGES];
    segment segments[SEQUENCES];
    int32_t tokens[MAX_ROWS], outputs[MAX_ROWS], mrope_positions[MAX_ROWS][ROPE_AXES];
    uint8_t types[MAX_ROWS];
    const float *input_embeds[MAX_ROWS];
    float *residual;
    batch work;
} runner;

typedef struct pair {
    runner gpu, cpu;
    char name[96];
    double tolerance;
    int excused; /* rows that may still differ */
} pair;

typedef void program_builder(op_builder *p, const void *how);

/* How start() offloads the next programs. need_gpu() zeroes it. */
typedef struct offload_setting {
    offload_counts counts;
    int expert_slots;
    offload_rates rates; /* in place of the measured ones, to steer the choice between the CPU and the bus */
} offload_setting;

extern gpu_device cuda;
extern offload_setting offloading;
extern int mismatches;

/* Adds an FFN with a share, on the input of the experts before it. */
void add_shared_expert(op_builder *p, tensor_type type, int width);

/* Skips the test without a GPU. */
void need_gpu(void);
void start(runner *r, bool on_gpu, backend_options options, program_builder *build, const void *how);
void stop(runner *r);
/* Makes the batch that continues each sequence by its count of rows, with every `stride`-th row an output. An
 * encoder's sequences start anew. */
batch *next_batch(runner *r, const int counts[SEQUENCES], int stride);
batch_result run_batch(runner *r, const batch *work);

pair *start_pair(backend_options options, program_builder *build, const void *how);
void stop_pair(pair *both);
/* These report the first row that differs, count it in `mismatches` and go on: a GPU's time is short, so one
 * run should show every fault. */
void compare(pair *both, const float *got, const float *wanted, int rows, int width);
void compare_batch(pair *both, const int counts[SEQUENCES], int stride);
/* These also stop the pair. The first reaches each product kernel, its edges, and cuBLAS. The second has
 * prompts, single rows, short runs and all of them mixed, across the edges of pages. */
void compare_row_counts(pair *both);
void compare_ragged_batches(pair *both);

/* Each sequence's rows, and the range of its positions that see each other. */
typedef struct ranged_batch {
    int counts[SEQUENCES];
    bidirectional_range ranges[SEQUENCES];
} ranged_batch;

void compare_ranged_batch(pair *both, const ranged_batch *given, int width);
