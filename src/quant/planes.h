/* Moving codes between one byte each and the planes that blocks.h describes. The sizes are meant to be
 * constants, so that the compiler turns each call into a few vector instructions. */
#pragma once

#include <string.h>

#include "base/util.h"

/* ORs a plane of `size` bytes, `width` x `bits`, into the codes, from bit `position` up. */
ALWAYS_INLINE void plane_read(uint8_t *restrict codes, const uint8_t *restrict plane, int size, int width,
                              int bits, int position) {
    for (int run = 0; run < size; run += width) {
#pragma GCC unroll 8
        for (int shift = 0; shift < 8; shift += bits, codes += width)
            for (int i = 0; i < width; i++)
                codes[i] |= (plane[run + i] >> shift & ((1 << bits) - 1)) << position;
    }
}

/* The reverse: fills the plane with the codes' bits from `position` up. */
ALWAYS_INLINE void plane_write(const uint8_t *restrict codes, uint8_t *restrict plane, int size, int width,
                               int bits, int position) {
    memset(plane, 0, size);
    for (int run = 0; run < size; run += width) {
#pragma GCC unroll 8
        for (int shift = 0; shift < 8; shift += bits, codes += width)
            for (int i = 0; i < width; i++)
                plane[run + i] |= (codes[i] >> position & ((1 << bits) - 1)) << shift;
    }
}
