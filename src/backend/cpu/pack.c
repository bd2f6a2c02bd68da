#include "backend/cpu/pack.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "quant/blocks.h"

enum {
    TASK_BYTES = 2 << 20,     /* a huge page of each stream's, so that two threads seldom wait on one fault */
    REPORT_BYTES = 256 << 20, /* packed between two reports of progress */
};

/* A block's codes are interleaved four bytes at a time. The narrower fields before and after them are
 * interleaved one by one. */
typedef struct interleaving {
    int lead, trail, narrow; /* in bytes */
    int fifth_bits;          /* where a word with one bit a code lies, or 0 */
} interleaving;

static const interleaving interleavings[TYPE_LIMIT] = {
    [TYPE_F32] = {0, 0, 2, 0},
    [TYPE_F16] = {2, 0, 2, 0},
    [TYPE_BF16] = {2, 0, 2, 0},
    [TYPE_Q4_0] = {2, 0, 2, 0},
    [TYPE_Q4_1] = {4, 0, 2, 0},
    [TYPE_Q5_0] = {2, 0, 2, offsetof(block_q5_0, qh)},
    [TYPE_Q5_1] = {4, 0, 2, offsetof(block_q5_1, qh)},
    [TYPE_Q8_0] = {2, 0, 2, 0},
    [TYPE_Q2_K] = {0, 4, 2, 0},
    [TYPE_Q3_K] = {0, 2, 2, 0},
    [TYPE_Q4_K] = {4, 0, 2, 0},
    [TYPE_Q5_K] = {4, 0, 2, 0},
    [TYPE_Q6_K] = {0, 2, 2, 0},
    [TYPE_IQ4_NL] = {2, 0, 2, 0},
    [TYPE_IQ4_XS] = {4, 0, 2, 0},
    [TYPE_MXFP4] = {1, 0, 1, 0},
};

size_t matrix_plan(matrix *m, const tensor *source, const kernels *tier) {
    *m = (matrix){
        .source = source,
        .rows = (int)source->dims[1],
        .blocks = (int)CEIL_DIV(source->dims[0], BLOCK),
        .panels = (int)CEIL_DIV(source->dims[1], PANEL),
    };
    if (!tier->packs || !tier->tiles[source->type])
        return 0;
    m->band_bytes = BAND * type_row_bytes(source->type, (size_t)m->blocks * BLOCK);
    return ROUND_UP(2 * (size_t)m->panels * m->band_bytes, 64);
}

/* Bytes [from, to) of each row, in fields of `size` bytes. */
ALWAYS_INLINE void interleave(uint8_t *restrict band, const uint8_t *restrict rows, size_t row_bytes,
                              size_t from, size_t to, size_t size) {
    for (size_t at = from; at < to; at += size) {
#pragma GCC unroll 16
        for (size_t row = 0; row < BAND; row++)
            memcpy(band + BAND * at + row * size, rows + row * row_bytes + at, size);
    }
}

/* Moves bit 4q + i of each word to bit q of byte i, so that one shift and mask gives quad q its fifth bits.
 */
static void spread_fifth_bits(uint8_t *words) {
    uint32_t before[BAND], after[BAND] = {0};
    memcpy(before, words, sizeof before);
    for (int q = 0; q < 8; q++) {
        for (int row = 0; row < BAND; row++) {
            uint32_t quad = before[row] >> 4 * q & 15;
            after[row] |= ((quad | quad << 7 | quad << 14 | quad << 21) & 0x01010101) << q;
        }
    }
    memcpy(words, after, sizeof after);
}

static void pack_band(uint8_t *band, const uint8_t *rows, size_t row_bytes, tensor_type type) {
    const interleaving *how = &interleavings[type];
    size_t block_bytes = (size_t)type_layout_of(type)->block_bytes;
    for (size_t at = 0; at < row_bytes; at += block_bytes) {
        size_t codes = at + how->lead, trail = at + block_bytes - how->trail;
        if (how->narrow == 1)
            interleave(band, rows, row_bytes, at, codes, 1);
        else
            interleave(band, rows, row_bytes, at, codes, 2);
        interleave(band, rows, row_bytes, codes, trail, 4);
        interleave(band, rows, row_bytes, trail, at + block_bytes, 2);
        if (how->fifth_bits)
            spread_fifth_bits(band + BAND * (at + how->fifth_bits));
    }
}

/* `rows` is scratch for one panel as the file holds it. */
static bool pack_panel(const matrix *m, int panel, uint8_t *rows, error *err) {
    const tensor *t = m->source;
    size_t row_bytes = type_row_bytes(t->type, t->dims[0]);
    size_t start = (size_t)panel * PANEL * row_bytes, size = MIN(PANEL * row_bytes, t->size - start);
    if (!t->file)
        memcpy(rows, (const uint8_t *)t->data + start, size);
    else if (!file_read_at(t->file, t->offset + start, rows, size, err))
        return false;
    memset(rows + size, 0, PANEL * row_bytes - size);
    for (int half = 0; half < 2; half++)
        pack_band(matrix_band(m, panel, half), rows + (size_t)half * BAND * row_bytes, row_bytes, t->type);
    return true;
}

typedef struct panel_range {
    const matrix *weights;
    int first, end;
} panel_range;

typedef struct packing {
    ARRAY(panel_range) ranges;
    size_t next; /* the range that task 0 stands for */
    atomic_bool failed;
    error *err;
} packing;

static void pack_range(void *context, size_t task, int worker) {
    (void)worker;
    packing *job = context;
    const panel_range *range = &job->ranges.items[job->next + task];
    uint8_t *rows = malloc(2 * range->weights->band_bytes);
    error err;
    bool ok = rows || fail_memory(&err);
    for (int panel = range->first; ok && panel < range->end; panel++)
        ok = pack_panel(range->weights, panel, rows, &err);
    free(rows);
    if (!ok && !atomic_exchange(&job->failed, true) && job->err)
        *job->err = err;
}

static size_t range_bytes(const panel_range *range) {
    return (size_t)(range->end - range->first) * 2 * range->weights->band_bytes;
}

bool matrices_pack(const matrix *matrices, size_t count, pool *workers, error *err) {
    packing job = {.err = err};
    progress shown = {.label = "loading"};
    bool ok = true;
    for (const matrix *m = matrices; m < matrices + count; m++) {
        int step = m->packed ? (int)CEIL_DIV(TASK_BYTES, m->band_bytes) : 0;
        for (int first = 0; ok && step && first < m->panels; first += step) {
            panel_range range = {m, first, MIN(first + step, m->panels)};
            shown.total += range_bytes(&range);
            ok = array_push(&job.ranges, range) || fail_memory(err);
        }
    }
    for (size_t done = 0; ok && job.next < job.ranges.count;) {
        size_t end = job.next;
        ok = progress_set(&shown, done, err);
        for (size_t until = done + REPORT_BYTES; done < until && end < job.ranges.count; end++)
            done += range_bytes(&job.ranges.items[end]);
        pool_run(workers, ok ? end - job.next : 0, pack_range, &job);
        ok = ok && !job.failed && progress_set(&shown, done, err);
        job.next = end;
    }
    progress_end(&shown);
    free(job.ranges.items);
    return ok;
}
