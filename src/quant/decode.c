/* Decoders for the types that store one code a value. */
#include "quant/decode.h"

#include "base/half.h"
#include "quant/blocks.h"
#include "quant/planes.h"

ALWAYS_INLINE void expand_centered(float *restrict out, const uint8_t *restrict codes, int count, float step,
                                   int center) {
    for (int i = 0; i < count; i++)
        out[i] = step * (float)(codes[i] - center);
}

ALWAYS_INLINE void expand_offset(float *restrict out, const uint8_t *restrict codes, int count, float step,
                                 float offset) {
    for (int i = 0; i < count; i++)
        out[i] = step * (float)codes[i] + offset;
}

/* A group of 2 * `width` values whose plane, `width` x 4, indexes `levels`. */
ALWAYS_INLINE void expand_levels(float *restrict out, const uint8_t *restrict plane, int width, float step,
                                 const int8_t levels[16]) {
    for (int i = 0; i < width; i++) {
        out[i] = step * (float)levels[plane[i] & 15];
        out[i + width] = step * (float)levels[plane[i] >> 4];
    }
}

void decode_q4_0(const void *restrict block, float *restrict out) {
    const block_q4_0 *b = block;
    uint8_t codes[SMALL_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 16, 4, 0);
    expand_centered(out, codes, SMALL_BLOCK, f16_to_f32(b->d), 8);
}

void decode_q4_1(const void *restrict block, float *restrict out) {
    const block_q4_1 *b = block;
    uint8_t codes[SMALL_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 16, 4, 0);
    expand_offset(out, codes, SMALL_BLOCK, f16_to_f32(b->d), f16_to_f32(b->m));
}

void decode_q5_0(const void *restrict block, float *restrict out) {
    const block_q5_0 *b = block;
    uint8_t codes[SMALL_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 16, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 1, 1, 4);
    expand_centered(out, codes, SMALL_BLOCK, f16_to_f32(b->d), 16);
}

void decode_q5_1(const void *restrict block, float *restrict out) {
    const block_q5_1 *b = block;
    uint8_t codes[SMALL_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 16, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 1, 1, 4);
    expand_offset(out, codes, SMALL_BLOCK, f16_to_f32(b->d), f16_to_f32(b->m));
}

void decode_q8_0(const void *restrict block, float *restrict out) {
    const block_q8_0 *b = block;
    float d = f16_to_f32(b->d);
    for (int i = 0; i < SMALL_BLOCK; i++)
        out[i] = d * (float)b->qs[i];
}

void decode_q2_k(const void *restrict block, float *restrict out) {
    const block_q2_k *b = block;
    uint8_t codes[SUPER_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 32, 2, 0);
    float d = f16_to_f32(b->d), dmin = f16_to_f32(b->dmin);
    for (int g = 0; g < 16; g++)
        expand_offset(out + 16 * g, codes + 16 * g, 16, d * (float)(b->scales[g] & 15),
                      -dmin * (float)(b->scales[g] >> 4));
}

void decode_q3_k(const void *restrict block, float *restrict out) {
    const block_q3_k *b = block;
    uint8_t codes[SUPER_BLOCK] = {0}, scales[16] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 32, 2, 0);
    plane_read(codes, b->hmask, sizeof b->hmask, 32, 1, 2);
    plane_read(scales, b->scales, 8, 8, 4, 0);
    plane_read(scales, b->scales + 8, 4, 4, 2, 4);
    float d = f16_to_f32(b->d);
    for (int g = 0; g < 16; g++)
        expand_centered(out + 16 * g, codes + 16 * g, 16, d * (float)(scales[g] - 32), 4);
}

static void expand_k_groups(float *restrict out, const uint8_t *restrict codes, const uint8_t scales[12],
                            float d, float dmin) {
    for (int g = 0; g < 8; g++)
        expand_offset(out + 32 * g, codes + 32 * g, 32, d * (float)k_scale(scales, g),
                      -dmin * (float)k_min(scales, g));
}

void decode_q4_k(const void *restrict block, float *restrict out) {
    const block_q4_k *b = block;
    uint8_t codes[SUPER_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 32, 4, 0);
    expand_k_groups(out, codes, b->scales, f16_to_f32(b->d), f16_to_f32(b->dmin));
}

void decode_q5_k(const void *restrict block, float *restrict out) {
    const block_q5_k *b = block;
    uint8_t codes[SUPER_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 32, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 32, 1, 4);
    expand_k_groups(out, codes, b->scales, f16_to_f32(b->d), f16_to_f32(b->dmin));
}

void decode_q6_k(const void *restrict block, float *restrict out) {
    const block_q6_k *b = block;
    uint8_t codes[SUPER_BLOCK] = {0};
    plane_read(codes, b->ql, sizeof b->ql, 64, 4, 0);
    plane_read(codes, b->qh, sizeof b->qh, 32, 2, 4);
    float d = f16_to_f32(b->d);
    for (int g = 0; g < 16; g++)
        expand_centered(out + 16 * g, codes + 16 * g, 16, d * (float)b->scales[g], 32);
}

void decode_iq4_nl(const void *restrict block, float *restrict out) {
    const block_iq4_nl *b = block;
    expand_levels(out, b->qs, 16, f16_to_f32(b->d), iq4_levels);
}

void decode_iq4_xs(const void *restrict block, float *restrict out) {
    const block_iq4_xs *b = block;
    uint8_t scales[8] = {0};
    plane_read(scales, b->scales_l, sizeof b->scales_l, 1, 4, 0);
    plane_read(scales, b->scales_h, sizeof b->scales_h, 1, 2, 4);
    float d = f16_to_f32(b->d);
    for (int g = 0; g < 8; g++)
        expand_levels(out + 32 * g, b->qs + 16 * g, 16, d * (float)(scales[g] - 32), iq4_levels);
}

void decode_mxfp4(const void *restrict block, float *restrict out) {
    const block_mxfp4 *b = block;
    expand_levels(out, b->qs, 16, float_from_bits(mxfp4_scale_bits(b->e)), fp4_levels);
}

/* Half of an unsigned E4M3 float. Its NaN counts as zero. */
static float nvfp4_scale(uint8_t bits) {
    int exponent = bits >> 3 & 15, fraction = bits & 7;
    return bits == 0x7f ? 0 : (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-10f;
}

void decode_nvfp4(const void *restrict block, float *restrict out) {
    const block_nvfp4 *b = block;
    for (int g = 0; g < 4; g++)
        expand_levels(out + 16 * g, b->qs + 8 * g, 8, nvfp4_scale(b->scales[g]), fp4_levels);
}

void decode_q1_0(const void *restrict block, float *restrict out) {
    const block_q1_0 *b = block;
    float d = f16_to_f32(b->d);
    for (int i = 0; i < 128; i++)
        out[i] = b->qs[i / 8] >> i % 8 & 1 ? d : -d;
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

void decode_tq1_0(const void *restrict block, float *restrict out) {
    const block_tq1_0 *b = block;
    uint8_t codes[SUPER_BLOCK];
    read_ternary_digits(codes, b->qs, 32, 5);
    read_ternary_digits(codes + 160, b->qs + 32, 16, 5);
    read_ternary_digits(codes + 240, b->qh, 4, 4);
    expand_centered(out, codes, SUPER_BLOCK, f16_to_f32(b->d), 1);
}

void decode_tq2_0(const void *restrict block, float *restrict out) {
    const block_tq2_0 *b = block;
    uint8_t codes[SUPER_BLOCK] = {0};
    plane_read(codes, b->qs, sizeof b->qs, 32, 2, 0);
    expand_centered(out, codes, SUPER_BLOCK, f16_to_f32(b->d), 1);
}
