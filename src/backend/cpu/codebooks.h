/* The codebooks of quant/grids.h, rearranged for the vector kernels. */
#pragma once

#include <stdint.h>

/* Where each codebook begins in the two tables. */
enum {
    BOOK_IQ2_XXS = 0,
    BOOK_IQ2_XS = BOOK_IQ2_XXS + 256,
    BOOK_IQ2_S = BOOK_IQ2_XS + 512,
    BOOK_IQ1 = BOOK_IQ2_S + 1024,
    BOOK_IQ3_XXS = BOOK_IQ1 + 2048,
    BOOK_IQ3_S = BOOK_IQ3_XXS + 256,
    BOOK_POINTS = BOOK_IQ3_S + 512,
};

typedef struct codebook_tables {
    /* Byte i of a point holds coordinate i. For IQ1 and IQ2 it also holds coordinate i + 4, in its high
     * nibble. IQ3's coordinates are doubled, which leaves the lowest bit for a sign. */
    _Alignas(64) uint32_t words[BOOK_POINTS];
    /* The same in 16 bits: the upper half of the word, shifted left by 2 (IQ3: 4), fills the gaps of the
     * lower.
     */
    uint16_t folded[BOOK_POINTS];
} codebook_tables;

extern codebook_tables codebooks;

/* Fills `codebooks`, the first time that any thread calls it. */
void codebooks_prepare(void);
