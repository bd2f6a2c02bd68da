/* Finding and reading the vectors of a vector_cache. */
#pragma once

#include "backend/cuda/kernels/cache.cuh"
#include "backend/cuda/kernels/vectors.h"

/* Codes `index` and `index + 1` of a word's signed codes, times the step. */
template <int Bits> DEVICE uint32_t decode_pair(uint32_t word, int index, float step) {
    auto code = [&](int i) { return (float)((int32_t)(word << (32 - Bits * (i + 1))) >> (32 - Bits)); };
    return to_pair(code(index) * step, code(index + 1) * step);
}

struct cached_vector {
    uint8_t *codes;
    half_bits *steps;

    /* Values k to k + 7, as f16. */
    DEVICE uint4 eight(int k, int bits) const {
        if (bits == 16)
            return __ldcg((const uint4 *)codes + k / 8);
        float step = half_value(__ldcg(steps + k / VECTOR_BLOCK));
        if (bits == 8) {
            uint2 bytes = __ldcg((const uint2 *)codes + k / 8);
            return {decode_pair<8>(bytes.x, 0, step), decode_pair<8>(bytes.x, 2, step),
                    decode_pair<8>(bytes.y, 0, step), decode_pair<8>(bytes.y, 2, step)};
        }
        uint32_t nibbles = __ldcg((const uint32_t *)codes + k / 8);
        return {decode_pair<4>(nibbles, 0, step), decode_pair<4>(nibbles, 2, step),
                decode_pair<4>(nibbles, 4, step), decode_pair<4>(nibbles, 6, step)};
    }
};

DEVICE cached_vector vector_in(const vector_cache &cache, int array, int head, int slot, int bits) {
    uint8_t *start = cache.first + array * cache.stride + head * cache.head_bytes;
    int bytes = cache.size / 8 * bits;
    return {start + slot * bytes,
            (half_bits *)(start + cache.slots * bytes) + slot * (cache.size / VECTOR_BLOCK)};
}

/* `table` is where the sequence's pages start in the batch's list. */
DEVICE cached_vector paged_vector(const batch_view &batch, const vector_cache &cache, int table,
                                  unsigned position, int head = 0, int first_slot = 0) {
    return vector_in(cache, batch.pages[table + position / PAGE_TOKENS], head,
                     first_slot + (position % PAGE_TOKENS >> cache.slot_bits), batch.cache_bits);
}

DEVICE float *kept_inputs(const input_ring &ring, int state, int position) {
    return (float *)(ring.first + state * ring.stride) + position % ring.rows * ring.width;
}

/* Starts bringing a few kilobytes into the L2 cache. Both numbers are rounded down to multiples of 16. */
DEVICE void prefetch_bytes(const void *first, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((uintptr_t)first & ~15ull),
                 "r"(bytes & ~15));
#else
    for (int at = 0; at < bytes; at += 128)
        prefetch((const uint8_t *)first + at);
#endif
}

/* Blocks that take up to `most` rows of one segment are launched one for each row. Returns how many rows that
 * of `row` takes, which is 0 if an earlier block has it. */
DEVICE int rows_led(const batch_view &batch, int row, int most) {
    const batch_row &at = batch.rows[row];
    return min(row, at.position - at.start) % most ? 0
                                                   : min(most, min(at.end - at.position, batch.count - row));
}
