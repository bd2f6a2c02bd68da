#include "quant/pack.h"

#include "quant/planes.h"

/* The plane 1 x 1 of bit 4. One multiplication gathers a bit from each of eight bytes into the top byte. */
static void write_fifth_bits(const uint8_t *codes, uint8_t plane[4]) {
    for (int i = 0; i < 4; i++) {
        uint64_t eight;
        memcpy(&eight, codes + 8 * i, sizeof eight);
        plane[i] = (eight >> 4 & 0x0101010101010101u) * 0x0102040810204080u >> 56;
    }
}

void pack_q4_0(const block_fields *restrict fields, void *restrict block) {
    block_q4_0 *b = block;
    b->d = fields->d;
    plane_write(fields->codes, b->qs, sizeof b->qs, 16, 4, 0);
}

void pack_q4_1(const block_fields *restrict fields, void *restrict block) {
    block_q4_1 *b = block;
    b->d = fields->d;
    b->m = fields->dmin;
    plane_write(fields->codes, b->qs, sizeof b->qs, 16, 4, 0);
}

void pack_q5_0(const block_fields *restrict fields, void *restrict block) {
    block_q5_0 *b = block;
    b->d = fields->d;
    write_fifth_bits(fields->codes, b->qh);
    plane_write(fields->codes, b->qs, sizeof b->qs, 16, 4, 0);
}

void pack_q5_1(const block_fields *restrict fields, void *restrict block) {
    block_q5_1 *b = block;
    b->d = fields->d;
    b->m = fields->dmin;
    write_fifth_bits(fields->codes, b->qh);
    plane_write(fields->codes, b->qs, sizeof b->qs, 16, 4, 0);
}

void pack_q8_0(const block_fields *restrict fields, void *restrict block) {
    block_q8_0 *b = block;
    b->d = fields->d;
    memcpy(b->qs, fields->codes, sizeof b->qs);
}

void pack_q2_k(const block_fields *restrict fields, void *restrict block) {
    block_q2_k *b = block;
    b->d = fields->d;
    b->dmin = fields->dmin;
    for (int g = 0; g < 16; g++)
        b->scales[g] = fields->scales[g] | fields->mins[g] << 4;
    plane_write(fields->codes, b->qs, sizeof b->qs, 32, 2, 0);
}

void pack_q3_k(const block_fields *restrict fields, void *restrict block) {
    block_q3_k *b = block;
    b->d = fields->d;
    plane_write(fields->scales, b->scales, 8, 8, 4, 0);
    plane_write(fields->scales, b->scales + 8, 4, 4, 2, 4);
    plane_write(fields->codes, b->qs, sizeof b->qs, 32, 2, 0);
    plane_write(fields->codes, b->hmask, sizeof b->hmask, 32, 1, 2);
}

/* The reverse of k_scale() and k_min(). */
static void write_k_scales(const block_fields *fields, uint8_t out[12]) {
    const uint8_t *scales = fields->scales, *mins = fields->mins;
    for (int g = 0; g < 4; g++) {
        out[g] = scales[g] | scales[g + 4] >> 4 << 6;
        out[g + 4] = mins[g] | mins[g + 4] >> 4 << 6;
        out[g + 8] = (scales[g + 4] & 15) | mins[g + 4] << 4;
    }
}

void pack_q4_k(const block_fields *restrict fields, void *restrict block) {
    block_q4_k *b = block;
    b->d = fields->d;
    b->dmin = fields->dmin;
    write_k_scales(fields, b->scales);
    plane_write(fields->codes, b->qs, sizeof b->qs, 32, 4, 0);
}

void pack_q5_k(const block_fields *restrict fields, void *restrict block) {
    block_q5_k *b = block;
    b->d = fields->d;
    b->dmin = fields->dmin;
    write_k_scales(fields, b->scales);
    plane_write(fields->codes, b->qs, sizeof b->qs, 32, 4, 0);
    plane_write(fields->codes, b->qh, sizeof b->qh, 32, 1, 4);
}

void pack_q6_k(const block_fields *restrict fields, void *restrict block) {
    block_q6_k *b = block;
    b->d = fields->d;
    memcpy(b->scales, fields->scales, sizeof b->scales);
    plane_write(fields->codes, b->ql, sizeof b->ql, 64, 4, 0);
    plane_write(fields->codes, b->qh, sizeof b->qh, 32, 2, 4);
}

void pack_iq4_xs(const block_fields *restrict fields, void *restrict block) {
    block_iq4_xs *b = block;
    b->d = fields->d;
    plane_write(fields->scales, b->scales_l, sizeof b->scales_l, 1, 4, 0);
    plane_write(fields->scales, b->scales_h, sizeof b->scales_h, 1, 2, 4);
    plane_write(fields->codes, b->qs, sizeof b->qs, 16, 4, 0);
}

void pack_mxfp4(const block_fields *restrict fields, void *restrict block) {
    block_mxfp4 *b = block;
    b->e = fields->scales[0];
    plane_write(fields->codes, b->qs, sizeof b->qs, 16, 4, 0);
}

void pack_q2_0(const block_fields *restrict fields, void *restrict block) {
    block_q2_0 *b = block;
    b->d = fields->d;
    plane_write(fields->codes, b->qs, sizeof b->qs, 1, 2, 0);
}

/* The fraction is rounded up, so that reading it digit by digit never falls short. */
ALWAYS_INLINE void write_ternary_digits(const uint8_t *restrict codes, uint8_t *restrict run, int width,
                                        int digits) {
    for (int i = 0; i < width; i++) {
        uint16_t number = 0;
#pragma GCC unroll 5
        for (int digit = 0; digit < 5; digit++)
            number = 3 * number + (digit < digits ? codes[digit * width + i] : 0);
        run[i] = (uint16_t)(number * 256 + 242) / 243;
    }
}

void pack_tq1_0(const block_fields *restrict fields, void *restrict block) {
    block_tq1_0 *b = block;
    b->d = fields->d;
    write_ternary_digits(fields->codes, b->qs, 32, 5);
    write_ternary_digits(fields->codes + 160, b->qs + 32, 16, 5);
    write_ternary_digits(fields->codes + 240, b->qh, 4, 4);
}

void pack_tq2_0(const block_fields *restrict fields, void *restrict block) {
    block_tq2_0 *b = block;
    b->d = fields->d;
    plane_write(fields->codes, b->qs, sizeof b->qs, 32, 2, 0);
}
