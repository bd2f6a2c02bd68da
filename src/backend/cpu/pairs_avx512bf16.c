/* A tile for bf16 weights that rounds its inputs to bf16 too, and so takes two products a lane and
 * instruction. On inputs that are already rounded it gives the plain tile's bits, save that subnormal numbers
 * count as zero. */
#include "backend/cpu/vector/x86.h"

#include "backend/cpu/vector/unpack.h"

enum {
    PAIRS = BLOCK / 2,
    MOST_ROWS = 12,
};

/* A BLOCK of a panel's weights. The instruction adds a pair's high product first, so each pair is swapped. */
typedef vi paired_weights[PAIRS][PANEL_VECTORS];

static void pair(const float *in, int blocks, pair_block *out, size_t stride) {
    for (int block = 0; block < blocks; block++, in += BLOCK, out += stride) {
        vi rounded = (vi)_mm512_cvtne2ps_pbh(vf_load(in + LANES), vf_load(in));
        _mm512_storeu_si512(out, _mm512_rol_epi32(rounded, 16));
    }
}

/* Interleaves two neighbouring columns of a band into pairs. */
ALWAYS_INLINE vi pair_weights(const uint8_t *columns) {
    const vi lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    prefetch_ahead(columns, 1);
    return _mm512_permutexvar_epi16(vi_or(vi_left(lanes, 16), vi_add(lanes, vi_set(BAND))), vi_load(columns));
}

/* Returns `rows`. With `stored`, this also fills `w`, so that fetching the weights overlaps the arithmetic.
 */
ALWAYS_INLINE int add_pairs(float (*sums)[PANEL], paired_weights w, const uint8_t *const *stored,
                            const pair_block *a, int rows) {
    vf results[MOST_ROWS][PANEL_VECTORS];
    UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        results[i / PANEL_VECTORS][i % PANEL_VECTORS] = vf_set(0);
#pragma GCC unroll 2
    for (size_t k = 0; k < PAIRS; k++) {
        vi weights[PANEL_VECTORS];
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            if (stored)
                w[k][v] = pair_weights(stored[v] + k * sizeof(vi));
            weights[v] = w[k][v];
        }
        UNROLL
        for (int row = 0; row < rows; row++) {
            vi inputs = vi_set(a[row].pairs[k]);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                results[row][v] = _mm512_dpbf16_ps(results[row][v], (__m512bh)weights[v], (__m512bh)inputs);
        }
    }
    UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++) {
        float *sum = sums[0] + i * LANES;
        vf_store(sum, vf_add(vf_load(sum), results[i / PANEL_VECTORS][i % PANEL_VECTORS]));
    }
    return rows;
}

/* Takes as many of the rows as suit one pass, and returns how many. */
ALWAYS_INLINE int add_some(float (*sums)[PANEL], paired_weights w, const uint8_t *const *stored,
                           const pair_block *a, int rows) {
    if (rows >= MOST_ROWS && rows != 16) /* 16 is better cut evenly */
        return add_pairs(sums, w, stored, a, MOST_ROWS);
    if (rows >= 8)
        return add_pairs(sums, w, stored, a, 8);
    if (rows >= 4)
        return add_pairs(sums, w, stored, a, 4);
    return rows >= 2 ? add_pairs(sums, w, stored, a, 2) : add_pairs(sums, w, stored, a, 1);
}

static void tile_pairs(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    const pair_block *a = input;
    const uint8_t *stored[PANEL_VECTORS] = {matrix_band(m, panel, 0), matrix_band(m, panel, 1)};
    for (int block = 0; block < m->blocks; block++, a += rows) {
        paired_weights w;
        for (int row = add_some(sums, w, stored, a, rows); row < rows;)
            row += add_some(sums + row, w, NULL, a + row, rows - row);
        for (int v = 0; v < PANEL_VECTORS; v++)
            stored[v] += PAIRS * sizeof(vi);
    }
}

void kernels_use_pairs(kernels *table) {
    table->pair = pair;
    table->tiles[TYPE_BF16] = tile_pairs;
}
