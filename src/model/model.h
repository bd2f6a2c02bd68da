/* An open model file, and the backend that runs it. */
#pragma once

#include "backend/backend.h"
#include "format/gguf.h"
#include "model/pooler.h"

typedef struct model {
    gguf *file;
    model_shape shape;
    /* Programs built while this is set stop after the last layer and carry every row through it: for taps and
     * for pooling. */
    bool headless;
    arena mem; /* programs, which backends point into */
} model;

/* Checks every tensor's name and shape against the family. No weights are read. */
model *model_open(const char *path, error *err);
/* The same for an open file, which the model takes over even on failure. */
model *model_adopt(gguf *file, error *err);
/* After its backends are destroyed. */
void model_close(model *m);

typedef struct program_options {
    int first, end; /* of the layers; both must be cuts */
    bool headless;  /* stop after the last layer and carry every row through it: for taps and for pooling */
    int context;    /* that it will run with, on which the rope may depend; 0: the model's own */
} program_options;

/* Whether one program may end, and the next begin, before this layer. Only the stream crosses such a cut:
 * every program gets the batch's tokens and coordinates, and only the first gets the vectors of images. */
bool model_can_cut(const model *m, int layer);
/* The program lives until the model is closed. */
const program *model_build(model *m, const program_options *options, error *err);
/* The same for layers [first, end), with the other options at their defaults. */
const program *model_program(model *m, int first, int end, error *err);

/* Fails, as ERROR_USAGE, for a model that gives embeddings or scores. Its programs must be headless. */
bool model_check_generates(const model *m, error *err);
/* For such a model: what follows its last layer. The weights live until the model is closed. */
bool model_pooler(model *m, pooler *out, error *err);

/* Loads the weights onto the device that the options ask for. */
backend *model_start(model *m, const backend_options *options, error *err);
/* The same with headless programs. */
backend *model_start_headless(model *m, const backend_options *options, error *err);
/* Adds to a backend's profile what its context decided in the model. Those two have done it. */
void model_note_profile(const model *m, backend *compute);

/* What each token adds to a sequence's pages. */
uint64_t shape_cache_bytes(const model_shape *shape, cache_type type);
