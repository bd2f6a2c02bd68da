/* The backend's calls as messages. Every rank runs the same build, so structs travel as they are. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"

typedef enum rpc_kind {
    RPC_RUN,
    RPC_COPY,
    RPC_READ,
    RPC_WRITE,
    RPC_STOP,
} rpc_kind;

/* What starts every message on CHANNEL_WORK. Only RPC_RUN has more behind it. */
typedef struct rpc_call {
    rpc_kind kind;
    int of_state;    /* rather than of a page; not a bool, since a message may hold any value */
    int index, from; /* the page or state, and a copy's source */
    int extent;      /* of a read: the page's filled positions, or the state's position */
} rpc_call;

typedef struct row_sizes {
    int width, vocabulary, residual_width;
} row_sizes;

/* What a batch asks of the last stage, and what starts its answer. It has no padding. */
typedef struct result_form {
    int output_count, has_sampled, has_hidden;
} result_form;

result_form rpc_form_of(const batch *work);

/* Both append, and leave it to the caller to check the buffer. The batch must have `tokens` and `residual`.
 */
void rpc_put_batch(buffer *out, const batch *work, row_sizes sizes);
/* If the stage sampled the tokens, the logits are not sent. */
void rpc_put_result(buffer *out, const batch *work, const batch_result *result, row_sizes sizes);

bool rpc_get(rpc_call *out, const buffer *message, error *err);
/* The results of these two point into the message. A stage may overwrite the residual there, and send it on.
 */
bool rpc_get_batch(batch *out, buffer *message, row_sizes sizes, error *err);
bool rpc_get_result(batch_result *out, buffer *message, result_form due, row_sizes sizes, error *err);

/* A stage's part of the page or state that a call is about, in bytes. With none, it has nothing to do. */
size_t rpc_bytes(const rpc_call *what, const backend *stage);
/* Carries out a copy, a read or a write. */
bool rpc_apply(const rpc_call *what, backend *stage, void *bytes, error *err);
/* Runs a batch on one stage. Only the last one gives outputs. */
bool rpc_run(const batch *work, backend *stage, bool is_last, batch_result *result, error *err);
