#include "backend/cpu/cache.h"

#include "base/half.h"
#include "base/util.h"

#define F16_LARGEST 65504.0f

cache_layout cache_layout_for(cache_type type, int head_size) {
    static const int block_bytes[] = {
        [CACHE_F16] = 2 * BLOCK, [CACHE_Q8_0] = BLOCK + 2, [CACHE_F32] = 4 * BLOCK};
    int blocks = CEIL_DIV(head_size, BLOCK);
    return (cache_layout){type, head_size, blocks * BLOCK, (size_t)PAGE_TOKENS * blocks * block_bytes[type]};
}

/* Never infinite: a masked position is multiplied by zero, and must give zero. */
static uint16_t finite_half(float value) {
    return f32_to_f16(MAX(MIN(value, F16_LARGEST), -F16_LARGEST));
}

/* Value i goes to index first + i * stride of the array, and scale j likewise among the scales. */
typedef struct placement {
    int first, first_scale, stride;
} placement;

static void store_vector(const cache_layout *layout, const kernels *tier, uint8_t *array, const float *values,
                         placement at) {
    if (layout->type == CACHE_F32) {
        for (int i = 0; i < layout->padded; i++)
            ((float *)array)[at.first + i * at.stride] = values[i];
    } else if (layout->type == CACHE_F16) {
        for (int i = 0; i < layout->padded; i++)
            ((uint16_t *)array)[at.first + i * at.stride] = finite_half(values[i]);
    } else {
        uint16_t *scales = (uint16_t *)(array + PAGE_TOKENS * layout->padded);
        for (int block = 0; block < layout->padded / BLOCK; block++) {
            int8_block rounded;
            tier->quantize(values + block * BLOCK, 1, &rounded, 1);
            scales[at.first_scale + block * at.stride] = finite_half(rounded.scale);
            for (int i = 0; i < BLOCK; i++)
                array[at.first + (block * BLOCK + i) * at.stride] = (uint8_t)rounded.codes[i];
        }
    }
}

void cache_store(const cache_layout *layout, const kernels *tier, uint8_t *head, int position,
                 const float *key, const float *value) {
    int first = position * layout->padded;
    store_vector(layout, tier, head, key, (placement){position, position, PAGE_TOKENS});
    store_vector(layout, tier, head + layout->array_bytes, value, (placement){first, first / BLOCK, 1});
}

void cache_widen(const cache_layout *layout, const kernels *tier, const uint8_t *array, bool is_keys,
                 float *out) {
    int count = PAGE_TOKENS * layout->padded;
    if (layout->type == CACHE_F16) {
        tier->widen_f16((const uint16_t *)array, out, count);
        return;
    }
    const int8_t *codes = (const int8_t *)array;
    const uint16_t *scales = (const uint16_t *)(array + count);
    if (!is_keys)
        tier->widen_int8(codes, scales, true, out, count);
    for (int i = 0; is_keys && i < layout->padded; i++)
        tier->widen_int8(codes + i * PAGE_TOKENS, scales + i / BLOCK * PAGE_TOKENS, false,
                         out + i * PAGE_TOKENS, PAGE_TOKENS);
}
