#include "convert/packing.h"

#include <limits.h>
#include <math.h>
#include <pthread.h>
#include <string.h>

#include "base/file_watch.h"
#include "base/half.h"
#include "base/util.h"
#include "quant/planes.h"
#include "quant/search.h"

enum {
    WORD_BITS = 32,
    NVFP4_GROUP = 16,
    E2M1_SIGN = 8,
    E4M3_SIGN = 0x80,
    LARGEST_E2M1_LEVEL = 12,
};

static float levels_of[CODES_E5M2 + 1][256], e8m0_values[256];

static void fill_byte_tables(void) {
    for (int code = 0; code < 256; code++) {
        levels_of[CODES_INTEGER][code] = (float)code;
        levels_of[CODES_E2M1][code] = (float)fp4_levels[code % 16] / 2;
        levels_of[CODES_E4M3][code] = f16_to_f32(f8_e4m3_half_bits((uint8_t)code)) * F8_E4M3_FACTOR;
        levels_of[CODES_E5M2][code] = f16_to_f32((uint16_t)(code << 8));
        e8m0_values[code] = code == 255 ? NAN : ldexpf(1, code - 127);
    }
}

bool scale_table_bind(scale_table *out, const safe_tensor *stored, size_t band_step, size_t group_step) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_byte_tables);
    const char *dtype = stored->dtype;
    *out = (scale_table){.stored = stored, .band_step = band_step, .group_step = group_step};
    out->byte_values = !strcmp(dtype, "F8_E4M3")                           ? levels_of[CODES_E4M3]
                       : !strcmp(dtype, "F8_E8M0") || !strcmp(dtype, "U8") ? e8m0_values
                                                                           : NULL;
    return out->byte_values || (type_from_name(dtype, &out->type) && stored->value_size &&
                                (out->type == TYPE_F32 || out->type == TYPE_F16 || out->type == TYPE_BF16));
}

static const uint8_t *scale_bytes(const scale_table *table, size_t band, size_t group) {
    size_t index = band * table->band_step + group * table->group_step;
    return safe_tensor_bytes(table->stored) + index * table->stored->value_size;
}

static float scale_at(const scale_table *table, size_t band, size_t group) {
    const uint8_t *bytes = scale_bytes(table, band, group);
    if (table->byte_values)
        return table->byte_values[*bytes];
    uint32_t bits = 0;
    memcpy(&bits, bytes, sizeof(uint16_t));
    if (table->type == TYPE_F32)
        memcpy(&bits, bytes, sizeof bits);
    return table->type == TYPE_F16 ? f16_to_f32((uint16_t)bits)
                                   : float_from_bits(table->type == TYPE_BF16 ? bits << 16 : bits);
}

ALWAYS_INLINE uint32_t word_at(const uint8_t *bytes) {
    uint32_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

ALWAYS_INLINE int field_at(const bit_fields *f, const uint8_t *data, size_t row, size_t column) {
    const uint8_t *stream = data + (f->packs_rows ? column : row) * f->stream_step;
    size_t index = f->packs_rows ? row : column;
    if (f->signed_bias)
        return (int8_t)stream[index] + f->signed_bias;
    if (f->awq_order)
        index = index - index % 8 + index % 8 / 2 + index % 2 * 4;
    size_t first_bit = index * (size_t)f->bits, shift = first_bit % WORD_BITS;
    const uint8_t *at = stream + first_bit / WORD_BITS * f->word_step;
    uint32_t mask = (1u << f->bits) - 1, word = word_at(at);
    /* GPTQModel takes the 1 from all fields of a word at once, so a zero point of 0 borrows from the next. */
    bool borrows = f->less_one && WORD_BITS % f->bits == 0;
    uint32_t field = (borrows ? word + UINT32_MAX / mask : word) >> shift;
    if (shift + (size_t)f->bits > WORD_BITS)
        field |= word_at(at + f->word_step) << (WORD_BITS - shift);
    return (int)((field + (f->less_one && !borrows)) & mask);
}

/* Fills that range of `codes`, and perhaps a few on either side. */
static void read_codes(const packing *p, size_t row, size_t left, size_t width, uint8_t *restrict codes) {
    const bit_fields f = p->codes;
    const uint8_t *data = safe_tensor_bytes(f.stored);
    if (f.stored->value_size == 1 && f.bits == CHAR_BIT) {
        const uint8_t *stream = data + row * f.stream_step;
        for (size_t i = left; i < left + width; i++)
            codes[i] = (uint8_t)(stream[i] + f.signed_bias);
    } else if (f.bits == 4 && !f.packs_rows && p->columns % 8 == 0) {
        for (size_t word = left / 8; word < CEIL_DIV(left + width, 8); word++)
            plane_read(memset(codes + 8 * word, 0, 8), data + row * f.stream_step + word * f.word_step, 4, 1,
                       4, 0);
    } else {
        for (size_t i = left; i < left + width; i++)
            codes[i] = (uint8_t)field_at(&f, data, row, i);
    }
}

static size_t band_of(const packing *p, size_t row) {
    return row / p->matrix_rows * p->bands + row % p->matrix_rows / p->band_rows;
}

static int zero_at(const packing *p, size_t band, size_t group) {
    return p->least_zero == p->most_zero
               ? p->least_zero
               : field_at(&p->zeros, safe_tensor_bytes(p->zeros.stored), band, group);
}

void packing_measure_zeros(packing *p, size_t bands) {
    const bit_fields f = p->zeros;
    const uint8_t *data = safe_tensor_bytes(f.stored);
    int least = INT_MAX, most = INT_MIN;
    for (size_t group = 0; group < p->groups; group++) {
        for (size_t band = 0; band < bands; band++) {
            int zero = field_at(&f, data, band, group);
            least = MIN(least, zero);
            most = MAX(most, zero);
        }
    }
    p->least_zero = least;
    p->most_zero = most;
}

static float global_at(const packing *p, size_t row) {
    if (!p->global.stored)
        return 1;
    float value = scale_at(&p->global, row / p->matrix_rows, 0);
    return p->global_divides ? 1 / value : value;
}

void packing_decode(const packing *p, size_t row, size_t left, size_t width, uint8_t *codes, float *out) {
    read_codes(p, row, left, width, codes);
    const float *levels = levels_of[p->kind];
    float global = global_at(p, row);
    size_t band = band_of(p, row);
    for (size_t column = left; column < left + width;) {
        size_t group = p->group_of ? (size_t)p->group_of[column] : column / p->group_size;
        size_t end = p->group_of ? column + 1 : MIN((group + 1) * p->group_size, left + width);
        float scale = scale_at(&p->scales, band, group) * global, zero = (float)zero_at(p, band, group);
        for (; column < end; column++)
            *out++ = (levels[codes[column]] - zero) * scale;
    }
}

/* A type that stores value = d * (code - bias), with one d for each block. */
typedef struct centered_type {
    int least, most, bias; /* the levels are `least` to `most` */
} centered_type;

static const centered_type centered_types[TYPE_LIMIT] = {
    [TYPE_Q2_0] = {-1, 2, 1},
    [TYPE_Q4_0] = {-8, 7, 8},
    [TYPE_Q5_0] = {-16, 15, 16},
    [TYPE_Q8_0] = {-128, 127, 0},
};

/* 1 if the type has a group's levels, -1 if it has them with the scale's sign turned, and otherwise 0. */
static int sign_to_fit(const packing *p, int zero, tensor_type type) {
    const centered_type *to = &centered_types[type];
    int least = p->kind == CODES_E2M1 ? -LARGEST_E2M1_LEVEL : -zero;
    int most = p->kind == CODES_E2M1 ? LARGEST_E2M1_LEVEL : (1 << p->codes.bits) - 1 - zero;
    return least >= to->least && most <= to->most ? 1 : -most >= to->least && -least <= to->most ? -1 : 0;
}

static bool has_offsets(tensor_type type) {
    return type == TYPE_Q4_1 || type == TYPE_Q5_1;
}

bool packing_fits(const packing *p, tensor_type type) {
    size_t block = (size_t)type_layout_of(type)->block_values;
    if (p->group_of || p->columns % block)
        return false;
    if (type == TYPE_F8_E4M3)
        return p->kind == CODES_E4M3 && p->groups == 1 && p->bands <= 1;
    if (type == TYPE_NVFP4)
        return p->kind == CODES_E2M1 && p->group_size == NVFP4_GROUP &&
               p->scales.byte_values == levels_of[CODES_E4M3];
    if (p->group_size % block || p->global.stored)
        return false;
    if (type == TYPE_MXFP4)
        return p->kind == CODES_E2M1 && p->scales.byte_values == e8m0_values;
    if (has_offsets(type))
        return p->kind == CODES_INTEGER && p->codes.bits <= (type == TYPE_Q4_1 ? 4 : 5);
    bool fits = centered_types[type].most && (p->kind == CODES_INTEGER || p->kind == CODES_E2M1);
    for (int zero = p->least_zero; fits && zero <= p->most_zero; zero++)
        fits = sign_to_fit(p, zero, type) != 0;
    return fits;
}

/* GGUF's scales have no sign, so that of a negative one goes into the codes. */
static void write_nvfp4(const packing *p, size_t band, size_t column, uint8_t *codes, block_nvfp4 *out) {
    for (size_t i = 0; i < sizeof out->scales; i++) {
        uint8_t scale = *scale_bytes(&p->scales, band, column / NVFP4_GROUP + i);
        out->scales[i] = scale & ~E4M3_SIGN;
        for (size_t k = 0; scale & E4M3_SIGN && k < NVFP4_GROUP; k++)
            codes[i * NVFP4_GROUP + k] ^= E2M1_SIGN;
    }
    plane_write(codes, out->qs, sizeof out->qs, 8, 4, 0);
}

static void write_block(const packing *p, size_t band, size_t group, const uint8_t *codes, size_t count,
                        tensor_type type, void *out) {
    block_fields fields;
    float scale = scale_at(&p->scales, band, group);
    int zero = zero_at(p, band, group);
    if (type == TYPE_MXFP4 || has_offsets(type)) {
        memcpy(fields.codes, codes, count);
        fields.scales[0] = *scale_bytes(&p->scales, band, group);
        fields.dmin = f32_to_f16((float)-zero * scale);
    } else {
        int sign = sign_to_fit(p, zero, type), bias = centered_types[type].bias;
        for (size_t i = 0; i < count; i++)
            fields.codes[i] =
                (uint8_t)(sign * (p->kind == CODES_E2M1 ? fp4_levels[codes[i]] : codes[i] - zero) + bias);
        scale *= p->kind == CODES_E2M1 ? 0.5f : (float)sign;
    }
    fields.d = f32_to_f16(scale);
    quant_pack(type, &fields, out);
}

void packing_to_blocks(const packing *p, size_t row, tensor_type type, uint8_t *codes, void *out) {
    read_codes(p, row, 0, p->columns, type == TYPE_F8_E4M3 ? out : codes);
    const type_layout *layout = type_layout_of(type);
    size_t band = band_of(p, row), step = (size_t)layout->block_values;
    uint8_t *block = out;
    for (size_t at = 0; type != TYPE_F8_E4M3 && at < p->columns; at += step, block += layout->block_bytes) {
        if (type == TYPE_NVFP4)
            write_nvfp4(p, band, at, codes + at, (block_nvfp4 *)block);
        else
            write_block(p, band, at / p->group_size, codes + at, step, type, block);
    }
}

float packing_factor(const packing *p, size_t row) {
    return p->kind == CODES_E4M3 ? scale_at(&p->scales, band_of(p, row), 0) : global_at(p, row);
}

bool packing_check_unchanged(const packing *p, error *err) {
    const mapped_file *first = p->codes.stored->file;
    const safe_tensor *others[] = {p->scales.stored, p->zeros.stored, p->global.stored};
    bool ok = file_check_unchanged(first, err);
    for (size_t i = 0; ok && i < COUNT_OF(others); i++)
        ok = !others[i] || others[i]->file == first || file_check_unchanged(others[i]->file, err);
    return ok;
}
