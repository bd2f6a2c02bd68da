/* One batch on its way through the program. run.c steps through the ops; rowwise.c, products.c and latent.c
 * run those that treat each row alone. */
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

static inline const float *pass_rope_table(const pass *p, size_t row) {
    return p->self->rope_table + row * 2 * p->op->attention.rope->pairs;
}

/* Shares the rows among threads, if there are enough values for that. */
void pass_each_row(const pass *p, row_visit *visit);

bool pass_embed(const pass *p, error *err);
void pass_inject(const pass *p);
void pass_norm(const pass *p);
void pass_norm_across_heads(const pass *p); /* in place, before attention */
void pass_gate(const pass *p);
void pass_scale(const pass *p);

/* Latent attention's two halves: from the op's input to self->latent_queries and the cache, and from
 * self->latent_results to the op's output. */
void pass_absorb_queries(const pass *p);
void pass_expand_latents(const pass *p);
/* Between them, an indexer caches its key and fills self->selected. */
void pass_select_positions(const pass *p);
size_t indexer_scratch_floats(const indexer_spec *spec); /* for each thread */

void pass_matmul(pass *p);
void pass_ffn(pass *p);
void pass_experts(pass *p);
