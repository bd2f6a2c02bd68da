/* The source model with its own weights. The CPU runs it exactly: in f32, with an f32 cache. A GPU rounds its
 * activations and its cache to f16. */
#pragma once

#include "base/sha256.h"
#include "chat/chat_template.h"
#include "hub/hub.h"
#include "model/model.h"
#include "tokenizer/tokenizer.h"

typedef struct reference_options {
    int threads;         /* 0: all */
    uint64_t max_memory; /* weights past this are read a few layers at a time; 0: what is free */
    const char *adapter; /* a PEFT folder to merge, or NULL */
    device device;
    uint64_t gpu_memory; /* as in backend_options */
} reference_options;

typedef struct reference {
    model *model;
    tokenizer *tok;
    chat_template *chat; /* NULL if the model has no usable one */
    reference_options options;
    bool converted; /* from a folder, or with an adapter */
} reference;

/* Fails, as ERROR_USAGE, for a model that gives embeddings or scores. */
bool reference_check_predicts(const model_shape *shape, error *err);

/* A folder is converted without loss, once, into ingot's cache. No weights are loaded. */
reference *reference_open(const model_source *origin, const reference_options *options, error *err);
void reference_close(reference *ref);
/* The type of the GGUF that it leaves in ingot's cache, for a folder or a model with an adapter. */
const char *reference_copy_type(const model_source *origin, const char *adapter, error *err);

/* The type of the matrices, which is also the name of a quant. */
const char *reference_type(const reference *ref);

/* A hash of the hashes of the files that the model came from. Fails for a quantized source. */
bool reference_identify(const reference *ref, digest *out, error *err);

/* A backend for passes.h, with room for `count` sequences of `context` tokens. */
backend *reference_start(const reference *ref, int context, size_t count, error *err);
/* The same on the CPU, whatever the options say. */
backend *reference_start_exactly(const reference *ref, int context, size_t count, error *err);
