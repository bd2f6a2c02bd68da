/* A pass multiplies AMX_ROWS rows by PASS_BANDS bands of a chunk, and keeps its sums in vector registers. It
 * takes a step for each group. The steps are pipelined across passes: while the vector units scale one
 * group's dot products, AMX stores a later group's and computes a later one's still. */
#include "backend/cpu/amx.h"

#include "backend/cpu/vector/x86.h"

#include "backend/cpu/vector/amx.h"
#include "backend/cpu/vector/unpack.h"

enum {
    AMX_ROWS = 16, /* batch rows in a tile register */
    PASS_BANDS = 1,
    STORE_AHEAD = 2, /* steps between storing a group's dot products and reading them */
    DOT_AHEAD = 4,   /* steps between computing and reading them */
    RING = 4,        /* groups whose stored dot products there is room for */
};

typedef vi group_dots[PASS_BANDS][AMX_ROWS];

typedef struct amx_pass {
    const int8_block *a;
    int row, band;
} amx_pass;

/* Tiles 0 to 3 hold dot products, 4 and 5 inputs, and 6 and 7 weights. */
static void configure(int depth, int rows) {
    tile_config config = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        config.rows[tile] = (uint8_t)(tile < 6 ? rows : depth / 4);
        config.row_bytes[tile] = (uint16_t)(tile == 4 || tile == 5 ? depth : 4 * BAND);
    }
    tile_configure(&config);
}

bool amx_suits(int rows, int group) {
    return group == BLOCK && rows >= AMX_ROWS && 8 * rows >= 7 * ROUND_UP(rows, AMX_ROWS);
}

void amx_begin(int group) {
    configure(group, AMX_ROWS);
}

void amx_end(void) {
    tile_release();
}

#define MULTIPLY(sums, inputs, weights, levels)                                                              \
    do {                                                                                                     \
        tile_load(weights, levels);                                                                          \
        tile_zero(sums);                                                                                     \
        tile_dot(sums, inputs, weights);                                                                     \
    } while (0)

/* Tile registers are not renamed, so neighbouring groups take turns with them. */
ALWAYS_INLINE void start_dots(const weight_chunk *w, amx_pass p, size_t rows, int g, int group) {
    const int8_t *codes = p.a[g * group / BLOCK * rows].codes + g * group % BLOCK;
    const void *levels = w->levels[p.band][g * group / 4];
    if (g % 2)
        tile_load(5, codes);
    else
        tile_load(4, codes);
    if (PASS_BANDS == 2) {
        if (g % 2) {
            MULTIPLY(2, 5, 6, levels);
            MULTIPLY(3, 5, 7, w->levels[1][g * group / 4]);
        } else {
            MULTIPLY(0, 4, 6, levels);
            MULTIPLY(1, 4, 7, w->levels[1][g * group / 4]);
        }
    } else if (g % 4 == 0)
        MULTIPLY(0, 4, 6, levels);
    else if (g % 4 == 1)
        MULTIPLY(1, 5, 7, levels);
    else if (g % 4 == 2)
        MULTIPLY(2, 4, 6, levels);
    else
        MULTIPLY(3, 5, 7, levels);
}

ALWAYS_INLINE void store_dots(group_dots ring[RING], int g) {
    UNROLL
    for (int band = 0; band < PASS_BANDS; band++) {
        const int tile = (g * PASS_BANDS + band) % 4;
        vi *to = ring[g % RING][band];
        if (tile == 0)
            tile_store(0, to);
        else if (tile == 1)
            tile_store(1, to);
        else if (tile == 2)
            tile_store(2, to);
        else
            tile_store(3, to);
    }
}

ALWAYS_INLINE void add_offsets(vf results[AMX_ROWS][PASS_BANDS], const weight_chunk *w, amx_pass p,
                               size_t rows, int g, int group) {
    const int8_block *a = p.a + g * group / BLOCK * rows;
    __asm__ volatile("" : "+r"(a));
    UNROLL
    for (int i = 0; i < AMX_ROWS * PASS_BANDS; i++) {
        const int row = i / PASS_BANDS, band = i % PASS_BANDS;
        vf total = vf_set(group == BLOCK ? a[row].total : a[row].half_totals[g % 2]);
        results[row][band] =
            vf_fma(vf_load(w->offsets[g] + (p.band + band) * BAND), total, results[row][band]);
        V_OPAQUE(results[row][band]);
    }
}

ALWAYS_INLINE void add_dots(vf results[AMX_ROWS][PASS_BANDS], group_dots dots, const weight_chunk *w,
                            amx_pass p, size_t rows, int g, int group) {
    const int8_block *a = p.a + g * group / BLOCK * rows;
    __asm__ volatile("" : "+r"(a));
    UNROLL
    for (int i = 0; i < AMX_ROWS * PASS_BANDS; i++) {
        const int row = i / PASS_BANDS, band = i % PASS_BANDS;
        vf step = vf_mul(vf_load(w->steps[g] + (p.band + band) * BAND), vf_set(a[row].scale));
        results[row][band] = vf_fma(vf_from_int(dots[band][row]), step, results[row][band]);
        V_OPAQUE(results[row][band]);
    }
}

/* The last rows overlap the ones before them, so that a tile never reads past the input. */
ALWAYS_INLINE amx_pass pass_number(int index, const int8_block *input, int rows) {
    int row = MIN(index * PASS_BANDS / 2 * AMX_ROWS, rows - AMX_ROWS);
    return (amx_pass){input + row, row, index * PASS_BANDS % 2};
}

ALWAYS_INLINE void add_chunk(const weight_chunk *w, const int8_block *input, int rows, float (*sums)[PANEL],
                             int group, offset_order order) {
    const int groups = CHUNK_BLOCKS * BLOCK / group, passes = CEIL_DIV(rows, AMX_ROWS) * 2 / PASS_BANDS;
    const size_t fetch_step = CEIL_DIV(w->next_bytes, (size_t)passes * groups * PASS_BANDS);
    const ptrdiff_t to_second = w->next[1] - w->next[0];
    const uint8_t *fetch = w->next[0];
    group_dots ring[RING];
    amx_pass p = pass_number(0, input, rows);
    UNROLL
    for (int g = 0; g < DOT_AHEAD; g++) {
        if (g >= DOT_AHEAD - STORE_AHEAD)
            store_dots(ring, g - (DOT_AHEAD - STORE_AHEAD));
        start_dots(w, p, (size_t)rows, g, group);
    }
    for (int index = 0; index < passes; index++) {
        const amx_pass next = pass_number(index + 1, input, rows);
        vf results[AMX_ROWS][PASS_BANDS];
        UNROLL
        for (int i = 0; i < AMX_ROWS * PASS_BANDS; i++)
            results[i / PASS_BANDS][i % PASS_BANDS] =
                vf_load(sums[p.row + i / PASS_BANDS] + (p.band + i % PASS_BANDS) * BAND);
        if (order == OFFSETS_FIRST) {
#pragma GCC unroll 2
            for (int g = 0; g < groups; g++)
                add_offsets(results, w, p, (size_t)rows, g, group);
        }
        UNROLL
        for (int g = 0; g < groups; g++) {
            store_dots(ring, g + STORE_AHEAD);
            start_dots(w, g + DOT_AHEAD < groups ? p : next, (size_t)rows, (g + DOT_AHEAD) % groups, group);
            UNROLL
            for (int i = 0; i < PASS_BANDS; i++, fetch += fetch_step) {
                __builtin_prefetch(fetch, 0, 2);
                __builtin_prefetch(fetch + to_second, 0, 2);
            }
            if (order == OFFSETS_EACH)
                add_offsets(results, w, p, (size_t)rows, g, group);
            add_dots(results, ring[g % RING], w, p, (size_t)rows, g, group);
        }
        const int repeated = index * PASS_BANDS / 2 * AMX_ROWS - p.row;
        UNROLL
        for (int i = 0; i < AMX_ROWS * PASS_BANDS; i++)
            if (i / PASS_BANDS >= repeated)
                vf_store(sums[p.row + i / PASS_BANDS] + (p.band + i % PASS_BANDS) * BAND,
                         results[i / PASS_BANDS][i % PASS_BANDS]);
        p = next;
    }
}

void amx_add_chunk(const weight_chunk *w, const int8_block *input, int rows, float (*sums)[PANEL]) {
    if (w->group < BLOCK && w->order == OFFSETS_NONE)
        add_chunk(w, input, rows, sums, BLOCK / 2, OFFSETS_NONE);
    else if (w->group < BLOCK)
        add_chunk(w, input, rows, sums, BLOCK / 2, OFFSETS_FIRST);
    else if (w->order == OFFSETS_NONE)
        add_chunk(w, input, rows, sums, BLOCK, OFFSETS_NONE);
    else if (w->order == OFFSETS_EACH)
        add_chunk(w, input, rows, sums, BLOCK, OFFSETS_EACH);
    else
        add_chunk(w, input, rows, sums, BLOCK, OFFSETS_FIRST);
}

uint64_t amx_multiply_add(uint64_t rounds, uint32_t *sink) {
    enum {
        SIDE = 16,
        DEPTH = 64,
    };
    /* Random operands: a core that multiplies zeros draws less power, and may run faster. */
    uint64_t seed = *sink, words[SIDE * DEPTH / 8];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = random_next(&seed);
    configure(DEPTH, SIDE);
    tile_load(4, words);
    tile_load(6, words);
    rounds = CEIL_DIV(rounds, 8); /* a round here takes about as long as eight of the vector tiers' */
    for (uint64_t round = 0; round < rounds; round++) {
        tile_dot(0, 4, 6);
        tile_dot(1, 4, 6);
        tile_dot(2, 4, 6);
        tile_dot(3, 4, 6);
    }
    tile_store(0, words);
    tile_release();
    *sink = (uint32_t)words[0];
    return rounds * 4 * SIDE * SIDE * DEPTH;
}
