/* The matmul tiles for f32, f16, bf16 and f8_e4m3 weights. There is little to unpack, so it is the sums that
 * stay in registers. */
#pragma once

#include "backend/cpu/vector/unpack.h"

enum {
    /* Batch rows and vectors of outputs whose sums are in registers at once. */
    MANY_ROWS = REGISTERS * 3 / 8,
    MANY_VECTORS = 2,
    FEW_ROWS = MIN(REGISTERS * 3 / 4 / PANEL_VECTORS, 4),
};

/* A BLOCK of a panel's weights. */
typedef struct float_weights {
    const uint8_t *bytes;
    size_t to_second; /* band */
    tensor_type type;
} float_weights;

ALWAYS_INLINE size_t float_size(tensor_type type) {
    return type == TYPE_F32 ? 4 : type == TYPE_F8_E4M3 ? 1 : 2;
}

ALWAYS_INLINE vf load_weights(float_weights w, size_t k, size_t out) {
    const uint8_t *at = w.bytes + out / BAND * w.to_second + (k * BAND + out % BAND) * float_size(w.type);
    if (w.type == TYPE_F8_E4M3)
        return vf_mul(vf_load_f8(at - out % BAND, out % BAND), vf_set(F8_E4M3_FACTOR));
    return w.type == TYPE_F32   ? vf_load(at)
           : w.type == TYPE_F16 ? vf_load_f16(at)
                                : vf_from_bits(vi_left(vi_load_u16(at), 16));
}

ALWAYS_INLINE void prefetch_weights(float_weights w, size_t k) {
    if (w.type == TYPE_F8_E4M3 && k % 4)
        return;
    prefetch_ahead(w.bytes + k * BAND * float_size(w.type), 1);
    prefetch_ahead(w.bytes + k * BAND * float_size(w.type) + w.to_second, 1);
}

/* `rows` rows times `vectors` vectors of outputs from `out` on. */
ALWAYS_INLINE void add_floats(float (*sums)[PANEL], float_weights w, const float_block *a, int rows,
                              size_t out, int vectors, bool prefetch) {
    vf results[MANY_ROWS][PANEL_VECTORS];
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int v = 0; v < vectors; v++)
            results[row][v] = vf_set(0);
    }
#pragma GCC unroll 4
    for (size_t k = 0; k < BLOCK; k++) {
        if (prefetch)
            prefetch_weights(w, k);
        /* The loop order keeps the smaller of the two operands in registers. */
        UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            int row = rows > vectors ? i / vectors : i % rows, v = rows > vectors ? i % vectors : i / rows;
            results[row][v] =
                vf_fma(load_weights(w, k, out + v * LANES), vf_set(a[row].values[k]), results[row][v]);
            V_OPAQUE(results[row][v]);
        }
    }
    UNROLL
    for (int row = 0; row < rows; row++) {
        UNROLL
        for (int v = 0; v < vectors; v++) {
            float *sum = sums[row] + out + v * LANES;
            vf_store(sum, vf_add(vf_load(sum), results[row][v]));
        }
    }
}

/* Not inlined: every type's tile shares this one. */
__attribute__((noinline)) static void add_many_floats(float (*sums)[PANEL], const float *weights,
                                                      const float_block *a, int rows) {
    float_weights w = {(const uint8_t *)weights, BLOCK * BAND * sizeof *weights, TYPE_F32};
    int row = 0;
    for (; row + MANY_ROWS <= rows; row += MANY_ROWS)
        for (size_t out = 0; out < PANEL; out += MANY_VECTORS * LANES)
            add_floats(sums + row, w, a + row, MANY_ROWS, out, MANY_VECTORS, false);
    for (; row + 4 <= rows; row += 4)
        for (size_t out = 0; out < PANEL; out += MANY_VECTORS * LANES)
            add_floats(sums + row, w, a + row, 4, out, MANY_VECTORS, false);
    for (; row < rows; row++)
        add_floats(sums + row, w, a + row, 1, 0, PANEL_VECTORS, false);
}

/* Many rows share one widening of the weights. */
ALWAYS_INLINE void add_widened(float (*sums)[PANEL], float_weights w, const float_block *a, int rows) {
    _Alignas(64) float wide[2][BLOCK][BAND];
    for (size_t k = 0; k < BLOCK; k++) {
        prefetch_weights(w, k);
        UNROLL
        for (size_t out = 0; out < PANEL; out += LANES)
            vf_store(&wide[out / BAND][k][out % BAND], load_weights(w, k, out));
    }
    add_many_floats(sums, (const float *)wide, a, rows);
}

ALWAYS_INLINE void tile_float(const matrix *m, int panel, const float_block *a, int rows,
                              float (*sums)[PANEL], tensor_type type) {
    float_weights w = {matrix_band(m, panel, 0), (size_t)m->panels * m->band_bytes, type};
    for (int block = 0; block < m->blocks; block++, a += rows, w.bytes += BLOCK * BAND * float_size(type)) {
        if (rows >= MANY_ROWS) {
            add_widened(sums, w, a, rows);
            continue;
        }
        int row = 0;
        for (; row + FEW_ROWS <= rows; row += FEW_ROWS)
            add_floats(sums + row, w, a + row, FEW_ROWS, 0, PANEL_VECTORS, true);
        for (; FEW_ROWS > 2 && row + 2 <= rows; row += 2)
            add_floats(sums + row, w, a + row, 2, 0, PANEL_VECTORS, true);
        for (; row < rows; row++)
            add_floats(sums + row, w, a + row, 1, 0, PANEL_VECTORS, true);
    }
}

static void tile_f32(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    tile_float(m, panel, input, rows, sums, TYPE_F32);
}

static void tile_f16(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    tile_float(m, panel, input, rows, sums, TYPE_F16);
}

static void tile_bf16(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    tile_float(m, panel, input, rows, sums, TYPE_BF16);
}

static void tile_f8_e4m3(const matrix *m, int panel, const void *input, int rows, float (*sums)[PANEL]) {
    tile_float(m, panel, input, rows, sums, TYPE_F8_E4M3);
}
