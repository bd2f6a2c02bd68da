/* The backend's calls as messages. Every rank runs the same build, so structs travel as they are. */
#pragma once

#include "backend/backend.h"
#include "base/buffer.h"

typedef enum order_kind {
    ORDER_RUN,
    ORDER_COPY,
    ORDER_READ,
    ORDER_WRITE,
    ORDER_STOP,
} order_kind;

/* What starts every message on CHANNEL_WORK. Only ORDER_RUN has more behind it. */
typedef struct order {
    order_kind kind;
    bool of_state;   /* rather than of a page */
    int index, from; /* the page or state, and a copy's source */
} order;

typedef struct row_sizes {
    int width, vocabulary;
} row_sizes;

/* What a batch asks of the last stage, and what starts its answer. It has no padding. */
typedef struct result_form {
    int output_count, has_drawn, has_hidden;
} result_form;

result_form orders_form_of(const batch *work);

/* Both append, and leave it to the caller to check the buffer. The batch must have `tokens` and `stream`. */
void orders_put_batch(buffer *out, const batch *work, row_sizes sizes);
/* With draws, the logits stay behind. */
void orders_put_result(buffer *out, const batch *work, const batch_result *result, row_sizes sizes);

bool orders_get(order *out, const buffer *message, error *err);
/* What these two give points into the message. A stage may overwrite the stream there, and send it on. */
bool orders_get_batch(batch *out, buffer *message, row_sizes sizes, error *err);
bool orders_get_result(batch_result *out, buffer *message, result_form due, row_sizes sizes, error *err);

/* A stage's part of the page or state that an order is about, in bytes. With none, it has nothing to do. */
size_t order_bytes(const order *what, const backend *stage);
/* Carries out a copy, a read or a write. */
bool order_apply(const order *what, backend *stage, void *bytes, error *err);
/* Runs a batch on one stage. Only the last one gives outputs. */
bool order_run(const batch *work, backend *stage, bool is_last, batch_result *result, error *err);
