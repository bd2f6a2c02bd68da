/* A Hugging Face model's vision tower, written as llama.cpp's mmproj file. */
#pragma once

#include "convert/mix.h"
#include "convert/provenance.h"
#include "format/gguf_writer.h"
#include "model/vision/layout.h"

/* A zeroed one is closed. */
typedef struct projector {
    bool present; /* else the model has no tower that we run, and the rest is empty */
    json_t *config;
    vision_shape shape;
    vision_tensors specs;
    stored_matrix *values; /* one a spec */
    arena mem;
} projector;

/* Checks every tensor of the tower, and reads none. `weights` are the folder's, and must outlive the result.
 * Close it whether this succeeds or not. */
bool projector_open(projector *p, const char *folder, const safetensors *weights, error *err);
void projector_close(projector *p);

/* The type that goes with a language model of this mix: f32 and bf16 are kept, and all else has f16. */
tensor_type projector_type_for(const mix *m);
/* Matrices whose rows do not fit `type` get f16. `inputs` is the model's, and is hashed to its end. Sets
 * *size; a dry run does only that. */
bool projector_write(const projector *p, provenance *inputs, tensor_type type, const char *path, bool dry_run,
                     uint64_t *size, error *err);
