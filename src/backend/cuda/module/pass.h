/* One trip through the steps. */
#pragma once

#include "backend/cuda/module/state.h"

enum {
    BANDED_ROWS = 16,         /* with more, wgmma is faster than launch_bands() */
    ADAPTED_BANDED_ROWS = 32, /* since only launch_bands() lets adapters start early */
    /* cuBLAS reads several times the bytes, so it wins only with more rows than these. */
    PACKED_ROWS = 64,         /* against f16 weights that were kept */
    PACKED_ROWS_UNKEPT = 128, /* against unpacking them first */
    PACKED_ROWS_WGMMA = 256,  /* for wgmma, against f16 weights that were kept */
};

typedef struct pass {
    cuda_backend *self;
    batch_shape shape;
    batch_tables tables;
    const tap *tap;         /* or NULL */
    const step *next, *end; /* the steps still to run */
    int rows;               /* 0 ends the pass */
    float *values[SLOT_COUNT];
    bool has_operand[SLOT_COUNT];
    int listed_rows, listed_groups; /* what by_group is filled for */
    norm_job deferred; /* if it has an input: a norm that the next step's product may take over */
    int grouped_rows;  /* `rows`, when they were last grouped by adapter */
} pass;

/* steps.c */

void launch_steps(cuda_backend *self, const batch *work, const batch_shape *shape);

/* The launch for a norm's step. It makes an operand, if later steps want one, of runs that are whole rows or
 * whole tiles. */
norm_job norm_job_of(const pass *p, const step *s);
/* Takes the next step, and returns it, if it is a norm of this slot. */
const step *take_norm(pass *p, slot in, int group);

/* mqa.c and latent.c */

void run_mqa(pass *p, const step *s);
void tap_latent(pass *p, const step *s, const mqa *work);

/* streams.c and ngrams.c. Like run_grouped(), these set has_operand. */

/* For all forms but GATE_BY_SIDE. May also take the steps that follow. */
void run_streams(pass *p, const step *s);
void run_ngram_lookup(pass *p, const step *s);
void run_ngram_gate(const pass *p, const step *s, stream_rows at);

/* grouped.c */

void run_grouped(pass *p, const step *s);

/* attention.c and delta.c */

void run_attention(pass *p, const step *s);
void run_delta(const pass *p, const step *s);

/* products.c */

/* An operand, and the norm that has yet to make it, if that has an input. */
typedef struct product_input {
    const half_bits *operand;
    norm_job before;
} product_input;

product_input take_input(pass *p, const op *o);
/* Whether a dense product goes to launch_wgmma(), or to cuBLAS. */
bool takes_wgmma(const pass *p, const projection *weights);
bool takes_blas(const pass *p, const projection *weights);
/* Sends a product to launch_wgmma(). The two of an FFN must agree. */
void choose_wgmma(const pass *p, product *work);
void multiply_packed(const gpu *on, const product *work);
/* Does nothing once a tap has ended the pass. */
void project(pass *p, const projection *weights, product_input input, void *out);
void run_matmul(pass *p, const step *s);
void run_ffn(pass *p, const step *s);

/* lora.c and hadamard.c. Each does its part, and calls project() for the rest. */

void project_adapted(pass *p, const projection *weights, product_input input, void *out);
void project_rotated(pass *p, const projection *weights, product_input input, void *out);
/* Returns the operand that the weights take, which is the given one unless they are rotated. */
const half_bits *rotate_operand(cuda_backend *self, const projection *weights, const half_bits *operand,
                                int rows);
void embed_rotated(const pass *p, const step *s, embedding tables);

/* experts.c */

/* The two products of experts whose rows are grouped. */
typedef struct grouped_experts {
    product in, out;
    const rotation *between; /* of the hidden values */
} grouped_experts;

routing routing_of(const pass *p, const step *s);
/* False if there are too many rows to take one at a time. The mixture may have the next step's shared expert.
 */
bool plan_mixture(const pass *p, const step *s, mixture *work);
/* Runs the router, and `with_gate` the shared expert's gate beside it. */
void score_experts(pass *p, const step *s, bool with_gate);
/* Chooses each row's experts from the scores, and groups the rows by expert. */
grouped_experts group_experts(const pass *p, const step *s);
void multiply_experts(const gpu *on, const grouped_experts *work);
void combine_experts(const pass *p, const step *s, const grouped_experts *work);
/* May also take the shared expert that follows. */
void run_experts(pass *p, const step *s);

/* offload_steps.c */

void run_offloaded(pass *p, const step *s);
