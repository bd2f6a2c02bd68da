/* A matrix product on bf16 inputs with f32 sums, which is twice as fast as one in f32. It does those too,
 * since an OpenBLAS that is older than the CPU uses half its width. */
#include <immintrin.h>

#include "backend/arrays/host.h"

enum {
    LANES = 16,
    PANEL = 2 * LANES, /* rows of the result, or columns, whose inputs are packed together */
    TILE_ROWS = 8,
    RUN_PAIRS = 8 * LANES, /* so that a run of two panels stays in the L1 cache */
    TASK_PANELS = 8,       /* each way */
};

/* Two neighbouring terms of the sum in bf16, or one in f32, for each place in a panel. */
typedef struct pair_line {
    __m512i halves[2];
} pair_line;

typedef struct packed_side {
    matrix_view from;
    bool sums_along_rows;
    size_t panels;
    pair_line *lines; /* [panel][pair] */
} packed_side;

typedef struct bf16_product {
    const matrix_product *job;
    packed_side a, b;
    size_t pairs; /* a multiple of LANES */
} bf16_product;

static __mmask16 mask_from(size_t first, size_t end) {
    return first >= end ? 0 : (__mmask16)((1u << MIN(end - first, LANES)) - 1);
}

/* What lies outside the matrix reads as zeros. */
ALWAYS_INLINE __m512 load_values(matrix_view m, size_t row, size_t column) {
    if (row >= m.rows || column >= m.columns)
        return _mm512_setzero_ps();
    return _mm512_maskz_loadu_ps(mask_from(column, m.columns), m.values + row * m.stride + column);
}

/* Four rounds of a perfect shuffle transpose sixteen vectors. */
ALWAYS_INLINE void transpose(__m512i rows[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m512i mixed[LANES];
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            mixed[i] = _mm512_permutex2var_epi32(rows[i / 2], i % 2 ? high : low, rows[i / 2 + LANES / 2]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++)
            rows[i] = mixed[i];
    }
}

static void pack_rows(const packed_side *side, size_t pairs, size_t panel, bool precise) {
    for (size_t half = 0; half < 2; half++) {
        for (size_t pair = 0; pair < pairs; pair += LANES) {
            __m512i rows[LANES];
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++) {
                size_t row = panel * PANEL + half * LANES + i;
                rows[i] = precise
                              ? (__m512i)load_values(side->from, row, pair)
                              : (__m512i)_mm512_cvtne2ps_pbh(load_values(side->from, row, 2 * pair + LANES),
                                                             load_values(side->from, row, 2 * pair));
            }
            transpose(rows);
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++)
                side->lines[panel * pairs + pair + i].halves[half] = rows[i];
        }
    }
}

ALWAYS_INLINE __m512i zip_rows(matrix_view m, size_t row, size_t column) {
    const __m512i lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i zip =
        _mm512_or_si512(lanes, _mm512_slli_epi32(_mm512_add_epi32(lanes, _mm512_set1_epi32(LANES)), 16));
    return _mm512_permutexvar_epi16(
        zip, (__m512i)_mm512_cvtne2ps_pbh(load_values(m, row + 1, column), load_values(m, row, column)));
}

/* A few rows at a time, so that the reads are long streams and the writes whole runs of lines. */
static void pack_columns(const packed_side *side, size_t pairs, size_t run, bool precise) {
    for (size_t first = run * LANES; first < (run + 1) * LANES; first += 4)
        for (size_t panel = 0; panel < side->panels; panel++)
            for (size_t pair = first; pair < first + 4; pair++)
                for (size_t half = 0, at = panel * PANEL; half < 2; half++, at += LANES)
                    side->lines[panel * pairs + pair].halves[half] =
                        precise ? (__m512i)load_values(side->from, pair, at)
                                : zip_rows(side->from, 2 * pair, at);
}

static size_t packing_tasks(const packed_side *side, size_t pairs) {
    return side->sums_along_rows ? side->panels : pairs / LANES;
}

static void pack_task(void *context, size_t task, int worker) {
    (void)worker;
    const bf16_product *p = context;
    size_t of_a = packing_tasks(&p->a, p->pairs);
    const packed_side *side = task < of_a ? &p->a : &p->b;
    (side->sums_along_rows ? pack_rows : pack_columns)(side, p->pairs, task < of_a ? task : task - of_a,
                                                       p->job->precise);
}

ALWAYS_INLINE __m512 add_products(__m512 sum, __m512i a, __m512i b, bool precise) {
    return precise ? _mm512_fmadd_ps((__m512)a, (__m512)b, sum)
                   : _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* `a` points at the tile's first row within a pair_line. */
ALWAYS_INLINE void multiply_tile(const int32_t *a, const pair_line *b, size_t pairs, matrix_view out,
                                 float factor, bool adds, bool precise) {
    __m512 sums[TILE_ROWS][2];
#pragma GCC unroll 8
    for (size_t i = 0; i < TILE_ROWS; i++) {
        sums[i][0] = sums[i][1] = _mm512_setzero_ps();
        if (i < out.rows) {
            __builtin_prefetch(out.values + i * out.stride, 1);
            __builtin_prefetch(out.values + i * out.stride + LANES, 1);
        }
    }
    for (size_t k = 0; k < pairs; k++, a += PANEL) {
        __m512i left = b[k].halves[0], right = b[k].halves[1];
#pragma GCC unroll 8
        for (int i = 0; i < TILE_ROWS; i++) {
            __m512i pair = _mm512_set1_epi32(a[i]);
            sums[i][0] = add_products(sums[i][0], left, pair, precise);
            sums[i][1] = add_products(sums[i][1], right, pair, precise);
        }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < (size_t)2 * TILE_ROWS; i++) {
        __mmask16 mask = mask_from(i % 2 * LANES, i / 2 < out.rows ? out.columns : 0);
        if (!mask)
            continue;
        float *at = out.values + i / 2 * out.stride + i % 2 * LANES;
        __m512 old = adds ? _mm512_maskz_loadu_ps(mask, at) : _mm512_setzero_ps();
        _mm512_mask_storeu_ps(at, mask, _mm512_fmadd_ps(sums[i / 2][i % 2], _mm512_set1_ps(factor), old));
    }
}

static void multiply_panels(const bf16_product *p, size_t down, size_t across, size_t pair) {
    const matrix_product *job = p->job;
    const int32_t *a = (const int32_t *)(p->a.lines + down * p->pairs + pair);
    matrix_view out = columns_of(rows_of(job->out, down * PANEL, PANEL), across * PANEL, PANEL);
    const pair_line *b = p->b.lines + across * p->pairs + pair;
    size_t pairs = MIN(RUN_PAIRS, p->pairs - pair);
    for (size_t row = 0; row < out.rows; row += TILE_ROWS) {
        if (job->precise)
            multiply_tile(a + row, b, pairs, rows_of(out, row, TILE_ROWS), job->factor, job->adds || pair > 0,
                          true);
        else
            multiply_tile(a + row, b, pairs, rows_of(out, row, TILE_ROWS), job->factor, job->adds || pair > 0,
                          false);
    }
}

static void multiply_task(void *context, size_t task, int worker) {
    (void)worker;
    const bf16_product *p = context;
    size_t each_row = CEIL_DIV(p->b.panels, TASK_PANELS);
    size_t top = task / each_row * TASK_PANELS, left = task % each_row * TASK_PANELS;
    for (size_t pair = 0; pair < p->pairs; pair += RUN_PAIRS)
        for (size_t down = top; down < MIN(top + TASK_PANELS, p->a.panels); down++)
            for (size_t across = left; across < MIN(left + TASK_PANELS, p->b.panels); across++)
                if (!p->job->upper || across >= down)
                    multiply_panels(p, down, across, pair);
}

bool multiply_avx512bf16(const matrix_product *job, buffer *space, pool *workers) {
    bf16_product p = {
        .job = job,
        .a = {job->a, !job->a_transposed, CEIL_DIV(job->out.rows, PANEL), NULL},
        .b = {job->b, job->b_transposed, CEIL_DIV(job->out.columns, PANEL), NULL},
        .pairs = ROUND_UP(job->a_transposed ? job->a.rows : job->a.columns, PANEL) / (job->precise ? 1 : 2),
    };
    bool is_gram = job->upper && job->a.values == job->b.values;
    char *room = reuse_space(space, ((p.a.panels + p.b.panels) * p.pairs + 1) * sizeof(pair_line));
    if (!room)
        return false;
    p.a.lines = (pair_line *)(room + -(uintptr_t)room % sizeof(pair_line));
    p.b.lines = p.a.lines + (is_gram ? 0 : p.a.panels * p.pairs);
    pool_run(workers, packing_tasks(&p.a, p.pairs) + (is_gram ? 0 : packing_tasks(&p.b, p.pairs)), pack_task,
             &p);
    pool_run(workers, CEIL_DIV(p.a.panels, TASK_PANELS) * CEIL_DIV(p.b.panels, TASK_PANELS), multiply_task,
             &p);
    return true;
}
