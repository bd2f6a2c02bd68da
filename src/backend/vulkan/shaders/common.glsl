/* What every shader starts with. Memory is reached through addresses, so there are no descriptors. */
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_KHR_shader_subgroup_arithmetic : require

#include "jobs.h"

#define JOB(type)                                                                                            \
    layout(push_constant, std430) uniform arguments {                                                        \
        type job;                                                                                            \
    }

#define ARRAY_OF(name, type, alignment)                                                                      \
    layout(buffer_reference, std430, buffer_reference_align = alignment) buffer name {                       \
        type at[];                                                                                           \
    }

/* As host_route. */
struct route {
    int expert;
    float weight;
};

ARRAY_OF(floats, float, 4);
ARRAY_OF(float_pairs, vec2, 8);
ARRAY_OF(float_quads, vec4, 16);
ARRAY_OF(ints, int, 4);
ARRAY_OF(words, uint, 4);
ARRAY_OF(word_pairs, uvec2, 8);
ARRAY_OF(word_quads, uvec4, 16);
ARRAY_OF(addresses, address, 8);
ARRAY_OF(route_array, route, 4);
ARRAY_OF(row_array, device_row, 8);

/* As in backend/constants.h. */
const int PAGE_TOKENS = 64, EXPERTS_MAX = 1024, EXPERTS_MAX_USED = 32, SAMPLE_DAMAGED = -1;
const int ACTIVATION_SILU = 0, ACTIVATION_GELU_TANH = 1, ACTIVATION_GELU_ERF = 2,
          ACTIVATION_CLAMPED_SWIGLU = 3;

const float LOWEST = -3e38;
const uint HALF_NANS = 0x7e007e00u;
const uint LARGEST_HALF = 0x477fe000u; /* 65504, as the bits of an f32 */

address item_at(address first, int index, int bytes) {
    return first + address(uint(index)) * uint(bytes);
}

/* An item of an array that may be absent. Mesa's software device makes the loads of a short branch even if it
 * is not taken, so they then go to `spare`, which is any other array. The two tests differ, or it would merge
 * them. */
int int_or(int otherwise, address array, int index, address spare) {
    ints item = ints(array >= 256 ? item_at(array, index, 4) : spare);
    return array != 0 ? item.at[0] : otherwise;
}

float float_or(float otherwise, address array, int index, address spare) {
    return intBitsToFloat(int_or(floatBitsToInt(otherwise), array, index, spare));
}

int ceil_div(int count, int size) {
    return (count + size - 1) / size;
}

int operand_stride(int width) {
    return ceil_div(width, GROUP_VALUES) * GROUP_VALUES;
}

/* These two read the bits, because a compiler may assume that there is no NaN. */
bool is_nan(float x) {
    return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u;
}

bool fits_half(float x) {
    return (floatBitsToUint(x) & 0x7fffffffu) <= LARGEST_HALF;
}

uint round_halves_by_bits(vec2 x) {
    uvec2 bits = floatBitsToUint(x), size = bits & 0x7fffffffu;
    /* The exponent's bias falls from 127 to 15, and 13 bits go. Below 2^-14, f16 counts in steps of 2^-24. */
    uvec2 normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1u)) >> 13;
    uvec2 subnormal = uvec2(roundEven(abs(x) * 16777216.0));
    uvec2 both = mix(normal, subnormal, lessThan(size, uvec2(113u << 23))) | bits >> 16 & 0x8000u;
    return max(size.x, size.y) <= LARGEST_HALF ? both.x | both.y << 16 : HALF_NANS;
}

/* Vulkan lets packHalf2x16() round toward zero, which would shrink every value. */
layout(constant_id = 10) const bool PACKS_TO_NEAREST = false;

/* To the nearest f16, and to the even one in a tie. A value past the range does not stay finite. */
uint round_halves(vec2 x) {
    return PACKS_TO_NEAREST ? packHalf2x16(x) : round_halves_by_bits(x);
}

/* A value past f16's range becomes NaN, which fails its request. */
uint to_halves(vec2 x) {
    return fits_half(x.x) && fits_half(x.y) ? round_halves(x) : HALF_NANS;
}

uvec2 to_halves(vec4 x) {
    return uvec2(to_halves(x.xy), to_halves(x.zw));
}

vec4 from_halves(uvec2 bits) {
    return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y));
}

float add_products(float sum, vec4 a, vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

/* A number that grows with x, and is above 0 for all but one NaN. */
uint order_of(float x) {
    uint bits = floatBitsToUint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

float value_of(uint order) {
    return uintBitsToFloat(order >= 0x80000000u ? order & 0x7fffffffu : ~order);
}

/* Unlike clamp(), this keeps a NaN. */
float limited(float x, float low, float high) {
    return is_nan(x) ? x : clamp(x, low, high);
}

float sigmoid(float x) {
    return 1 / (1 + exp(-limited(x, -80, 80)));
}

/* The normal distribution, by formula 7.1.26 of Abramowitz and Stegun. */
float normal_below(float x) {
    float z = abs(x) * 0.70710678, t = 1 / fma(0.3275911, z, 1);
    float series =
        ((((1.061405429 * t - 1.453152027) * t + 1.421413741) * t - 0.284496736) * t + 0.254829592) * t;
    float tail = 0.5 * series * exp(-z * z);
    return x < 0 ? tail : 1 - tail;
}

float activate(int function, float gate, float up) {
    if (function == ACTIVATION_CLAMPED_SWIGLU) {
        gate = limited(gate, LOWEST, 7);
        return gate * sigmoid(1.702 * gate) * (limited(up, -7, 7) + 1);
    }
    if (function == ACTIVATION_GELU_ERF)
        return gate * normal_below(gate) * up;
    bool is_silu = function == ACTIVATION_SILU;
    return gate * sigmoid(is_silu ? gate : 1.5957691216 * gate * fma(0.044715 * gate, gate, 1)) * up;
}
