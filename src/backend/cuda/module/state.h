/* What the module's files share: a program turned into launches, and the memory that they work in. */
#pragma once

#include <cublas_v2.h>

#include "backend/backend.h"
#include "backend/cuda/kernels/kernels.h"

enum {
    MAX_ROPES = 4,
    MAX_BUFFERS = 40,
    MOST_ROWS = 16384,
    MAX_GRAPHS = 256,
    EXACT_SPLITS = 16, /* under --exact, the blocks that share a row's pages, whatever the batch */
};

typedef struct projection {
    product work; /* without the batch's rows and buffers */
    int outputs;
    bool may_unpack;     /* many rows may go through cuBLAS */
    half_bits *unpacked; /* the weights as cuBLAS takes them, if there was room to keep them */
} projection;

/* An op, with its weights on the device. */
typedef struct step {
    const op *source;
    bool on_cpu; /* experts under --cpu-moe, and their norm */
    union {
        struct {
            stored_matrix tokens, positions;
        };
        norm_weights norm;
        projection projections[3]; /* a feed-forward block has two, and experts then their router */
        attention attend;          /* without the batch's rows and buffers */
    };
} step;

typedef struct device_rope {
    const rope *source;
    const float *frequencies;
    float *turns;
} device_rope;

/* All about a batch that its launches depend on; the rest is in its tables. */
typedef struct batch_shape {
    int rows, outputs, lone_rows, tiles;
    int independent, draws, wants_hidden; /* flags, as ints so that the struct has no padding */
} batch_shape;

typedef struct recorded_batch {
    batch_shape shape;
    cudaGraphExec_t graph;
} recorded_batch;

/* A batch as the kernels read it: one block of memory, with a copy on each side. */
typedef struct batch_tables {
    draw_rule *draws;
    batch_row *rows;
    int32_t *outputs, *lone_rows;
    query_tile *tiles;
    int32_t *pages; /* last, because only its length is not in the shape */
} batch_tables;

typedef struct buffer_list {
    void *items[MAX_BUFFERS];
    int count;
} buffer_list;

typedef struct cuda_backend {
    backend base;
    const program *prog;
    gpu device;
    cublasHandle_t blas;
    bool exact, quantized_cache, cpu_moe;
    backend *cpu_experts;
    cudaError_t status; /* the first failure, after which the backend is of no more use */

    /* Loading runs twice. The first time only counts: nothing is allocated, and pointers are NULL. */
    bool counting;
    size_t work_bytes, unpacked_bytes;
    buffer_list on_device, on_host;

    step *steps;
    device_rope ropes[MAX_ROPES];
    int rope_count;
    const attention_op *heads; /* their number and size, which all layers share; NULL without attention */
    uint8_t *weights, *cache;

    float *stream, *picked, *qkv, *logits, *final_norm, *partials;
    half_bits *normed, *mixed, *hidden; /* operands */
    half_bits *queries, *unpacked, *gate_and_up;
    int32_t *arrivals, *sources;
    float *scores, *expert_results;
    expert_route *routes;
    row_group *groups;
    uint8_t *tables, *host_tables;
    size_t table_capacity;
    float *host_logits, *host_rows;
    int32_t *host_drawn;

    recorded_batch graphs[MAX_GRAPHS];
    int graph_count;
} cuda_backend;

/* Keeps the first failure, so that a series of calls needs one check. */
static inline bool note(cuda_backend *self, cudaError_t status) {
    if (self->status == cudaSuccess)
        self->status = status;
    return self->status == cudaSuccess;
}

/* Starts a copy, in any direction. */
static inline void device_copy(cuda_backend *self, void *to, const void *from, size_t bytes) {
    note(self, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, self->device.stream));
}

/* backend.c */

/* Waits for the device, and fails if anything has. */
bool device_finish(cuda_backend *self, error *err);
bool start_blas(cuda_backend *self, error *err);

/* ceilings.c */

bool cuda_measure_ceilings(backend *base, ceilings *out, error *err);

/* check.c */

/* Fails if the kernels cannot run the program. */
bool check_program(const program *prog, error *err);

/* load.c */

/* Fills the steps and the sizes of the weights and of a page. */
void load_steps(cuda_backend *self);
/* Keeps every projection that cuBLAS may run as f16 too. */
void load_unpacked(cuda_backend *self);
int projection_count(const step *s);
size_t unpacked_size(const projection *p);

/* buffers.c */

void *device_buffer(cuda_backend *self, size_t bytes);
void load_work_buffers(cuda_backend *self);

/* tap.c */

/* False if the batch need go no further. */
bool tap_product(cuda_backend *self, const batch *tapped, const product *work, const linear *parts);
void tap_experts(cuda_backend *self, const tap *watcher, const step *s, const half_bits *input, int rows);

/* tables.c */

size_t tables_capacity(const cuda_backend *self);
batch_tables tables_at(uint8_t *memory, const batch_shape *shape);
/* Fills the host's tables and starts copying them to the device. */
bool tables_send(cuda_backend *self, const batch *work, batch_shape *shape, error *err);

/* run.c */

bool cuda_run(backend *base, const batch *work, batch_result *result, error *err);
void forget_graphs(cuda_backend *self);
void unpack_projection(cuda_backend *self, const projection *weights, half_bits *out);
