/* The plain decoders: each turns one block into floats. */
#pragma once

#include "quant/coded.h"

typedef void block_decoder(const void *restrict block, float *restrict out);

block_decoder decode_q4_0, decode_q4_1, decode_q5_0, decode_q5_1, decode_q8_0;
block_decoder decode_q2_k, decode_q3_k, decode_q4_k, decode_q5_k, decode_q6_k;
block_decoder decode_iq4_nl, decode_iq4_xs, decode_mxfp4, decode_nvfp4, decode_f8_e4m3;
block_decoder decode_q1_0, decode_q2_0, decode_tq1_0, decode_tq2_0;

block_decoder decode_iq1_s, decode_iq1_m, decode_iq2_xxs, decode_iq2_xs, decode_iq2_s;
block_decoder decode_iq3_xxs, decode_iq3_s;

/* In decode_grid.c. */
block_unpacker unpack_iq1_s, unpack_iq1_m, unpack_iq2_xxs, unpack_iq2_xs, unpack_iq2_s;
block_unpacker unpack_iq3_xxs, unpack_iq3_s;
