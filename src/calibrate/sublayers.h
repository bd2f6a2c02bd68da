/* Running one sublayer of a cut model, with the source's weights or with others. Failures go to the compute.
 */
#pragma once

#include "calibrate/cut.h"
#include "calibrate/forward.h"
#include "corpus/sequences.h"

/* Whole sequences of the text. */
typedef struct text_rows {
    size_t first, count;
    bool precise; /* see matrix_product */
} text_rows;

static inline text_rows fitted_rows(calibration_text text) {
    return (text_rows){0, held_out_start(text, KIND_CORPUS), false};
}

/* The rounding of bf16 products would count in a KL, so these rows go without it. */
static inline text_rows held_out_rows(calibration_text text) {
    size_t first = held_out_start(text, KIND_CORPUS);
    return (text_rows){first, (size_t)text.count * (size_t)text.length - first, true};
}

/* All that passes from one sublayer to the next, or its gradient. The floats are stashes. */
typedef struct activations {
    const int32_t *tokens; /* of the whole text */
    size_t first;          /* the row at which the others begin */
    float *residual;
    float *side; /* SLOT_SIDE, which the first sublayer writes */
    float *kv;   /* see `shared_kv`; each run of a KV source layer writes it */
} activations;

activations activations_new(const cut_model *m, const int32_t *tokens, text_rows rows, device_arena *mem);

/* What stands in for some of the source's tensors. */
typedef struct weight_set {
    const tensor *planned; /* one for each of the source's */
    void **blocks;         /* likewise: NULL, or the data in the planned type */
    ARRAY(tuned_norm) norms;
} weight_set;

/* A sublayer with particular weights. A zeroed one is closed, and an open one must not move. */
typedef struct sublayer_run {
    const cut_model *owner;
    const sublayer *sublayer;
    tape_weights weights; /* a table has no data, unless it was given some */
    op ops[SUBLAYER_MAX_OPS];
    forward_pass pass;
    variable input, kv; /* of the latest batch */
    device_arena mem;
} sublayer_run;

/* With the source's weights, but for those in `others`, which may be NULL. */
void sublayer_open(sublayer_run *run, const cut_model *m, size_t index, const weight_set *others);
/* With the weights of another run, which must outlive this one. */
void sublayer_copy(sublayer_run *run, const sublayer_run *other);
void sublayer_close(sublayer_run *run);
/* Gives a weight other data, in host memory that outlives the run. */
void sublayer_set(sublayer_run *run, int weight, tensor_type type, const void *data);
/* Gives a table the source's data. */
void sublayer_load(sublayer_run *run, int weight);

static inline const source_tensor *sublayer_source(const sublayer_run *run, int weight) {
    return cut_source(run->owner, run->sublayer, weight);
}

/* Moves a zeroed batch on through some rows. False at their end, or after a failure or an interrupt. */
bool sublayer_next_batch(const sublayer_run *run, text_rows all, text_rows *chunk);
/* Returns the residual after the sublayer, or the head's logits, valid until the next call. */
variable sublayer_apply(sublayer_run *run, activations in, text_rows chunk);
/* Keeps what the latest batch gave. */
void sublayer_store(sublayer_run *run, activations out, text_rows chunk);
/* Takes rows through a sublayer before the head. `out` may be `in.residual`. */
void sublayer_advance(sublayer_run *run, activations in, float *out, text_rows rows);
/* Takes the gradients of the latest batch, which was recorded, from after the sublayer to before it. The head
 * starts from the gradient that its logits have been given. */
void sublayer_back(sublayer_run *run, activations gradients, text_rows chunk);

/* Records a failure that is about one of the run's weights, unless `ok`, which it returns. */
bool sublayer_note(const sublayer_run *run, int weight, bool ok, error *why);
