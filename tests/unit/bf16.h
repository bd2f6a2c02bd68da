/* Scalar bf16 conversions: the reference for the vector ones. Narrowing rounds to nearest, ties to even. */
#pragma once

#include "base/half.h"

static inline float bf16_to_f32(uint16_t half) {
    return float_from_bits((uint32_t)half << 16);
}

static inline uint16_t f32_to_bf16(float value) {
    uint32_t bits = float_bits(value);
    if ((bits & 0x7fffffff) > 0x7f800000)
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}
