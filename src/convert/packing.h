/* A matrix that a checkpoint stores as codes and scales: value = (level of the code - zero point) * scale.
 * Every maker's format is one of these, with its own strides; packed_layouts.c works those out. */
#pragma once

#include "format/safetensors.h"
#include "format/tensor.h"

/* Small integers in streams of 32-bit words, lowest bits first. A field may straddle two words. */
typedef struct bit_fields {
    const safe_tensor *stored; /* NULL if there are none */
    int bits;
    bool packs_rows;               /* each stream is a column of the matrix, rather than a row */
    size_t stream_step, word_step; /* bytes to the next stream, and to the next word of a stream */
    bool awq_order;                /* a word holds its even fields, and then its odd ones */
    bool less_one;                 /* GPTQ's first format stores each zero point minus 1 */
    int signed_bias;               /* if not 0, the fields are signed bytes, and this is added to them */
} bit_fields;

/* Real numbers, with a row for each band of the matrix's rows and a column for each group of its columns. */
typedef struct scale_table {
    const safe_tensor *stored; /* NULL if there are none */
    tensor_type type;          /* f32, f16 or bf16, unless `byte_values` is set */
    const float *byte_values;
    size_t band_step, group_step; /* in values */
} scale_table;

typedef enum code_kind {
    CODES_INTEGER,
    CODES_E2M1,
    CODES_E4M3,
    CODES_E5M2,
} code_kind;

typedef struct packing {
    const char *method; /* for messages */
    code_kind kind;
    size_t columns, matrix_rows; /* a stack of experts has several matrices */
    bool upright;                /* rows are outputs, even where the unquantized tensor is transposed */
    bit_fields codes;
    size_t band_rows, bands; /* rows that share scales, and how many such bands each matrix has */
    size_t group_size, groups;
    const int32_t *group_of; /* act-order: each column's group. NULL if groups are runs of `group_size` */
    scale_table scales;
    bit_fields zeros;          /* laid out by band and group */
    int least_zero, most_zero; /* without `zeros`, both are the one zero point */
    scale_table global;        /* NVFP4's second scale, with a band for each matrix */
    bool global_divides;
} packing;

/* False unless the tensor holds real numbers. Unsigned bytes are E8M0 exponents. */
bool scale_table_bind(scale_table *out, const safe_tensor *stored, size_t band_step, size_t group_step);
/* Reads every zero point, to set `least_zero` and `most_zero`. */
void packing_measure_zeros(packing *p, size_t bands);

/* These read the files' mappings, so call packing_check_unchanged() before trusting what they gave. `codes`
 * is working space for one row. Rows count through all matrices of a stack. */
void packing_decode(const packing *p, size_t row, size_t left, size_t width, uint8_t *codes, float *out);
/* Whether the type has a code for each of the matrix's codes, in blocks that share one scale. */
bool packing_fits(const packing *p, tensor_type type);
/* Writes a row as blocks of a type that fits. */
void packing_to_blocks(const packing *p, size_t row, tensor_type type, uint8_t *codes, void *out);
/* What the blocks of that row leave out, in a type that has_factor(). */
float packing_factor(const packing *p, size_t row);
bool packing_check_unchanged(const packing *p, error *err);

/* GGUF keeps one more scale for each matrix of these types, in a tensor of its own. */
static inline bool type_has_factor(tensor_type type) {
    return type == TYPE_NVFP4 || type == TYPE_F8_E4M3;
}
