/* A pass multiplies AMX_ROWS rows by one band of a chunk, and keeps its sums in vector registers.
 *
 * While AMX instructions are in flight, the core runs one 512-bit multiply-add a cycle, not two. So a pass
 * starts all of its tile products first, beside the offsets' terms, and scales most of the dot products after
 * the last one is stored. */
#include "backend/cpu/amx.h"

#include "backend/cpu/vector/x86.h"

#include "backend/cpu/vector/amx.h"
#include "backend/cpu/vector/unpack.h"

enum {
    SUM_TILES = 4, /* tile registers 0 to 3 hold dot products, 4 and 5 inputs, and 6 and 7 weights */
};

typedef vi block_dots[AMX_ROWS];

typedef struct amx_pass {
    const int8_block *const *inputs; /* the first row of each block */
    const int8_t *levels;
    const float *steps, *offsets;
} amx_pass;

static void configure(int depth) {
    tile_config config = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        config.rows[tile] = (uint8_t)(tile < 6 ? AMX_ROWS : depth / 4);
        config.row_bytes[tile] = (uint16_t)(tile == 4 || tile == 5 ? depth : 4 * BAND);
    }
    tile_configure(&config);
}

void amx_begin(void) {
    configure(BLOCK);
}

void amx_end(void) {
    tile_release();
}

#define MULTIPLY(sum_tile, input_tile, weight_tile, codes, levels)                                           \
    do {                                                                                                     \
        tile_load(input_tile, codes);                                                                        \
        tile_load(weight_tile, levels);                                                                      \
        tile_zero(sum_tile);                                                                                 \
        tile_dot(sum_tile, input_tile, weight_tile);                                                         \
    } while (0)

/* Tile registers are not renamed, so neighbouring blocks take turns with them. */
ALWAYS_INLINE void start_dots(amx_pass p, int block) {
    __asm__ volatile("" : "+r"(p.levels)); /* or the compiler computes every address early, and spills them */
    const int8_t *codes = p.inputs[block]->codes, *levels = p.levels + block * BLOCK * BAND;
    if (block % SUM_TILES == 0)
        MULTIPLY(0, 4, 6, codes, levels);
    else if (block % SUM_TILES == 1)
        MULTIPLY(1, 5, 7, codes, levels);
    else if (block % SUM_TILES == 2)
        MULTIPLY(2, 4, 6, codes, levels);
    else
        MULTIPLY(3, 5, 7, codes, levels);
}

ALWAYS_INLINE void store_dots(block_dots *dots, int block) {
    __asm__ volatile("" : "+r"(dots));
    if (block % SUM_TILES == 0)
        tile_store(0, dots[block]);
    else if (block % SUM_TILES == 1)
        tile_store(1, dots[block]);
    else if (block % SUM_TILES == 2)
        tile_store(2, dots[block]);
    else
        tile_store(3, dots[block]);
}

ALWAYS_INLINE void add_offsets(vf results[AMX_ROWS], amx_pass p, int block) {
    const int8_block *a = p.inputs[block];
    __asm__ volatile("" : "+r"(a));
    UNROLL
    for (int row = 0; row < AMX_ROWS; row++) {
        results[row] = vf_fma(vf_load(p.offsets + block * PANEL), vf_set(a[row].total), results[row]);
        V_OPAQUE(results[row]);
    }
}

ALWAYS_INLINE void add_dots(vf results[AMX_ROWS], const block_dots dots, amx_pass p, int block) {
    const int8_block *a = p.inputs[block];
    __asm__ volatile("" : "+r"(a));
    UNROLL
    for (int row = 0; row < AMX_ROWS; row++) {
        vf step = vf_mul(vf_load(p.steps + block * PANEL), vf_set(a[row].scale));
        results[row] = vf_fma(vf_from_int(dots[row]), step, results[row]);
        V_OPAQUE(results[row]);
    }
}

/* What the passes prefetch as they go: later weights into L2, and the next pass's inputs into L1. */
typedef struct prefetcher {
    const uint8_t *weights;
    ptrdiff_t to_second, step;
    const int8_block *inputs;
    size_t rows;
} prefetcher;

ALWAYS_INLINE void prefetch_some(prefetcher *ahead) {
    __builtin_prefetch(ahead->weights, 0, 2);
    __builtin_prefetch(ahead->weights + ahead->to_second, 0, 2);
    ahead->weights += ahead->step;
    UNROLL
    for (int row = 0; row < AMX_ROWS / 2; row++) /* the other band's pass takes the other half */
        __builtin_prefetch(ahead->inputs + row);
    ahead->inputs += ahead->rows;
}

/* Step i starts block i's product, and stores the one that last used its tile register. Scaling begins when
 * `overlap` of the stores are still to come. */
ALWAYS_INLINE void run_pass(vf results[AMX_ROWS], amx_pass p, prefetcher *ahead, offset_order order) {
    const int overlap = order == OFFSETS_FIRST ? 1 : 3, before = CHUNK_BLOCKS + SUM_TILES - overlap;
    block_dots dots[CHUNK_BLOCKS];
    UNROLL
    for (int step = 0; step < before + CHUNK_BLOCKS; step++) {
        if (step >= SUM_TILES && step < CHUNK_BLOCKS + SUM_TILES)
            store_dots(dots, step - SUM_TILES);
        if (step < CHUNK_BLOCKS)
            start_dots(p, step);
        UNROLL
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            if (order == OFFSETS_FIRST && block * before / CHUNK_BLOCKS == step)
                add_offsets(results, p, block);
        if (step < before)
            continue;
        prefetch_some(ahead);
        if (order == OFFSETS_EACH)
            add_offsets(results, p, step - before);
        add_dots(results, dots[step - before], p, step - before);
    }
}

ALWAYS_INLINE void add_chunk(const weight_chunk *w, const int8_block *input, int rows, float (*sums)[PANEL],
                             offset_order order) {
    const int passes = 2 * CEIL_DIV(rows, AMX_ROWS);
    prefetcher ahead = {w->next[0], w->next[1] - w->next[0],
                        (ptrdiff_t)CEIL_DIV(w->next_bytes, (size_t)passes * CHUNK_BLOCKS), NULL,
                        (size_t)rows};
    for (int index = 0; index < passes; index++) {
        /* The last rows overlap the ones before them, so that a tile never reads past the input. */
        const int band = index % 2, fresh = index / 2 * AMX_ROWS, first = MIN(fresh, rows - AMX_ROWS);
        const int8_block *inputs[CHUNK_BLOCKS];
        UNROLL
        for (int block = 0; block < CHUNK_BLOCKS; block++)
            inputs[block] = input + (size_t)block * rows + first;
        amx_pass p = {inputs, w->levels[band][0][0], w->steps[0] + band * BAND, w->offsets[0] + band * BAND};
        __asm__ volatile("" : "+r"(p.steps), "+r"(p.offsets) : "r"(inputs) : "memory");
        ahead.inputs =
            input + (first + AMX_ROWS < rows ? first + AMX_ROWS : CHUNK_BLOCKS * rows) + band * AMX_ROWS / 2;
        vf results[AMX_ROWS];
        UNROLL
        for (int row = 0; row < AMX_ROWS; row++)
            results[row] = vf_load(sums[first + row] + band * BAND);
        run_pass(results, p, &ahead, order);
        UNROLL
        for (int row = 0; row < AMX_ROWS; row++)
            if (row >= fresh - first)
                vf_store(sums[first + row] + band * BAND, results[row]);
    }
}

void amx_add_chunk(const weight_chunk *w, const int8_block *input, int rows, float (*sums)[PANEL]) {
    if (w->order == OFFSETS_NONE)
        add_chunk(w, input, rows, sums, OFFSETS_NONE);
    else if (w->order == OFFSETS_EACH)
        add_chunk(w, input, rows, sums, OFFSETS_EACH);
    else
        add_chunk(w, input, rows, sums, OFFSETS_FIRST);
}

uint64_t amx_multiply_add(uint64_t rounds, uint32_t *sink) {
    enum {
        DEPTH = 64,
    };
    /* Random operands: a core that multiplies zeros draws less power, and may run faster. */
    uint64_t seed = *sink, words[AMX_ROWS * DEPTH / 8];
    for (size_t i = 0; i < COUNT_OF(words); i++)
        words[i] = random_next(&seed);
    configure(DEPTH);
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
    return rounds * 4 * AMX_ROWS * BAND * DEPTH;
}
