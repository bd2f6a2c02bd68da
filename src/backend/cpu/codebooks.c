#include "backend/cpu/codebooks.h"

#include <pthread.h>

#include "base/util.h"
#include "quant/grids.h"

codebook_tables codebooks;

/* A coordinate of the grid has `bits` bits: 2 or 4. */
static void add_book(int first, const uint16_t *grid, size_t count, int bits) {
    for (size_t point = 0; point < count; point++) {
        uint32_t word = 0;
        for (int i = 0; i < 16 / bits; i++) {
            uint32_t coordinate = grid[point] >> bits * i & ((1u << bits) - 1);
            word |= coordinate << (i % 4 * 8 + (bits == 2 ? i / 4 * 4 : 1));
        }
        codebooks.words[first + point] = word;
        codebooks.folded[first + point] = (uint16_t)(word | word >> 16 << bits);
    }
}

static void fill(void) {
    add_book(BOOK_IQ2_XXS, iq2_xxs_grid, COUNT_OF(iq2_xxs_grid), 2);
    add_book(BOOK_IQ2_XS, iq2_xs_grid, COUNT_OF(iq2_xs_grid), 2);
    add_book(BOOK_IQ2_S, iq2_s_grid, COUNT_OF(iq2_s_grid), 2);
    add_book(BOOK_IQ1, iq1_grid, COUNT_OF(iq1_grid), 2);
    add_book(BOOK_IQ3_XXS, iq3_xxs_grid, COUNT_OF(iq3_xxs_grid), 4);
    add_book(BOOK_IQ3_S, iq3_s_grid, COUNT_OF(iq3_s_grid), 4);
}

void codebooks_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill);
}
