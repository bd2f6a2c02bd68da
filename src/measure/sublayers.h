/* A source model cut into sublayers that run one at a time: the embedding, each attention and each FFN, and
 * the head. Only the residual stream passes between them, so only one sublayer's weights need be in memory.
 */
#pragma once

#include "convert/source.h"
#include "measure/algebra.h"
#include "model/model.h"

enum {
    SUBLAYER_MAX_WEIGHTS = 8,
    SUBLAYER_MAX_OPS = 8,
};

/* Matrices that multiply the same values: a sublayer's weights from `first` up to `end`. */
typedef struct sublayer_input {
    int first, end;
    bool adds_to_stream; /* the product does, as it is */
} sublayer_input;

typedef struct sublayer {
    op ops[SUBLAYER_MAX_OPS];
    size_t weights[SUBLAYER_MAX_WEIGHTS]; /* indexes of the source's tensors */
    sublayer_input inputs[SUBLAYER_MAX_WEIGHTS];
    int op_count, weight_count, input_count;
} sublayer;

/* A zeroed one is closed. */
typedef struct cut_model {
    const source *src;
    model *model; /* has the vectors, but no matrices */
    ARRAY(sublayer) sublayers;
    int threads;
    int length; /* the most rows that run at once */
} cut_model;

/* Close it whether this succeeds or not. */
bool cut_model_open(cut_model *m, const source *src, int length, int threads, error *err);
void cut_model_close(cut_model *m);

/* A sublayer with particular weights. A zeroed one is closed, and an open one must not move. */
typedef struct sublayer_run {
    const cut_model *owner;
    const sublayer *sublayer;
    tensor weights[SUBLAYER_MAX_WEIGHTS];
    void *owned[SUBLAYER_MAX_WEIGHTS];
    op ops[SUBLAYER_MAX_OPS];
    program prog;
    backend *device;   /* NULL until it runs, and after a weight changes */
    int32_t *counting; /* 0, 1, 2 and so on */
} sublayer_run;

/* With the source's weights. Close the run whether this succeeds or not. */
bool sublayer_open(sublayer_run *run, const cut_model *m, size_t index, error *err);
/* With the weights of another run, which must outlive this one. */
void sublayer_copy(sublayer_run *run, const sublayer_run *other);
void sublayer_close(sublayer_run *run);
/* Hands a weight's data, which came from malloc(), to the run. */
void sublayer_give(sublayer_run *run, int weight, tensor_type type, void *data);
/* Takes it back, which leaves the run fit only to be closed. NULL if the data is not the run's own. */
void *sublayer_take(sublayer_run *run, int weight);
/* Gives one weight another type, and returns room for its data, to be filled before the next run. */
void *sublayer_retype(sublayer_run *run, int weight, tensor_type type, error *err);
/* Likewise, and fills it as a plain conversion would. */
bool sublayer_encode(sublayer_run *run, int weight, tensor_type type, error *err);

static inline const source_tensor *sublayer_source(const sublayer_run *run, int weight) {
    return &run->owner->src->tensors.items[run->sublayer->weights[weight]];
}

/* One sequence, or for the head any rows. */
typedef struct sublayer_work {
    int rows;
    const int32_t *tokens; /* for the first sublayer */
    const float *stream;   /* for the others */
    /* NULL, or for each of the sublayer's inputs NULL or room for a copy of it. */
    float *const *inputs;
    bool inputs_only; /* stop at the last input that is wanted */
} sublayer_work;

/* Returns the stream after the sublayer, or the head's logits, valid until the next call; NULL on failure. */
float *sublayer_apply(sublayer_run *run, const sublayer_work *work, error *err);
/* source_blame(), except for a failure that is not the tensor's. */
bool sublayer_blame(const source_tensor *t, error *err);
/* Divides each row by the size of the same row of the stream. The next norm does that to whatever is added to
 * the stream, so a few tokens with huge values must not count for more than the rest. */
void sublayer_weigh_rows(matrix_view rows, matrix_view stream);
/* Takes `count` sequences of `length` rows through a sublayer before the head. `in` may be `out`. */
bool sublayer_advance(sublayer_run *run, const int32_t *tokens, const float *in, float *out, int length,
                      int count, error *err);
