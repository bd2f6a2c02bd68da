/* The builder's insides, for builder.c and mixers/, which emit a layer, and programs.c, which emits the rest.
 */
#pragma once

#include "model/builder.h"
#include "model/model.h"

/* model_open() has checked every tensor, so only memory can run out; that is noted and reported once. */
struct builder {
    model *model;
    const model_shape *shape;
    int context; /* that the program will run with */
    int layer;   /* -1 outside the layers */
    const rope_spec *ropes[LAYER_ROPE_COUNT];
    int pick_layer;                         /* OP_PICK follows this layer's mixer */
    bool pick_due;                          /* the next emit_norm() emits it */
    bool keeps_branch;                      /* SLOT_BRANCH holds the hidden rows, so no later op may use it */
    int attention_at[MODEL_MAX_LAYERS + 1]; /* the index of each layer's OP_ATTENTION */
    ARRAY(op) ops;
    bool failed;
};

/* The values of a tensor with RULE_IN_METADATA, or NULL. */
const meta_entry *model_tensor_key(const gguf *file, const char *name);

/* These look in the current layer, if there is one. What is absent is NULL. */
const tensor *builder_tensor(const builder *b, const char *name, const char *suffix);
float *builder_values(builder *b, const char *name, const char *suffix);
/* An f32 copy of a weight of this size, which may be in the metadata. NULL only if memory runs out. */
const tensor *builder_float_matrix(builder *b, const char *name, int columns, int rows);
norm builder_norm(builder *b, const char *name);
/* The same, with the weight multiplied by `factor`. */
norm builder_scaled_norm(builder *b, const char *name, const char *suffix, float factor);
norm builder_weightless_norm(builder *b, int width);

void *builder_allocate(builder *b, size_t count, size_t size);
/* An op whose input and output have the model's width. */
op builder_op(const builder *b, op_kind kind, slot in, slot out);
void builder_emit(builder *b, op next);
/* Emits OP_PICK if it is due. Only the residual may be live. */
void builder_pick(builder *b);
/* What emit_norm() writes. */
slot builder_normed_slot(const builder *b);
/* Emits the op from SLOT_QKV to SLOT_MIXED, and then the output projection. */
void builder_emit_mixer(builder *b, op mixing, const char *output, slot out);
/* Adds if `out` is SLOT_RESIDUAL. The second emits the op, and returns the output's width. */
op builder_matmul_op(builder *b, const char *names, slot in, slot out);
int builder_matmul(builder *b, const char *names, slot in, slot out);
/* The same matmul on each of so many runs of a row. */
op builder_grouped(op matmul, int groups);
/* SLOT_MIXED = attn_q_a_norm(attn_q_a(SLOT_NORMED)): queries on their way through a low rank. SLOT_BRANCH is
 * overwritten. */
void builder_low_rank_queries(builder *b, float epsilon);
/* Fills a part of SLOT_QKV, whose rows are `width` long. */
void builder_qkv_part(builder *b, const char *names, slot in, int column, int width);
