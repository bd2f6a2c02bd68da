/* A tier's whole table. Its source file includes the vector operations, then this. */
#pragma once

#include "backend/cpu/vector/attend.h"
#include "backend/cpu/vector/float_tiles.h"
#include "backend/cpu/vector/recode.h"
#include "backend/cpu/vector/recur.h"
#include "backend/cpu/vector/tiles.h"

static uint32_t read_memory(const void *data, size_t size, int streams, bool prefetch) {
    size_t length = size / (size_t)streams;
    vi sum = vi_set(0);
    for (size_t at = 0; at < length; at += 256) {
        for (int stream = 0; stream < streams; stream++) {
            const uint8_t *lines = (const uint8_t *)data + stream * length + at;
            if (prefetch)
                prefetch_ahead(lines, 256);
            UNROLL
            for (int i = 0; i < 256; i += sizeof(vi))
                sum = vi_xor(sum, vi_load(lines + i));
        }
    }
    return (uint32_t)vf_largest(vf_from_int(vi_right(sum, 8)));
}

#ifdef __AMX_INT8__
#define MULTIPLY_ADD amx_multiply_add
#else
#define MULTIPLY_ADD multiply_add

static uint64_t multiply_add(uint64_t rounds, uint32_t *sink) {
    enum {
        CHAINS = 12
    };
    /* Random operands: a core that multiplies zeros draws less power, and may run faster. */
    uint64_t seed = *sink, words[2 * sizeof(vi) / 8];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = random_next(&seed);
    vi codes = vi_load(words), inputs = vi_load(words + COUNT_OF(words) / 2), sums[CHAINS], all = codes;
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        sums[i] = vi_set(i);
    for (uint64_t round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < CHAINS; i++) {
            V_OPAQUE(codes);
            sums[i] = dot_peak(sums[i], codes, inputs);
            V_OPAQUE(sums[i]);
        }
    }
    UNROLL
    for (int i = 0; i < CHAINS; i++)
        all = vi_xor(all, sums[i]);
    *sink = (uint32_t)vf_largest(vf_from_int(vi_right(all, 8)));
    return rounds * CHAINS * DOT_PEAK_PRODUCTS;
}
#endif

#define TILE_ENTRY(name, TYPE, ...) [TYPE_##TYPE] = tile_##name,

#define VECTOR_KERNELS                                                                                       \
    {                                                                                                        \
        .recode = recode,                                                                                    \
        .tiles = {[TYPE_F32] = tile_f32,                                                                     \
                  [TYPE_F16] = tile_f16,                                                                     \
                  [TYPE_BF16] = tile_bf16,                                                                   \
                  [TYPE_F8_E4M3] = tile_f8_e4m3,                                                             \
                  EACH_CODED_TYPE(TILE_ENTRY)},                                                              \
        .quantize = quantize, .normalize = normalize, .activate = activate, .multiply = multiply,            \
        .score_keys = score_keys, .softmax = softmax, .logistic = logistic, .widen_f16 = widen_f16,          \
        .narrow_f16 = narrow_f16, .widen_codes = widen_codes, .recur = recur, .read_memory = read_memory,    \
        .multiply_add = MULTIPLY_ADD,                                                                        \
    }
