/* The tables that shaders/weights.glsl looks codes up in, with a byte for each value. */
#include "backend/vulkan/module/state.h"
#include "quant/grids.h"

enum {
    MOST_BYTES = 8 * COUNT_OF(iq1_grid),
};

static int iq1_code(unsigned point, int i) {
    return 8 * (iq1_value(point, i) + 1);
}

static size_t expand_grid(const uint16_t *points, size_t count, int coordinates, int (*value)(unsigned, int),
                          uint8_t *out) {
    for (size_t i = 0; i < count * coordinates; i++)
        out[i] = (uint8_t)value(points[i / coordinates], (int)(i % coordinates));
    return count * coordinates;
}

static size_t expand_levels(uint8_t *out) {
    for (size_t byte = 0; byte < 256; byte++)
        memcpy(out + 4 * byte, (uint8_t[]){128 + iq4_levels[byte & 15], 0, 128 + iq4_levels[byte >> 4], 0},
               4);
    return (size_t)4 * 256;
}

static size_t expand(tensor_type type, uint8_t *out) {
    switch (type) {
    case TYPE_IQ1_S:
    case TYPE_IQ1_M:
        return expand_grid(iq1_grid, COUNT_OF(iq1_grid), 8, iq1_code, out);
    case TYPE_IQ2_XXS:
        return expand_grid(iq2_xxs_grid, COUNT_OF(iq2_xxs_grid), 8, iq2_value, out);
    case TYPE_IQ2_XS:
        return expand_grid(iq2_xs_grid, COUNT_OF(iq2_xs_grid), 8, iq2_value, out);
    case TYPE_IQ2_S:
        return expand_grid(iq2_s_grid, COUNT_OF(iq2_s_grid), 8, iq2_value, out);
    case TYPE_IQ3_XXS:
        return expand_grid(iq3_xxs_grid, COUNT_OF(iq3_xxs_grid), 4, iq3_xxs_value, out);
    case TYPE_IQ3_S:
        return expand_grid(iq3_s_grid, COUNT_OF(iq3_s_grid), 4, iq3_s_value, out);
    case TYPE_IQ4_NL:
    case TYPE_IQ4_XS:
        return expand_levels(out);
    default:
        return 0;
    }
}

address load_codebook(vulkan_backend *self, tensor_type type) {
    uint8_t bytes[MOST_BYTES];
    size_t size = self->codebooks[type] || !is_live(&self->queue) ? 0 : expand(type, bytes);
    if (size) {
        self->codebooks[type] = device_buffer(&self->queue, size);
        upload(&self->queue, self->codebooks[type], bytes, size);
    }
    return self->codebooks[type];
}
