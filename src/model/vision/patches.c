#include "model/vision/patches.h"

#include <math.h>

#include "base/util.h"
#include "quant/quant.h"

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

grid_limits patches_limit(const vision_shape *shape, int tokens) {
    double side = patches_token_side(shape);
    return (grid_limits){.max_pixels = tokens * side * side, .most_tokens = tokens};
}

void patches_place(int32_t *mrope_positions, vision_grid grid, const vision_shape *shape) {
    const int merge = shape->merge;
    for (int i = 0; i < patches_count(grid, shape); i++, mrope_positions += ROPE_AXES) {
        int token = i / (merge * merge);
        mrope_positions[0] = 0;
        mrope_positions[AXIS_ROW] = token / grid.width * merge + i / merge % merge;
        mrope_positions[AXIS_COLUMN] = token % grid.width * merge + i % merge;
    }
}

void patches_cut(float *out, const vision_job *job, const vision_shape *shape) {
    float levels[3][256];
    for (int channel = 0; channel < 3; channel++)
        for (int level = 0; level < 256; level++)
            levels[channel][level] = ((float)level / 255 - shape->mean[channel]) / shape->deviation[channel];
    size_t side = shape->patch, stride = (size_t)job->views.width * 3;
    const uint8_t *view = job->views.pixels + (size_t)job->views_done * shape->view_side * stride;
    const int32_t *at = job->mrope_positions;
    for (int left = patches_count(job->grid, shape); left > 0; left--, at += ROPE_AXES) {
        const uint8_t *corner = view + side * (at[AXIS_ROW] * stride + (size_t)at[AXIS_COLUMN] * 3);
        for (int channel = 0; channel < 3; channel++)
            for (size_t y = 0; y < side; y++)
                for (size_t x = 0; x < side; x++)
                    *out++ = levels[channel][corner[y * stride + x * 3 + channel]];
    }
}

void patches_add_entry(float *row, const tensor *table, size_t entry, float share, float *spare) {
    size_t width = table->dims[0];
    quant_decode(table->type, (const uint8_t *)table->data + entry * type_row_bytes(table->type, width),
                 spare, width);
    for (size_t i = 0; i < width; i++)
        row[i] += share * spare[i];
}

void patches_pool(float *out, const float *in, vision_grid grid, const vision_shape *shape) {
    const size_t width = shape->width, count = (size_t)shape->merge * shape->merge;
    for (int left = grid.height * grid.width; left > 0; left--, out += width, in += count * width) {
        for (size_t i = 0; i < width; i++) {
            float sum = 0;
            for (size_t patch = 0; patch < count; patch++)
                sum += in[patch * width + i];
            out[i] = sum / (float)count;
        }
    }
}
