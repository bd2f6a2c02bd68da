/* Describes a batch to a GPU's kernels. Positions and pages are data rather than arguments, so that one
 * recording of the launches serves every batch of a shape. */
#pragma once

#include "backend/backend.h"
#include "backend/gpu/rows.h"

/* All about a batch that its launches depend on; the rest is in its tables. */
typedef struct batch_shape {
    int rows, segments, outputs, lone_rows, tiles, spills;
    int adapted; /* whether rows may have adapters, as an int so that the struct has no padding */
} batch_shape;

/* One block of memory, with a copy on each side. */
typedef struct batch_tables {
    sample_params *sampling_params;
    batch_row *rows;
    int32_t *first_rows, *outputs, *lone_rows, *spill_rows;
    row_tile *tiles;
    int32_t *adapters, *output_adapters; /* if adapted: an index among the program's, or -1 */
    int32_t *pages;                      /* last, because only its length is not in the shape */
} batch_tables;

typedef struct table_rules {
    const program *prog;
    int tile_rows;        /* the most in a row_tile; 0 if all rows attend one at a time */
    int least_tiled_rows; /* those of a shorter segment do */
    bool has_rings;
    size_t capacity;
} table_rules;

size_t tables_capacity(const backend *limits);
batch_tables tables_at(uint8_t *memory, const batch_shape *shape);
/* Returns the bytes that it wrote, or 0 if they would pass the capacity. */
size_t tables_fill(const table_rules *rules, const batch *work, uint8_t *memory, batch_shape *shape,
                   error *err);

/* Finds the next rows from `*row` on whose input embeddings lie together, as an image's do, and moves past
 * them. Returns how many values start at `*values`, or 0 if there are no more. */
size_t next_input_embeds(const program *prog, const batch *work, int *row, const float **values);

/* Decoding repeats a few shapes, in which every row is an output; prompts seldom repeat one. */
bool shape_repeats(const program *prog, const batch *work, const batch_shape *shape);
