#include "model/vision/patches.h"

#include <math.h>

#include "base/util.h"

vision_grid patches_fit(int height, int width, int side, grid_limits limits) {
    double rows = nearbyint((double)height / side), columns = nearbyint((double)width / side);
    double pixels = (double)height * width, rounded = rows * columns * side * side;
    if (rounded > limits.max_pixels) {
        double shrink = sqrt(pixels / limits.max_pixels);
        rows = fmax(floor(height / shrink / side), 1);
        columns = fmax(floor(width / shrink / side), 1);
    } else if (rounded < limits.min_pixels) {
        double grow = sqrt(limits.min_pixels / pixels);
        rows = ceil(height * grow / side);
        columns = ceil(width * grow / side);
    }
    /* Rounding a thin picture's short side up can multiply its area. */
    int shorter = (int)fmin(fmin(rows, columns), sqrt(limits.most_tokens)), longer = (int)fmax(rows, columns);
    int longest = MIN(limits.most_tokens / shorter, IMAGE_MAX_SIDE / side);
    longer = MIN(longer, longest);
    return rows < columns ? (vision_grid){shorter, longer} : (vision_grid){longer, shorter};
}

void patches_place(int32_t *mrope_positions, vision_grid grid) {
    for (int i = 0; i < patches_count(grid); i++, mrope_positions += ROPE_AXES) {
        int token = i / (VISION_MERGE * VISION_MERGE);
        mrope_positions[0] = 0;
        mrope_positions[1] = token / grid.width * VISION_MERGE + i / VISION_MERGE % VISION_MERGE;
        mrope_positions[2] = token % grid.width * VISION_MERGE + i % VISION_MERGE;
    }
}

void patches_cut(float *out, const image *picture, const int32_t *mrope_positions,
                 const vision_shape *shape) {
    float levels[3][256];
    for (int channel = 0; channel < 3; channel++)
        for (int level = 0; level < 256; level++)
            levels[channel][level] = ((float)level / 255 - shape->mean[channel]) / shape->deviation[channel];
    size_t side = shape->patch, stride = (size_t)picture->width * 3;
    for (size_t left = picture->height / side * (picture->width / side); left > 0;
         left--, mrope_positions += ROPE_AXES) {
        const uint8_t *corner =
            picture->pixels + side * (mrope_positions[1] * stride + (size_t)mrope_positions[2] * 3);
        for (int channel = 0; channel < 3; channel++)
            for (size_t y = 0; y < side; y++)
                for (size_t x = 0; x < side; x++)
                    *out++ = levels[channel][corner[y * stride + x * 3 + channel]];
    }
}

/* The two entries of the table that a patch lies between, along one axis. */
typedef struct neighbours {
    size_t at[2];
    float share[2];
} neighbours;

static neighbours neighbours_of(int patch, int tokens, int table_side) {
    double place = (double)patch * (table_side - 1) / (tokens * VISION_MERGE - 1);
    int before = (int)place;
    float past = (float)(place - before);
    return (neighbours){{before, MIN(before + 1, table_side - 1)}, {1 - past, past}};
}

void patches_add_positions(float *residual, vision_grid grid, const int32_t *mrope_positions,
                           const float *table, const vision_shape *shape) {
    size_t width = shape->width;
    for (int left = patches_count(grid); left > 0; left--, mrope_positions += ROPE_AXES, residual += width) {
        neighbours y = neighbours_of(mrope_positions[1], grid.height, shape->table_side),
                   x = neighbours_of(mrope_positions[2], grid.width, shape->table_side);
        for (int corner = 0; corner < 4; corner++) {
            const float *entry = table + (y.at[corner / 2] * shape->table_side + x.at[corner % 2]) * width;
            float share = y.share[corner / 2] * x.share[corner % 2];
            for (size_t i = 0; i < width; i++)
                residual[i] += share * entry[i];
        }
    }
}
