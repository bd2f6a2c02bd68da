/* Derives a type's band_code by watching where packing puts each bit, so that a layout is stated only once.
 */
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/pack.h"

enum {
    MOST_UNIT_BYTES = BAND_CODE_WORDS * 4,
    BIT_NUMBER_BITS = 11, /* enough to number a unit's bits */
    ROW_NUMBER_BITS = 4,
};

_Static_assert((int)BAND == BAND_ROWS && 8 * MOST_UNIT_BYTES == 1 << BIT_NUMBER_BITS, "see band_code.h");

/* A matrix of one panel by one unit. */
typedef struct probe {
    const kernels *tier;
    tensor source;
    int unit_bytes;
    uint8_t rows[PANEL * MOST_UNIT_BYTES];
    uint8_t flips[BAND * MOST_UNIT_BYTES]; /* a band of zeros, packed */
    /* For the first two rows: the packed bit that each stored bit becomes. */
    int places[2][8 * MOST_UNIT_BYTES];
    uint16_t sources[BAND * 8 * MOST_UNIT_BYTES]; /* for each packed bit: its row and its stored bit */
    piece_room room;
} probe;

/* Returns the first band. */
static const uint8_t *pack_rows(probe *p) {
    matrix m;
    matrix_plan(&m, &p->source, p->tier);
    return matrix_pack_piece(&m, 0, 0, p->tier, &p->room).packed;
}

static int bit_of(const uint8_t *bytes, int index) {
    return bytes[index / 8] >> index % 8 & 1;
}

/* Round n sets the stored bits whose number has bit n, so the rounds spell each packed bit's source. */
static void trace_bits(probe *p) {
    int row_bits = 8 * p->unit_bytes;
    memcpy(p->flips, pack_rows(p), (size_t)BAND * p->unit_bytes);
    for (int round = 0; round < BIT_NUMBER_BITS + ROW_NUMBER_BITS; round++) {
        memset(p->rows, 0, sizeof p->rows);
        for (int i = 0; i < BAND * row_bits; i++)
            p->rows[i / 8] |= ((i / row_bits << BIT_NUMBER_BITS | i % row_bits) >> round & 1) << i % 8;
        const uint8_t *band = pack_rows(p);
        for (int i = 0; i < BAND * row_bits; i++)
            p->sources[i] |= (bit_of(band, i) ^ bit_of(p->flips, i)) << round;
    }
    for (int i = 0; i < BAND * row_bits; i++)
        if (p->sources[i] >> BIT_NUMBER_BITS < 2)
            p->places[p->sources[i] >> BIT_NUMBER_BITS][p->sources[i] % (1 << BIT_NUMBER_BITS)] = i;
}

/* Bits of a word that come from one field by one rotation share a term. */
static bool add_bit(const probe *p, band_code *code, int bit) {
    int place = p->places[0][bit], size = (p->places[1][bit] - place) / 8, within = place % (8 * BAND);
    band_term wanted = {(uint16_t)((place - within) / 8), (uint8_t)size, (bit - within) & 31, 0};
    band_word *word = &code->words[bit / 32];
    if (bit >= 32 && bit % 32 == 0)
        word->first_term = word[-1].first_term + word[-1].term_count;
    band_term *term = &code->terms[word->first_term], *end = term + word->term_count;
    while (term < end && (term->at != wanted.at || term->rotation != wanted.rotation))
        term++;
    if (term == end) {
        *term = wanted;
        word->term_count++;
    }
    term->mask |= 1u << bit % 32;
    word->flips |= (uint32_t)bit_of(p->flips, place) << bit % 32;
    return (size == 1 || size == 2 || size == 4) && within < 8 * size;
}

static bool reads_back(probe *p, const band_code *code) {
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof p->rows; i++)
        p->rows[i] = (uint8_t)random_next(&seed);
    const uint8_t *band = pack_rows(p);
    for (int i = 0; i < BAND * p->unit_bytes; i++) {
        int at = i % p->unit_bytes;
        if ((uint8_t)(band_read_word(code, band, i / p->unit_bytes, at / 4) >> at % 4 * 8) != p->rows[i])
            return false;
    }
    return true;
}

band_code *band_code_create(tensor_type type, const kernels *tier) {
    size_t values = (size_t)MAX(type_layout_of(type)->block_values, BLOCK),
           bytes = type_row_bytes(type, values);
    probe *p = aligned_alloc(_Alignof(probe), sizeof *p);
    band_code *code = calloc(1, sizeof *code);
    bool ok = p && code && bytes <= MOST_UNIT_BYTES;
    if (ok) {
        memset(p, 0, sizeof *p);
        p->tier = tier;
        p->source = (tensor){.type = type, .dims = {values, PANEL, 1, 1}, .data = p->rows};
        p->unit_bytes = code->unit_bytes = (int)bytes;
        trace_bits(p);
    }
    for (int bit = 0; ok && bit < 8 * p->unit_bytes; bit++)
        ok = add_bit(p, code, bit);
    ok = ok && reads_back(p, code);
    free(p);
    if (ok)
        return code;
    free(code);
    return NULL;
}
