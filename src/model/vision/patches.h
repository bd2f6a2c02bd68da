/* The geometry of a picture in the tower. Patches are in the order of their tokens, and row by row within
 * one.
 */
#pragma once

#include "model/vision/tower.h"

/* Of a patch's `mrope_positions`. */
enum {
    AXIS_ROW = 1,
    AXIS_COLUMN = 2,
};

/* What a picture is resized to lie within, as far as whole tokens allow. It never passes `most_tokens`. */
typedef struct grid_limits {
    double min_pixels, max_pixels;
    int most_tokens;
} grid_limits;

/* `side` is a token's, in pixels. */
vision_grid patches_fit(int height, int width, int side, grid_limits limits);

/* Up to this many tokens, with no least size. */
grid_limits patches_limit(const vision_shape *shape, int tokens);

static inline int patches_token_side(const vision_shape *shape) {
    return shape->patch * shape->merge;
}

/* Of a tower with a view_side. Pixels past the last whole patch are not seen. */
static inline vision_grid patches_fixed_grid(const vision_shape *shape) {
    int side = shape->view_side / patches_token_side(shape);
    return (vision_grid){side, side};
}

static inline int patches_count(vision_grid grid, const vision_shape *shape) {
    return grid.height * grid.width * shape->merge * shape->merge;
}

/* In one patch. */
static inline int patches_values(const vision_shape *shape) {
    return 3 * shape->patch * shape->patch;
}

/* Fills in each patch's row and column, as `batch.mrope_positions` has them. */
void patches_place(int32_t *mrope_positions, vision_grid grid, const vision_shape *shape);
/* The normalised values of the job's next view, each patch a channel at a time. */
void patches_cut(float *out, const vision_job *job, const vision_shape *shape);
/* row += share * an entry of a table of learned positions. `spare` has room for one. */
void patches_add_entry(float *row, const tensor *table, size_t entry, float share, float *spare);
/* The mean of each token's patches. `out` may be `in`. */
void patches_pool(float *out, const float *in, vision_grid grid, const vision_shape *shape);
