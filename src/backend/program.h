/* A model as a flat list of coarse ops. Ops read and write slots: f32 matrices with one row a batch row. */
#pragma once

#include "format/tensor.h"

typedef enum slot {
    SLOT_STREAM, /* the residual stream: all that passes from one layer to the next */
    SLOT_NORMED,
    SLOT_QKV,
    SLOT_MIXED,
    SLOT_LOGITS,
    SLOT_COUNT,
} slot;

/* weight->dims is {inputs, outputs}. */
typedef struct linear {
    const tensor *weight;
    const float *bias; /* or NULL */
} linear;

/* y = (x - mean) / sqrt(variance + epsilon) * weight + bias; the mean counts as 0 unless `centered`. */
typedef struct norm {
    const float *weight, *bias; /* bias may be NULL */
    float epsilon;
    bool centered;
} norm;

/* Turns pair i of a head by the f32 angle position * frequencies[i], and scales it. */
typedef struct rope {
    int pairs;
    bool halves; /* pair i is (i, i + pairs) rather than (2i, 2i + 1) */
    const float *frequencies;
    float scale;
} rope;

typedef enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_GELU_ERF,
} activation;

/* out = tokens[token] + positions[position] + types[token type] */
typedef struct embed_op {
    const tensor *tokens;
    const tensor *positions, *types; /* or NULL */
} embed_op;

enum {
    MATMUL_MAX_PARTS = 3,
};

/* out = the parts applied to `in`, side by side. */
typedef struct matmul_op {
    linear parts[MATMUL_MAX_PARTS];
    int part_count;
} matmul_op;

/* `in` is queries, keys and values side by side, and may be overwritten. Queries and keys are normed a head
 * at a time and turned; keys and values go to the cache; each query then attends to the cache, causally
 * unless the program is `bidirectional`. */
typedef struct attention_op {
    int heads, kv_heads, head_size;
    float scale;
    int window;                /* positions that a query sees, its own included; 0 for all */
    norm query_norm, key_norm; /* absent if the weight is NULL */
    const rope *turn;          /* or NULL; layers with equal settings share one */
} attention_op;

/* out = down(activation(gate(in)) * up(in)), or without a gate down(activation(up(in))). */
typedef struct ffn_op {
    linear gate, up, down;
    activation function;
} ffn_op;

enum {
    EXPERTS_MAX = 1024,
    EXPERTS_MAX_USED = 32,
};

/* A row goes to the `used` experts with the largest router(in), the lower first on a tie. out = the sum, in
 * that order, of each one's gated FFN times its share of the softmax: over those experts alone, or else over
 * all. */
typedef struct experts_op {
    const tensor *router;           /* {inputs, experts} */
    const tensor *gate, *up, *down; /* {inputs, outputs, experts} */
    int used;
    bool among_used;
    activation function;
} experts_op;

typedef enum op_kind {
    OP_EMBED,
    OP_NORM,
    OP_MATMUL,
    OP_ATTENTION,
    OP_FFN,
    OP_EXPERTS,
    /* Keeps only the batch's output rows of the stream, in order; later ops run on those alone. It comes as
     * soon as rows have stopped affecting each other. */
    OP_PICK,
} op_kind;

typedef struct op {
    op_kind kind;
    slot in, out;
    int in_width, out_width; /* also the distance between rows in those slots */
    bool add;                /* out += result; always so for experts, never for a norm or attention */
    union {
        embed_op embed;
        norm norm;
        matmul_op matmul;
        attention_op attention;
        ffn_op ffn;
        experts_op experts;
    };
} op;

/* A range of layers. With the first layer it starts with OP_EMBED. With the last it has an OP_PICK and ends
 * with a norm into SLOT_NORMED and a matmul into SLOT_LOGITS. Tensors belong to the model's file. */
typedef struct program {
    op *ops;
    int op_count;
    int width; /* of the stream */
    int vocabulary;
    int slot_widths[SLOT_COUNT]; /* the widest use of each */
    bool has_embedding, has_head;
    /* An encoder: a query sees its whole segment, which must be a whole sequence. Pages are only scratch
     * space. */
    bool bidirectional;
} program;
