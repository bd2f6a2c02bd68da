/* One row for each type that has an int8 tile. */
#pragma once

#include "backend/cpu/vector/codebook.h"

/* A type with a table of levels needs a center only where a dot's weights must be unsigned. */
#define CENTER(n) (BYTE_CENTER ? (n) : 0)

/* name, TYPE, scales, parts, bits, levels, group, largest code, center, has offsets, and how to read the
 * codes if they are not plain fields */
#define EACH_CODED_TYPE(X)                                                                                   \
    X(q4_0, Q4_0, step, 1, 4, NULL, 32, 15, 8, false, NULL)                                                  \
    X(q4_1, Q4_1, step_and_offset, 1, 4, NULL, 32, 15, 0, true, NULL)                                        \
    X(q5_0, Q5_0, step, 1, 5, NULL, 32, 31, 16, false, NULL)                                                 \
    X(q5_1, Q5_1, step_and_offset, 1, 5, NULL, 32, 31, 0, true, NULL)                                        \
    X(q8_0, Q8_0, step, 1, 8, NULL, 32, 255, BYTE_CENTER, false, NULL)                                       \
    X(q2_k, Q2_K, q2_k, 8, 2, NULL, 16, 3, 0, true, NULL)                                                    \
    X(q3_k, Q3_K, q3_k, 8, 3, NULL, 16, 7, 4, false, NULL)                                                   \
    X(q4_k, Q4_K, q4_k, 8, 4, NULL, 32, 15, 0, true, NULL)                                                   \
    X(q5_k, Q5_K, q4_k, 8, 5, NULL, 32, 31, 0, true, NULL)                                                   \
    X(q6_k, Q6_K, q6_k, 8, 6, NULL, 16, 63, 32, false, NULL)                                                 \
    X(iq4_nl, IQ4_NL, step, 1, 4, iq4_levels, 32, 255, BYTE_CENTER, false, NULL)                             \
    X(iq4_xs, IQ4_XS, iq4_xs, 8, 4, iq4_levels, 32, 255, BYTE_CENTER, false, NULL)                           \
    X(mxfp4, MXFP4, mxfp4, 1, 4, fp4_levels, 32, 31, 16, false, NULL)                                        \
    X(nvfp4, NVFP4, nvfp4, 2, 4, fp4_levels, 16, 31, CENTER(16), false, NULL)                                \
    X(q1_0, Q1_0, shared_step, 4, 1, sign_levels, 32, 2, CENTER(1), false, NULL)                             \
    X(q2_0, Q2_0, shared_step, 2, 2, NULL, 32, 3, 1, false, NULL)                                            \
    X(tq1_0, TQ1_0, shared_step, 8, 0, NULL, 32, 2, 1, false, quads_tq1_0)                                   \
    X(tq2_0, TQ2_0, shared_step, 8, 2, NULL, 32, 3, 1, false, NULL)                                          \
    X(iq1_s, IQ1_S, iq1_s, 8, 0, iq1_levels, 32, 31, CENTER(16), false, quads_iq1_s)                         \
    X(iq1_m, IQ1_M, iq1_m, 8, 0, iq1_levels, 16, 31, CENTER(16), false, quads_iq1_m)                         \
    X(iq2_xxs, IQ2_XXS, iq2_xxs, 8, 0, iq2_levels, 32, 95, CENTER(BOUNDED_CENTER), false, quads_iq2_xxs)     \
    X(iq2_xs, IQ2_XS, iq2_xs, 8, 0, iq2_levels, 16, 95, CENTER(BOUNDED_CENTER), false, quads_iq2_xs)         \
    X(iq2_s, IQ2_S, iq2_s, 8, 0, iq2_levels, 16, 95, CENTER(BOUNDED_CENTER), false, quads_iq2_s)             \
    X(iq3_xxs, IQ3_XXS, iq3_xxs, 8, 0, iq3_xxs_levels, 32, 63, CENTER(32), false, quads_iq3_xxs)             \
    X(iq3_s, IQ3_S, iq3_s, 8, 0, iq3_s_levels, 32, 31, CENTER(16), false, quads_iq3_s)

#define CODE_FORMAT(name, TYPE, scales, ...)                                                                 \
    ((code_format){scales_##scales, sizeof(block_##name), __VA_ARGS__})
