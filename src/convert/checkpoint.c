#include "convert/checkpoint.h"

#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/half.h"
#include "base/util.h"
#include "quant/quant.h"

typedef struct rectangle {
    size_t top, height, left, width;
} rectangle;

void *scratch_take(buffer *space, size_t count, size_t size, error *err) {
    buffer_truncate(space, 0);
    void *room = checked_mul(count, size, &size) ? buffer_extend(space, size) : NULL;
    if (!room)
        fail_memory(err);
    return room;
}

void read_scratch_free(read_scratch *scratch) {
    buffer_free(&scratch->bytes);
    buffer_free(&scratch->scales);
    buffer_free(&scratch->block);
    buffer_free(&scratch->left);
    buffer_free(&scratch->right);
}

bool checkpoint_check_config(const json_t *config, const char *path, error *err) {
    const json_t *settings = json_member(config, "quantization_config");
    if (!settings && !json_member(config, "quantization"))
        return true;
    const char *method = json_member_string(settings, "quant_method");
    const char *format = json_member_string(settings, "format");
    if ((method && strstr(method, "fp8")) || (format && strcmp(format, "float-quantized") == 0))
        return true;
    return fail(err, "%s: the weights are already quantized (%s); convert the original model or an FP8 one",
                path, method ? method : "MLX");
}

bool checkpoint_is_scale(const char *name) {
    static const char *const endings[] = {".weight_scale_inv",
                                          ".weight_scale",
                                          ".input_scale",
                                          ".activation_scale",
                                          ".k_scale",
                                          ".v_scale",
                                          ".gate_up_proj_scale_inv",
                                          ".down_proj_scale_inv"};
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < COUNT_OF(endings); i++)
        if (strcmp(ending, endings[i]) == 0)
            return true;
    return false;
}

bool checkpoint_same_bytes(const safe_tensor *a, const safe_tensor *b) {
    char ours[1 << 15], theirs[sizeof ours];
    uint64_t size = a->value_count * a->value_size;
    bool same = a->value_count == b->value_count && strcmp(a->dtype, b->dtype) == 0;
    for (uint64_t at = 0; same && at < size; at += sizeof ours) {
        size_t step = MIN(sizeof ours, size - at);
        same = file_read_at(a->file, a->offset + at, ours, step, NULL) &&
               file_read_at(b->file, b->offset + at, theirs, step, NULL) && memcmp(ours, theirs, step) == 0;
    }
    return same;
}

static float e4m3_values[256], e5m2_values[256], e8m0_values[256];

static void fill_byte_tables(void) {
    for (int code = 0; code < 256; code++) {
        /* E4M3 is a half with the exponent's top bit left out, so its bias is 8 lower. It has no infinity. */
        float shifted = f16_to_f32((uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7));
        e4m3_values[code] = (code & 0x7f) == 0x7f ? NAN : shifted * 256;
        e5m2_values[code] = f16_to_f32((uint16_t)(code << 8));
        e8m0_values[code] = code == 255 ? NAN : ldexpf(1, code - 127);
    }
}

/* What each byte stands for, or NULL unless the tensor is of an 8-bit float type. */
static const float *byte_table(const safe_tensor *t) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_byte_tables);
    return !strcmp(t->dtype, "F8_E4M3")   ? e4m3_values
           : !strcmp(t->dtype, "F8_E5M2") ? e5m2_values
           : !strcmp(t->dtype, "F8_E8M0") ? e8m0_values
                                          : NULL;
}

static bool check_dtype(const safe_tensor *t, error *err) {
    if (byte_table(t) || !strcmp(t->dtype, "F32") || !strcmp(t->dtype, "F16") || !strcmp(t->dtype, "BF16"))
        return true;
    return fail(err, "%s: tensor %s is %s; save the model as F32, F16, BF16 or FP8", t->file->path, t->name,
                t->dtype);
}

static size_t stored_columns(const safe_tensor *t) {
    return t->dim_count ? t->shape[t->dim_count - 1] : 1;
}

/* The FP8 block size along an axis: the config's, or without one `length / blocks`. 0 if it does not fit.
 */
static size_t block_size(const json_t *config, size_t axis, size_t length, size_t blocks) {
    const json_t *settings = json_member(config, "quantization_config");
    const json_t *sizes = json_member(settings, "weight_block_size");
    if (!sizes) {
        const json_t *group = json_member(json_member(settings, "config_groups"), "group_0");
        sizes = json_member(json_member(group, "weights"), "block_structure");
    }
    json_int_t size = json_integer_value(json_array_get(sizes, axis));
    if (size > 0)
        return CEIL_DIV(length, (size_t)size) == blocks ? (size_t)size : 0;
    return blocks && length % blocks == 0 ? length / blocks : 0;
}

static bool bind_scales(stored_matrix *m, const safetensors *set, const json_t *config, error *err) {
    const safe_tensor *t = m->values;
    char name[512];
    for (int inverse = 0; inverse < 2 && !m->scales; inverse++) {
        snprintf(name, sizeof name, "%s_scale%s", t->name, inverse ? "_inv" : "");
        m->scales = safetensors_find(set, name);
    }
    if (!m->scales)
        return fail(err, "%s: FP8 tensor %s has no %s; download the model again", t->file->path, t->name,
                    name);
    size_t columns = stored_columns(t), across = m->scales->dim_count >= 2 ? stored_columns(m->scales) : 1;
    m->block_columns = block_size(config, 1, columns, across);
    if (m->block_columns)
        m->block_rows = block_size(config, 0, t->value_count / columns, m->scales->value_count / across);
    if (!m->block_rows)
        return fail(err, "%s: the shape of %s does not fit its tensor and the block size in config.json",
                    m->scales->file->path, m->scales->name);
    return check_dtype(m->scales, err);
}

bool stored_matrix_bind(stored_matrix *out, const safetensors *set, const safe_tensor *values,
                        bool transposed, const json_t *config, error *err) {
    if (!check_dtype(values, err))
        return false;
    if (values->value_count == 0)
        return fail(err, "%s: tensor %s is empty; save the model again", values->file->path, values->name);
    size_t columns = stored_columns(values), rows = values->value_count / columns;
    *out = (stored_matrix){.values = values,
                           .rows = transposed ? columns : rows,
                           .columns = transposed ? rows : columns,
                           .transposed = transposed};
    return !byte_table(values) || bind_scales(out, set, config, err);
}

static bool read_run(const safe_tensor *t, size_t first, size_t count, float *out, buffer *space,
                     error *err) {
    uint8_t *bytes = scratch_take(space, count, t->value_size, err);
    if (!bytes ||
        !file_read_at(t->file, t->offset + first * t->value_size, bytes, count * t->value_size, err))
        return false;
    tensor_type type;
    if (type_from_name(t->dtype, &type)) {
        quant_decode(type, bytes, out, count);
        return true;
    }
    const float *table = byte_table(t);
    for (size_t i = 0; table && i < count; i++)
        out[i] = table[bytes[i]];
    return true;
}

static bool apply_scales(const stored_matrix *m, rectangle area, float *values, read_scratch *scratch,
                         error *err) {
    size_t across = CEIL_DIV(stored_columns(m->values), m->block_columns), first = area.top / m->block_rows;
    size_t count = (CEIL_DIV(area.top + area.height, m->block_rows) - first) * across;
    float *scales = scratch_take(&scratch->scales, count, sizeof *scales, err);
    if (!scales || !read_run(m->scales, first * across, count, scales, &scratch->bytes, err))
        return false;
    for (size_t row = area.top; row < area.top + area.height; row++) {
        const float *band = scales + (row / m->block_rows - first) * across;
        for (size_t column = area.left; column < area.left + area.width;) {
            size_t block = column / m->block_columns;
            for (size_t end = MIN((block + 1) * m->block_columns, area.left + area.width); column < end;
                 column++)
                *values++ *= band[block];
        }
    }
    return true;
}

static bool read_rectangle(const stored_matrix *m, rectangle area, float *out, read_scratch *scratch,
                           error *err) {
    size_t columns = stored_columns(m->values), step = area.width == columns ? area.height : 1;
    for (size_t row = 0; row < area.height; row += step)
        if (!read_run(m->values, (area.top + row) * columns + area.left, step * area.width,
                      out + row * area.width, &scratch->bytes, err))
            return false;
    return !m->scales || apply_scales(m, area, out, scratch, err);
}

bool stored_matrix_read(const stored_matrix *matrix, size_t first, size_t count, float *out,
                        read_scratch *scratch, error *err) {
    size_t columns = matrix->columns;
    if (!matrix->transposed)
        return read_rectangle(matrix, (rectangle){matrix->top + first, count, matrix->left, columns}, out,
                              scratch, err);
    float *block = scratch_take(&scratch->block, count * columns, sizeof *block, err);
    rectangle area = {matrix->top, columns, matrix->left + first, count};
    if (!block || !read_rectangle(matrix, area, block, scratch, err))
        return false;
    for (size_t row = 0; row < count; row++)
        for (size_t column = 0; column < columns; column++)
            out[row * columns + column] = block[column * count + row];
    return true;
}
