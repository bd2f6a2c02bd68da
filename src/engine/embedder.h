/* Embeddings and scores for many callers at once. There is no thread here: a caller that finds the backend
 * free packs one batch from everybody's inputs, and runs it. */
#pragma once

#include "base/cancel_token.h"
#include "engine/engine.h"
#include "model/model.h"

typedef struct embedder embedder;

/* model_start() for a model with pooling. */
backend *embedder_start_backend(model *m, const backend_options *options, error *err);
/* The model and the backend must outlive it. */
embedder *embedder_create(model *m, backend *compute, error *err);
/* After every run has returned. NULL is fine. */
void embedder_destroy(embedder *self);

/* The most tokens in one input. */
int embedder_context(const embedder *self);
/* The values in one result: the width of the model or its last Dense module, or 1 for a cross-encoder. */
int embedder_size(const embedder *self);
engine_stats embedder_get_stats(embedder *self);

typedef struct embedder_input {
    const int32_t *tokens;
    int size;
    int second_text; /* where the second text of a pair starts; 0 if there is none */
} embedder_input;

/* Writes one result an input, not yet normalized. Each depends on its own input only. An input that is empty,
 * too long or outside the vocabulary is ERROR_USAGE. */
bool embedder_run(embedder *self, const embedder_input *inputs, size_t count, float *out, cancel_token wait,
                  error *err);
