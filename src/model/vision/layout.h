/* A vision tower's sizes and tensors, as a Hugging Face folder has them and as llama.cpp's mmproj file does.
 */
#pragma once

#include "base/json.h"
#include "format/gguf.h"
#include "format/safetensors.h"
#include "image/image.h"
#include "model/family.h"

enum {
    VISION_MAX_LAYERS = 128,
    VISION_NAME_SIZE = 96,
};

typedef struct vision_kind vision_kind;

/* Which layers of the language model let an image's tokens see the later ones of that image. */
typedef enum image_attention {
    IMAGE_CAUSAL,
    IMAGE_BIDIRECTIONAL,
    IMAGE_BIDIRECTIONAL_IN_WINDOWS,
} image_attention;

typedef struct vision_shape {
    const vision_kind *kind;
    int width, ffn_width, layers, heads;
    int patch;      /* pixels a side */
    int merge;      /* a token is a square of this many patches a side */
    int table_side; /* the learned positions cover this many patches a side */
    int out_width;  /* the language model's */
    float epsilon, mean[3], deviation[3];
    image_filter filter;
    image_attention attention;
    int view_side;              /* in pixels, if the tower takes only squares of one size; else 0 */
    int min_pixels, max_pixels; /* that a picture is resized to otherwise; 0 if the file does not say */
    int longest_edge;           /* that a picture is scaled to before it is split into tiles; else 0 */
    bool splits;
    /* DeepStack: the layers whose output also goes to the language model. */
    uint8_t tapped[VISION_MAX_LAYERS];
    int taps;
    bool clips;        /* each matrix in a layer has bounds for its input and output */
    bool standardizes; /* the pooled rows are shifted and scaled */
    bool swapped_ffn;  /* the file has ffn_up and ffn_down under each other's names */
} vision_shape;

/* Whether a language model's vocabulary has the tokens that go with some tower for its architecture. */
bool vision_suits_text_model(const metadata *meta);

/* Whether config.json describes a tower of a kind that we run, and its weights are there. */
bool vision_in_checkpoint(const json_t *config, const safetensors *weights);
/* For a config that passed that test. `processor` is the image processor's settings, or NULL. The caller adds
 * the file's name to an error. */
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
    bool is_bound;  /* of a clamp, so it may be infinite */
    bool plus_one;  /* the file holds 1 + x */
    /* The source has `frames` planes of dims[0] x dims[1] values for each of ours, which is number `frame`.
     */
    int frame, frames;
    uint64_t source_columns;
    /* Unless `outer` is 0, the source's values are [...][outer][inner][run], and ours
     * [...][inner][outer][run].
     */
    struct axis_swap {
        size_t outer, inner, run;
    } swap;
} vision_tensor;

typedef ARRAY(vision_tensor) vision_tensors;

bool vision_list_tensors(const vision_shape *shape, vision_tensors *out, error *err);
/* A checkpoint's name for a tensor as vision_tensor.source has it, or NULL if the tower does not use it. */
const char *vision_source_name(const vision_shape *shape, const char *name);
