/* The matmul tiles for quantized weights. A block of weights is unpacked into registers once and stays there
 * while the batch's rows stream past, so one loop serves one row and many, and reads each weight once. */
#pragma once

#include "backend/cpu/vector/formats.h"

enum {
    MOST_VECTORS = 2,
    MOST_ROWS = 4,
};

/* Without 32-bit running sums, full bytes would overflow, so they are multiplied a half at a time. */
ALWAYS_INLINE bool is_split(code_format f) {
    return 2 * 127 * f.largest > DOT_LIMIT;
}

/* A pass over the batch's rows: what is held in registers, and how many rows meet it at once. A split type
 * takes two vectors for one. */
typedef struct pass_shape {
    int vectors, quads, rows;
} pass_shape;

ALWAYS_INLINE int output_vectors(pass_shape shape, code_format f) {
    return is_split(f) ? 1 : shape.vectors;
}

typedef struct pass {
    vi codes[MOST_VECTORS][QUADS];
    vf steps[MOST_VECTORS][2], offsets[MOST_VECTORS];
    int first_quad;
} pass;

typedef vi tile_sums[MOST_ROWS][MOST_VECTORS];

/* How many codes one origin serves: a group, or half of it if a 16-bit running sum holds no more. */
ALWAYS_INLINE int origin_span(code_format f) {
    return !is_split(f) && 2 * 127 * f.center * QUADS > DOT_LIMIT ? BLOCK / 2 : f.group;
}

/* What a running sum that begins at `quad` starts from, to take the center off. */
ALWAYS_INLINE vi dot_center(const int8_block *a, int quad, code_format f) {
    const bool halves = origin_span(f) < BLOCK, bounded = f.center == BOUNDED_CENTER;
    if (bounded && DOT_LIMIT == INT32_MAX)
        return vi_set(halves ? a->bounded_half_origins[quad / 4] : a->bounded_origin);
    if (halves)
        return dot_origin(vi_set(a->half_origins[quad / 4]), bounded ? BOUNDED_CENTER : 32, f.center);
    if (f.center == 16 || f.center == 32)
        return dot_origin(vi_set(a->origin_16), 16, f.center);
    return dot_origin(vi_set(a->origin_8), 8, is_split(f) ? 8 : f.center);
}

#ifdef DOT_TWO_ROWS
ALWAYS_INLINE void dot_row_pairs(vi (*totals)[MOST_VECTORS], const pass *w, const int8_block *a, int rows,
                                 int first, int count, pass_shape shape, code_format f) {
    UNROLL
    for (int row = 0; row < rows; row += 2) {
        const int8_t *const inputs[2] = {a[row].codes + 4 * first, a[row + 1].codes + 4 * first};
        UNROLL
        for (int v = 0; v < shape.vectors; v++) {
            vi pair[2];
            dot_two_rows(pair, w->codes[v] + first, inputs, count);
            UNROLL
            for (int i = 0; i < 2; i++)
                totals[row + i][v] = f.center ? vi_add(pair[i], dot_center(&a[row + i], first, f)) : pair[i];
        }
    }
}
#endif

/* totals[row][v] = `count` quads of (w->codes[v] - center) times those of a[row]. A running sum may wrap on
 * the way, as long as its end fits. */
ALWAYS_INLINE void dot_quads(vi (*totals)[MOST_VECTORS], const pass *w, const int8_block *a, int rows,
                             int first, int count, pass_shape shape, code_format f) {
#ifdef DOT_TWO_ROWS
    if (rows % 2 == 0) {
        dot_row_pairs(totals, w, a, rows, first, count, shape, f);
        return;
    }
#endif
    const int reach = is_split(f) ? 15 : f.center ? f.center : f.largest;
    const int run = DOT_LIMIT / (2 * 127 * reach) >= count ? count : 4;
    tile_sums sums;
    UNROLL
    for (int i = 0; i < count; i++) {
        const int quad = first + i;
        UNROLL
        for (int row = 0; row < rows; row++) {
            quad_inputs inputs = load_quad(a[row].codes, quad);
            UNROLL
            for (int v = 0; v < shape.vectors; v++) {
                vi codes = w->codes[v][quad], *sum = &sums[row][v];
                if (4 * quad % origin_span(f) == 0 && f.center && (v || !is_split(f)))
                    *sum = dot_add(dot_center(&a[row], quad, f), codes, inputs);
                else
                    *sum = i % run ? dot_add(*sum, codes, inputs) : dot_start(codes, inputs);
                if (i % run == run - 1) {
                    vi total = dot_total(*sum, v && is_split(f) ? 16 : 1);
                    totals[row][v] = i < run ? total : vi_add(totals[row][v], total);
                }
            }
        }
    }
}

/* kernels_c.c's add_group(). `carried` takes a dot from one pass to the next where a group needs two. */
ALWAYS_INLINE void add_rows(float *sums, vi *carried, const pass *w, const int8_block *a, pass_shape shape,
                            code_format f) {
    const int count = MIN(shape.quads, f.group / 4), end = w->first_quad + shape.quads;
    vf results[MOST_ROWS][MOST_VECTORS] = {0};
    UNROLL
    for (int first = w->first_quad; first < end; first += count) {
        tile_sums dots;
        UNROLL
        for (int row = 0; row < shape.rows; row += DOT_CHAINS)
            dot_quads(dots + row, w, a + row, MIN(DOT_CHAINS, shape.rows - row), first, count, shape, f);
        UNROLL
        for (int row = 0; row < shape.rows; row++) {
            UNROLL
            for (int v = 0; v < output_vectors(shape, f); v++) {
                vi dot = is_split(f) ? vi_add(dots[row][0], dots[row][1]) : dots[row][v];
                if (4 * first % f.group)
                    dot = vi_add(dot, carried[row]);
                if (4 * (first + count) % f.group) {
                    carried[row] = dot;
                    continue;
                }
                float *sum = sums + row * PANEL + v * LANES;
                vf result = first >= w->first_quad + f.group / 4 ? results[row][v] : vf_load(sum);
                if (f.has_offsets && f.parts == 1)
                    result = vf_fma(w->offsets[v], vf_set(a[row].total), result);
                vf step = vf_mul(w->steps[v][4 * first / f.group], vf_set(a[row].scale));
                results[row][v] = vf_fma(vf_from_int(dot), step, result);
                if (first + count == end)
                    vf_store(sum, results[row][v]);
            }
        }
    }
}

/* The offsets of a whole stored block. `stride` is the distance between a row's BLOCKs. */
ALWAYS_INLINE void add_offsets(float (*sums)[PANEL], const group_scales *scales, const int8_block *a,
                               size_t stride, int rows, code_format f) {
    const int groups = BLOCK / f.group;
    vf results[MOST_ROWS][PANEL_VECTORS];
    UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        results[i / PANEL_VECTORS][i % PANEL_VECTORS] = vf_load(sums[0] + i * LANES);
#pragma GCC unroll 2
    for (int g = 0; g < f.parts * groups; g++) {
        UNROLL
        for (int i = 0; i < rows * PANEL_VECTORS; i++) {
            const int8_block *input = &a[g / groups * stride + i / PANEL_VECTORS];
            vf *result = &results[i / PANEL_VECTORS][i % PANEL_VECTORS];
            *result = vf_fma(scales[i % PANEL_VECTORS].offsets[g],
                             vf_set(groups == 1 ? input->total : input->half_totals[g % 2]), *result);
        }
    }
    UNROLL
    for (int i = 0; i < rows * PANEL_VECTORS; i++)
        vf_store(sums[0] + i * LANES, results[i / PANEL_VECTORS][i % PANEL_VECTORS]);
}

/* The vector of a panel's outputs that begins at `out`. */
ALWAYS_INLINE packed_block block_of(const uint8_t *stored, size_t to_second, size_t out) {
    return (packed_block){stored + out / BAND * to_second, (ptrdiff_t)(out % BAND)};
}

ALWAYS_INLINE void unpack_vector(pass *w, int v, packed_block b, const group_scales *g, ptrdiff_t part,
                                 pass_shape shape, code_format f) {
    vi quads[QUADS];
    read_part(quads, b, g, part, f);
    const int8_t *table = f.levels;
    if (f.levels) /* or the compiler keeps the table in registers that the rows need */
        __asm__ volatile("" : "+r"(table));
    UNROLL
    for (int q = w->first_quad; q < w->first_quad + shape.quads; q++) {
        vi quad = quads[q];
        if (!is_split(f)) {
            w->codes[v][q] = f.levels ? vi_look_up(table, quad) : quad;
            continue;
        }
        UNROLL
        for (int half = 0; half < 2; half++)
            w->codes[half][q] =
                f.levels ? vi_look_up(table + 16 * half, quad) : byte_bits(quad, 4 * half, 4, 0);
    }
    UNROLL
    for (int i = 0; i < BLOCK / f.group; i++)
        w->steps[v][i] = g->steps[part * (BLOCK / f.group) + i];
    if (f.has_offsets && f.parts == 1)
        w->offsets[v] = g->offsets[0];
}

/* One BLOCK of the outputs from `out` on, times every row. */
ALWAYS_INLINE void add_vectors(float (*sums)[PANEL], size_t out, const uint8_t *stored, size_t to_second,
                               const group_scales *scales, ptrdiff_t part, const int8_block *a, size_t rows,
                               pass_shape shape, code_format f) {
    /* Prefetches as many bytes as these outputs consume. In longer bursts, prefetches stall the arithmetic.
     */
    const int width = output_vectors(shape, f) * LANES, share = MIN(width, BAND) * f.bytes / f.parts;
    UNROLL
    for (int band = 0; band < width; band += BAND)
        prefetch_ahead(
            stored + (out + band) / BAND * to_second + (part * BAND + out % BAND) * f.bytes / f.parts, share);
    if (f.read_quads &&
        REGISTERS < 32) /* or the compiler holds the inputs in registers that the lookups need */
        __asm__ volatile("" : "+r"(a));
    vi carried[STRIP];
    UNROLL
    for (int first = 0; first < QUADS; first += shape.quads) {
        pass w;
        w.first_quad = first;
        UNROLL
        for (int v = 0; v < output_vectors(shape, f); v++)
            unpack_vector(&w, v, block_of(stored, to_second, out + v * LANES), scales + out / LANES + v, part,
                          shape, f);
        size_t row = 0;
#pragma GCC unroll 1
        for (; row + shape.rows <= rows; row += shape.rows)
            add_rows(sums[row] + out, carried + row, &w, a + row, shape, f);
        UNROLL
        for (int few = 2; few > 0; few /= 2) {
            if (few < shape.rows && (rows % shape.rows & few)) {
                add_rows(sums[row] + out, carried + row, &w, a + row,
                         (pass_shape){shape.vectors, shape.quads, few}, f);
                row += few;
            }
        }
    }
}

/* Builds the lookup table: each level plus the center or, for a split type, 16 low and 16 high nibbles of
 * that. */
ALWAYS_INLINE void prepare_levels(int8_t table[32], code_format f) {
    UNROLL
    for (int i = 0; i < 16; i++) {
        int level = f.levels[i] + f.center;
        table[i] = (int8_t)(is_split(f) ? level & 15 : level);
        table[16 + i] = (int8_t)(level >> 4);
    }
    __asm__("" : : "r"(table) : "memory");
}

/* Multiplies by a panel's weights from `stored` to `end` in its first band. The second band's lie `to_second`
 * bytes further. */
ALWAYS_INLINE void add_blocks(const uint8_t *stored, const uint8_t *end, size_t to_second,
                              const int8_block *a, size_t rows, float (*restrict sums)[PANEL],
                              pass_shape shape, code_format f) {
    const int width = output_vectors(shape, f) * LANES;
    int8_t table[32];
    if (f.levels) {
        prepare_levels(table, f);
        f.levels = table;
    }
    for (; stored < end; stored += BAND * f.bytes) {
        group_scales scales[PANEL_VECTORS];
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            f.read_scales(&scales[v], block_of(stored, to_second, v * LANES));
        if (f.has_offsets && f.parts > 1) {
            enum {
                AT_ONCE = MAX(8 / PANEL_VECTORS, 1)
            };
            size_t row = 0;
            for (; row + AT_ONCE <= rows; row += AT_ONCE)
                add_offsets(sums + row, scales, a + row, rows, AT_ONCE, f);
            for (; row < rows; row++)
                add_offsets(sums + row, scales, a + row, rows, 1, f);
        }
#pragma GCC unroll 1
        for (ptrdiff_t part = 0; part < f.parts; part++, a += rows) {
            if (shape.rows == 1) {
                UNROLL
                for (size_t out = 0; out < PANEL; out += width)
                    add_vectors(sums, out, stored, to_second, scales, part, a, rows, shape, f);
            } else {
#pragma GCC unroll 1
                for (size_t out = 0; out < PANEL; out += width)
                    add_vectors(sums, out, stored, to_second, scales, part, a, rows, shape, f);
            }
        }
    }
}

/* Half of the registers hold codes. With 16 registers that is either one vector of a whole block or two
 * vectors of half a block. The second needs half as many broadcasts, and is used where a group ends at the
 * half. */
ALWAYS_INLINE pass_shape shape_for(bool one_row, code_format f) {
    if (REGISTERS >= 32)
        return (pass_shape){2, QUADS, one_row ? 1 : 4};
    if (is_split(f) || (!one_row && f.group < BLOCK))
        return (pass_shape){2, QUADS / 2, one_row ? 1 : 2};
    return (pass_shape){1, QUADS, one_row ? 1 : 4};
}

#ifdef __AMX_INT8__
#include "backend/cpu/vector/amx_tiles.h"
#endif

ALWAYS_INLINE void tile_int8(const matrix *m, int panel, const int8_block *a, int rows, float (*sums)[PANEL],
                             code_format f) {
    const uint8_t *stored = matrix_band(m, panel, 0), *end = stored + m->band_bytes;
    const size_t to_second = (size_t)(matrix_band(m, panel, 1) - stored);
    if (rows == 1) {
        add_blocks(stored, end, to_second, a, 1, sums, shape_for(true, f), f);
        return;
    }
#ifdef __AMX_INT8__
    const size_t chunks = amx_suits(rows, f) ? (size_t)m->blocks / CHUNK_BLOCKS : 0;
    stored = add_chunks(stored, chunks, to_second, a, rows, sums, f);
    a += chunks * CHUNK_BLOCKS * rows;
#endif
    add_blocks(stored, end, to_second, a, (size_t)rows, sums, shape_for(false, f), f);
}

#define DEFINE_TILE(name, ...)                                                                               \
    static void tile_##name(const matrix *m, int panel, const void *input, int rows, float(*sums)[PANEL]) {  \
        tile_int8(m, panel, input, rows, sums, CODE_FORMAT(name, __VA_ARGS__));                              \
    }
EACH_CODED_TYPE(DEFINE_TILE)
