/* The codebooks as kernels keep them in shared memory: a word for each index, ready for decode.cuh. */
#pragma once

#include "backend/cuda/kernels/layouts.cuh"

LAYOUT_FUNCTION int codebook_words(int type) {
    return layout_of(type).has_codebook() ? 1 << layout_of(type).bits : 0;
}

/* Where a type's codebook starts in all_codebooks. The two IQ1 types share theirs. */
LAYOUT_FUNCTION int codebook_start(int type) {
    int start = 0;
    for (int before = 0; before < (type == TYPE_IQ1_M ? TYPE_IQ1_S : type); before++)
        start += before == TYPE_IQ1_M ? 0 : codebook_words(before);
    return start;
}

struct codebook_table {
    alignas(16) uint32_t words[codebook_start(TYPE_LIMIT)] = {};

    /* Each coordinate goes to its nibble. */
    template <int Count> LAYOUT_FUNCTION void add_grid_8(tensor_type type, const uint16_t (&grid)[Count]) {
        for (int index = 0, start = codebook_start(type); index < Count; index++)
            for (int i = 0; i < 8; i++)
                words[start + index] |= (uint32_t)(grid[index] >> 2 * i & 3)
                                        << 4 * nibble_of(CODES_GRID_8, i);
    }

    /* Each magnitude becomes a byte, in quarters. */
    template <int Count> LAYOUT_FUNCTION void add_grid_4(tensor_type type, const uint16_t (&grid)[Count]) {
        for (int index = 0, start = codebook_start(type); index < Count; index++)
            for (int i = 0; i < 4; i++) {
                int value = type == TYPE_IQ3_S ? iq3_s_value(grid[index], i) : iq3_xxs_value(grid[index], i);
                words[start + index] |= (uint32_t)(4 * value) << 8 * i;
            }
    }

    /* Each digit becomes a nibble, the lowest first. */
    LAYOUT_FUNCTION void add_trits(tensor_type type) {
        for (int index = 0, start = codebook_start(type); index < 256; index++)
            for (int i = 0, rest = index; i < 5; i++, rest /= 3)
                words[start + index] |= (uint32_t)(rest % 3) << 4 * i;
    }

    LAYOUT_FUNCTION codebook_table() {
        add_grid_8(TYPE_IQ1_S, iq1_grid);
        add_grid_8(TYPE_IQ2_XXS, iq2_xxs_grid);
        add_grid_8(TYPE_IQ2_XS, iq2_xs_grid);
        add_grid_8(TYPE_IQ2_S, iq2_s_grid);
        add_grid_4(TYPE_IQ3_XXS, iq3_xxs_grid);
        add_grid_4(TYPE_IQ3_S, iq3_s_grid);
        add_trits(TYPE_TQ1_0);
    }
};

FORMAT_TABLE codebook_table all_codebooks;
