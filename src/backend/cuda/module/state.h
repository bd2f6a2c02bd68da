/* What the module's files share: a program turned into launches, and the memory that they work in. */
#pragma once

#include <cublas_v2.h>

#include "backend/cache_layout.h"
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/delta.h"
#include "backend/cuda/kernels/hadamard.h"
#include "backend/cuda/kernels/latent.h"
#include "backend/cuda/kernels/lora.h"
#include "backend/cuda/kernels/mixture.h"
#include "backend/cuda/kernels/ngrams.h"
#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/sample.h"
#include "backend/gpu/limits.h"
#include "backend/gpu/readers.h"
#include "backend/gpu/tables.h"
#include "base/pool.h"

enum {
    MAX_ROPES = 4,
    MAX_BUFFERS = 128,
    MAX_GRAPHS = 256,
    EXACT_SPLITS = 16, /* under --exact, the blocks that share a row's keys in latent and sparse attention */
};

typedef struct projection {
    product work; /* without the batch's rows and buffers */
    const tensor *sources[MATMUL_MAX_PARTS];
    int outputs;
    bool may_unpack;     /* many rows may go through cuBLAS */
    half_bits *unpacked; /* the weights as cuBLAS takes them, if there was room to keep them */
    lora_site lora;
    rotation rotation;
} projection;

/* The projections of a step. A matmul has only the first, and a shared expert has scores for its gate. */
enum {
    PROJECT_IN,
    PROJECT_OUT,
    PROJECT_SCORES,
    STEP_PROJECTIONS,
};

typedef struct offload offload;
typedef struct offloaded_step offloaded_step;

/* Latent, sparse or compressed attention, without the batch. */
typedef struct mqa_step {
    preparation prepare;
    indexing index; /* without heads if it has nothing to select */
    mqa attend;
    head_matrices key_up, value_up;
} mqa_step;

/* The scratch space of those steps, which take a batch `rows` rows at a time. */
typedef struct mqa_buffers {
    int rows;
    half_bits *queries, *indexer_queries, *results;
    float *log_sums;
    uint32_t *scores;
    int32_t *chosen; /* these two are for all the batch's rows */
    uint8_t *fresh_keys;
} mqa_buffers;

/* The host looks up n-gram embeddings, since their table is too large to load. */
typedef struct ngram_lookup {
    const struct step *embedding; /* NULL if the program has none */
    pool *readers;
    int32_t *states, *table_rows;
    float *found, *scratch;
    float *sent;
} ngram_lookup;

/* An op, with its weights on the device. A slot has two forms: f32 values, and an operand for products. */
typedef struct step {
    const op *source;
    offloaded_step *offloaded;            /* NULL unless its matrices are in host memory */
    bool read_as_values, read_as_operand; /* its result, by later ops */
    norm_weights norm;                    /* a norm's, or a router's */
    int spill_area;                       /* attention's: 0, or one to itself if several ops read the ring */
    bool reads_last;                      /* no later op shares its KV cache */
    rotation table_rotation;              /* an embedding's */
    projection projections[STEP_PROJECTIONS]; /* those that it lacks have no outputs */
    mqa_step multi_query;
    union {                         /* without the batch's rows and buffers */
        segment_states last_tokens; /* of n-gram embeddings */
        ngram_gating gating;
        mix_reading mix;
        embedding embed;
        attention attend;
        recurrence recur;
        routing route;
    };
} step;

typedef struct device_rope {
    const rope_spec *source;
    rope_rule rule;
    float *rope_table;
} device_rope;

typedef struct recorded_batch {
    batch_shape shape;
    bool carries_tokens;
    int short_vocabulary;
    cudaGraphExec_t graph; /* NULL while the shape is rare */
    uint64_t used;         /* the number of its last batch */
} recorded_batch;

/* The batches that were submitted and not collected. */
typedef struct batch_queue {
    int in_flight;
    batch newest; /* without what it points to */
    batch_shape shape;
    batch_result result; /* of the oldest, */
    cudaEvent_t fetched; /* once this has passed */
    uint8_t *spare_tables;
} batch_queue;

/* For sample_outputs(). All but `originals` are pinned on the host. */
typedef struct request_buffers {
    sample_request *requests;
    logit_edit *edits;
    uint64_t *masks;
    token_scores *scores;
    float *originals;
} request_buffers;

typedef struct buffer_list {
    void *items[MAX_BUFFERS];
    int count;
} buffer_list;

typedef struct cuda_backend {
    backend base;
    const program *prog;
    gpu device;
    cublasHandle_t blas;
    bool exact, keeps_unpacked;
    cache_type cache;
    cache_layout layout;
    offload *offload;   /* NULL if the GPU holds every weight */
    cudaError_t status; /* the first failure, after which the backend is of no more use */

    /* Loading runs twice. The first time only counts: nothing is allocated, and pointers are NULL. */
    bool counting;
    const step *loading;
    size_t work_bytes, unpacked_bytes;
    size_t held_bytes;  /* on the device, with the reserve */
    size_t spare_bytes; /* that it was allowed and has not taken */
    buffer_list on_device, on_host;

    step *steps;
    device_rope ropes[MAX_ROPES];
    int rope_count;
    bool attends_in_tiles, has_rings;
    int spill_areas;
    size_t spill_bytes; /* of each */
    uint8_t *weights, *pages, *states;

    float *values[SLOT_COUNT], *picked[SLOT_COUNT];
    half_bits *operands[SLOT_COUNT];
    half_bits *hidden, *router_input; /* operands too */
    half_bits *queries, *unpacked, *gate_and_up, *staged;
    float *input_embeds, *partials, *prepared, *scores, *expert_results;
    mqa_buffers multi_query;
    ngram_lookup ngrams;
    float *mix_partials, *group_results;
    routing by_group; /* sends each run of a grouped matmul's rows to its matrix */
    uint8_t *spilled;
    lora_memory lora;
    float *addends;
    void *rotated; /* an operand, or f32 rows of the embedding */
    int32_t *arrivals, *sources;
    expert_route *routes;
    row_group *groups;
    uint8_t *tables, *host_tables;
    size_t table_capacity;
    float *host_logits, *host_rows;
    int32_t *host_sampled;
    request_buffers requests;

    recorded_batch graphs[MAX_GRAPHS];
    int graph_count;
    uint64_t batches;
    batch_queue queue;
    bool recording; /* launches go into a graph */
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
/* Sets a step's read_as_values and read_as_operand. */
void find_readers(const program *prog, step *s);

/* upload.c. Each of these counts into base.weight_bytes. */

#define STAGING_BYTES ((size_t)64 << 20)

/* NULL for NULL. */
const void *upload_bytes(cuda_backend *self, const void *data, size_t bytes);
/* The tiles of so many of a matrix's rows. */
size_t packed_size(const packed_matrix *matrix, int rows);
/* Of a tensor's outputs, the `index`-th of `pieces` equal runs. `staging` is on the device. A matrix
 * that the step being loaded keeps in host memory gets no tiles. */
packed_matrix upload_matrix(cuda_backend *self, const linear *part, int index, int pieces, uint8_t *staging);
size_t unpacked_size(const projection *p);
void unpack_projection(cuda_backend *self, const projection *weights, half_bits *out);
/* Keeps every projection that cuBLAS may run as f16 too. */
void load_unpacked(cuda_backend *self);

/* load.c */

/* Fills the steps and the sizes of the weights, a page and a state. */
void load_steps(cuda_backend *self);
const float *load_floats(cuda_backend *self, const float *values, int count);
norm_weights load_norm(cuda_backend *self, const norm *n, int width);
/* Where an op's part of page 0 or state 0 is. */
uint8_t *address_of(const cuda_backend *self, op_place place);

/* projections.c */

projection load_projection(cuda_backend *self, const linear *parts, int count, uint8_t *staging);
void load_matmul(cuda_backend *self, step *s, uint8_t *staging);
void load_ffn(cuda_backend *self, step *s, const ffn_op *ffn, uint8_t *staging);
void load_staging_buffer(cuda_backend *self);

/* experts.c */

void load_experts(cuda_backend *self, step *s, uint8_t *staging);

/* attention.c */

/* Returns where each batch's RoPE cosines and sines will be. */
const float *load_rope(cuda_backend *self, const rope_spec *rope);
void load_attention(cuda_backend *self, step *s);
void load_attention_buffers(cuda_backend *self);

/* mqa_load.c */

/* Whether the op is attention of one of the kinds that mqa_step is for. */
bool is_multi_query(const op *o);
/* Comes before the steps are loaded. */
void load_mqa_buffers(cuda_backend *self);
void load_mqa(cuda_backend *self, step *s);

/* latent.c */

void load_latent_matrices(cuda_backend *self, step *s);

/* streams.c and ngrams.c */

void load_gate(cuda_backend *self, step *s);
void load_ngram_lookup(cuda_backend *self, step *s);
void load_ngram_gate(cuda_backend *self, step *s);
/* Looks up a batch's n-gram embeddings, if it has any. Its tables must be on their way. Waits for the device.
 */
bool send_ngrams(cuda_backend *self, const batch *work, const batch_shape *shape, error *err);

/* delta.c */

void load_delta(cuda_backend *self, step *s);
void link_recurrences(cuda_backend *self);
void load_delta_buffers(cuda_backend *self);

/* lora.c and hadamard.c. These come after load_steps(), and also take their buffers. */

void load_adapters(cuda_backend *self);
void load_rotations(cuda_backend *self);

/* Whether the step needs more than its products, so that no fused kernel can take it over. */
bool is_adapted_or_rotated(const step *s, const batch_shape *shape);

/* buffers.c */

void *device_buffer(cuda_backend *self, size_t bytes);
void *zeroed_buffer(cuda_backend *self, size_t bytes);
/* For the most rows of a batch. */
half_bits *operand_buffer(cuda_backend *self, int width);
float *values_buffer(cuda_backend *self, int rows, size_t width);
/* Pinned, so that copies are asynchronous and kernels can reach it. */
void *host_buffer(cuda_backend *self, size_t bytes);
void load_work_buffers(cuda_backend *self);

/* offload_load.c. The first two come before and after the counting pass. */

bool offload_create(cuda_backend *self, const bool *offloaded);
void offload_count(cuda_backend *self, gpu_needs *needs);
void offload_adopt(cuda_backend *self, host_weights *host);
bool offload_load(cuda_backend *self, int slots, error *err);
void offload_describe(const cuda_backend *self, char *out, size_t size);
void offload_destroy(offload *off);

/* offload_batch.c */

/* Returns whether the batch's launches depend on its shape alone, so that a graph can replay them. */
bool offload_begin(cuda_backend *self, const batch *work, const batch_shape *shape);
/* Before a graph is launched. */
void offload_submit_all(cuda_backend *self);
void offload_end(cuda_backend *self);

/* sampling.c */

void load_sampling_buffers(cuda_backend *self);
/* For a batch with `sampling_params`, after its other launches. */
void sample_outputs(cuda_backend *self, const batch *work, const batch_shape *shape, batch_result *result);

/* tap.c */

/* A copy of device memory to free(), or NULL once the backend has failed. The second gives f32 rows. */
void *download(cuda_backend *self, const void *from, size_t bytes);
float *download_operand(cuda_backend *self, const half_bits *operand, int rows, const product *reader);
void tap_product(cuda_backend *self, const tap *watcher, const projection *weights, const product *work);
void tap_experts(cuda_backend *self, const tap *watcher, const step *s, int rows);

/* tables.c */

/* Fills the host's tables, and starts copying them and the given vectors to the device. */
bool tables_send(cuda_backend *self, const batch *work, batch_shape *shape, error *err);

/* run.c */

bool cuda_submit(backend *base, const batch *work, error *err);
bool cuda_collect(backend *base, batch_result *result, error *err);
bool cuda_run(backend *base, const batch *work, batch_result *result, error *err);
void load_queue(cuda_backend *self);
void unload_queue(cuda_backend *self);
