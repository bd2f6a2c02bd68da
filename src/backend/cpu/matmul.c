#include "backend/cpu/matmul.h"

#include <string.h>

#include "backend/cpu/pack.h"
#include "base/util.h"
#include "quant/coded.h"
#include "quant/quant.h"

enum {
    FILL_ROWS = 8, /* rows a task */
};

typedef float tile_sums[STRIP][PANEL];

static bool reads_int8s(const matrix *m) {
    return quant_unpacker(m->source->type) != NULL;
}

void row_plan_add(row_plan *plan, int rows, int expert) {
    int length = rows ? ROUND_UP(CEIL_DIV(rows, CEIL_DIV(rows, STRIP)), 4) : 0;
    for (int done = 0; done < rows; done += length)
        plan->strips[plan->strip_count++] = (strip){plan->rows + done, MIN(length, rows - done), expert};
    plan->rows += rows;
}

void operand_begin(operand *x, const row_plan *plan, const projection *readers, int count) {
    x->plan = plan;
    x->blocks = readers->weights->blocks;
    x->has_int8s = x->has_floats = false;
    for (int i = 0; i < count; i++)
        *(reads_int8s(readers[i].weights) ? &x->has_int8s : &x->has_floats) = true;
}

/* Stores `count` blocks of values at index `at` and every `stride` after it. */
static void operand_store(const kernels *tier, const operand *x, const float *values, int count, size_t at,
                          size_t stride) {
    if (x->has_int8s)
        tier->quantize(values, count, x->int8s + at, stride);
    for (int i = 0; x->has_floats && i < count; i++)
        memcpy(&x->floats[at + i * stride], values + i * BLOCK, sizeof(float_block));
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
        const float *values = job->in + (size_t)(plan->sources ? plan->sources[row] : row) * job->width;
        if (job->how) {
            job->tier->normalize(values, job->normed + (size_t)row * job->width, job->width, job->how);
            values = job->normed + (size_t)row * job->width;
        }
        int whole = job->width / BLOCK;
        size_t at = (size_t)within->first * x->blocks + (row - within->first), stride = (size_t)within->rows;
        operand_store(job->tier, x, values, whole, at, stride);
        if (whole < x->blocks) {
            float padded[BLOCK] = {0};
            memcpy(padded, values + whole * BLOCK, job->width % BLOCK * sizeof *values);
            operand_store(job->tier, x, padded, 1, at + whole * stride, stride);
        }
    }
}

void operand_fill(const cpu_context *cpu, operand *x, const float *in, int width, const norm *how,
                  float *normed) {
    filling job = {cpu->tier, x, in, width, how, normed};
    pool_run(cpu->workers, (size_t)CEIL_DIV(x->plan->rows, FILL_ROWS), fill_rows, &job);
}

/* For the types without a tile: decodes a piece of the panel at a time, and runs the f32 tile on that. */
static void tile_decoded(const kernels *tier, const matrix *m, int panel, const float_block *input, int rows,
                         tile_sums sums) {
    const tensor *t = m->source;
    _Alignas(64) float piece[PANEL * SUPER_BLOCK];
    size_t row_bytes = type_row_bytes(t->type, t->dims[0]);
    for (size_t column = 0; column < t->dims[0]; column += SUPER_BLOCK) {
        size_t count = MIN(SUPER_BLOCK, t->dims[0] - column);
        for (size_t out = 0; out < PANEL; out++) {
            float values[SUPER_BLOCK] = {0};
            size_t row = (size_t)panel * PANEL + out;
            if (row < (size_t)m->rows)
                quant_decode(t->type,
                             (const uint8_t *)t->data + row * row_bytes + type_row_bytes(t->type, column),
                             values, count);
            for (size_t k = 0; k < count; k++)
                piece[tier->recode ? (out / BAND * count + k) * BAND + out % BAND : out * count + k] =
                    values[k];
        }
        tensor plain = {.type = TYPE_F32, .dims = {count, PANEL, 1, 1}, .data = piece};
        matrix decoded = {
            &plain, PANEL, (int)count / BLOCK, 1, (uint8_t *)piece, BAND * count * sizeof *piece, false};
        tier->tiles[TYPE_F32](&decoded, 0, input + column / BLOCK * rows, rows, sums);
    }
}

/* For weights that there was no memory to pack. */
static void tile_mapped(const kernels *tier, const matrix *m, int panel, const void *input, int rows,
                        tile_sums sums) {
    piece_room room;
    size_t stride = rows * (reads_int8s(m) ? sizeof(int8_block) : sizeof(float_block));
    for (int block = 0; block < m->blocks;) {
        matrix piece = matrix_pack_piece(m, panel, (size_t)block * BLOCK, tier, &room);
        tier->tiles[m->source->type](&piece, 0, (const uint8_t *)input + block * stride, rows, sums);
        block += piece.blocks;
    }
}

static int panel_width(const matrix *m, int panel) {
    return MIN(PANEL, m->rows - panel * PANEL);
}

static void compute_tile(const kernels *tier, const operand *x, const strip *piece, const projection *part,
                         int panel, tile_sums sums) {
    const matrix *m = part->weights + piece->expert;
    int rows = piece->rows;
    size_t at = (size_t)piece->first * x->blocks;
    memset(sums, 0, rows * sizeof *sums);
    for (int row = 0; part->bias && row < rows; row++)
        memcpy(sums[row], part->bias + panel * PANEL, panel_width(m, panel) * sizeof(float));
    tile_kernel *tile = tier->tiles[m->source->type];
    const void *input = reads_int8s(m) ? (const void *)(x->int8s + at) : x->floats + at;
    if (!tile)
        tile_decoded(tier, m, panel, input, rows, sums);
    else if (tier->recode && !m->packed)
        tile_mapped(tier, m, panel, input, rows, sums);
    else
        tile(m, panel, input, rows, sums);
}

/* A loop over every strip and panel. */
typedef struct sweep {
    const kernels *tier;
    const operand *x;
    const projection *parts;
    int part_count, panels, threads;
    void (*visit)(const struct sweep *job, const strip *piece, int panel);
    float *out;
    int width;
    bool add;
    activation function;
    const operand *hidden;
} sweep;

/* Each round gives every thread one run of neighbouring tiles, and together half of what is left. Long runs
 * keep the weights streaming, and the short last ones let the threads finish together. */
static size_t run_length(size_t left, int threads) {
    return threads == 1 ? left : CEIL_DIV(left, 2 * (size_t)threads);
}

static size_t tile_count(const sweep *job) {
    return (size_t)job->x->plan->strip_count * job->panels;
}

static void sweep_run(void *context, size_t task, int worker) {
    (void)worker;
    const sweep *job = context;
    size_t count = tile_count(job), first = 0;
    for (size_t round = task / job->threads; round > 0; round--)
        first += job->threads * run_length(count - first, job->threads);
    size_t length = run_length(count - first, job->threads);
    first += task % job->threads * length;
    for (size_t tile = first; tile < MIN(first + length, count); tile++)
        job->visit(job, &job->x->plan->strips[tile / job->panels], (int)(tile % job->panels));
}

static void sweep_all(const cpu_context *cpu, sweep *job) {
    job->tier = cpu->tier;
    job->threads = pool_size(cpu->workers);
    size_t tasks = 0;
    for (size_t left = tile_count(job); left > 0; tasks++) {
        size_t length = run_length(left, job->threads);
        tasks += MIN((size_t)job->threads, left) - 1;
        left -= MIN(job->threads * length, left);
    }
    pool_run(cpu->workers, tasks, sweep_run, job);
}

ALWAYS_INLINE void put_sums(float *restrict out, const float *restrict sums, int count, bool add) {
    if (!add)
        memcpy(out, sums, count * sizeof *out);
    for (int i = 0; add && i < count; i++)
        out[i] += sums[i];
}

static void visit_plain(const sweep *job, const strip *piece, int panel) {
    const projection *part = job->parts;
    float *out = job->out + (size_t)piece->first * job->width;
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

static void visit_activated(const sweep *job, const strip *piece, int panel) {
    _Alignas(64) tile_sums sums[2];
    int rows = piece->rows;
    for (int i = 0; i < job->part_count; i++)
        compute_tile(job->tier, job->x, piece, &job->parts[i], panel, sums[i]);
    float *values = (float *)sums[0];
    job->tier->activate(values, job->part_count > 1 ? (float *)sums[1] : NULL, rows * PANEL, job->function);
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
}
