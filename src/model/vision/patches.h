/* The geometry of a picture in the tower. Patches are in the order of their tokens, and row by row within
 * one.
 */
#pragma once

#include "model/vision/tower.h"

/* What a picture is resized to lie within, as far as whole tokens allow. It never passes `most_tokens`. */
typedef struct grid_limits {
    double min_pixels, max_pixels;
    int most_tokens;
} grid_limits;

/* `side` is a token's, in pixels. */
vision_grid patches_fit(int height, int width, int side, grid_limits limits);

static inline int patches_count(vision_grid grid) {
    return grid.height * grid.width * VISION_MERGE * VISION_MERGE;
}

/* Fills in each patch's row and column, as `batch.mrope_positions` has them. */
void patches_place(int32_t *mrope_positions, vision_grid grid);
/* Normalised values, a channel at a time, of a picture that has the grid's size. */
void patches_cut(float *out, const image *picture, const int32_t *mrope_positions, const vision_shape *shape);
/* Adds the learned positions, stretched bilinearly from corner to corner of the grid. */
void patches_add_positions(float *residual, vision_grid grid, const int32_t *mrope_positions,
                           const float *table, const vision_shape *shape);
