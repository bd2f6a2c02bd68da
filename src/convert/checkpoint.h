/* A safetensors tensor as rows of f32, whatever it is stored as. */
#pragma once

#include "base/buffer.h"
#include "format/safetensors.h"
#include "format/tensor.h"

/* A vector is one row. */
typedef struct stored_matrix {
    const safe_tensor *values;
    size_t rows, columns; /* as it is read, so after any transposition */
    bool transposed;
    size_t top, left;             /* where it begins in the stored tensor, if it is only a part of that */
    size_t row_step, column_step; /* as it is read: 2 takes every other one, and 0 stands for 1 */
} stored_matrix;

/* One thread's working space. A zeroed one is ready. */
typedef struct read_scratch {
    buffer bytes, block, left, right;
} read_scratch;

/* Uninitialised room for `count` items in place of the buffer's contents, or NULL with the error set. */
void *scratch_take(buffer *space, size_t count, size_t size, error *err);
void read_scratch_free(read_scratch *scratch);

/* Whether a tensor only serves to quantize activations, the KV cache, or weights that are stored as floats.
 */
bool checkpoint_is_scale(const char *name);
/* Whether two tensors have the same type and contents. False if either cannot be read. */
bool checkpoint_same_bytes(const safe_tensor *a, const safe_tensor *b);

/* Whether it has so many values, as I32 or I64. The second function reads one of those through the mapping.
 */
bool checkpoint_holds_integers(const safe_tensor *t, size_t count);
int64_t checkpoint_integer_at(const safe_tensor *t, size_t index);

/* `transposed` is ignored for a packing that is `upright`. */
bool stored_matrix_bind(stored_matrix *out, const safe_tensor *values, bool transposed, error *err);
/* Where one of its rows is in the stored tensor, unless it is transposed. */
size_t stored_matrix_row(const stored_matrix *matrix, size_t row);
/* Uses the `bytes` and `block` of the scratch space. */
bool stored_matrix_read(const stored_matrix *matrix, size_t first, size_t count, float *out,
                        read_scratch *scratch, error *err);
