/* Multiplying unpacked weights on AMX's tile registers. AMX gives each block's integer dot products, and
 * AVX-512 scales and adds them in the order of kernels_c.c, so the bits are those of every other tier. */
#pragma once

#include "backend/cpu/kernels.h"

enum {
    AMX_ROWS = 16, /* batch rows in a tile register */
    CHUNK_BLOCKS = 8,
};

/* Where the offsets' terms come in a sum: see add_block() in kernels_c.c. */
typedef enum offset_order {
    OFFSETS_NONE,
    OFFSETS_EACH,  /* a block's offset, then its codes */
    OFFSETS_FIRST, /* all of the chunk's offsets, then all of its codes */
} offset_order;

/* CHUNK_BLOCKS of a panel's weights, with a byte for each level. */
typedef struct weight_chunk {
    _Alignas(64) int8_t levels[2][CHUNK_BLOCKS * BLOCK / 4][BAND][4]; /* [band][quad][output] */
    float steps[CHUNK_BLOCKS][PANEL], offsets[CHUNK_BLOCKS][PANEL];   /* [block][output] */
    offset_order order;
    const uint8_t *next[2]; /* what to prefetch of each band */
    size_t next_bytes;
} weight_chunk;

/* Calls of amx_add_chunk() stand between these two, on the same thread. */
void amx_begin(void);
void amx_end(void);

/* sums[row][output] += the chunk times at least AMX_ROWS rows. `input` is [block][row]. */
void amx_add_chunk(const weight_chunk *w, const int8_block *input, int rows, float (*sums)[PANEL]);

/* See kernels.multiply_add. */
uint64_t amx_multiply_add(uint64_t rounds, uint32_t *sink);
