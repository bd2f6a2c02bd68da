/* A program's ops, as backend/program.h defines them, on a tape. Every sequence starts at position 0, and is
 * too short for an indexer to leave anything out. */
#pragma once

#include "calibrate/tape.h"

#define MASKED (-1e30f) /* added to a score, so that a softmax ignores it */

/* Where an op of routed experts sent its rows. */
typedef struct routes {
    variable input, output;
    matrix_view weights;    /* [row][expert] */
    const int32_t *experts; /* on the host: [row][rank] */
} routes;

/* Whether a row has named the expert of this route before, as hash routing may. */
static inline bool routes_repeat(const int32_t *experts, size_t index, size_t used) {
    for (size_t earlier = index - index % used; earlier < index; earlier++)
        if (experts[earlier] == experts[index])
            return true;
    return false;
}

typedef struct forward_pass {
    tape tape;
    size_t rows;
    const int32_t *tokens;
    variable slots[SLOT_COUNT];
    bool is_partial[SLOT_COUNT]; /* several matmuls are filling it */
    variable kv;                 /* the keys and values that its attention shares or reads, if it does */
    routes routed;
    bool until_routes; /* the rest may be left out once `routed` has all but the output */
    /* Reads a row of a table that has no data. */
    bool (*read_row)(const void *context, const tensor *table, size_t row, float *out, error *err);
    const void *context;
} forward_pass;

/* It knows all that a decoder's main program has. */
void forward_op(forward_pass *p, const op *o);

/* In gates.c. */
variable forward_gate(forward_pass *p, const op *o);

/* In mixers.c. */
variable forward_attention(forward_pass *p, const attention_op *spec, variable in);
variable forward_delta(forward_pass *p, const delta_op *spec, variable in);
/* Causal and depthwise. Tap j of channel c is filter[j * tap_step + c * channel_step]. */
variable forward_convolution(forward_pass *p, variable in, const float *filter, int taps, int dilation,
                             size_t tap_step, size_t channel_step);

/* In feed_forward.c. */
variable forward_ffn(tape *t, const ffn_op *spec, variable in);
variable forward_experts(forward_pass *p, const experts_op *spec, variable in);
/* What one expert's down matrix multiplies. */
variable forward_expert_hidden(tape *t, const experts_op *spec, size_t expert, variable in);
/* function(gates) * ups, which may be absent. */
variable forward_activation(tape *t, activation function, variable gates, variable ups);
/* A small product in f32, since it steers much more. */
variable forward_gates(tape *t, variable in, linear part);
/* One of a tensor's matrices, with its part of the bias. */
void forward_linear(tape *t, variable out, variable in, linear part, size_t matrix);
