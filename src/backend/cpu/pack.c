#include "backend/cpu/pack.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/codebooks.h"
#include "base/report.h"
#include "base/util.h"
#include "quant/blocks.h"
#include "quant/coded.h"

enum {
    TASK_BYTES = 2 << 20,     /* a huge page of each stream's, so that two threads seldom wait on one fault */
    REPORT_BYTES = 256 << 20, /* packed between two reports of progress */
};

/* A block's codes are interleaved four bytes at a time. The narrower fields before and after them are
 * interleaved one by one. */
typedef struct interleaving {
    int lead, trail, narrow; /* in bytes */
    int tail;                /* see TAIL_q2_k */
} interleaving;

static const interleaving interleavings[TYPE_LIMIT] = {
    [TYPE_F32] = {0, 0, 2, 0},
    [TYPE_F16] = {2, 0, 2, 0},
    [TYPE_BF16] = {2, 0, 2, 0},
    [TYPE_Q4_0] = {2, 0, 2, 0},
    [TYPE_Q4_1] = {4, 0, 2, 0},
    [TYPE_Q5_0] = {2, 0, 2, 0},
    [TYPE_Q5_1] = {4, 0, 2, 0},
    [TYPE_Q8_0] = {2, 0, 2, 0},
    [TYPE_Q2_K] = {0, 4, 2, TAIL_q2_k},
    [TYPE_Q3_K] = {0, 2, 2, TAIL_q3_k},
    [TYPE_Q4_K] = {4, 0, 2, 0},
    [TYPE_Q5_K] = {4, 0, 2, 0},
    [TYPE_Q6_K] = {0, 2, 2, TAIL_q6_k},
    [TYPE_IQ4_NL] = {2, 0, 2, 0},
    [TYPE_IQ4_XS] = {4, 0, 2, 0},
    [TYPE_MXFP4] = {1, 0, 1, 0},
    [TYPE_F8_E4M3] = {1, 0, 1, 0},
    [TYPE_NVFP4] = {0, 0, 2, 0},
    [TYPE_Q1_0] = {2, 0, 2, 0},
    [TYPE_Q2_0] = {2, 0, 2, 0},
    [TYPE_TQ1_0] = {0, 2, 2, TAIL_tq1_0},
    [TYPE_TQ2_0] = {0, 2, 2, TAIL_tq2_0},
    [TYPE_IQ1_S] = {2, 0, 2, 0},
    [TYPE_IQ1_M] = {0, 0, 2, 0},
    [TYPE_IQ2_XXS] = {2, 0, 2, 0},
    [TYPE_IQ2_XS] = {2, 0, 2, 0},
    [TYPE_IQ2_S] = {2, 0, 2, 0},
    [TYPE_IQ3_XXS] = {2, 0, 2, 0},
    [TYPE_IQ3_S] = {2, 0, 2, 0},
};

static input_form form_for(tensor_type type, const kernels *tier) {
    if (type == TYPE_IQ2_XXS || type == TYPE_IQ2_XS || type == TYPE_IQ2_S)
        return FORM_BOUNDED;
    if (type == TYPE_BF16 && tier->pair)
        return FORM_PAIRS;
    return quant_unpacker(type) ? FORM_INT8 : FORM_FLOAT;
}

void matrix_plan(matrix *m, const tensor *source, const kernels *tier) {
    codebooks_prepare();
    *m = (matrix){
        .source = source,
        .rows = (int)source->dims[1],
        .blocks = (int)CEIL_DIV(source->dims[0], BLOCK),
        .panels = (int)CEIL_DIV(source->dims[1], PANEL),
        .form = form_for(source->type, tier),
    };
    if (tier->recode)
        m->band_bytes = BAND * type_row_bytes(source->type, (size_t)m->blocks * BLOCK);
}

size_t matrices_place(matrix *matrices, size_t count, uint64_t budget, uint8_t *memory) {
    size_t used = 0;
    for (int experts = 0; experts < 2; experts++) {
        for (matrix *m = matrices; m < matrices + count; m++) {
            size_t size = ROUND_UP(2 * (size_t)m->panels * m->band_bytes, 64);
            if (m->is_expert != experts || size == 0 || size > budget - used)
                continue;
            m->packed = memory ? memory + used : NULL;
            used += size;
        }
    }
    return used;
}

/* The first `count` bytes of each row, in fields of `size` bytes. */
ALWAYS_INLINE void interleave(uint8_t *restrict band, const uint8_t *restrict rows, size_t row_bytes,
                              size_t count, size_t size) {
    for (size_t at = 0; at < count; at += size) {
#pragma GCC unroll 16
        for (size_t row = 0; row < BAND; row++)
            memcpy(band + BAND * at + row * size, rows + row * row_bytes + at, size);
    }
}

/* Packs the first `size` bytes of BAND rows. */
static void pack_band(uint8_t *band, const uint8_t *rows, size_t row_bytes, size_t size, tensor_type type,
                      const kernels *tier) {
    const interleaving *how = &interleavings[type];
    size_t block_bytes = (size_t)type_layout_of(type)->block_bytes;
    for (size_t at = 0; at < size; at += block_bytes) {
        size_t codes = at + how->lead, end = at + block_bytes, tail = end - how->tail,
               trail = end - how->trail;
        const uint8_t *from = rows + at;
        uint8_t *body = band + BAND * (at + how->tail), *front = band + BAND * at;
        if (how->narrow == 1)
            interleave(body, from, row_bytes, codes - at, 1);
        else
            interleave(body, from, row_bytes, codes - at, 2);
        interleave(body + BAND * how->lead, rows + codes, row_bytes, tail - codes, 4);
        interleave(front, rows + tail, row_bytes, trail - tail, 4);
        interleave(front + BAND * (trail - tail), rows + trail, row_bytes, end - trail, 2);
    }
    tier->recode(band, BAND * size, type);
}

matrix matrix_pack_piece(const matrix *m, int panel, size_t column, const kernels *tier, piece_room *room) {
    const tensor *t = m->source;
    size_t columns =
        MIN(PIECE_ROW_BYTES / type_row_bytes(t->type, SUPER_BLOCK) * SUPER_BLOCK, t->dims[0] - column);
    size_t size = type_row_bytes(t->type, columns),
           padded = type_row_bytes(t->type, ROUND_UP(columns, BLOCK));
    size_t stride = type_row_bytes(t->type, t->dims[0]), first = (size_t)panel * PANEL;
    const uint8_t *rows = (const uint8_t *)t->data + first * stride + type_row_bytes(t->type, column);
    if (size < padded || first + PANEL > t->dims[1]) {
        memset(room->padded, 0, PANEL * padded);
        for (size_t row = 0; row < MIN(PANEL, t->dims[1] - first); row++)
            memcpy(room->padded + row * padded, rows + row * stride, size);
        rows = room->padded;
        stride = padded;
    }
    matrix piece = {t, PANEL, (int)CEIL_DIV(columns, BLOCK), 1, room->packed, BAND * padded, m->form, false};
    for (int half = 0; half < 2; half++)
        pack_band(matrix_band(&piece, 0, half), rows + (size_t)half * BAND * stride, stride, padded, t->type,
                  tier);
    return piece;
}

/* `rows` is scratch for one panel as the file holds it. */
static bool pack_panel(const matrix *m, int panel, uint8_t *rows, const kernels *tier, error *err) {
    const tensor *t = m->source;
    size_t row_bytes = type_row_bytes(t->type, t->dims[0]);
    size_t start = (size_t)panel * PANEL * row_bytes, size = MIN(PANEL * row_bytes, t->size - start);
    if (!t->file)
        memcpy(rows, (const uint8_t *)t->data + start, size);
    else if (!file_read_at(t->file, t->offset + start, rows, size, err))
        return false;
    memset(rows + size, 0, PANEL * row_bytes - size);
    for (int half = 0; half < 2; half++)
        pack_band(matrix_band(m, panel, half), rows + (size_t)half * BAND * row_bytes, row_bytes, row_bytes,
                  t->type, tier);
    return true;
}

typedef struct panel_range {
    const matrix *weights;
    int first, end;
} panel_range;

typedef struct packing {
    ARRAY(panel_range) ranges;
    size_t next; /* the range that task 0 stands for */
    const kernels *tier;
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
        ok = pack_panel(range->weights, panel, rows, job->tier, &err);
    free(rows);
    if (!ok && !atomic_exchange(&job->failed, true) && job->err)
        *job->err = err;
}

static size_t range_bytes(const panel_range *range) {
    return (size_t)(range->end - range->first) * 2 * range->weights->band_bytes;
}

bool matrices_pack(const matrix *matrices, size_t count, const kernels *tier, pool *workers, error *err) {
    packing job = {.tier = tier, .err = err};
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
