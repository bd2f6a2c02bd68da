/* The instructions that packing and decoding weights are written in. Those headers use nothing else of CUDA,
 * so a test can compile them for the host by defining these names first. A "pair" is two f16 in a word. */
#pragma once

#include "backend/cuda/kernels/kernels.h"

constexpr int WARP = 32;

#ifdef __CUDACC__

#include <cuda_fp16.h>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

template <class To, class From> DEVICE To bits_as(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

DEVICE float half_value(half_bits bits) {
    return __half2float(__ushort_as_half(bits));
}

DEVICE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hsub2_rn(bits_as<half2>(a), bits_as<half2>(b)));
}

DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmul2_rn(bits_as<half2>(a), bits_as<half2>(b)));
}

DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    return bits_as<uint32_t>(__hfma2(bits_as<half2>(a), bits_as<half2>(b), bits_as<half2>(c)));
}

/* The pair's low (0) or high (1) half, twice. */
DEVICE uint32_t repeat_half(uint32_t pair, int which) {
    return bits_as<uint32_t>(which ? __high2half2(bits_as<half2>(pair)) : __low2half2(bits_as<half2>(pair)));
}

/* Rounds to f16. A value past f16's range becomes NaN, which reaches the logits and fails the request. An
 * infinity could vanish on the way, in a softmax or a tanh. */
DEVICE uint32_t to_pair(float low, float high) {
    uint32_t pair = bits_as<uint32_t>(__floats2half2_rn(low, high));
    return multiply_add_pairs(pair, 0, pair);
}

/* (bits & mask) | rest, which the compiler would make two instructions of. */
DEVICE uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t rest) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

/* (bits & mask) ^ rest, likewise. */
DEVICE uint32_t mask_xor(uint32_t bits, uint32_t mask, uint32_t rest) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(mask), "r"(rest));
    return result;
}

/* Each of the selector's low four nibbles picks one of eight bytes; adding 8 to it fills the byte with its
 * sign bit. This is __byte_perm() without its masking of the selector. */
DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
}

/* The constant, computed from `anything` so that it stays in a register. The compiler would otherwise load it
 * anew for each pick_bytes(), which has room for only one constant. */
DEVICE uint32_t in_register(uint32_t constant, uint32_t anything) {
    uint32_t result;
    asm("min.u32 %0, %1, %2;" : "=r"(result) : "r"(anything | constant), "r"(constant));
    return result;
}

/* sum + the dot product of two words' unsigned bytes. */
DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
    return __dp4a(a, b, sum);
}

/* For shared memory that no longer changes. */
DEVICE uint32_t load_shared_word(uint32_t address) {
    uint32_t word;
    asm("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address));
    return word;
}

#endif

DEVICE half_bits to_half(float value) {
    return (half_bits)to_pair(value, 0);
}
