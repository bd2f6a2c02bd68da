/* A vision tower: from a picture to the vectors that stand in for its tokens. */
#pragma once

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

typedef struct vision_grid {
    int height, width;
} vision_grid;

/* A picture goes through the tower as views of one size: its tiles row by row, if it is split, and then the
 * whole of it. It has no padding. */
typedef struct vision_layout {
    vision_grid grid; /* a view's size in tokens */
    vision_grid tiles;
    int longest_edge; /* that the picture is first scaled to, or 0 */
} vision_layout;

static inline int vision_view_count(vision_layout layout) {
    return layout.tiles.height * layout.tiles.width + 1;
}

static inline int vision_view_tokens(vision_layout layout) {
    return layout.grid.height * layout.grid.width;
}

/* What a model's chat template does to the text beside a picture, when a message is a list of parts. */
typedef enum image_spacing {
    SPACING_KEPT,
    SPACING_TRIMMED,      /* the message's own white space goes, on both sides */
    SPACING_NO_SEPARATOR, /* the space that the template puts before a message's text goes */
} image_spacing;

typedef struct vision_prompt {
    const char *placeholder; /* the token that the language model is given with each of a picture's vectors */
    const char *tokens[2];   /* that the text around those needs */
    image_spacing spacing;
} vision_prompt;

/* Checks the file against the language model, and reads few weights: the rest is loaded for the first
 * picture. Unless `where` names the CPU, the tower takes the GPU if that has room. */
tower *tower_open(const char *path, const model_shape *text, const vision_options *options,
                  const backend_options *where, error *err);
void tower_close(tower *self);

/* These two open the model's tower for a moment, and give 0 if it has none that can be used. */

/* About the most memory that it takes on the CPU, with one picture of the largest size on its way. */
uint64_t tower_bytes(const model *text, const vision_options *options);
/* What tower_whole_tokens() will be. */
int tower_foresee_whole_tokens(const model *text, const vision_options *options);

const gguf *tower_file(const tower *self);
const vision_shape *tower_shape(const tower *self);
bool tower_is_on_gpu(const tower *self);
/* The most tokens that attend to each other, and so must be in one batch; 0 if a picture's are causal. */
int tower_whole_tokens(const tower *self);

/* What a picture of this many pixels becomes. */
vision_layout tower_lay_out(const tower *self, int height, int width);
/* The most tokens that it adds to a prompt. */
int tower_prompt_tokens(const tower *self, vision_layout layout);
const vision_prompt *tower_prompt(const tower *self);
/* Appends the text that goes before a view's tokens, or, with the number of views, after the last one's. */
void tower_write_framing(const tower *self, vision_layout layout, int view, buffer *out);

/* Makes a picture's views, one below the other. Any thread may call this. */
bool tower_resize(const tower *self, image *out, const image *picture, error *err);

/* One picture on its way through the tower. */
typedef struct vision_job {
    image views;
    vision_grid grid;
    int view_count, views_done;
    int layers_done; /* of the next view; -1 until its patches are embedded */
    /* For each view that is done, and each of its tokens, row by row: what `batch.input_embeds` takes. */
    float *rows;
    size_t view_values; /* of those */
    bool done;
    float *residual, *normed, *scratch;
    int32_t *mrope_positions;
} vision_job;

/* One thread at a time may call these two, but it may switch between jobs. Free the job whatever they return.
 * It takes over the pixels that tower_resize() made. */
bool tower_begin(tower *self, vision_job *job, image *resized, error *err);
/* Does a slice of the work, so that the caller can attend to other things in between. */
bool tower_advance(tower *self, vision_job *job, error *err);
void vision_job_free(vision_job *job);
