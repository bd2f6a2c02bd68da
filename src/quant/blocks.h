/* The stored form of each quantized type. C and CUDA both include this.
 *
 * A member marked "plane W x B" holds B bits of each code. It is a series of runs of W bytes, and each run
 * serves W * 8 / B consecutive codes: the first W in the bytes' lowest B bits, the next W in the B bits
 * above, and so on. `d`, `m` and `dmin` are f16. */
#pragma once

#include <stdint.h>

/* A block may lie at any address. */
#define STORED __attribute__((packed))

enum {
    SMALL_BLOCK = 32,  /* values in a block of q4_0, q4_1, q5_0, q5_1, q8_0, iq4_nl and mxfp4 */
    SUPER_BLOCK = 256, /* values in a block of the K, ternary and other IQ types */
};

/* d * (code - 8) */
typedef struct STORED block_q4_0 {
    uint16_t d;
    uint8_t qs[16]; /* plane 16 x 4 */
} block_q4_0;

/* d * code + m */
typedef struct STORED block_q4_1 {
    uint16_t d, m;
    uint8_t qs[16]; /* plane 16 x 4 */
} block_q4_1;

/* d * (code - 16) */
typedef struct STORED block_q5_0 {
    uint16_t d;
    uint8_t qh[4];  /* bit 4: plane 1 x 1 */
    uint8_t qs[16]; /* bits 0-3: plane 16 x 4 */
} block_q5_0;

/* d * code + m */
typedef struct STORED block_q5_1 {
    uint16_t d, m;
    uint8_t qh[4];  /* bit 4: plane 1 x 1 */
    uint8_t qs[16]; /* bits 0-3: plane 16 x 4 */
} block_q5_1;

/* d * code */
typedef struct STORED block_q8_0 {
    uint16_t d;
    int8_t qs[32];
} block_q8_0;

/* 16 groups of 16: d * scale * code - dmin * min */
typedef struct STORED block_q2_k {
    uint8_t scales[16]; /* scale in the low half, min in the high half */
    uint8_t qs[64];     /* plane 32 x 2 */
    uint16_t d, dmin;
} block_q2_k;

/* 16 groups of 16: d * (scale - 32) * (code - 4) */
typedef struct STORED block_q3_k {
    uint8_t hmask[32];  /* bit 2: plane 32 x 1 */
    uint8_t qs[64];     /* bits 0-1: plane 32 x 2 */
    uint8_t scales[12]; /* bits 0-3: plane 8 x 4; then bits 4-5: plane 4 x 2 */
    uint16_t d;
} block_q3_k;

/* 8 groups of 32: d * scale * code - dmin * min */
typedef struct STORED block_q4_k {
    uint16_t d, dmin;
    uint8_t scales[12]; /* see k_scale() and k_min() */
    uint8_t qs[128];    /* plane 32 x 4 */
} block_q4_k;

/* 8 groups of 32: d * scale * code - dmin * min */
typedef struct STORED block_q5_k {
    uint16_t d, dmin;
    uint8_t scales[12]; /* see k_scale() and k_min() */
    uint8_t qh[32];     /* bit 4: plane 32 x 1 */
    uint8_t qs[128];    /* bits 0-3: plane 32 x 4 */
} block_q5_k;

/* 16 groups of 16: d * scale * (code - 32) */
typedef struct STORED block_q6_k {
    uint8_t ql[128]; /* bits 0-3: plane 64 x 4 */
    uint8_t qh[64];  /* bits 4-5: plane 32 x 2 */
    int8_t scales[16];
    uint16_t d;
} block_q6_k;

/* d * iq4_levels[code] */
typedef struct STORED block_iq4_nl {
    uint16_t d;
    uint8_t qs[16]; /* plane 16 x 4 */
} block_iq4_nl;

/* 8 groups of 32: d * (scale - 32) * iq4_levels[code] */
typedef struct STORED block_iq4_xs {
    uint16_t d;
    uint8_t scales_h[2]; /* bits 4-5: plane 1 x 2 */
    uint8_t scales_l[4]; /* bits 0-3: plane 1 x 4 */
    uint8_t qs[128];     /* plane 16 x 4 */
} block_iq4_xs;

/* 2^(e - 128) * fp4_levels[code] */
typedef struct STORED block_mxfp4 {
    uint8_t e;
    uint8_t qs[16]; /* plane 16 x 4 */
} block_mxfp4;

/* 4 groups of 16: scale / 2 * fp4_levels[code] */
typedef struct STORED block_nvfp4 {
    uint8_t scales[4]; /* unsigned E4M3 floats */
    uint8_t qs[32];    /* plane 8 x 4 */
} block_nvfp4;

/* 128 values: code ? d : -d */
typedef struct STORED block_q1_0 {
    uint16_t d;
    uint8_t qs[16]; /* plane 1 x 1 */
} block_q1_0;

/* 64 values: d * (code - 1) */
typedef struct STORED block_q2_0 {
    uint16_t d;
    uint8_t qs[16]; /* plane 1 x 2 */
} block_q2_0;

/* d * (code - 1). A byte is a base-3 fraction of 256, whose digits lie as a plane's fields do. */
typedef struct STORED block_tq1_0 {
    uint8_t qs[48]; /* five digits a byte: a run of 32, then a run of 16 */
    uint8_t qh[4];  /* four digits a byte */
    uint16_t d;
} block_tq1_0;

/* d * (code - 1) */
typedef struct STORED block_tq2_0 {
    uint8_t qs[64]; /* plane 32 x 2 */
    uint16_t d;
} block_tq2_0;

/* The remaining types index the grids of grids.h. "Short signs" are seven bits; the eighth makes the count of
 * minus signs even. */

/* 8 groups of 32: d * (scale + 0.5) / 4 * sign * grid */
typedef struct STORED block_iq2_xxs {
    uint16_t d;
    struct STORED {
        uint8_t index[4];
        uint32_t signs_and_scale; /* four short signs, then 4 bits of scale */
    } groups[8];
} block_iq2_xxs;

/* 16 groups of 16: d * (scale + 0.5) / 4 * sign * grid */
typedef struct STORED block_iq2_xs {
    uint16_t d;
    uint16_t qs[32];   /* 9 bits of index, then short signs */
    uint8_t scales[8]; /* plane 1 x 4 */
} block_iq2_xs;

/* 16 groups of 16: d * (scale + 0.5) / 4 * sign * grid */
typedef struct STORED block_iq2_s {
    uint16_t d;
    uint8_t qs[32]; /* index bits 0-7 */
    uint8_t signs[32];
    uint8_t qh[8];     /* index bits 8-9: plane 1 x 2 */
    uint8_t scales[8]; /* plane 1 x 4 */
} block_iq2_s;

/* 8 groups of 32: d * (scale + 0.5) / 2 * sign * grid */
typedef struct STORED block_iq3_xxs {
    uint16_t d;
    uint8_t qs[64];
    uint32_t signs_and_scale[8]; /* four short signs, then 4 bits of scale */
} block_iq3_xxs;

/* 8 groups of 32: d * (2 * scale + 1) * sign * grid */
typedef struct STORED block_iq3_s {
    uint16_t d;
    uint8_t qs[64]; /* index bits 0-7 */
    uint8_t qh[8];  /* index bit 8: plane 1 x 1 */
    uint8_t signs[32];
    uint8_t scales[4]; /* plane 1 x 4 */
} block_iq3_s;

/* 8 groups of 32: d * (2 * scale + 1) * (grid + shift), where shift is 1/8 or, if its bit is set, -1/8 */
typedef struct STORED block_iq1_s {
    uint16_t d;
    uint8_t qs[32]; /* index bits 0-7 */
    uint16_t qh[8]; /* bits 8-10 of four indexes, 3 bits of scale, the shift */
} block_iq1_s;

/* 16 groups of 16, with iq1_s's formula and a shift for each index */
typedef struct STORED block_iq1_m {
    uint8_t qs[32];     /* index bits 0-7 */
    uint8_t qh[16];     /* index bits 8-10, then the shift: plane 1 x 4 */
    uint16_t scales[4]; /* four scales of 3 bits, then 4 bits of d, its lowest first */
} block_iq1_m;

/* The GPU's codebooks are computed from these at compile time. */
#ifdef __cplusplus
#define FORMAT_TABLE static constexpr __device__
#define FORMAT_FUNCTION static constexpr __host__ __device__
#else
#define FORMAT_TABLE static const
#define FORMAT_FUNCTION static inline
#endif

/* Also as initializers, because a CUDA file's host code cannot read its device's tables. */
#define IQ4_LEVELS                                                                                           \
    { -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113 }
/* E2M1 floats, doubled so that they are integers. */
#define FP4_LEVELS                                                                                           \
    { 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12 }
FORMAT_TABLE int8_t iq4_levels[16] = IQ4_LEVELS;
FORMAT_TABLE int8_t fp4_levels[16] = FP4_LEVELS;

/* The 6-bit scale of a group of q4_k or q5_k. Groups 0-3 have a byte each; groups 4-7 keep their top two bits
 * in what those bytes have to spare. */
FORMAT_FUNCTION int k_scale(const uint8_t scales[12], int group) {
    return group < 4 ? scales[group] & 63 : (scales[group + 4] & 15) | (scales[group - 4] >> 6 << 4);
}

FORMAT_FUNCTION int k_min(const uint8_t scales[12], int group) {
    return group < 4 ? scales[group + 4] & 63 : (scales[group + 4] >> 4) | (scales[group] >> 6 << 4);
}

/* The bits of the float 2^(e - 128), which is subnormal for the two lowest. */
FORMAT_FUNCTION uint32_t mxfp4_scale_bits(uint8_t e) {
    return e < 2 ? 0x200000u << e : (uint32_t)(e - 1) << 23;
}

/* f8_e4m3 has no blocks: a byte is a sign, 4 bits of exponent and 3 of fraction, with no infinity, and 0x7f
 * and 0xff are NaN. This gives the bits of the f16 that is its value over F8_E4M3_FACTOR. */
#define F8_E4M3_FACTOR 256.0f
FORMAT_FUNCTION uint16_t f8_e4m3_half_bits(uint8_t code) {
    return (uint16_t)((code & 0x80) << 8 | (code & 0x7f) << 7 | ((code & 0x7f) == 0x7f) << 14);
}
