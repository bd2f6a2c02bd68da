/* A vision tower's sizes and tensors, as a Hugging Face folder has them and as llama.cpp's mmproj file does.
 */
#pragma once

#include "base/json.h"
#include "format/gguf.h"
#include "format/safetensors.h"
#include "model/family.h"

enum {
    VISION_MAX_LAYERS = 128,
    VISION_MERGE = 2,  /* a token is a square of this many patches a side */
    VISION_FRAMES = 2, /* temporal_patch_size; a picture is repeated as each frame */
    VISION_ROPE_BASE = 10000,
    VISION_NAME_SIZE = 96,
};

typedef struct vision_shape {
    int width, ffn_width, layers, heads;
    int patch;      /* pixels a side */
    int table_side; /* the learned positions are a square of this many patches a side */
    int out_width;  /* the language model's */
    float epsilon, mean[3], deviation[3];
    int min_pixels, max_pixels; /* that a picture is resized to; 0 if the file does not say */
    uint8_t
        tapped[VISION_MAX_LAYERS]; /* DeepStack: the layers whose output also goes to the language model */
    int taps;
} vision_shape;

/* The names of the tokens that go before a picture, stand for each of its pieces, and go after it. */
extern const char *const vision_token_names[3];

/* Whether config.json describes a tower of a kind that we run, and its weights are there. */
bool vision_in_checkpoint(const json_t *config, const safetensors *weights);
/* `processor` is the image processor's settings, or NULL. The caller adds the file's name to an error. */
bool vision_shape_from_config(vision_shape *out, const json_t *config, const json_t *processor, error *err);
void vision_shape_to_metadata(const vision_shape *shape, metadata *meta);
/* Also checks the name and shape of every tensor. */
bool vision_shape_from_file(vision_shape *out, const gguf *file, error *err);
/* Fails unless the tower's output is what that language model takes. */
bool vision_check_fit(const vision_shape *shape, const model_shape *text, error *err);

typedef struct vision_tensor {
    char name[VISION_NAME_SIZE], source[VISION_NAME_SIZE];
    uint64_t dims[TENSOR_MAX_DIMS];
    int dim_count;
    bool is_matrix; /* it may have any type; the others are written as f32 */
    /* The source has `frames` planes of dims[0] x dims[1] values for each of ours, which is number `frame`.
     */
    int frame, frames;
} vision_tensor;

typedef ARRAY(vision_tensor) vision_tensors;

bool vision_list_tensors(const vision_shape *shape, vision_tensors *out, error *err);
/* A checkpoint's name for a tensor as vision_tensor.source has it, or NULL if it is not the tower's. */
const char *vision_source_name(const char *name);
