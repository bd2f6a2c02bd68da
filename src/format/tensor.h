/* Tensor element types, numbered as GGUF numbers them, and a view of one stored tensor. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/file.h"

typedef enum tensor_type {
    TYPE_F32 = 0,
    TYPE_F16 = 1,
    TYPE_Q4_0 = 2,
    TYPE_Q4_1 = 3,
    TYPE_Q5_0 = 6,
    TYPE_Q5_1 = 7,
    TYPE_Q8_0 = 8,
    TYPE_Q2_K = 10,
    TYPE_Q3_K = 11,
    TYPE_Q4_K = 12,
    TYPE_Q5_K = 13,
    TYPE_Q6_K = 14,
    TYPE_IQ2_XXS = 16,
    TYPE_IQ2_XS = 17,
    TYPE_IQ3_XXS = 18,
    TYPE_IQ1_S = 19,
    TYPE_IQ4_NL = 20,
    TYPE_IQ3_S = 21,
    TYPE_IQ2_S = 22,
    TYPE_IQ4_XS = 23,
    TYPE_I8 = 24,
    TYPE_I16 = 25,
    TYPE_I32 = 26,
    TYPE_I64 = 27,
    TYPE_F64 = 28,
    TYPE_IQ1_M = 29,
    TYPE_BF16 = 30,
    TYPE_TQ1_0 = 34,
    TYPE_TQ2_0 = 35,
    TYPE_MXFP4 = 39,
    TYPE_NVFP4 = 40,
    TYPE_Q1_0 = 41,
    TYPE_Q2_0 = 42,
    TYPE_F8_E4M3 = 43,
    TYPE_LIMIT,
} tensor_type;

/* Values are stored in blocks; a row is a whole number of them. */
typedef struct type_layout {
    const char *name; /* lower case */
    int block_values, block_bytes;
} type_layout;

/* NULL for a number that is no type. */
const type_layout *type_layout_of(uint32_t type);
/* In any letter case. */
bool type_from_name(const char *name, tensor_type *out);

static inline const char *type_name(tensor_type type) {
    return type_layout_of(type)->name;
}

static inline size_t type_row_bytes(tensor_type type, size_t values) {
    const type_layout *layout = type_layout_of(type);
    return values / (size_t)layout->block_values * (size_t)layout->block_bytes;
}

enum {
    TENSOR_MAX_DIMS = 4,
};

typedef struct tensor {
    const char *name;
    tensor_type type;
    int dim_count;
    uint64_t dims[TENSOR_MAX_DIMS]; /* dims[0] is the row length; unused ones are 1 */
    size_t size;                    /* in bytes */
    const void *data;
    const mapped_file *file; /* what `data` points into; NULL for a tensor in ordinary memory */
    uint64_t offset;         /* of `data` in that file */
    /* NULL, or a factor for each of the dims[2] matrices, which `data` leaves out. Opening a model sets it,
     * and a backend multiplies each product by it, before any bias. */
    const float *scales;
    const struct hadamard
        *hadamard; /* NULL, or the rotation that is folded into it. Opening a model sets it. */
} tensor;

static inline size_t tensor_rows(const tensor *t) {
    return t->dims[1] * t->dims[2] * t->dims[3];
}

/* Sets `size` from the type and shape. Fails on an empty or overflowing shape, or a row that splits a block.
 */
bool tensor_set_size(tensor *t, error *err);
/* Copies a range of the tensor's bytes; resident memory does not grow. Safe from any thread. */
bool tensor_read(const tensor *t, uint64_t offset, void *out, size_t size, error *err);
