#include "quant/quant.h"

#include <string.h>

#include "base/cpu.h"
#include "quant/decode.h"
#include "quant/kernels.h"

/* f32, f16 and bf16 are converted many values at a time, and have no row. */
static const struct {
    block_decoder *decode;
    block_encoding encoding;
} codecs[TYPE_LIMIT] = {
    [TYPE_Q4_0] = {decode_q4_0, {METHOD_CENTERED, 4, pack_q4_0}},
    [TYPE_Q4_1] = {decode_q4_1, {METHOD_OFFSET, 4, pack_q4_1}},
    [TYPE_Q5_0] = {decode_q5_0, {METHOD_CENTERED, 5, pack_q5_0}},
    [TYPE_Q5_1] = {decode_q5_1, {METHOD_OFFSET, 5, pack_q5_1}},
    [TYPE_Q8_0] = {decode_q8_0, {METHOD_BYTES, 8, pack_q8_0}},
    [TYPE_Q2_K] = {decode_q2_k, {METHOD_Q2_K, 2, pack_q2_k}},
    [TYPE_Q3_K] = {decode_q3_k, {METHOD_Q3_K, 3, pack_q3_k}},
    [TYPE_Q4_K] = {decode_q4_k, {METHOD_Q4_Q5_K, 4, pack_q4_k}},
    [TYPE_Q5_K] = {decode_q5_k, {METHOD_Q4_Q5_K, 5, pack_q5_k}},
    [TYPE_Q6_K] = {decode_q6_k, {METHOD_Q6_K, 6, pack_q6_k}},
    [TYPE_IQ4_NL] = {decode_iq4_nl, {METHOD_LEVELS, 4, pack_q4_0}},
    [TYPE_IQ4_XS] = {decode_iq4_xs, {METHOD_IQ4_XS, 4, pack_iq4_xs}},
    [TYPE_MXFP4] = {decode_mxfp4, {METHOD_MXFP4, 4, pack_mxfp4}},
    [TYPE_NVFP4] = {.decode = decode_nvfp4},
    [TYPE_Q1_0] = {.decode = decode_q1_0},
    [TYPE_Q2_0] = {decode_q2_0, {METHOD_TERNARY, 2, pack_q2_0}},
    [TYPE_F8_E4M3] = {.decode = decode_f8_e4m3},
    [TYPE_TQ1_0] = {decode_tq1_0, {METHOD_TERNARY, 2, pack_tq1_0}},
    [TYPE_TQ2_0] = {decode_tq2_0, {METHOD_TERNARY, 2, pack_tq2_0}},
    [TYPE_IQ1_S] = {decode_iq1_s, {METHOD_TERNARY_POINTS, 1, pack_iq1_s}},
    [TYPE_IQ1_M] = {decode_iq1_m, {METHOD_TERNARY_POINTS, 1, pack_iq1_m}},
    [TYPE_IQ2_XXS] = {decode_iq2_xxs, {METHOD_SIGNED_POINTS, 2, pack_iq2_xxs}},
    [TYPE_IQ2_XS] = {decode_iq2_xs, {METHOD_SIGNED_POINTS, 2, pack_iq2_xs}},
    [TYPE_IQ2_S] = {decode_iq2_s, {METHOD_SIGNED_POINTS, 2, pack_iq2_s}},
    [TYPE_IQ3_XXS] = {decode_iq3_xxs, {METHOD_SIGNED_POINTS, 3, pack_iq3_xxs}},
    [TYPE_IQ3_S] = {decode_iq3_s, {METHOD_SIGNED_POINTS, 3, pack_iq3_s}},
};

static const float iq2_levels[8] = {1, 25.0f / 8, 43.0f / 8};
static const float iq3_xxs_levels[8] = {1, 3, 5, 7, 9, 11, 13, 15.5f};
static const float iq3_s_levels[8] = {1, 3, 5, 7, 9, 11, 13, 15};

static const code_grid grids[TYPE_LIMIT] = {
    [TYPE_Q4_0] = {32, -8, 7, .code_bias = 8},
    [TYPE_Q4_1] = {32, 0, 15, .has_offsets = true},
    [TYPE_Q5_0] = {32, -16, 15, .code_bias = 16},
    [TYPE_Q5_1] = {32, 0, 31, .has_offsets = true},
    [TYPE_Q8_0] = {32, -127, 127, .code_bias = 0},
    [TYPE_Q2_K] = {16, 0, 3, .has_offsets = true, .most_scale = 15},
    [TYPE_Q3_K] = {16, -4, 3, .code_bias = 4, .least_scale = -32, .most_scale = 31, .scale_bias = 32},
    [TYPE_Q4_K] = {32, 0, 15, .has_offsets = true, .most_scale = 63},
    [TYPE_Q5_K] = {32, 0, 31, .has_offsets = true, .most_scale = 63},
    [TYPE_Q6_K] = {16, -32, 31, .code_bias = 32, .least_scale = -128, .most_scale = 127},
    [TYPE_IQ4_NL] = {32, -127, 113, .uneven = true},
    [TYPE_IQ4_XS] = {32, -127, 113, .uneven = true, .least_scale = -32, .most_scale = 31, .scale_bias = 32},
    [TYPE_IQ2_XXS] = {32, .most_scale = 15, .points = {TYPE_IQ2_XXS, iq2_levels, 3.5f, true}},
    [TYPE_IQ2_XS] = {16, .most_scale = 15, .points = {TYPE_IQ2_XS, iq2_levels, 3.5f, true}},
    [TYPE_IQ2_S] = {16, .most_scale = 15, .points = {TYPE_IQ2_S, iq2_levels, 3.5f, false}},
    [TYPE_IQ3_XXS] = {32, .most_scale = 15, .points = {TYPE_IQ3_XXS, iq3_xxs_levels, 8.3f, true}},
    [TYPE_IQ3_S] = {32, .most_scale = 15, .points = {TYPE_IQ3_S, iq3_s_levels, 8.3f, false}},
};

static const quant_kernels *active_kernels(void) {
#ifdef __x86_64__
    isa tier = isa_active();
    if (tier == ISA_AVX512 || tier == ISA_AVX512VNNI || tier == ISA_AMX)
        return &quant_kernels_avx512;
    if (tier == ISA_AVX2 || tier == ISA_AVXVNNI)
        return &quant_kernels_avx2;
#endif
    return &quant_kernels_c;
}

static bool is_half(tensor_type type) {
    return type == TYPE_F16 || type == TYPE_BF16;
}

bool quant_can_decode(tensor_type type) {
    return type == TYPE_F32 || is_half(type) || (type_layout_of(type) && codecs[type].decode);
}

bool quant_can_encode(tensor_type type) {
    return type == TYPE_F32 || is_half(type) || (type_layout_of(type) && codecs[type].encoding.pack);
}

bool quant_needs_importance(tensor_type type) {
    return type == TYPE_IQ1_S || type == TYPE_IQ1_M || type == TYPE_IQ2_XXS || type == TYPE_IQ2_XS ||
           type == TYPE_IQ2_S || type == TYPE_IQ3_XXS;
}

void quant_decode(tensor_type type, const void *blocks, float *out, size_t count) {
    if (type == TYPE_F32) {
        memcpy(out, blocks, count * sizeof *out);
    } else if (is_half(type)) {
        active_kernels()->widen(type, blocks, out, count);
    } else {
        const type_layout *layout = type_layout_of(type);
        const uint8_t *block = blocks;
        for (size_t i = 0; i < count; i += layout->block_values, block += layout->block_bytes)
            codecs[type].decode(block, out + i);
    }
}

void quant_encode(tensor_type type, const float *values, void *blocks, size_t rows, size_t columns,
                  const float *importance) {
    if (type == TYPE_F32) {
        memcpy(blocks, values, rows * columns * sizeof *values);
    } else if (is_half(type)) {
        active_kernels()->narrow(type, values, blocks, rows * columns);
    } else {
        encode_job job = {
            type, &codecs[type].encoding, type_layout_of(type), values, importance, blocks, rows, columns};
        active_kernels()->encode(&job);
    }
}

bool quant_all_finite(const float *values, size_t count) {
    return active_kernels()->all_finite(values, count);
}

const code_grid *quant_grid(tensor_type type) {
    return type_layout_of(type) && grids[type].group ? &grids[type] : NULL;
}

void quant_pack(tensor_type type, const block_fields *fields, void *block) {
    codecs[type].encoding.pack(fields, block);
}

size_t quant_unit_offset(tensor_type type) {
    return type == TYPE_Q2_K   ? offsetof(block_q2_k, d)
           : type == TYPE_Q3_K ? offsetof(block_q3_k, d)
           : type == TYPE_Q6_K ? offsetof(block_q6_k, d)
                               : 0;
}

void quant_search(const group_search *job) {
    const quant_kernels *kernels = active_kernels();
    (job->grid->points.levels ? kernels->search_points : kernels->search)(job);
}

void quant_widen_units(const code_grid *grid, const search_column *weights, search_scales *units) {
    const quant_kernels *kernels = active_kernels();
    (grid->points.levels ? kernels->widen_point_units : kernels->widen_units)(grid, weights, units);
}
