/* Conversions of f16. Narrowing rounds to nearest, ties to even, as the hardware does. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline uint32_t float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float f16_to_f32(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest >= 0x7c00)
        return float_from_bits(sign | 0x7f800000 | rest << 13);
    if (rest < 0x400)
        return float_from_bits(sign | float_bits((float)rest * 0x1p-24f));
    return float_from_bits(sign | ((rest << 13) + (112u << 23)));
}

static inline uint16_t f32_to_f16(float value) {
    uint32_t sign = (float_bits(value) >> 16) & 0x8000, rest = float_bits(value) & 0x7fffffff;
    if (rest > 0x7f800000)
        return (uint16_t)(sign | 0x7e00);
    if (rest >= 0x477ff000)
        return (uint16_t)(sign | 0x7c00);
    if (rest < 0x38800000) /* subnormal: adding 0.5 leaves the rounded count of 2^-24 in the low bits */
        return (uint16_t)(sign | (float_bits(float_from_bits(rest) + 0.5f) & 0x7ff));
    return (uint16_t)(sign | (rest - (112u << 23) + 0xfff + ((rest >> 13) & 1)) >> 13);
}
