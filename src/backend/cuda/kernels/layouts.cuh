/* How each type's weights lie in device memory. pack.cuh writes these layouts, and decode.cuh reads them.
 *
 * A matrix is a series of tiles, 16 outputs by 256 inputs, with the inputs varying fastest. Lane 4g + t of a
 * warp owns inputs 64t to 64t + 63 of outputs g and g + 8: its two "sides". These 128 weights are 16 "octets"
 * of eight neighbours, numbered with the sides alternating. A lane's "record" is a string of bits:
 *
 *   codes    one a weight, or else indexes into a codebook
 *   signs    of the codebook's values
 *   fields   for each group of inputs and each side: a step, and perhaps an offset
 *
 * A tile cuts the records into pieces of 16 bytes, and then at most one each of 8, 4 and 2. It holds all
 * lanes' first pieces, then their second, and so on. Last come the "factors" for each g: pairs of f16, one
 * for each side, that multiply the fields. A weight is step * level + offset, and its code gives its level.
 */
#pragma once

#include "backend/cuda/kernels/instructions.cuh"
#include "quant/grids.h"

#define LAYOUT_FUNCTION __host__ __device__ constexpr

constexpr int LANE_INPUTS = 64, LANE_OCTETS = 16;

enum code_form {
    CODES_F16,
    CODES_E4M3,
    CODES_INTEGER, /* the level is the code, less the middle code if there is no offset */
    CODES_TABLE,   /* the level is level_of(code) */
    CODES_TRITS,   /* likewise, with five codes in a byte as digits in base 3 */
    CODES_GRID_8,  /* an index gives eight codes for level_of(), and a minus sign adds 4 to a code */
    CODES_GRID_4,  /* an index gives four levels' magnitudes */
};

enum field_form {
    FIELDS_NONE,    /* the step is a factor */
    FIELDS_F16,     /* no factors */
    FIELDS_FLOAT8,  /* no factors; see float8_shift() */
    FIELDS_SIGNED,  /* a byte less 128, times a factor */
    FIELDS_INTEGER, /* n, times a factor */
    FIELDS_ODD,     /* (2n + 1) / 2^odd_shift, times a factor */
};

struct layout {
    code_form codes;
    int bits;      /* of a code or an index */
    int sign_bits; /* in a record: 4 or 16 that whole groups or octets share, or 7 or 8 for each octet */
    field_form fields;
    int field_bits, group; /* the inputs that share a step */
    bool has_offset;
    int odd_shift;

    LAYOUT_FUNCTION bool has_codebook() const {
        return codes >= CODES_TRITS;
    }
    LAYOUT_FUNCTION int middle() const {
        return has_offset ? 0 : 1 << (bits - 1);
    }
    /* Integer codes of 3, 5 and 6 bits are split into a low and a high plane. */
    LAYOUT_FUNCTION int low_bits() const {
        return bits >= 4 ? 4 : 2;
    }
    LAYOUT_FUNCTION int group_fields() const {
        return has_offset ? 2 : 1;
    }

    /* Places in a record, in bits. */
    LAYOUT_FUNCTION int signs_at() const {
        int each = codes == CODES_GRID_8 ? 8 : codes == CODES_TRITS ? 5 : codes == CODES_GRID_4 ? 4 : 1;
        return CEIL_DIV(2 * LANE_INPUTS, each) * bits;
    }
    LAYOUT_FUNCTION int shared_sign_at(int octet) const {
        return signs_at() + octet / (2 * LANE_OCTETS / sign_bits) * 2 + octet % 2;
    }
    /* Of input k's step (0) or offset (1). One instruction can take both sides' fields. */
    LAYOUT_FUNCTION int field_at(int which, int k, int side) const {
        int index = field_bits >= 8 ? (k / group * group_fields() + which) * 2 + side
                                    : (which * 2 + side) * (LANE_INPUTS / group) + k / group;
        return signs_at() + sign_bits + index * field_bits;
    }

    LAYOUT_FUNCTION int record_bytes() const {
        return (signs_at() + sign_bits + LANE_INPUTS / group * group_fields() * 2 * field_bits) / 8;
    }
    LAYOUT_FUNCTION int factor_count() const {
        if (codes == CODES_F16 || fields == FIELDS_F16 || fields == FIELDS_FLOAT8)
            return 0;
        return fields == FIELDS_NONE ? TILE_INPUTS / group : group_fields();
    }
    LAYOUT_FUNCTION int tile_bytes() const {
        return record_bytes() * WARP + factor_count() * 4 * 8;
    }
};

/* clang-format off */
#define WEIGHT_TYPES(X) \
    /* type    block    values codes  bits signs fields  bits group offset shift */ \
    X(F32,     f32,     16,    F16,     16, 0,   NONE,    0,  256,  false, 0) \
    X(F16,     f16,     16,    F16,     16, 0,   NONE,    0,  256,  false, 0) \
    X(BF16,    bf16,    16,    F16,     16, 0,   NONE,    0,  256,  false, 0) \
    X(F8_E4M3, f8_e4m3, 16,    E4M3,    8,  0,   NONE,    0,  256,  false, 0) \
    X(Q8_0,    q8_0,    32,    INTEGER, 8,  0,   F16,     16, 32,   false, 0) \
    X(Q6_K,    q6_k,    256,   INTEGER, 6,  0,   SIGNED,  8,  16,   false, 0) \
    X(Q5_K,    q5_k,    256,   INTEGER, 5,  0,   SIGNED,  8,  32,   true,  0) \
    X(Q5_1,    q5_1,    32,    INTEGER, 5,  0,   F16,     16, 32,   true,  0) \
    X(Q5_0,    q5_0,    32,    INTEGER, 5,  0,   F16,     16, 32,   false, 0) \
    X(Q4_K,    q4_k,    256,   INTEGER, 4,  0,   SIGNED,  8,  32,   true,  0) \
    X(Q4_1,    q4_1,    32,    INTEGER, 4,  0,   F16,     16, 32,   true,  0) \
    X(Q4_0,    q4_0,    32,    INTEGER, 4,  0,   F16,     16, 32,   false, 0) \
    X(Q3_K,    q3_k,    256,   INTEGER, 3,  0,   SIGNED,  8,  16,   false, 0) \
    X(Q2_K,    q2_k,    256,   INTEGER, 2,  0,   INTEGER, 4,  16,   true,  0) \
    X(IQ4_NL,  iq4_nl,  32,    TABLE,   4,  0,   F16,     16, 32,   false, 0) \
    X(IQ4_XS,  iq4_xs,  256,   TABLE,   4,  0,   SIGNED,  8,  32,   false, 0) \
    X(MXFP4,   mxfp4,   32,    TABLE,   4,  0,   FLOAT8,  8,  32,   false, 0) \
    X(NVFP4,   nvfp4,   64,    TABLE,   4,  0,   FLOAT8,  8,  16,   false, 0) \
    X(Q2_0,    q2_0,    64,    TABLE,   2,  0,   F16,     16, 64,   false, 0) \
    X(TQ2_0,   tq2_0,   256,   TABLE,   2,  0,   NONE,    0,  256,  false, 0) \
    X(Q1_0,    q1_0,    128,   TABLE,   1,  0,   NONE,    0,  128,  false, 0) \
    X(TQ1_0,   tq1_0,   256,   TRITS,   8,  0,   NONE,    0,  256,  false, 0) \
    X(IQ1_S,   iq1_s,   256,   GRID_8,  11, 4,   ODD,     3,  32,   false, 3) \
    X(IQ1_M,   iq1_m,   256,   GRID_8,  11, 16,  ODD,     4,  16,   false, 3) \
    X(IQ2_XXS, iq2_xxs, 256,   GRID_8,  8,  112, ODD,     4,  32,   false, 3) \
    X(IQ2_XS,  iq2_xs,  256,   GRID_8,  9,  112, ODD,     4,  16,   false, 3) \
    X(IQ2_S,   iq2_s,   256,   GRID_8,  10, 128, ODD,     4,  16,   false, 3) \
    X(IQ3_XXS, iq3_xxs, 256,   GRID_4,  8,  112, ODD,     4,  32,   false, 2) \
    X(IQ3_S,   iq3_s,   256,   GRID_4,  9,  128, ODD,     4,  32,   false, 0)

LAYOUT_FUNCTION layout layout_of(int type) {
    switch (type) {
#define X(type, block, values, codes, bits, signs, fields, ...) \
    case TYPE_##type: return {CODES_##codes, bits, signs, FIELDS_##fields, __VA_ARGS__};
    WEIGHT_TYPES(X)
#undef X
    }
    return {};
}
/* clang-format on */

/* The type whose layout this one's weights take. */
LAYOUT_FUNCTION tensor_type packed_type(tensor_type type) {
    return layout_of(type).codes == CODES_F16 ? TYPE_F16 : type;
}

/* A FIELDS_FLOAT8 byte, shifted left by this, is the f16 of the step over 2^float8_factor_exponent(). That is
 * nvfp4's own E4M3, and for mxfp4 covers the steps from 2^-24 to 2^7. */
LAYOUT_FUNCTION int float8_shift(tensor_type type) {
    return type == TYPE_MXFP4 ? 8 : 7;
}

LAYOUT_FUNCTION int float8_factor_exponent(tensor_type type) {
    return type == TYPE_MXFP4 ? -8 : 7;
}

LAYOUT_FUNCTION half_bits half_power_of_two(int exponent) {
    return (half_bits)((15 + exponent) << 10);
}

/* Which nibble of a word holds the code or the sign of an octet's weight i. Each order puts two neighbours
 * where one instruction can make a pair of them, and the last weight in the top nibble. */
LAYOUT_FUNCTION int nibble_of(code_form codes, int i) {
    return codes == CODES_GRID_4 ? i % 2 * 4 + i / 2 : i % 4 * 2 + i / 4;
}

/* For CODES_TABLE, CODES_TRITS and CODES_GRID_8. IQ1's levels count in eighths, and its sign is its shift's.
 */
LAYOUT_FUNCTION int level_of(tensor_type type, int code) {
    constexpr int8_t iq4[16] = IQ4_LEVELS, fp4[16] = FP4_LEVELS;
    int sign = code & 4 ? -1 : 1;
    switch (type) {
    case TYPE_IQ4_NL:
    case TYPE_IQ4_XS:
        return iq4[code];
    case TYPE_MXFP4:
    case TYPE_NVFP4:
        return fp4[code];
    case TYPE_IQ1_S:
    case TYPE_IQ1_M:
        return 8 * iq1_value(code, 0) + sign;
    case TYPE_IQ2_XXS:
    case TYPE_IQ2_XS:
    case TYPE_IQ2_S:
        return sign * iq2_value(code, 0);
    case TYPE_Q1_0:
        return 2 * code - 1;
    default:
        return code - 1;
    }
}
