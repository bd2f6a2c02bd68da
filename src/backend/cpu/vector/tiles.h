/* The matmul tiles. A block of weights is unpacked into registers once and stays there while the batch's rows
 * stream past, so one loop serves one row and many, and reads each weight once. */
#pragma once

#include <string.h>

#include "backend/cpu/vector/unpack.h"

enum {
    MOST_VECTORS = REGISTERS / 16, /* of weight rows at a time: each takes a dozen registers */
    MOST_ROWS = DOT_CHAINS,
    PREFETCH_AHEAD = 2560, /* bytes; the hardware's prefetcher stops at each 4 KiB boundary */
};

ALWAYS_INLINE void prefetch_ahead(const uint8_t *at, int bytes) {
    UNROLL
    for (int line = 0; line < bytes; line += 64)
        __builtin_prefetch(at + PREFETCH_AHEAD + line);
}

ALWAYS_INLINE vi broadcast_quad(const int8_t *codes, int q) {
    int32_t quad;
    memcpy(&quad, codes + 4 * q, sizeof quad);
    return vi_set(quad);
}

/* Without 32-bit running sums, full bytes would overflow, so they are multiplied a half at a time. */
ALWAYS_INLINE bool is_split(code_format f) {
    return 2 * 127 * f.largest > DOT_LIMIT;
}

typedef vi tile_sums[MOST_ROWS][2];

/* totals[row][v] = quads [first, first + count) of w[v] times those of a[row], and times weights[v]. */
ALWAYS_INLINE void dot_quads(tile_sums totals, const unpacked *w, int vectors, const int8_block *a, int rows,
                             int first, int count, int largest, int second_weight) {
    int fit = DOT_LIMIT / (2 * 127 * largest);
    int run = fit >= count ? count : fit >= 4 ? 4 : 2;
    tile_sums sums;
    UNROLL
    for (int i = 0; i < count; i++) {
        UNROLL
        for (int row = 0; row < rows; row++) {
            vi inputs = broadcast_quad(a[row].codes, first + i);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                vi codes = w[v].codes[first + i];
                sums[row][v] = i % run ? dot_add(sums[row][v], codes, inputs) : dot_start(codes, inputs);
                if (i % run == run - 1) {
                    vi total = dot_total(sums[row][v], v ? second_weight : 1);
                    totals[row][v] = i < run ? total : vi_add(totals[row][v], total);
                }
            }
        }
    }
}

/* kernels_c.c's add_group(), for each group of a block. Taking the center off in floats is exact. */
ALWAYS_INLINE void add_block(float (*sums)[PANEL], int out, const unpacked *w, int vectors,
                             const int8_block *a, int rows, code_format f) {
    vf results[MOST_ROWS][MOST_VECTORS];
    UNROLL
    for (int g = 0; g < BLOCK / f.group; g++) {
        tile_sums dots;
        if (is_split(f))
            dot_quads(dots, w, 2, a, rows, g * f.group / 4, f.group / 4, 15, 16);
        else
            dot_quads(dots, w, vectors, a, rows, g * f.group / 4, f.group / 4, f.largest, 1);
        UNROLL
        for (int row = 0; row < rows; row++) {
            vf input_sum = vf_set(f.group == BLOCK ? a[row].sum : a[row].half_sums[g]);
            UNROLL
            for (int v = 0; v < vectors; v++) {
                float *sum = &sums[row][out + v * LANES];
                vf term = vf_from_int(is_split(f) ? vi_add(dots[row][0], dots[row][1]) : dots[row][v]);
                if (f.center)
                    term = vf_fma(input_sum, vf_set((float)-f.center), term);
                term = vf_mul(term, w[v].steps[g]);
                if (f.has_offsets)
                    term = vf_fma(w[v].offsets[g], input_sum, term);
                results[row][v] = vf_fma(term, vf_set(a[row].scale), g ? results[row][v] : vf_load(sum));
                if (g == BLOCK / f.group - 1)
                    vf_store(sum, results[row][v]);
            }
        }
    }
}

ALWAYS_INLINE void split_codes(unpacked w[2]) {
    UNROLL
    for (int q = 0; q < QUADS; q++) {
        w[1].codes[q] = byte_bits(w[0].codes[q], 4, 4, 0);
        w[0].codes[q] = byte_bits(w[0].codes[q], 0, 4, 0);
    }
}

/* One BLOCK of a whole panel, times every row. */
ALWAYS_INLINE void add_part(float (*sums)[PANEL], const uint8_t *stored, size_t to_second, int part,
                            const int8_block *a, int rows, code_format f) {
    const int vectors = is_split(f) ? 1 : MOST_VECTORS, share = BAND * f.bytes / f.parts;
    const int rows_at_once = MAX(DOT_CHAINS / (is_split(f) ? 2 : vectors), 1);
    prefetch_ahead(stored + part * share, share);
    prefetch_ahead(stored + part * share + to_second, share);
    for (int out = 0; out < PANEL; out += vectors * LANES) {
        unpacked w[2];
        UNROLL
        for (int v = 0, at = out; v < vectors; v++, at += LANES)
            f.unpack(&w[v], (packed_block){stored + at / BAND * to_second, at % BAND}, part);
        if (is_split(f))
            split_codes(w);
        int row = 0;
        for (; row + rows_at_once <= rows; row += rows_at_once)
            add_block(sums + row, out, w, vectors, a + row, rows_at_once, f);
        for (; rows_at_once > 1 && row < rows; row++)
            add_block(sums + row, out, w, vectors, a + row, 1, f);
    }
}

/* With one row, unpacking is half of the work, so that case is unrolled until every shift is a constant. */
ALWAYS_INLINE void tile_int8(const matrix *m, int panel, const int8_block *a, int rows,
                             float (*restrict sums)[PANEL], code_format f) {
    const uint8_t *stored = matrix_band(m, panel, 0);
    const size_t to_second = (size_t)(matrix_band(m, panel, 1) - stored);
    const uint8_t *end = stored + m->band_bytes;
    for (; rows == 1 && stored < end; stored += BAND * f.bytes) {
        UNROLL
        for (int part = 0; part < f.parts; part++) {
            if (f.largest > 15) /* else the compiler keeps both planes' words for later parts, and spills */
                __asm__("" : "+r"(stored));
            add_part(sums, stored, to_second, part, a++, 1, f);
        }
    }
    for (; stored < end; stored += BAND * f.bytes) {
#pragma GCC unroll 1
        for (int part = 0; part < f.parts; part++, a += rows)
            add_part(sums, stored, to_second, part, a, rows, f);
    }
}

#define DEFINE_TILE(name, TYPE, ...)                                                                         \
    static void tile_##name(const matrix *m, int panel, const void *input, int rows, float(*sums)[PANEL]) {  \
        tile_int8(m, panel, input, rows, sums,                                                               \
                  (code_format){unpack_##name, sizeof(block_##name), __VA_ARGS__});                          \
    }
EACH_CODED_TYPE(DEFINE_TILE)

ALWAYS_INLINE vf load_weights(const uint8_t *at, tensor_type type) {
    return type == TYPE_F32   ? vf_load(at)
           : type == TYPE_F16 ? vf_load_f16(at)
                              : vf_from_bits(vi_left(vi_load_u16(at), 16));
}

enum {
    PANEL_VECTORS = PANEL / LANES,
    FLOAT_ROWS = (REGISTERS - 4) * 2 / 3 / PANEL_VECTORS, /* batch rows whose sums are in registers at once */
};

/* With floats there is nothing to unpack, so it is the sums that stay in registers. */
ALWAYS_INLINE void add_float_block(float (*sums)[PANEL], const uint8_t *stored, size_t to_second,
                                   const float_block *a, int rows, tensor_type type, bool prefetch) {
    const int size = type == TYPE_F32 ? 4 : 2;
    vf results[FLOAT_ROWS][PANEL_VECTORS];
    UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        results[i / PANEL_VECTORS][i % PANEL_VECTORS] = vf_set(0);
#pragma GCC unroll 2
    for (int k = 0; k < BLOCK; k++, stored += BAND * size) {
        if (prefetch) {
            prefetch_ahead(stored, 1);
            prefetch_ahead(stored + to_second, 1);
        }
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            vf w = load_weights(stored + v * LANES / BAND * to_second + v * LANES % BAND * size, type);
            UNROLL
            for (int row = 0; row < rows; row++)
                results[row][v] = vf_fma(w, vf_set(a[row].values[k]), results[row][v]);
        }
    }
    UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++) {
        float *sum = &sums[i / PANEL_VECTORS][i % PANEL_VECTORS * LANES];
        vf_store(sum, vf_add(vf_load(sum), results[i / PANEL_VECTORS][i % PANEL_VECTORS]));
    }
}

ALWAYS_INLINE void tile_float(const matrix *m, int panel, const float_block *a, int rows,
                              float (*sums)[PANEL], tensor_type type) {
    enum {
        MANY = MIN(FLOAT_ROWS, 8),
        FEW = MIN(MANY, 3)
    };
    const uint8_t *stored = matrix_band(m, panel, 0);
    const size_t to_second = (size_t)(matrix_band(m, panel, 1) - stored);
    for (int block = 0; block < m->blocks; block++, a += rows) {
        int row = 0;
        for (; row + MANY <= rows; row += MANY)
            add_float_block(sums + row, stored, to_second, a + row, MANY, type, row == 0);
        for (; FEW < MANY && row + FEW <= rows; row += FEW)
            add_float_block(sums + row, stored, to_second, a + row, FEW, type, row == 0);
        for (; row < rows; row++)
            add_float_block(sums + row, stored, to_second, a + row, 1, type, row == 0);
        stored += BLOCK * BAND * (type == TYPE_F32 ? 4 : 2);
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
