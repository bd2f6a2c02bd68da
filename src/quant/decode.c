/* Unpacking the types that store one code a value, and decoding every type from its unpacked block. */
#include "quant/decode.h"

#include "base/half.h"
#include "quant/planes.h"

ALWAYS_INLINE uint8_t *begin(coded_block *out, int count, int group, bool has_offsets) {
    out->count = count;
    out->group = group;
    out->has_offsets = has_offsets;
    return memset(out->levels, 0, count);
}

ALWAYS_INLINE void center(coded_block *out, int count, int middle) {
    for (int i = 0; i < count; i++)
        out->levels[i] -= middle;
}

ALWAYS_INLINE void look_up(coded_block *out, int count, const int8_t levels[16]) {
    for (int i = 0; i < count; i++)
        out->levels[i] = levels[(uint8_t)out->levels[i]];
}

static void unpack_q4_0(const void *restrict block, coded_block *restrict out) {
    const block_q4_0 *b = block;
    plane_read(begin(out, SMALL_BLOCK, 32, false), b->qs, sizeof b->qs, 16, 4, 0);
    center(out, SMALL_BLOCK, 8);
    out->steps[0] = f16_to_f32(b->d);
}

static void unpack_q4_1(const void *restrict block, coded_block *restrict out) {
    const block_q4_1 *b = block;
    plane_read(begin(out, SMALL_BLOCK, 32, true), b->qs, sizeof b->qs, 16, 4, 0);
    out->steps[0] = f16_to_f32(b->d);
    out->offsets[0] = f16_to_f32(b->m);
}

static void unpack_q5_0(const void *restrict block, coded_block *restrict out) {
    const block_q5_0 *b = block;
    uint8_t *codes = begin(out, SMALL_BLOCK, 32, false);
    plane_read(codes, b->qs, sizeof b->qs, 16, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 1, 1, 4);
    center(out, SMALL_BLOCK, 16);
    out->steps[0] = f16_to_f32(b->d);
}

static void unpack_q5_1(const void *restrict block, coded_block *restrict out) {
    const block_q5_1 *b = block;
    uint8_t *codes = begin(out, SMALL_BLOCK, 32, true);
    plane_read(codes, b->qs, sizeof b->qs, 16, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 1, 1, 4);
    out->steps[0] = f16_to_f32(b->d);
    out->offsets[0] = f16_to_f32(b->m);
}

static void unpack_q8_0(const void *restrict block, coded_block *restrict out) {
    const block_q8_0 *b = block;
    memcpy(begin(out, SMALL_BLOCK, 32, false), b->qs, sizeof b->qs);
    out->steps[0] = f16_to_f32(b->d);
}

static void unpack_q2_k(const void *restrict block, coded_block *restrict out) {
    const block_q2_k *b = block;
    plane_read(begin(out, SUPER_BLOCK, 16, true), b->qs, sizeof b->qs, 32, 2, 0);
    float d = f16_to_f32(b->d), dmin = f16_to_f32(b->dmin);
    for (int g = 0; g < 16; g++) {
        out->steps[g] = d * (float)(b->scales[g] & 15);
        out->offsets[g] = -dmin * (float)(b->scales[g] >> 4);
    }
}

static void unpack_q3_k(const void *restrict block, coded_block *restrict out) {
    const block_q3_k *b = block;
    uint8_t *codes = begin(out, SUPER_BLOCK, 16, false), scales[16] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 32, 2, 0);
    plane_read(codes, b->hmask, sizeof b->hmask, 32, 1, 2);
    center(out, SUPER_BLOCK, 4);
    plane_read(scales, b->scales, 8, 8, 4, 0);
    plane_read(scales, b->scales + 8, 4, 4, 2, 4);
    float d = f16_to_f32(b->d);
    for (int g = 0; g < 16; g++)
        out->steps[g] = d * (float)(scales[g] - 32);
}

static void unpack_k_scales(coded_block *out, const uint8_t scales[12], float d, float dmin) {
    for (int g = 0; g < 8; g++) {
        out->steps[g] = d * (float)k_scale(scales, g);
        out->offsets[g] = -dmin * (float)k_min(scales, g);
    }
}

static void unpack_q4_k(const void *restrict block, coded_block *restrict out) {
    const block_q4_k *b = block;
    plane_read(begin(out, SUPER_BLOCK, 32, true), b->qs, sizeof b->qs, 32, 4, 0);
    unpack_k_scales(out, b->scales, f16_to_f32(b->d), f16_to_f32(b->dmin));
}

static void unpack_q5_k(const void *restrict block, coded_block *restrict out) {
    const block_q5_k *b = block;
    uint8_t *codes = begin(out, SUPER_BLOCK, 32, true);
    plane_read(codes, b->qs, sizeof b->qs, 32, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 32, 1, 4);
    unpack_k_scales(out, b->scales, f16_to_f32(b->d), f16_to_f32(b->dmin));
}

static void unpack_q6_k(const void *restrict block, coded_block *restrict out) {
    const block_q6_k *b = block;
    uint8_t *codes = begin(out, SUPER_BLOCK, 16, false);
    plane_read(codes, b->ql, sizeof b->ql, 64, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 32, 2, 4);
    center(out, SUPER_BLOCK, 32);
    float d = f16_to_f32(b->d);
    for (int g = 0; g < 16; g++)
        out->steps[g] = d * (float)b->scales[g];
}

static void unpack_iq4_nl(const void *restrict block, coded_block *restrict out) {
    const block_iq4_nl *b = block;
    plane_read(begin(out, SMALL_BLOCK, 32, false), b->qs, sizeof b->qs, 16, 4, 0);
    look_up(out, SMALL_BLOCK, iq4_levels);
    out->steps[0] = f16_to_f32(b->d);
}

static void unpack_iq4_xs(const void *restrict block, coded_block *restrict out) {
    const block_iq4_xs *b = block;
    plane_read(begin(out, SUPER_BLOCK, 32, false), b->qs, sizeof b->qs, 16, 4, 0);
    look_up(out, SUPER_BLOCK, iq4_levels);
    uint8_t scales[8] = {0};
    plane_read(scales, b->scales_l, sizeof b->scales_l, 1, 4, 0);
    plane_read(scales, b->scales_h, sizeof b->scales_h, 1, 2, 4);
    float d = f16_to_f32(b->d);
    for (int g = 0; g < 8; g++)
        out->steps[g] = d * (float)(scales[g] - 32);
}

static void unpack_mxfp4(const void *restrict block, coded_block *restrict out) {
    const block_mxfp4 *b = block;
    plane_read(begin(out, SMALL_BLOCK, 32, false), b->qs, sizeof b->qs, 16, 4, 0);
    look_up(out, SMALL_BLOCK, fp4_levels);
    out->steps[0] = float_from_bits(mxfp4_scale_bits(b->e));
}

/* Half of an unsigned E4M3 float. Its NaN counts as zero. */
static float nvfp4_scale(uint8_t bits) {
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    return bits == 0x7f ? 0 : (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-10f;
}

static void unpack_nvfp4(const void *restrict block, coded_block *restrict out) {
    const block_nvfp4 *b = block;
    plane_read(begin(out, 64, 16, false), b->qs, sizeof b->qs, 8, 4, 0);
    look_up(out, 64, fp4_levels);
    for (int g = 0; g < 4; g++)
        out->steps[g] = nvfp4_scale(b->scales[g]);
}

/* Finishes a block whose values are all d * (code - 1). */
ALWAYS_INLINE void center_on_one(coded_block *out, int count, uint16_t d) {
    center(out, count, 1);
    for (int g = 0; g < count / 32; g++)
        out->steps[g] = f16_to_f32(d);
}

static void unpack_q1_0(const void *restrict block, coded_block *restrict out) {
    const block_q1_0 *b = block;
    plane_read(begin(out, 128, 32, false), b->qs, sizeof b->qs, 1, 1, 1);
    center_on_one(out, 128, b->d);
}

static void unpack_q2_0(const void *restrict block, coded_block *restrict out) {
    const block_q2_0 *b = block;
    plane_read(begin(out, 64, 32, false), b->qs, sizeof b->qs, 1, 2, 0);
    center_on_one(out, 64, b->d);
}

/* Multiplying a fraction by three moves its leading digit out of the byte. */
static void read_ternary_digits(uint8_t *restrict codes, const uint8_t *restrict run, int width, int digits) {
    for (int i = 0; i < width; i++) {
        for (int digit = 0, fraction = run[i]; digit < digits; digit++) {
            fraction = (fraction & 255) * 3;
            codes[digit * width + i] = fraction >> 8;
        }
    }
}

static void unpack_tq1_0(const void *restrict block, coded_block *restrict out) {
    const block_tq1_0 *b = block;
    uint8_t *codes = begin(out, SUPER_BLOCK, 32, false);
    read_ternary_digits(codes, b->qs, 32, 5);
    read_ternary_digits(codes + 160, b->qs + 32, 16, 5);
    read_ternary_digits(codes + 240, b->qh, 4, 4);
    center_on_one(out, SUPER_BLOCK, b->d);
}

static void unpack_tq2_0(const void *restrict block, coded_block *restrict out) {
    const block_tq2_0 *b = block;
    plane_read(begin(out, SUPER_BLOCK, 32, false), b->qs, sizeof b->qs, 32, 2, 0);
    center_on_one(out, SUPER_BLOCK, b->d);
}

block_unpacker *quant_unpacker(tensor_type type) {
    static block_unpacker *const unpackers[TYPE_LIMIT] = {
        [TYPE_Q4_0] = unpack_q4_0,     [TYPE_Q4_1] = unpack_q4_1,     [TYPE_Q5_0] = unpack_q5_0,
        [TYPE_Q5_1] = unpack_q5_1,     [TYPE_Q8_0] = unpack_q8_0,     [TYPE_Q2_K] = unpack_q2_k,
        [TYPE_Q3_K] = unpack_q3_k,     [TYPE_Q4_K] = unpack_q4_k,     [TYPE_Q5_K] = unpack_q5_k,
        [TYPE_Q6_K] = unpack_q6_k,     [TYPE_IQ4_NL] = unpack_iq4_nl, [TYPE_IQ4_XS] = unpack_iq4_xs,
        [TYPE_MXFP4] = unpack_mxfp4,   [TYPE_NVFP4] = unpack_nvfp4,   [TYPE_Q1_0] = unpack_q1_0,
        [TYPE_Q2_0] = unpack_q2_0,     [TYPE_TQ1_0] = unpack_tq1_0,   [TYPE_TQ2_0] = unpack_tq2_0,
        [TYPE_IQ1_S] = unpack_iq1_s,   [TYPE_IQ1_M] = unpack_iq1_m,   [TYPE_IQ2_XXS] = unpack_iq2_xxs,
        [TYPE_IQ2_XS] = unpack_iq2_xs, [TYPE_IQ2_S] = unpack_iq2_s,   [TYPE_IQ3_XXS] = unpack_iq3_xxs,
        [TYPE_IQ3_S] = unpack_iq3_s,
    };
    return unpackers[type];
}

static void expand(const coded_block *restrict c, float *restrict out) {
    for (int at = 0; at < c->count; at += 16) {
        int g = c->group == 16 ? at / 16 : at / 32;
        /* Adding minus zero changes nothing, not even the sign of a zero. */
        float step = c->steps[g], offset = c->has_offsets ? c->offsets[g] : -0.0f;
        for (int i = 0; i < 16; i++)
            out[at + i] = step * (float)c->levels[at + i] + offset;
    }
}

#define DECODE_BY_UNPACKING(type)                                                                            \
    void decode_##type(const void *restrict block, float *restrict out) {                                    \
        coded_block coded;                                                                                   \
        unpack_##type(block, &coded);                                                                        \
        expand(&coded, out);                                                                                 \
    }

DECODE_BY_UNPACKING(q4_0)
DECODE_BY_UNPACKING(q4_1)
DECODE_BY_UNPACKING(q5_0)
DECODE_BY_UNPACKING(q5_1)
DECODE_BY_UNPACKING(q8_0)
DECODE_BY_UNPACKING(q2_k)
DECODE_BY_UNPACKING(q3_k)
DECODE_BY_UNPACKING(q4_k)
DECODE_BY_UNPACKING(q5_k)
DECODE_BY_UNPACKING(q6_k)
DECODE_BY_UNPACKING(iq4_nl)
DECODE_BY_UNPACKING(iq4_xs)
DECODE_BY_UNPACKING(mxfp4)
DECODE_BY_UNPACKING(nvfp4)
DECODE_BY_UNPACKING(q1_0)
DECODE_BY_UNPACKING(q2_0)
DECODE_BY_UNPACKING(tq1_0)
DECODE_BY_UNPACKING(tq2_0)
DECODE_BY_UNPACKING(iq1_s)
DECODE_BY_UNPACKING(iq1_m)
DECODE_BY_UNPACKING(iq2_xxs)
DECODE_BY_UNPACKING(iq2_xs)
DECODE_BY_UNPACKING(iq2_s)
DECODE_BY_UNPACKING(iq3_xxs)
DECODE_BY_UNPACKING(iq3_s)

void decode_f8_e4m3(const void *restrict block, float *restrict out) {
    *out = f16_to_f32(f8_e4m3_half_bits(*(const uint8_t *)block)) * F8_E4M3_FACTOR;
}
