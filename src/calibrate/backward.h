/* A backward pass through a whole model that holds one sublayer's weights at a time. It keeps the residual
 * before each sublayer, or where memory is short only before some, and computes the others again (Chen et
 * al., "Training Deep Nets with Sublinear Memory Cost", 2016).
 *
 *     backward_begin(), then for each sublayer from the last down:
 *     backward_enter(), and for each batch sublayer_apply() and sublayer_back(), then sublayer_close() */
#pragma once

#include "calibrate/sublayers.h"

/* A zeroed one is closed. */
typedef struct backward_pass {
    const cut_model *model;
    const weight_set *weights; /* or NULL */
    text_rows rows;
    activations in;        /* of the sublayer that was entered last */
    activations gradients; /* after it, and once it has been passed, before it */
    float **residuals;     /* before each sublayer; those between two that are kept share their room */
    size_t stride;         /* between those that are kept */
    size_t top;            /* the last one that is valid */
    device_arena mem;
} backward_pass;

/* Between the residuals that a pass over this many rows keeps. */
size_t backward_stride(const cut_model *m, size_t rows);
/* For the first `rows` of some tokens. */
void backward_open(backward_pass *p, const cut_model *m, const weight_set *weights, size_t rows);
void backward_close(backward_pass *p);
/* Goes forward, up to the sublayer that will be entered first. */
void backward_begin(backward_pass *p, const int32_t *tokens, size_t top);
/* Opens a run that records. */
void backward_enter(backward_pass *p, size_t index, sublayer_run *run);
