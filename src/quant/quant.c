#include "quant/quant.h"

#include "base/half.h"
#include "quant/decode.h"

static void decode_f32(const void *restrict block, float *restrict out) {
    memcpy(out, block, sizeof *out);
}

static void decode_f16(const void *restrict block, float *restrict out) {
    uint16_t half;
    memcpy(&half, block, sizeof half);
    *out = f16_to_f32(half);
}

static void decode_bf16(const void *restrict block, float *restrict out) {
    uint16_t half;
    memcpy(&half, block, sizeof half);
    *out = bf16_to_f32(half);
}

static block_decoder *const decoders[TYPE_LIMIT] = {
    [TYPE_F32] = decode_f32,     [TYPE_F16] = decode_f16,         [TYPE_BF16] = decode_bf16,
    [TYPE_Q4_0] = decode_q4_0,   [TYPE_Q4_1] = decode_q4_1,       [TYPE_Q5_0] = decode_q5_0,
    [TYPE_Q5_1] = decode_q5_1,   [TYPE_Q8_0] = decode_q8_0,       [TYPE_Q2_K] = decode_q2_k,
    [TYPE_Q3_K] = decode_q3_k,   [TYPE_Q4_K] = decode_q4_k,       [TYPE_Q5_K] = decode_q5_k,
    [TYPE_Q6_K] = decode_q6_k,   [TYPE_IQ4_NL] = decode_iq4_nl,   [TYPE_IQ4_XS] = decode_iq4_xs,
    [TYPE_MXFP4] = decode_mxfp4, [TYPE_NVFP4] = decode_nvfp4,     [TYPE_Q1_0] = decode_q1_0,
    [TYPE_TQ1_0] = decode_tq1_0, [TYPE_TQ2_0] = decode_tq2_0,     [TYPE_IQ1_S] = decode_iq1_s,
    [TYPE_IQ1_M] = decode_iq1_m, [TYPE_IQ2_XXS] = decode_iq2_xxs, [TYPE_IQ2_XS] = decode_iq2_xs,
    [TYPE_IQ2_S] = decode_iq2_s, [TYPE_IQ3_XXS] = decode_iq3_xxs, [TYPE_IQ3_S] = decode_iq3_s,
};

bool quant_can_decode(tensor_type type) {
    return (unsigned)type < TYPE_LIMIT && decoders[type];
}

void quant_decode(tensor_type type, const void *blocks, float *out, size_t count) {
    const type_layout *layout = type_layout_of(type);
    const uint8_t *block = blocks;
    for (size_t i = 0; i < count; i += layout->block_values, block += layout->block_bytes)
        decoders[type](block, out + i);
}
