/* A source model cut into sublayers that run one at a time: the embedding, each attention or other mixer,
 * each FFN or set of experts, and the head. So only one sublayer's weights need be in memory. */
#pragma once

#include "calibrate/tape.h"
#include "convert/source.h"
#include "model/model.h"

enum {
    SUBLAYER_MAX_WEIGHTS = TAPE_MAX_WEIGHTS,
    SUBLAYER_MAX_OPS = 16,
};

/* Matrices that multiply the same values: a sublayer's weights from `first` up to `end`. */
typedef struct sublayer_input {
    int first, end;
    bool adds_to_residual; /* the product is added to the residual unchanged */
} sublayer_input;

/* Keys and values that one attention computes and later ones read. They are kept beside the residual, so that
 * each of those layers can run alone. */
typedef struct shared_kv {
    int column, width; /* in the activations' `kv`; the width is 0 if nothing is shared */
} shared_kv;

typedef struct sublayer {
    op ops[SUBLAYER_MAX_OPS];
    /* The matrices that may be quantized, as indexes of the source's tensors. A router is not among them. */
    size_t weights[SUBLAYER_MAX_WEIGHTS];
    bool is_by_head[SUBLAYER_MAX_WEIGHTS];       /* a stack of attention's, which is rounded plainly */
    sublayer_input inputs[SUBLAYER_MAX_WEIGHTS]; /* of all but those, lookup tables and routed experts */
    int op_count, weight_count, input_count;
    sublayer_input routed; /* the routed experts' weights, `down` last; empty if there are none */
    int routed_op;
    int layer; /* that it belongs to; -1 for the embedding */
    shared_kv shared;
    bool reads_side;
} sublayer;

/* A zeroed one is closed. */
typedef struct cut_model {
    const source *src;
    model *model; /* has only the tensors that are never quantized */
    ARRAY(sublayer) sublayers;
    size_t width, side_width, kv_width; /* of the rows of `activations` */
    size_t length;                      /* of a sequence */
    compute *on;
} cut_model;

/* Close it whether this succeeds or not. */
bool cut_model_open(cut_model *m, const source *src, int length, compute *on, error *err);
void cut_model_close(cut_model *m);
/* Whether some sublayer has this tensor among its weights. */
bool cut_model_uses(const cut_model *m, size_t tensor_index);

static inline const source_tensor *cut_source(const cut_model *m, const sublayer *s, int weight) {
    return &m->src->tensors.items[s->weights[weight]];
}

static inline bool cut_is_embedding(const cut_model *m, const sublayer *s) {
    return s == m->sublayers.items;
}

static inline bool cut_is_head(const cut_model *m, const sublayer *s) {
    return s == m->sublayers.items + m->sublayers.count - 1;
}

static inline bool cut_is_routed(const sublayer *s, int weight) {
    return weight >= s->routed.first && weight < s->routed.end;
}

/* Copies a sublayer's ops, and points them at these weights. */
void cut_bind_ops(const cut_model *m, const sublayer *s, const tensor *weights, op *out);

/* Some rows of a tensor, and room for their values. */
typedef struct row_range {
    size_t first, count;
    float *values;
    read_scratch *scratch;
} row_range;

/* Reads rows, and rounds them into their place among the whole tensor's blocks. `importance` may be NULL. */
bool cut_encode_rows(const source_tensor *t, row_range range, tensor_type type, const float *importance,
                     void *blocks, error *err);
/* For results that are not finite: names the tensor that holds NaN or infinity, if one does. Always false. */
bool cut_blame_damage(const cut_model *m, error *err);
/* Makes a tensor one of this type, in ordinary memory. */
void cut_point_tensor(tensor *t, tensor_type type, const void *data);
