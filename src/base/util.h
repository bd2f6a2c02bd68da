/* Small arithmetic that every folder needs. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#ifndef MIN
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#endif
#define CEIL_DIV(n, unit) (((n) + (unit)-1) / (unit))
#define ROUND_UP(n, unit) (CEIL_DIV(n, unit) * (unit))

/* False on overflow. Use these on any size that came from a file or a request. */
#define checked_add(a, b, out) (!__builtin_add_overflow(a, b, out))
#define checked_mul(a, b, out) (!__builtin_mul_overflow(a, b, out))

#define ALWAYS_INLINE static inline __attribute__((always_inline))

#ifdef __CUDACC__
#define HOST_AND_DEVICE static inline __host__ __device__
#else
#define HOST_AND_DEVICE static inline
#endif

/* The SplitMix64 finalizer: a bijection whose outputs look independent. */
HOST_AND_DEVICE uint64_t mix64(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9u;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebu;
    return x ^ (x >> 31);
}

/* A seeded generator; *state may start at any value. */
static inline uint64_t random_next(uint64_t *state) {
    return mix64(*state += 0x9e3779b97f4a7c15u);
}

/* Uniform in [0, 1). */
static inline float random_unit(uint64_t *state) {
    return (float)(random_next(state) >> 40) * 0x1p-24f;
}

#define FNV1A_START 0xcbf29ce484222325u

/* 64-bit FNV-1a, continued from `hash`. Not for keys that an adversary picks, unless seeded. */
static inline uint64_t fnv1a(uint64_t hash, const void *data, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const uint8_t *)data)[i]) * 0x100000001b3u;
    return hash;
}
