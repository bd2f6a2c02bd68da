/* One batch on its way through the program. run.c steps through the ops; rowwise.c, products.c, latent.c
 * and streams.c run those that treat each row alone. */
#pragma once

#include "backend/cpu/state.h"

typedef struct pass {
    cpu_backend *self;
    const batch *work;
    const sample_request *requests; /* or NULL */
    const op *op;                   /* the one that is running */
    const step *step;
    int rows;                    /* fewer after OP_PICK; 0 ends the run */
    const op *deferred;          /* a norm that this op applies while it prepares its input */
    const rope_spec *table_rope; /* the RoPE that self->rope_table was filled for */
} pass;

typedef void row_visit(const pass *p, size_t row);

/* The running op's part of the KV cache page that holds a position of the row's sequence. */
static inline uint8_t *pass_cached(const pass *p, size_t row, int position) {
    const layer_cache *cache = &p->step->cache;
    return cache->first + p->self->row_segments[row]->pages[position / PAGE_TOKENS] * cache->stride;
}

/* The running op's part of a sequence's state. */
static inline void *pass_state(const pass *p, const segment *part) {
    return p->self->states + part->state * p->self->base.state_bytes + p->step->offset;
}

static inline const float *pass_rope_table(const pass *p, size_t row) {
    return p->self->rope_table + row * 2 * p->op->attention.rope->pairs;
}

/* Shares the rows among threads, if there are enough values for that. */
void pass_each_row(const pass *p, row_visit *visit);

/* Reads a row of a table by way of `stored`, which has room for it as f32. */
/* The kernel, for any count. */
void logistic_values(const kernels *tier, float *values, int count, const logistic_activation *function);
void sigmoid_values(const kernels *tier, float *values, int count);
/* Norms a row `size` values at a time, each run by its own part of the weight. */
void normalize_streams(const kernels *tier, const float *in, float *out, int width, int size,
                       const norm *how);

bool pass_embed(const pass *p, error *err);
void pass_inject(const pass *p);
void pass_norm(const pass *p);
void pass_norm_across_heads(const pass *p); /* in place, before attention */
void pass_gate(const pass *p);
void pass_scale(const pass *p);

void pass_gate_streams(const pass *p);
bool pass_embed_ngrams(const pass *p, error *err);
void pass_gate_ngrams(const pass *p);

/* Latent attention's two halves: from the op's input to self->latent_queries and the cache, and from
 * self->latent_results to the op's output. */
void pass_absorb_queries(const pass *p);
void pass_expand_latents(const pass *p);
/* Compressed attention's: the first caches the batch's entries, and gives each row's keys. The second
 * rotates the results back, and moves the batch into the rings. */
key_lists pass_compress(const pass *p);
void pass_finish_compressed(const pass *p);
/* Compressed attention's part of the page that holds a position of the row's sequence. */
uint8_t *pass_entries(const pass *p, size_t row, int position);
/* Before any attention, an indexer caches its key and fills self->selected. */
void pass_select_positions(const pass *p);
size_t indexer_scratch_floats(const indexer_spec *spec);            /* for each thread */
size_t indexer_score_floats(const indexer_spec *spec, int context); /* for each row */

/* Where the heads of a batch lie. */
typedef struct head_rows {
    float *values;
    int width, step; /* between rows, and between a row's heads */
} head_rows;

/* Multiplies each head by its own matrix in one of the step's parts. */
void pass_multiply_heads(const pass *p, int part, int heads, head_rows in, head_rows out);
/* Multiplies rows that lie end to end by the step's one matrix, after a norm unless `how` is NULL. */
void pass_multiply_untapped(const pass *p, int rows, const float *in, const norm *how, float *out, bool add);
void pass_matmul(pass *p);
void pass_ffn(pass *p);
void pass_experts(pass *p);
