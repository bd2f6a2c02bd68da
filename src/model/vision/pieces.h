/* A tower as one bidirectional program, which is run a piece at a time: rows change in number and width from
 * one piece to the next. */
#pragma once

#include "backend/program.h"
#include "model/vision/layout.h"

enum {
    TOWER_PATCH_OP = 0,
    TOWER_FIRST_LAYER_OP = 1,
    TOWER_LAYER_OPS = 6,
};

/* From patches to tokens: a norm over each run of `norm_width` values, which the caller applies, and an op.
 */
typedef struct merger {
    norm before;
    int norm_width, op;
} merger;

typedef struct tower_pieces {
    program prog;
    const float *positions; /* table_side x table_side x width */
    merger *mergers;        /* the last layer's, then those of the tapped ones */
} tower_pieces;

/* `file` has passed vision_shape_from_file(). The result points into it and into `mem`. */
bool tower_pieces_build(tower_pieces *out, const gguf *file, const vision_shape *shape, arena *mem,
                        error *err);
