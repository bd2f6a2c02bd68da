/* The part of encoding and decoding that is compiled once for each vector width, from lanes/. */
#pragma once

#include "format/tensor.h"
#include "quant/search.h"

/* How a block's scales and codes are chosen. */
typedef enum encode_method {
    METHOD_CENTERED,
    METHOD_OFFSET,
    METHOD_BYTES,
    METHOD_LEVELS,
    METHOD_Q2_K,
    METHOD_Q3_K,
    METHOD_Q4_Q5_K,
    METHOD_Q6_K,
    METHOD_IQ4_XS,
    METHOD_MXFP4,
    METHOD_TERNARY,
    METHOD_SIGNED_POINTS,
    METHOD_TERNARY_POINTS,
    METHOD_COUNT,
} encode_method;

typedef struct block_encoding {
    encode_method method;
    int bits; /* of a code */
    block_packer *pack;
} block_encoding;

/* The arguments of quant_encode(). */
typedef struct encode_job {
    tensor_type type;
    const block_encoding *encoding;
    const type_layout *layout;
    const float *values, *importance;
    uint8_t *blocks;
    size_t rows, columns;
} encode_job;

typedef struct quant_kernels {
    void (*encode)(const encode_job *job);
    /* For f16 and bf16. */
    void (*widen)(tensor_type type, const void *halves, float *out, size_t count);
    void (*narrow)(tensor_type type, const float *values, void *halves, size_t count);
    bool (*all_finite)(const float *values, size_t count);
    void (*search)(const group_search *job);
    void (*widen_units)(const code_grid *grid, const search_column *weights, search_scales *units);
    /* The same two for a type with a codebook. */
    void (*search_points)(const group_search *job);
    void (*widen_point_units)(const code_grid *grid, const search_column *weights, search_scales *units);
} quant_kernels;

extern const quant_kernels quant_kernels_c, quant_kernels_avx2, quant_kernels_avx512;
