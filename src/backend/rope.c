#include "backend/rope.h"

#include <math.h>

void rope_fill(const rope_spec *rope, int position, int length, const int32_t *mrope_positions, float *out) {
    const float *frequencies =
        rope->long_frequencies && length > rope->short_context ? rope->long_frequencies : rope->frequencies;
    for (int i = 0; i < rope->pairs; i++) {
        float angle = (float)(mrope_positions ? mrope_positions[rope->axes ? rope->axes[i] : 0] : position) *
                      frequencies[i];
        out[i] = cosf(angle) * rope->scale;
        out[rope->pairs + i] = sinf(angle) * rope->scale;
    }
}
