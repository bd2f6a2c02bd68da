/* A safetensors tensor as rows of f32, whatever it is stored as. */
#pragma once

#include "base/json.h"
#include "format/safetensors.h"
#include "format/tensor.h"

/* A vector is one row. */
typedef struct stored_matrix {
    const safe_tensor *values;
    size_t rows, columns; /* as it is read, so after any transposition */
    bool transposed;
    size_t top, left; /* where it begins in the stored tensor, if it is only a part of that */
    /* FP8 only: each value is multiplied by the scale of its block. */
    const safe_tensor *scales;
    size_t block_rows, block_columns; /* as stored */
} stored_matrix;

/* One thread's working space. A zeroed one is ready. */
typedef struct read_scratch {
    buffer bytes, scales, block, left, right;
} read_scratch;

/* Uninitialised room for `count` items in place of the buffer's contents, or NULL with the error set. */
void *scratch_take(buffer *space, size_t count, size_t size, error *err);
void read_scratch_free(read_scratch *scratch);

/* Fails for a checkpoint that is quantized by any method but FP8. `path` names config.json in messages. */
bool checkpoint_check_config(const json_t *config, const char *path, error *err);
/* Whether a tensor only scales FP8 weights or activations. */
bool checkpoint_is_scale(const char *name);
/* Whether two tensors have the same type and contents. False if either cannot be read. */
bool checkpoint_same_bytes(const safe_tensor *a, const safe_tensor *b);

/* `values` is in `set`, which also holds its scales if it has any. `config` is config.json, or NULL. */
bool stored_matrix_bind(stored_matrix *out, const safetensors *set, const safe_tensor *values,
                        bool transposed, const json_t *config, error *err);
/* Uses the `bytes`, `scales` and `block` of the scratch space. */
bool stored_matrix_read(const stored_matrix *matrix, size_t first, size_t count, float *out,
                        read_scratch *scratch, error *err);
