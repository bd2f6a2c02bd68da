#include "convert/checkpoint.h"

#include <string.h>

#include "base/util.h"
#include "convert/packing.h"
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
    buffer_free(&scratch->block);
    buffer_free(&scratch->left);
    buffer_free(&scratch->right);
}

bool checkpoint_is_scale(const char *name) {
    static const char *const endings[] = {
        ".weight_scale_inv",
        ".weight_scale",
        ".gate_up_proj_scale_inv",
        ".down_proj_scale_inv",
        ".input_scale",
        ".input_global_scale",
        ".input_zero_point",
        ".output_scale",
        ".output_zero_point",
        ".activation_scale",
        ".q_scale",
        ".k_scale",
        ".v_scale",
        ".k_zero_point",
        ".v_zero_point",
    };
    const char *ending = strrchr(name, '.');
    for (size_t i = 0; ending && i < COUNT_OF(endings); i++)
        if (strcmp(ending, endings[i]) == 0)
            return true;
    return false;
}

bool checkpoint_same_bytes(const safe_tensor *a, const safe_tensor *b) {
    if (a->packing || b->packing)
        return a == b;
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

bool checkpoint_holds_integers(const safe_tensor *t, size_t count) {
    return !t->packing && (!strcmp(t->dtype, "I32") || !strcmp(t->dtype, "I64")) && t->value_count == count;
}

int64_t checkpoint_integer_at(const safe_tensor *t, size_t index) {
    int64_t wide = 0;
    memcpy(&wide, safe_tensor_bytes(t) + index * t->value_size, t->value_size);
    return t->value_size == sizeof(int32_t) ? (int32_t)wide : wide;
}

static bool check_dtype(const safe_tensor *t, error *err) {
    if (t->packing || !strcmp(t->dtype, "F32") || !strcmp(t->dtype, "F16") || !strcmp(t->dtype, "BF16"))
        return true;
    if (strncmp(t->dtype, "F8", 2) == 0)
        return fail(err, "%s: FP8 tensor %s has no %s_scale_inv; download the model again", t->file->path,
                    t->name, t->name);
    return fail(err, "%s: tensor %s is %s; save the model as F32, F16, BF16 or FP8", t->file->path, t->name,
                t->dtype);
}

static size_t stored_columns(const safe_tensor *t) {
    return t->dim_count ? t->shape[t->dim_count - 1] : 1;
}

bool stored_matrix_bind(stored_matrix *out, const safe_tensor *values, bool transposed, error *err) {
    if (!check_dtype(values, err))
        return false;
    if (values->value_count == 0)
        return fail(err, "%s: tensor %s is empty; save the model again", values->file->path, values->name);
    size_t columns = stored_columns(values), rows = values->value_count / columns;
    transposed &= !(values->packing && values->packing->upright);
    *out = (stored_matrix){.values = values,
                           .rows = transposed ? columns : rows,
                           .columns = transposed ? rows : columns,
                           .transposed = transposed};
    return true;
}

size_t stored_matrix_row(const stored_matrix *matrix, size_t row) {
    return matrix->top + row * MAX(matrix->row_step, 1);
}

static bool read_run(const safe_tensor *t, size_t first, size_t count, float *out, buffer *space,
                     error *err) {
    uint8_t *bytes = scratch_take(space, count, t->value_size, err);
    if (!bytes ||
        !file_read_at(t->file, t->offset + first * t->value_size, bytes, count * t->value_size, err))
        return false;
    tensor_type type = TYPE_F32;
    type_from_name(t->dtype, &type);
    quant_decode(type, bytes, out, count);
    return true;
}

/* Takes `area.height` rows that are `step` apart. */
static bool read_rectangle(const safe_tensor *t, rectangle area, size_t step, float *out, buffer *space,
                           error *err) {
    size_t columns = stored_columns(t);
    if (t->packing) {
        uint8_t *codes = scratch_take(space, columns, 1, err);
        for (size_t row = 0; codes && row < area.height; row++)
            packing_decode(t->packing, area.top + row * step, area.left, area.width, codes,
                           out + row * area.width);
        return codes && packing_check_unchanged(t->packing, err);
    }
    size_t together = area.width == columns && step == 1 ? area.height : 1;
    for (size_t row = 0; row < area.height; row += together)
        if (!read_run(t, (area.top + row * step) * columns + area.left, together * area.width,
                      out + row * area.width, space, err))
            return false;
    return true;
}

bool stored_matrix_read(const stored_matrix *matrix, size_t first, size_t count, float *out,
                        read_scratch *scratch, error *err) {
    size_t columns = matrix->columns, down = MAX(matrix->row_step, 1), across = MAX(matrix->column_step, 1);
    bool transposed = matrix->transposed;
    rectangle area =
        transposed
            ? (rectangle){matrix->top, columns, matrix->left + first * down, (count - 1) * down + 1}
            : (rectangle){stored_matrix_row(matrix, first), count, matrix->left, (columns - 1) * across + 1};
    if (!transposed && across == 1)
        return read_rectangle(matrix->values, area, down, out, &scratch->bytes, err);
    float *block = scratch_take(&scratch->block, area.height * area.width, sizeof *block, err);
    if (!block ||
        !read_rectangle(matrix->values, area, transposed ? across : down, block, &scratch->bytes, err))
        return false;
    size_t to_row = transposed ? down : area.width, to_column = transposed ? area.width : across;
    for (size_t row = 0; row < count; row++)
        for (size_t column = 0; column < columns; column++)
            out[row * columns + column] = block[row * to_row + column * to_column];
    return true;
}
