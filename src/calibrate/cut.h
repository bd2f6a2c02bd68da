/* A source model cut into sublayers that run one at a time: the embedding, each attention or other mixer,
 * each FFN or set of experts, and the head. So only one sublayer's weights need be in memory. */
#pragma once

#include "convert/source.h"
#include "model/model.h"

enum {
    SUBLAYER_MAX_WEIGHTS = 10,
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
    int op;            /* the attention, which is never the sublayer's first op */
    int column, width; /* in the activations' `kv`; the width is 0 if nothing is shared */
    bool is_reader;    /* rather than the KV source layer */
} shared_kv;

typedef struct sublayer {
    op ops[SUBLAYER_MAX_OPS];
    /* The matrices that may be quantized, as indexes of the source's tensors. A router is not among them. */
    size_t weights[SUBLAYER_MAX_WEIGHTS];
    bool is_by_head[SUBLAYER_MAX_WEIGHTS];       /* a stack of latent attention's, which is rounded plainly */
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
    int threads;
    int length; /* the most rows that run at once */
} cut_model;

/* Close it whether this succeeds or not. */
bool cut_model_open(cut_model *m, const source *src, int length, int threads, error *err);
void cut_model_close(cut_model *m);
/* Whether some sublayer has this tensor among its weights. */
bool cut_model_uses(const cut_model *m, size_t tensor_index);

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
/* Reads a whole tensor, rounded as a plain conversion would. If `lossless` is not NULL, the type must be a
 * float type, and the reading stops with *lossless false at the first value that it changes. */
bool cut_read_tensor(const source_tensor *t, tensor_type type, void *out, bool *lossless, error *err);
/* Makes a tensor one of this type, in ordinary memory. */
void cut_point_tensor(tensor *t, tensor_type type, const void *data);
