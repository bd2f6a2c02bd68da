#include "backend/cpu/cache.h"

#include <float.h>
#include <string.h>

#include "backend/cache_layout.h"
#include "backend/cpu/hadamard.h"
#include "backend/cpu/scalar.h"
#include "base/util.h"

enum {
    HALF_BLOCK = BLOCK / 2,
    F16_NAN = 0x7e00,
};

head_layout head_layout_with(cache_type type, int head_size, int positions) {
    cache_format format = cache_format_on_host(type);
    return (head_layout){type,
                         head_size,
                         format.padded_head_size(head_size),
                         cache_head_bytes(&format, head_size) / 2 / PAGE_TOKENS * positions,
                         positions,
                         0};
}

head_layout head_layout_for(cache_type type, int head_size) {
    return head_layout_with(type, head_size, PAGE_TOKENS);
}

/* The array that holds a position's key. */
typedef struct key_array {
    head_layout layout;
    size_t offset;
    int position;
} key_array;

static key_array key_array_of(const head_layout *layout, int position) {
    key_array found = {*layout, 0, position};
    if (layout->key_run) {
        found.layout.positions = layout->key_run;
        found.position = position % layout->key_run;
        found.offset = layout->array_bytes / PAGE_TOKENS * (position - found.position);
    }
    return found;
}

void cache_rotate(const head_layout *layout, float *values, int heads) {
    for (int at = 0; layout->type == CACHE_Q4_0 && at < heads * layout->padded; at += BLOCK)
        hadamard_transform(values + at, BLOCK, 1 / sqrtf(BLOCK));
}

static uint8_t nibble(float value, float scale) {
    float code = scale == 0 ? 0 : value / scale;
    return (uint8_t)(lrintf(MAX(MIN(code, 7), -8)) & 15);
}

/* These round one BLOCK into codes that lie `stride` apart, and return its scale. */
static uint16_t round_to_q4(const float *values, uint8_t *codes, int stride) {
    float extreme = 0;
    for (int i = 0; i < BLOCK; i++)
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
    uint16_t half = finite_half(extreme / -8);
    float scale = f16_to_f32(half);
    for (int i = 0; i < HALF_BLOCK; i++)
        codes[i * stride] = (uint8_t)(nibble(values[i], scale) | nibble(values[HALF_BLOCK + i], scale) << 4);
    return half;
}

static uint16_t round_to_q8(const kernels *tier, const float *values, uint8_t *codes, int stride) {
    int8_block rounded;
    tier->quantize(values, 1, &rounded, 1, false);
    for (int i = 0; i < BLOCK; i++)
        codes[i * stride] = (uint8_t)rounded.codes[i];
    return finite_half(rounded.scale);
}

static int block_code_bytes(const head_layout *layout) {
    return layout->type == CACHE_Q4_0 ? HALF_BLOCK : BLOCK;
}

static size_t scales_offset(const head_layout *layout) {
    return (size_t)layout->positions * (layout->padded / BLOCK) * block_code_bytes(layout);
}

static void store_vector(const head_layout *layout, const kernels *tier, uint8_t *array, const float *values,
                         int position, bool is_key) {
    /* A position's item i, of n, is number i * stride + (is_key ? position : position * n) of the array. */
    const int stride = is_key ? layout->positions : 1, blocks = layout->padded / BLOCK;
    const int first = is_key ? position : position * layout->padded;
    if (layout->type == CACHE_F32) {
        for (int i = 0; i < layout->padded; i++)
            ((float *)array)[first + i * stride] = values[i];
    } else if (layout->type == CACHE_F16 && !is_key) {
        tier->narrow_f16(values, (uint16_t *)array + first, layout->padded);
    } else if (layout->type == CACHE_F16) {
        for (int at = 0; at < layout->padded; at += BLOCK) {
            uint16_t halves[BLOCK], *column = (uint16_t *)array + first + at * stride;
            tier->narrow_f16(values + at, halves, BLOCK);
            for (int i = 0; i < BLOCK; i++)
                column[i * stride] = halves[i];
        }
    } else {
        const int bytes = block_code_bytes(layout);
        uint16_t *scale =
            (uint16_t *)(array + scales_offset(layout)) + (is_key ? position : position * blocks);
        uint8_t *codes = array + (is_key ? position : position * blocks * bytes);
        for (int i = 0; i < blocks; i++, values += BLOCK, codes += bytes * stride, scale += stride)
            *scale = layout->type == CACHE_Q4_0 ? round_to_q4(values, codes, stride)
                                                : round_to_q8(tier, values, codes, stride);
    }
}

/* The scales of the quantized types are f16. */
static bool fits(const head_layout *layout, const float *values) {
    static const float limits[] = {[CACHE_F16] = F16_LARGEST,
                                   [CACHE_Q8_0] = 127 * F16_LARGEST,
                                   [CACHE_F32] = FLT_MAX,
                                   [CACHE_Q4_0] = 8 * F16_LARGEST};
    return largest_magnitude(values, layout->padded) <= limits[layout->type];
}

static bool has_scales(const head_layout *layout) {
    return layout->type == CACHE_Q8_0 || layout->type == CACHE_Q4_0;
}

/* Into the item with this index or, in a quantized array, into the scale with it. */
static void store_nan(const head_layout *layout, uint8_t *array, int index) {
    if (layout->type == CACHE_F32)
        ((float *)array)[index] = NAN;
    else
        ((uint16_t *)(array + (has_scales(layout) ? scales_offset(layout) : 0)))[index] = F16_NAN;
}

void cache_store(const head_layout *layout, const kernels *tier, uint8_t *head, int position, float *key,
                 float *value) {
    cache_rotate(layout, key, 1);
    cache_rotate(layout, value, value != NULL);
    bool is_sound = fits(layout, key) && (!value || fits(layout, value));
    if (!is_sound)
        memset(key, 0, (size_t)layout->padded * sizeof *key);
    if (!is_sound && value)
        memset(value, 0, (size_t)layout->padded * sizeof *value);
    const key_array keys = key_array_of(layout, position);
    store_vector(&keys.layout, tier, head + keys.offset, key, keys.position, true);
    if (value)
        store_vector(layout, tier, head + layout->array_bytes, value, position, false);
    if (!is_sound)
        store_nan(&keys.layout, head + keys.offset, keys.position);
}

void cache_store_latent(const head_layout *layout, const kernels *tier, uint8_t *array, int position,
                        float *key) {
    cache_rotate(layout, key, 1);
    bool is_sound = fits(layout, key);
    if (!is_sound)
        memset(key, 0, (size_t)layout->padded * sizeof *key);
    store_vector(layout, tier, array, key, position, false);
    int last_block = (position + 1) * layout->padded - BLOCK;
    if (!is_sound)
        store_nan(layout, array, has_scales(layout) ? last_block / BLOCK : last_block);
}

/* The bytes that one position takes. */
typedef struct position_bytes {
    size_t codes, scales;
} position_bytes;

static position_bytes bytes_of(const head_layout *layout) {
    size_t blocks = (size_t)layout->padded / BLOCK;
    if (has_scales(layout))
        return (position_bytes){blocks * block_code_bytes(layout), blocks * sizeof(uint16_t)};
    return (position_bytes){layout->padded * (layout->type == CACHE_F32 ? sizeof(float) : sizeof(uint16_t)),
                            0};
}

/* Two [row][position] arrays, from the first position to copy on. */
typedef struct columns {
    uint8_t *to;
    const uint8_t *from;
    size_t rows, item_bytes;
} columns;

/* With a constant size, a copy is one move or two. */
ALWAYS_INLINE void copy_strided(columns c, size_t from_stride, size_t bytes) {
#pragma GCC unroll 4
    for (size_t row = 0; row < c.rows; row++)
        memcpy(c.to + row * PAGE_TOKENS * c.item_bytes, c.from + row * from_stride, bytes);
}

static void copy_columns(const head_layout *layout, columns c, int count) {
    const size_t stride = layout->positions * c.item_bytes, bytes = count * c.item_bytes;
    if (bytes == 4)
        copy_strided(c, stride, 4);
    else if (bytes == 8)
        copy_strided(c, stride, 8);
    else if (bytes == 16)
        copy_strided(c, stride, 16);
    else if (bytes == 32)
        copy_strided(c, stride, 32);
    else
        copy_strided(c, stride, bytes);
}

void cache_copy_keys(const head_layout *layout, uint8_t *to, int to_position, const uint8_t *from,
                     int position, int count) {
    const key_array keys = key_array_of(layout, position);
    const position_bytes each = bytes_of(layout);
    from += keys.offset;
    const size_t item = each.scales ? 1 : each.codes / layout->padded, scale = sizeof(uint16_t);
    copy_columns(&keys.layout,
                 (columns){to + to_position * item, from + keys.position * item, each.codes / item, item},
                 count);
    to += PAGE_TOKENS * each.codes + to_position * scale;
    from += keys.layout.positions * each.codes + keys.position * scale;
    copy_columns(&keys.layout, (columns){to, from, each.scales / scale, scale}, count);
}

void cache_copy_values(const head_layout *layout, uint8_t *to, int to_position, const uint8_t *from,
                       int position, int count) {
    const position_bytes each = bytes_of(layout);
    memcpy(to + to_position * each.codes, from + position * each.codes, count * each.codes);
    memcpy(to + PAGE_TOKENS * each.codes + to_position * each.scales,
           from + layout->positions * each.codes + position * each.scales, count * each.scales);
}

void cache_widen(const head_layout *layout, const kernels *tier, const uint8_t *array, bool is_keys,
                 float *out) {
    if (layout->type == CACHE_F16)
        tier->widen_f16((const uint16_t *)array, out, PAGE_TOKENS * layout->padded);
    else
        tier->widen_codes(&(coded_array){array, (const uint16_t *)(array + scales_offset(layout)),
                                         layout->padded / BLOCK, layout->type == CACHE_Q4_0, is_keys},
                          out);
}
