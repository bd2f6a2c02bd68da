#include "backend/cpu/matmul.h"

#include <stdatomic.h>
#include <string.h>

#include "backend/cpu/hadamard.h"
#include "backend/cpu/lora.h"
#include "backend/cpu/pack.h"
#include "base/util.h"

enum {
    MOST_RANGES = 64,
    FILL_ROWS = 8, /* rows a task */
};

/* See ACTIVATION_CLAMPED_SWIGLU. */
#define SWIGLU_LIMIT 7.0f
#define SWIGLU_SLOPE 1.702f

typedef float tile_sums[STRIP][PANEL];

void row_plan_add(row_plan *plan, int rows, int expert) {
    int length = rows ? ROUND_UP(CEIL_DIV(rows, CEIL_DIV(rows, STRIP)), 4) : 0;
    for (int done = 0; done < rows; done += length)
        plan->strips[plan->strip_count++] = (strip){plan->rows + done, MIN(length, rows - done), expert};
    plan->rows += rows;
}

void operand_begin(operand *x, const row_plan *plan, const projection *readers, int count) {
    x->plan = plan;
    x->columns = (int)readers->weights->source->dims[0];
    x->hadamard = readers->weights->source->hadamard;
    x->blocks = readers->weights->blocks;
    memset(x->has, 0, sizeof x->has);
    for (int i = 0; i < count; i++)
        x->has[readers[i].weights->form] = true;
}

/* Stores `count` blocks of values at index `at` and every `stride` after it. */
static void operand_store(const kernels *tier, const operand *x, const float *values, int count, size_t at,
                          size_t stride) {
    for (input_form form = FORM_INT8; form <= FORM_BOUNDED; form++)
        if (x->has[form])
            tier->quantize(values, count, (int8_block *)x->forms[form] + at, stride, form == FORM_BOUNDED);
    if (x->has[FORM_PAIRS])
        tier->pair(values, count, (pair_block *)x->forms[FORM_PAIRS] + at, stride);
    for (int i = 0; x->has[FORM_FLOAT] && i < count; i++)
        memcpy((float_block *)x->forms[FORM_FLOAT] + at + i * stride, values + i * BLOCK,
               sizeof(float_block));
}

static void store_rotated(const kernels *tier, const operand *x, const float *row, size_t at, size_t stride) {
    _Alignas(64) float rotated[HADAMARD_MAX_BLOCK];
    for (int first = 0; first < x->columns; first += x->hadamard->block) {
        hadamard_rotate_block(x->hadamard, row, first, rotated);
        operand_store(tier, x, rotated, x->hadamard->block / BLOCK, at + first / BLOCK * stride, stride);
    }
}

typedef struct filling {
    const kernels *tier;
    const operand *x;
    const float *in;
    int width;
    const norm *how;
    float *normed;
} filling;

static void fill_rows(void *context, size_t task, int worker) {
    (void)worker;
    const filling *job = context;
    const operand *x = job->x;
    const row_plan *plan = x->plan;
    const strip *within = plan->strips;
    for (int row = (int)task * FILL_ROWS; row < MIN((int)(task + 1) * FILL_ROWS, plan->rows); row++) {
        while (row >= within->first + within->rows)
            within++;
        int source = plan->sources ? plan->sources[row] : row - within->expert * plan->head_rows;
        const float *values = job->in + (size_t)source * job->width + within->expert * plan->in_step;
        if (job->how) {
            job->tier->normalize(values, job->normed + (size_t)row * job->width, job->width, job->how);
            values = job->normed + (size_t)row * job->width;
        }
        int whole = x->columns / BLOCK;
        size_t at = (size_t)within->first * x->blocks + (row - within->first), stride = (size_t)within->rows;
        if (x->hadamard)
            store_rotated(job->tier, x, values, at, stride);
        else
            operand_store(job->tier, x, values, whole, at, stride);
        if (whole < x->blocks) {
            float padded[BLOCK] = {0};
            memcpy(padded, values + whole * BLOCK, x->columns % BLOCK * sizeof *values);
            operand_store(job->tier, x, padded, 1, at + whole * stride, stride);
        }
    }
}

void operand_fill(const cpu_context *cpu, operand *x, const float *in, int width, const norm *how,
                  float *normed) {
    filling job = {cpu->tier, x, in, width, how, normed};
    pool_run(cpu->workers, (size_t)CEIL_DIV(x->plan->rows, FILL_ROWS), fill_rows, &job);
}

/* For weights that stay in the file's mapping: packs a piece at a time, then runs the tile on it. */
static void tile_mapped(const kernels *tier, const matrix *m, int panel, const void *input, int rows,
                        tile_sums sums) {
    piece_room room;
    size_t stride = rows * form_bytes(m->form);
    for (int block = 0; block < m->blocks;) {
        matrix piece = matrix_pack_piece(m, panel, (size_t)block * BLOCK, tier, &room);
        tier->tiles[m->source->type](&piece, 0, (const uint8_t *)input + block * stride, rows, sums);
        block += piece.blocks;
    }
}

static int panel_width(const matrix *m, int panel) {
    return MIN(PANEL, m->rows - panel * PANEL);
}

static void scale_sums(tile_sums sums, int rows, int count, float scale, const float *bias) {
    for (int row = 0; row < rows; row++)
        for (int i = 0; i < count; i++)
            sums[row][i] = sums[row][i] * scale + (bias ? bias[i] : 0);
}

static void compute_tile(const kernels *tier, const operand *x, const strip *piece, const projection *part,
                         int panel, tile_sums sums) {
    const matrix *m = part->weights + piece->expert;
    int rows = piece->rows;
    size_t at = (size_t)piece->first * x->blocks;
    const float *bias = part->bias ? part->bias + (size_t)piece->expert * m->rows + panel * PANEL : NULL;
    memset(sums, 0, rows * sizeof *sums);
    for (int row = 0; bias && !m->source->scales && row < rows; row++)
        memcpy(sums[row], bias, panel_width(m, panel) * sizeof(float));
    const void *input = (const uint8_t *)x->forms[m->form] + at * form_bytes(m->form);
    if (tier->recode && !m->packed)
        tile_mapped(tier, m, panel, input, rows, sums);
    else
        tier->tiles[m->source->type](m, panel, input, rows, sums);
    if (m->source->scales)
        scale_sums(sums, rows, panel_width(m, panel), *m->source->scales, bias);
    if (lora_applies(part))
        lora_expand(tier, part->lora, piece, panel, sums);
}

/* A thread's range of neighbouring tiles, for work stealing. Its owner takes them from the front, so the
 * weights stream without a break. A thread that has finished its own range steals from the back. */
typedef struct tile_range {
    _Alignas(64) atomic_uint_least64_t taken; /* from the front, plus from the back << 32 */
} tile_range;

/* A loop over every strip and panel. */
typedef struct sweep {
    const kernels *tier;
    const operand *x;
    const projection *parts;
    int part_count, panels, range_count;
    tile_range *ranges;
    void (*visit)(const struct sweep *job, const strip *piece, int panel);
    float *out;
    int width;
    bool add;
    activation function;
    const operand *hidden;
} sweep;

static size_t tiles_taken(uint64_t taken) {
    return (uint32_t)taken + (size_t)(taken >> 32);
}

static void work_on_range(const sweep *job, int index, bool from_back) {
    size_t count = (size_t)job->x->plan->strip_count * job->panels;
    size_t first = count * index / job->range_count, end = count * (index + 1) / job->range_count;
    atomic_uint_least64_t *counter = &job->ranges[index].taken;
    /* Reading before the atomic add avoids contention on the counters of finished ranges. */
    while (tiles_taken(atomic_load_explicit(counter, memory_order_relaxed)) < end - first) {
        uint64_t taken =
            atomic_fetch_add_explicit(counter, (uint64_t)1 << (from_back ? 32 : 0), memory_order_relaxed);
        if (tiles_taken(taken) >= end - first)
            return;
        size_t tile = from_back ? end - 1 - (size_t)(taken >> 32) : first + (uint32_t)taken;
        job->visit(job, &job->x->plan->strips[tile / job->panels], (int)(tile % job->panels));
    }
}

static void sweep_run(void *context, size_t task, int worker) {
    (void)worker;
    const sweep *job = context;
    for (int i = 0; i < job->range_count; i++)
        work_on_range(job, (int)(task + i) % job->range_count, i > 0);
}

static void sweep_all(const cpu_context *cpu, sweep *job) {
    tile_range ranges[MOST_RANGES];
    job->tier = cpu->tier;
    job->ranges = ranges;
    job->range_count = MIN(pool_size(cpu->workers), MOST_RANGES);
    for (int i = 0; i < job->range_count; i++)
        atomic_init(&ranges[i].taken, 0);
    pool_run(cpu->workers, (size_t)pool_size(cpu->workers), sweep_run, job);
}

ALWAYS_INLINE void put_sums(float *restrict out, const float *restrict sums, int count, bool add) {
    if (!add)
        memcpy(out, sums, count * sizeof *out);
    for (int i = 0; add && i < count; i++)
        out[i] += sums[i];
}

static void visit_plain(const sweep *job, const strip *piece, int panel) {
    const projection *part = job->parts;
    const row_plan *plan = job->x->plan;
    float *out = job->out + (size_t)(piece->first - piece->expert * plan->head_rows) * job->width +
                 piece->expert * plan->out_step;
    for (; panel >= part->weights->panels; part++) {
        panel -= part->weights->panels;
        out += part->weights->rows;
    }
    _Alignas(64) tile_sums sums;
    compute_tile(job->tier, job->x, piece, part, panel, sums);
    int count = panel_width(part->weights, panel);
    out += panel * PANEL;
    for (int row = 0; row < piece->rows; row++, out += job->width) {
        if (count == PANEL) /* a constant count is vectorized */
            put_sums(out, sums[row], PANEL, job->add);
        else
            put_sums(out, sums[row], count, job->add);
    }
}

void matmul_run(const cpu_context *cpu, const operand *x, const projection *parts, int count, float *out,
                int width, bool add) {
    sweep job = {.x = x, .parts = parts, .visit = visit_plain, .out = out, .width = width, .add = add};
    for (int i = 0; i < count; i++)
        job.panels += parts[i].weights->panels;
    sweep_all(cpu, &job);
}

/* Written so that NaN passes through. */
static void clamp_block(float *restrict gates, float *restrict ups, float limit) {
    for (int i = 0; i < BLOCK; i++) {
        gates[i] = gates[i] > limit ? limit : gates[i];
        ups[i] = ups[i] > limit ? limit : ups[i];
    }
    for (int i = 0; i < BLOCK; i++)
        ups[i] = ups[i] < -limit ? -limit : ups[i];
}

static void reduce_to_silu(float *restrict gates, float *restrict ups) {
    for (int i = 0; i < BLOCK; i++) {
        gates[i] *= SWIGLU_SLOPE;
        ups[i] = (ups[i] + 1) / SWIGLU_SLOPE;
    }
}

void activate_values(const kernels *tier, float *values, float *ups, int count, activation function) {
    const bool clamps = ups && (function == ACTIVATION_CLAMPED_SWIGLU || function == ACTIVATION_CLAMPED_SILU);
    for (int at = 0; clamps && at < count; at += BLOCK) {
        clamp_block(values + at, ups + at, function == ACTIVATION_CLAMPED_SILU ? SILU_LIMIT : SWIGLU_LIMIT);
        if (function == ACTIVATION_CLAMPED_SWIGLU)
            reduce_to_silu(values + at, ups + at);
    }
    tier->activate(values, ups, count, clamps ? ACTIVATION_SILU : function);
}

static void visit_activated(const sweep *job, const strip *piece, int panel) {
    _Alignas(64) tile_sums sums[2];
    int rows = piece->rows;
    for (int i = 0; i < job->part_count; i++)
        compute_tile(job->tier, job->x, piece, &job->parts[i], panel, sums[i]);
    float *values = (float *)sums[0];
    activate_values(job->tier, values, job->part_count > 1 ? (float *)sums[1] : NULL, rows * PANEL,
                    job->function);
    if (!job->hidden->hadamard)
        operand_store(job->tier, job->hidden, values, rows,
                      (size_t)piece->first * job->panels + (size_t)panel * rows, 1);
    for (int row = 0; job->out && row < rows; row++)
        put_sums(job->out + (size_t)(piece->first + row) * job->width + panel * PANEL, sums[0][row],
                 panel_width(job->parts->weights, panel), false);
}

void matmul_activate(const cpu_context *cpu, const operand *x, const projection *parts, int count,
                     activation function, operand *hidden, float *copy) {
    sweep job = {
        .x = x,
        .parts = parts,
        .part_count = count,
        .panels = parts->weights->panels,
        .visit = visit_activated,
        .out = copy,
        .width = parts->weights->rows,
        .function = function,
        .hidden = hidden,
    };
    sweep_all(cpu, &job);
    if (!hidden->hadamard)
        return;
    /* A rotation spans several panels, so it waits for whole rows. Those are in the plan's order already. */
    row_plan in_order = *hidden->plan;
    operand rotated = *hidden;
    in_order.sources = NULL;
    rotated.plan = &in_order;
    operand_fill(cpu, &rotated, copy, job.width, NULL, NULL);
}
