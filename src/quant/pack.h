/* The last step of encoding: laying a block's numbers out as blocks.h describes. */
#pragma once

#include "quant/blocks.h"

/* A block's numbers, one a byte, as they are stored. A type reads only those that it has. */
typedef struct block_fields {
    uint8_t codes[SUPER_BLOCK];
    uint8_t scales[16], mins[16];
    uint16_t d, dmin; /* dmin is also the m of q4_1 and q5_1 */
} block_fields;

typedef void block_packer(const block_fields *restrict fields, void *restrict block);

/* iq4_nl is laid out as q4_0 is. */
block_packer pack_q4_0, pack_q4_1, pack_q5_0, pack_q5_1, pack_q8_0;
block_packer pack_q2_k, pack_q3_k, pack_q4_k, pack_q5_k, pack_q6_k, pack_iq4_xs;
/* The exponent of mxfp4 is its first scale. */
block_packer pack_mxfp4, pack_q2_0, pack_tq1_0, pack_tq2_0;

/* A type with a codebook has no code for each value. Instead, the eight `codes` of an octet of values hold
 * these. */
enum {
    OCTET = 8,
    OCTET_INDEXES = 0, /* two bytes for each cell, the low one first */
    OCTET_SIGNS = 4,   /* a bit for each negative value; for IQ1, 1 if the shift is negative */
};

/* In pack_grid.c. */
block_packer pack_iq1_s, pack_iq1_m, pack_iq2_xxs, pack_iq2_xs, pack_iq2_s, pack_iq3_xxs, pack_iq3_s;
