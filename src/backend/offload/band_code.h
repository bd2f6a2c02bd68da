/* How to read a row's stored blocks back out of the CPU's packed bands. It lets a GPU stream the one copy of
 * a matrix that the host holds, without knowing how each type is packed.
 *
 * A band interleaves the same field, of 1, 2 or 4 bytes, of BAND_ROWS rows. A "unit" is one stored block, or
 * 32 floats. Packing moves each bit of a row's unit to another place and may flip it, so each 32-bit word of
 * the stored unit is the union of a few rotated and masked fields. C and CUDA both include this. */
#pragma once

#include "base/util.h"

enum {
    BAND_ROWS = 16,
    BAND_CODE_WORDS = 64,
    BAND_CODE_TERMS = BAND_CODE_WORDS * 32,
};

typedef struct band_term {
    uint16_t at;      /* of the first row's field, in bytes from the packed unit's start */
    uint8_t size;     /* of the field */
    uint8_t rotation; /* to the left */
    uint32_t mask;
} band_term;

typedef struct band_word {
    uint16_t first_term, term_count;
    uint32_t flips;
} band_word;

typedef struct band_code {
    int unit_bytes; /* of one row */
    band_word words[BAND_CODE_WORDS];
    band_term terms[BAND_CODE_TERMS];
} band_code;

/* The last word of a unit may reach past its end, and is zero there. */
HOST_AND_DEVICE uint32_t band_read_word(const band_code *code, const uint8_t *unit, int row, int index) {
    band_word word = code->words[index];
    uint32_t bits = word.flips;
    for (int i = 0; i < word.term_count; i++) {
        band_term term = code->terms[word.first_term + i];
        int at = term.at + row * term.size;
        uint32_t field = ((const uint32_t *)unit)[at / 4] >> at % 4 * 8;
        bits ^= (field << term.rotation | field >> (-term.rotation & 31)) & term.mask;
    }
    return bits;
}
