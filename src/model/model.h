/* An open model file, and the backend that runs it. */
#pragma once

#include "backend/backend.h"
#include "format/gguf.h"
#include "model/pooler.h"

#define MODEL_SHARD_KEY "ingot.stage.manifest" /* which only a shard has */

/* Tokens that the model must never generate, as an array of ids. Their logits are lowered out of reach. */
#define MODEL_SUPPRESSED_KEY "tokenizer.ggml.suppress_tokens"

enum {
    TENSOR_NAME_SIZE = 128, /* holds the name of any tensor of ours */
};

typedef struct model {
    gguf *file;
    model_shape shape;
    int first, end;               /* the layers that the file holds */
    const lora_adapter *adapters; /* that its programs get, but for the MTP layer's; its owner sets them */
    int adapter_count;
    arena mem; /* programs, which backends point into */
} model;

/* Checks every tensor's name and shape against the family. No weights are read. */
model *model_open(const char *path, error *err);
/* The same for an open file, which the model takes over even on failure. */
model *model_adopt(gguf *file, error *err);
/* The same for a shard: a file with the whole model's keys, but only the tensors that some layers need. */
model *model_adopt_layers(gguf *file, int first, int end, int vocabulary, error *err);
/* Whether a program for layers [first, end) needs the tensor. */
bool model_layers_need(const model *whole, int first, int end, const tensor *t);
/* The name under which other files hold a matrix with this one's input: the two fused, or one of the fused
 * two. NULL if there is none; else `out`. */
const char *model_fusion_twin(const char *name, char out[TENSOR_NAME_SIZE]);
/* Fails if a matrix has `scales` or a `hadamard`, for a `purpose` that reads weights by itself. */
bool model_check_unscaled(const model *m, const char *purpose, error *err);
/* After its backends are destroyed. */
void model_close(model *m);

typedef struct program_options {
    int first, end; /* of the layers; both must be cuts */
    bool headless;  /* stop after the last layer and carry every row through it: for taps and for pooling */
    int context;    /* that it will run with, which the model must allow; 0: the model's own */
    bool keeps_hidden; /* see `program` */
} program_options;

/* Whether one program may end, and the next begin, before this layer. Only the residual crosses such a cut:
 * every program gets the batch's tokens and M-RoPE positions, and only the first gets its input embeddings.
 */
bool model_can_cut(const model *m, int layer);
/* Fails unless the file holds these layers, and both ends are cuts. */
bool model_check_range(const model *m, int first, int end, error *err);
/* The program lives until the model is closed. */
const program *model_build(model *m, const program_options *options, error *err);

/* Multi-token prediction (MTP) is a program of one layer with a KV cache of its own. Its row at position p
 * takes the token at p + 1, and as its residual the model's hidden state for p. It gives logits for the token
 * at p + 2, and a hidden state from which it can draft the next. */
bool model_has_mtp(const model *m);
const program *model_mtp(model *m, int context, error *err);

/* Fails, as ERROR_USAGE, for a model that gives embeddings or scores. Its programs must be headless. */
bool model_check_generates(const model *m, error *err);
/* For such a model: what follows its last layer. The weights live until the model is closed. */
bool model_pooler(model *m, pooler *out, error *err);

/* Loads the file's layers onto the device that the options ask for. */
backend *model_start(model *m, const backend_options *options, error *err);
/* The same with headless programs. */
backend *model_start_headless(model *m, const backend_options *options, error *err);
/* The same with a program that `keeps_hidden`, which the MTP layer needs. */
backend *model_start_keeping_hidden(model *m, const backend_options *options, error *err);
/* The MTP layer, on the GPU if that is allowed and it fits there. */
backend *model_start_mtp(model *m, const backend_options *options, error *err);

/* What a sequence takes: in pages for each of its tokens, and in its state. Either may be 0. */
typedef struct sequence_bytes {
    uint64_t token, state;
} sequence_bytes;

sequence_bytes shape_sequence_bytes(const model_shape *shape, int context, cache_type type);

/* llama.cpp's converter leaves the matrices of compressed attention's output groups in one. This gives such a
 * tensor the shape of their stack, and leaves any other as it is. */
void model_stack_groups(const metadata *meta, tensor *t);
