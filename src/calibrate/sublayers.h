/* Running one sublayer of a cut model, with the source's weights or with others. */
#pragma once

#include "calibrate/algebra.h"
#include "calibrate/cut.h"
#include "calibrate/input_sums.h"

/* All that passes from one sublayer to the next, for some tokens. */
typedef struct activations {
    const int32_t *tokens;
    float *residual;
    float *side; /* SLOT_SIDE, which the first sublayer writes */
    float *kv;   /* see `shared_kv`; each run of a KV source layer writes it */
} activations;

/* Allocates whichever of its arrays are NULL. */
bool activations_fill(activations *f, const cut_model *m, size_t rows, arena *mem, error *err);

static inline activations activations_at(const cut_model *m, activations f, size_t row) {
    return (activations){f.tokens ? f.tokens + row : NULL, f.residual + row * m->width,
                         f.side + row * m->side_width, f.kv + row * m->kv_width};
}

/* A sublayer with particular weights. A zeroed one is closed, and an open one must not move. */
typedef struct sublayer_run {
    const cut_model *owner;
    const sublayer *sublayer;
    tensor weights[SUBLAYER_MAX_WEIGHTS];
    void *owned[SUBLAYER_MAX_WEIGHTS];
    op ops[SUBLAYER_MAX_OPS];
    program prog;
    backend *device;        /* NULL until it runs */
    int32_t *counting;      /* 0, 1, 2...: serves as the pages and as the output rows */
    float *qkv;             /* room for the input of an attention that shares keys and values */
    const input_sums *sums; /* NULL, or one for each weight, to which every run adds its inputs */
} sublayer_run;

/* With the source's weights. Close the run whether this succeeds or not. */
bool sublayer_open(sublayer_run *run, const cut_model *m, size_t index, error *err);
/* With the weights of another run, which must outlive this one. */
void sublayer_copy(sublayer_run *run, const sublayer_run *other);
void sublayer_close(sublayer_run *run);
/* Hands a weight's data, which came from malloc(), to the run. */
void sublayer_give(sublayer_run *run, int weight, tensor_type type, void *data);
/* Takes ownership of a weight's data back; the run may then only be closed. NULL if the run does not own it.
 */
void *sublayer_take(sublayer_run *run, int weight);
/* Gives one weight another type, and returns room for its data, to be filled before the next run. */
void *sublayer_retype(sublayer_run *run, int weight, tensor_type type, error *err);
/* Gives one weight another type, rounded as a plain conversion would. */
bool sublayer_encode(sublayer_run *run, int weight, tensor_type type, error *err);

static inline const source_tensor *sublayer_source(const sublayer_run *run, int weight) {
    return &run->owner->src->tensors.items[run->sublayer->weights[weight]];
}

/* Room for what the routed experts see. */
typedef struct route_copy {
    float *inputs;    /* one a row */
    int32_t *experts; /* NULL, or [row][rank], like the routing weights */
    float *routing_weights;
} route_copy;

/* The input of one run: a sequence, or any rows if the sublayer is the head. */
typedef struct sublayer_work {
    int rows;
    activations in; /* the head needs only the residual */
    /* NULL, or for each of the sublayer's inputs NULL or room for a copy of it. */
    float *const *inputs;
    bool inputs_only;         /* stop at the last input that is wanted */
    const route_copy *routes; /* or NULL */
} sublayer_work;

/* Returns the residual after the sublayer, or the head's logits, valid until the next call; NULL on failure.
 */
float *sublayer_apply(sublayer_run *run, const sublayer_work *work, error *err);
/* source_blame(), unless the failure is an interrupt or a lack of memory. Always false. */
bool sublayer_blame(const source_tensor *t, error *err);
/* Divides each row by the RMS of the same row of the residual. The next norm does that to whatever is added
 * to the residual, so a few tokens with huge values must not count for more than the rest. */
void sublayer_weigh_rows(matrix_view rows, matrix_view residual);
/* Takes `count` sequences of `length` rows through a sublayer before the head. `out` may be `in.residual`. */
bool sublayer_advance(sublayer_run *run, activations in, float *out, int length, int count, error *err);
