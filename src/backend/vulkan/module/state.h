/* What the module's files share: a program turned into steps, and the memory that they work in. */
#pragma once

#include <string.h>

#include "backend/cache_layout.h"
#include "backend/gpu/limits.h"
#include "backend/gpu/readers.h"
#include "backend/gpu/tables.h"
#include "backend/vulkan/module/queue.h"
#include "base/arena.h"

enum {
    MAX_HEAD_SIZE = 512,
    MAX_ROTATED_SIZE = 128, /* beside a latent */
    MAX_DELTA_SIZE = 128,
    MAX_ROPES = 4,
    MAX_RECORDINGS = 128,
    EXACT_SPLITS = 8,      /* under --exact, the workgroups that share a row's pages, whatever the batch */
    VECTOR_ROWS = 4,       /* that a workgroup of vectors.comp takes, if there are several */
    FEW_ROWS = 8,          /* more go through panels.comp */
    BUSY_WORKGROUPS = 256, /* fewer would leave a large GPU idle, so their work is split further */
};

/* How a type's blocks are cut in two; see shaders/weights.glsl. */
typedef struct block_cut {
    int values, body_at, body_bytes, head_bytes;
} block_cut;

/* One matrix, or one for each of `count` experts. */
typedef struct matrix {
    const tensor *source;
    int first_row; /* within each of the source's matrices */
    int inputs, outputs, count;
    block_cut cut;
    address weights, codebook, bias, scales;
} matrix;

/* A matmul's parts; latent attention's key_up and value_up; or else the gate if there is one, up and down. */
typedef struct matrix_set {
    matrix parts[MATMUL_MAX_PARTS];
    int count;
} matrix_set;

/* What the host computes for a batch, on its way to the device. */
typedef struct staged {
    host_memory host;
    address device;
} staged;

typedef struct staged_rope {
    const rope_spec *source;
    staged table;
} staged_rope;

typedef struct offload offload;

/* An op, with its weights on the device. */
typedef struct step {
    const op *source;
    bool is_offloaded; /* its matrices are in host memory, but for the experts that `matrices` caches */
    readers read_by;
    matrix_set matrices;
    matrix router;      /* or a shared expert's gate */
    norm_job norm;      /* a norm's, or a router's; these jobs lack the batch's rows and buffers */
    host_memory inputs; /* the rows of an embedding or an injection */
    int spill_area;     /* attention's: 0, or one to itself if several ops read the ring */
    address sinks;
    union {
        route_job route;
        struct {
            heads_job heads;
            attend_job attend;
        };
        delta_job delta;
    };
} step;

/* All that a batch's commands depend on. */
typedef struct batch_plan {
    batch_shape shape;
    int page_entries; /* rounded up, so that a recording lasts while the sequences grow */
    int splits;
    int samples, wants_hidden; /* flags, as ints so that the struct has no padding */
} batch_plan;

typedef struct recording {
    batch_plan plan;
    VkCommandBuffer commands;
} recording;

/* Pages or states. They may pass the largest buffer, so they lie in several. */
typedef struct item_pool {
    address *chunks;
    int chunk_items;
    size_t item_bytes;
} item_pool;

static inline address item_address(const item_pool *items, int index) {
    return items->chunks
               ? items->chunks[index / items->chunk_items] + index % items->chunk_items * items->item_bytes
               : 0;
}

typedef struct vulkan_backend {
    backend base;
    const program *prog;
    device_queue queue;
    arena mem;
    error load_error; /* has a message if weights could not be read */
    bool exact;
    double submission_work; /* the multiplications that one submission should stay within */
    cache_type cache;
    cache_layout layout;
    host_weights *host; /* these two are NULL if the GPU holds every weight */
    offload *offload;

    step *steps;
    address codebooks[TYPE_LIMIT];
    staged_rope ropes[MAX_ROPES];
    int rope_count, spill_areas;
    size_t spill_bytes; /* of each */
    item_pool pages, states;
    table_rules rules;
    staged tables, rows, page_addresses;

    address values[SLOT_COUNT], picked[SLOT_COUNT], operands[SLOT_COUNT];
    address hidden, router_input; /* operands too */
    address partial_sums, scores, routes, lists, expert_results;
    address queries, partials, spilled, prepared;
    host_memory host_rows, host_logits, host_sampled;
    float *sampling_scratch;
    token_scores *token_scores;

    recording recordings[MAX_RECORDINGS];
    int recording_count;
} vulkan_backend;

/* One trip through the steps. */
typedef struct pass {
    vulkan_backend *self;
    device_queue *queue;
    const batch *work;
    batch_plan plan;
    batch_tables tables; /* the host's */
    int rows;            /* 0 ends the pass */
    address values[SLOT_COUNT];
    bool has_operand[SLOT_COUNT];
    double unsent_work; /* multiplications since the last submission */
} pass;

static inline size_t operand_row_bytes(int width) {
    return 2 * (size_t)ROUND_UP(width, GROUP_VALUES);
}

static inline bool is_latent(const op *o) {
    return o->kind == OP_ATTENTION && o->attention.latent.rank;
}

/* How many rows each of a batch's becomes in the op's products. */
static inline int routes_a_row(const op *o) {
    return o->kind == OP_EXPERTS ? o->experts.used : is_latent(o) ? o->attention.heads : 1;
}

/* Where the device has one of the batch's tables. */
static inline address table_address(const pass *p, const void *table) {
    const staged *tables = &p->self->tables;
    return tables->device + (address)((const uint8_t *)table - (const uint8_t *)tables->host.at);
}

/* Zeroed, and freed with the backend. NULL is noted as a failure. */
static inline void *backend_memory(vulkan_backend *self, size_t count, size_t size) {
    void *memory = arena_alloc(&self->mem, count, size);
    if (!memory)
        note(&self->queue, VK_ERROR_OUT_OF_HOST_MEMORY);
    return memory ? memset(memory, 0, count * size) : NULL;
}

/* check.c */

/* Fails if the shaders cannot run the program, and names what they lack. */
bool check_program(const program *prog, cache_type cache, error *err);

/* weights.c. What these load counts into base.weight_bytes. */

/* 0 for NULL. */
address load_floats(vulkan_backend *self, const float *values, size_t count);
/* Of a tensor's outputs, the `index`-th of `pieces` equal runs, without room for its weights. */
matrix describe_matrix(vulkan_backend *self, linear part, int index, int pieces);
void load_weights(vulkan_backend *self, matrix *m);
size_t matrix_bytes(const matrix *m);
size_t matrix_heads_at(const matrix *m);
/* How many blocks come before a row of an expert's. */
size_t blocks_before(const matrix *m, int place, int row);

/* codebooks.c */

/* 0 for a type that has none. */
address load_codebook(vulkan_backend *self, tensor_type type);

/* load.c */

/* Fills the steps and the sizes of the weights, a page and a state, and makes the work buffers. */
void load_program(vulkan_backend *self, const bool *offloaded);
norm_job load_norm(vulkan_backend *self, const norm *n, int width);
staged staged_buffer(vulkan_backend *self, size_t bytes);

/* inputs.c */

/* Makes the batch's tables, RoPE angles and embeddings in host memory, and its plan. */
bool prepare_inputs(pass *p, error *err);
void send_inputs(const pass *p);

/* steps.c */

void run_steps(pass *p);
/* Submits the commands so far, if they would run too long together with the next. */
void expect_work(pass *p, double multiplications);
/* About how many multiplications the batch takes in all. */
double batch_work(const pass *p);
/* A `to_stride` of 0 stands for the width. */
void run_map(const pass *p, map_job job);
void run_norm_job(const pass *p, norm_job job);
/* The op's input as an operand, made now if no step has. */
address take_operand(pass *p, const op *o);

/* products.c */

/* Which rows a product takes: the pass's, or one a route. */
typedef struct row_source {
    int used;      /* 0 without experts */
    int list_rows; /* 0 unless the routes are sorted into lists */
    int list_count;
    address places; /* as in product_job */
} row_source;

void load_matrices(vulkan_backend *self, step *s);
void load_product_buffers(vulkan_backend *self);
/* The rows of a panel that suit a product of about so many. */
int panel_rows_for(const vulkan_backend *self, int rows);
/* The operand has a row for each of the result's. */
void project(pass *p, const matrix *m, row_source rows, address operand, address to);
void run_matmul(pass *p, const step *s, const matrix_set *weights);
void run_mlp(pass *p, const step *s, const matrix_set *weights, row_source rows, address to, bool adds);

/* experts.c */

void load_router(vulkan_backend *self, step *s);
void load_expert_buffers(vulkan_backend *self);
/* Leaves the rows' routes in self->routes. */
void choose_experts(pass *p, const step *s);
/* Sorts the routes by expert, if there are enough of them. */
row_source list_routes(const pass *p, int used, int experts);
/* Sums the results of the routes whose experts have a place. */
void combine_experts(const pass *p, const step *s, address places);
void run_experts(pass *p, const step *s);
void run_ffn(pass *p, const step *s, const matrix_set *weights);

/* attention.c */

int padded_head_size(int head_size);
void load_attention(vulkan_backend *self, step *s);
void load_attention_buffers(vulkan_backend *self);
/* Among how many workgroups a lone row's pages are divided. */
int attention_splits(const vulkan_backend *self, int lone_rows, int most_pages);
/* The most multiplications that a row's scores and sums can take, over all heads. */
double attention_work(const pass *p, const attention_op *spec, int row);
void run_attention(pass *p, const step *s);

/* latent.c. Both products read self->hidden and write self->expert_results. */

void load_latent(vulkan_backend *self, step *s);
row_source absorb_queries(pass *p, const step *s);
void expand_latents(pass *p, const step *s, row_source rows);

/* delta.c */

/* What the program's recurrent heads are padded to. */
int delta_size_of(const program *prog);
void load_delta(vulkan_backend *self, step *s);
void load_delta_buffers(vulkan_backend *self);
void run_delta(const pass *p, const step *s);

/* tap.c */

/* Show a product's input to the batch's tap, if it has one. */
void tap_product(const pass *p, const matrix *parts, int count, address operand, float factor);
void tap_experts(const pass *p, const step *s);
/* Rows of an operand that are in host memory, as f32. */
void widen_operand(const void *operand, int rows, int width, float *out);

/* offload.c */

/* After load_program(). Counts, or allocates, what offloading takes on the device. */
void offload_load(vulkan_backend *self, int expert_slots, gpu_needs *needs);
/* Fills the expert cache, and measures the bus. */
bool offload_start(vulkan_backend *self, error *err);
void offload_destroy(offload *off);
void run_offloaded(pass *p, const step *s);

/* run.c */

/* Compiles the shaders that batches of any size would, and runs none. */
bool compile_program(vulkan_backend *self, error *err);
bool vulkan_run(backend *base, const batch *work, batch_result *result, error *err);
