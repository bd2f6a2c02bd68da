/* Programs of single blocks with random weights, for comparing backends op by op. */
#pragma once

#include "backend/backend.h"
#include "base/arena.h"

enum {
    MOST_BUILT_OPS = 48,
};

/* Set `seed`, `prog.width` and perhaps `decoded`; release with arena_free(&mem). Programs that are built
 * alike from one seed have equal weights. */
typedef struct op_builder {
    uint64_t seed;
    bool decoded; /* weights are stored as the f32 values that their type gives */
    bool scaled;  /* the matrices of matmuls, FFNs and experts have `scales` */
    program prog;
    op ops[MOST_BUILT_OPS];
    arena mem;
} op_builder;

/* The pieces, for ops that are not among those below. */
float *random_vector(op_builder *p, int count, float size);
tensor *random_matrix(op_builder *p, tensor_type type, int inputs, int outputs);
const tensor *random_experts(op_builder *p, tensor_type type, int inputs, int outputs, int experts);
linear random_linear(op_builder *p, tensor_type type, int inputs, int outputs, bool biased);
norm random_norm(op_builder *p, int width, bool centered);
/* Fills in the frequencies. */
const rope_spec *make_rope(op_builder *p, rope_spec rope);
/* An op into the residual from another slot adds to it. */
op *add_op(op_builder *p, op_kind kind, slot in, int in_width, slot out, int out_width);
void add_linear(op_builder *p, tensor_type type, slot in, int inputs, slot out, int outputs);

void add_embedding(op_builder *p, tensor_type type, int vocabulary, int positions);
void add_norm(op_builder *p, bool centered);
/* Each of these starts with a norm and adds its result to the stream. */
void add_matmul(op_builder *p, const tensor_type types[3]);
/* `types` are the gate's (TYPE_LIMIT for none), up's and down's. */
void add_ffn(op_builder *p, const tensor_type types[3], int width, activation function, bool biased);
/* `spec` needs no tensors. */
void add_experts(op_builder *p, experts_op spec, const tensor_type types[3], int experts, int width);
/* Fills in the scale, the norms' weights if they have an epsilon, and a rope if `turn.pairs` is not 0. */
void add_attention(op_builder *p, attention_op heads, rope_spec rope);
void add_head(op_builder *p, tensor_type type, int vocabulary);
