/* A vision tower: from a picture to the vectors that stand in for its tokens. */
#pragma once

#include "image/image.h"
#include "model/model.h"
#include "model/vision/layout.h"

enum {
    VISION_MOST_TOKENS = 16384, /* of one picture */
    VISION_VERSION = 1, /* raise it when a picture would give other vectors, to retire stored prefixes */
};

typedef struct vision_options {
    const char *path; /* of an mmproj file; NULL to look for one beside the model */
    bool off;
    int min_tokens, max_tokens; /* of a picture; 0: the model's, within what suits the device */
} vision_options;

typedef struct tower tower;

/* A picture's size in tokens. */
typedef struct vision_grid {
    int height, width;
} vision_grid;

/* Checks the file against the language model, and reads no weights: they are loaded for the first picture.
 * Unless `where` names the CPU, the tower takes the GPU if that has room. */
tower *tower_open(const char *path, const model_shape *text, const vision_options *options,
                  const backend_options *where, error *err);
void tower_close(tower *self);

/* About the most memory that a model's tower takes on the CPU, with one picture of the largest size on its
 * way. 0 if the model has none that can be used. */
uint64_t tower_bytes(const model *text, const vision_options *options);

const gguf *tower_file(const tower *self);
bool tower_is_on_gpu(const tower *self);
/* The tokens that a picture of this many pixels becomes. */
vision_grid tower_grid(const tower *self, int height, int width);

/* Scales a picture to those tokens. Any thread may call this. */
bool tower_resize(const tower *self, image *out, const image *picture, error *err);

/* One picture on its way through the tower. */
typedef struct vision_job {
    vision_grid grid;
    int layers_done;
    /* Once it is done: for each token, row by row, the embeddings that `batch.input_embeds` takes. */
    float *rows;
    bool done;
    float *residual, *normed;
    int32_t *mrope_positions;
} vision_job;

/* One thread at a time may call these two, but it may switch between jobs. Free the job whatever they return.
 */
bool tower_begin(tower *self, vision_job *job, const image *resized, error *err);
/* Does a slice of the work, so that the caller can attend to other things in between. */
bool tower_advance(tower *self, vision_job *job, error *err);
void vision_job_free(vision_job *job);
