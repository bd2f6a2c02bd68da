#include "calibrate/experts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "calibrate/gating.h"
#include "calibrate/gptq.h"
#include "quant/quant.h"

/* An expert with fewer than ROWS_A_COLUMN rows for each column of its input gets stand-ins to make up the
 * number: rows from all over the text, put through it as if they had been routed there. Each counts for
 * STAND_IN_WEIGHT of a real one, so they decide for an expert that was never reached, and fade as it is. */
#define STAND_IN_WEIGHT 0.25

enum {
    ROWS_A_COLUMN = 2,
    CHUNK = GATING_ROWS, /* rows at a time */
};

/* The source model, and the one that is being rounded. */
enum {
    WANTED,
    SEEN,
    SIDES,
};

static const experts_op *spec_of(const routed_text *r) {
    return &r->exact->sublayer->ops[r->exact->sublayer->routed_op].experts;
}

bool routed_open(routed_text *r, const sublayer_run *exact, size_t rows, bool has_drift, error *err) {
    *r = (routed_text){.exact = exact, .rows = rows};
    r->width = spec_of(r)->gate->dims[0];
    r->used = (size_t)spec_of(r)->used;
    r->seen = (route_copy){ARENA_NEW(&r->mem, float, (rows * r->width)),
                           ARENA_NEW(&r->mem, int32_t, (rows * r->used)),
                           ARENA_NEW(&r->mem, float, (rows * r->used))};
    r->exact_inputs = has_drift ? ARENA_NEW(&r->mem, float, (rows * r->width)) : NULL;
    return (r->seen.inputs && r->seen.experts && r->seen.routing_weights &&
            (r->exact_inputs || !has_drift)) ||
           fail_memory(err);
}

void routed_close(routed_text *r) {
    arena_free(&r->mem);
    *r = (routed_text){0};
}

bool routed_observe(routed_text *r, sublayer_run *run, activations in, int length, int count, error *err) {
    for (size_t rows = (size_t)length, at = 0; at < rows * (size_t)count; at += rows) {
        route_copy part = {r->seen.inputs + at * r->width, r->seen.experts + at * r->used,
                           r->seen.routing_weights + at * r->used};
        sublayer_work work = {.rows = length, .in = activations_at(run->owner, in, at), .routes = &part};
        float *after = sublayer_apply(run, &work, err);
        if (!after)
            return false;
        if (run->sublayer->routed.adds_to_residual)
            sublayer_weigh_rows(dense(part.routing_weights, rows, r->used),
                                dense(after, rows, run->owner->width));
    }
    return true;
}

bool routed_observe_exact(routed_text *r, sublayer_run *run, activations in, int length, int count,
                          error *err) {
    for (size_t rows = (size_t)length, at = 0; at < rows * (size_t)count; at += rows) {
        route_copy part = {.inputs = r->exact_inputs + at * r->width};
        sublayer_work work = {.rows = length, .in = activations_at(run->owner, in, at), .routes = &part};
        if (!sublayer_apply(run, &work, err))
            return false;
    }
    return true;
}

void routed_count(const routed_text *r, uint32_t *counts) {
    for (size_t i = 0; i < r->rows * r->used; i++)
        counts[r->seen.experts[i]]++;
}

/* A row of the text, and what an error in the expert's output is multiplied by there. */
typedef struct sample {
    size_t row;
    float weight;
} sample;

typedef struct rounder {
    const routed_text *text;
    experts_job *job;
    pool *workers;
    size_t expert, hidden_width;
    sample *samples;
    size_t sample_count;
    float stand_in_weight;
    float *readers[SIDES];                      /* the expert's gate, and then its up */
    float *inputs[SIDES], *hidden[SIDES], *ups; /* of one chunk */
    float *drift_sums;
    gating activate;
    arena mem;
} rounder;

static bool rounder_open(rounder *r, error *err) {
    const routed_text *text = r->text;
    size_t hidden = r->hidden_width = spec_of(text)->down->dims[0], widest = MAX(text->width, hidden);
    bool ok = true;
    for (int side = 0; side < SIDES; side++) {
        r->readers[side] = ARENA_NEW(&r->mem, float, 2 * hidden * text->width);
        r->inputs[side] = ARENA_NEW(&r->mem, float, (CHUNK * text->width));
        r->hidden[side] = ARENA_NEW(&r->mem, float, (CHUNK * hidden));
        ok = ok && r->readers[side] && r->inputs[side] && r->hidden[side];
    }
    r->ups = ARENA_NEW(&r->mem, float, (CHUNK * hidden));
    r->drift_sums = ARENA_NEW(&r->mem, float, (widest * widest));
    r->samples = ARENA_NEW(&r->mem, sample, text->rows * text->used + text->rows);
    double squares = 0;
    for (size_t i = 0; i < text->rows * text->used; i++)
        squares += (double)text->seen.routing_weights[i] * text->seen.routing_weights[i];
    r->stand_in_weight = (float)sqrt(STAND_IN_WEIGHT * squares / (double)(text->rows * text->used));
    return ((ok && r->ups && r->drift_sums && r->samples) || fail_memory(err)) &&
           gating_open(&r->activate, spec_of(text)->function, (int)hidden, err);
}

static void choose_samples(rounder *r) {
    const routed_text *text = r->text;
    r->sample_count = 0;
    for (size_t i = 0; i < text->rows * text->used; i++)
        if ((size_t)text->seen.experts[i] == r->expert)
            r->samples[r->sample_count++] = (sample){i / text->used, text->seen.routing_weights[i]};
    size_t wanted = MIN(ROWS_A_COLUMN * MAX(text->width, r->hidden_width), text->rows);
    size_t missing = wanted - MIN(r->sample_count, wanted), start = mix64(r->expert) % text->rows;
    for (size_t i = 0; i < missing; i++)
        r->samples[r->sample_count++] =
            (sample){(start + i * text->rows / missing) % text->rows, r->stand_in_weight};
}

/* Kish's effective sample size: how many samples of equal weight would say as much. */
static size_t effective_samples(const rounder *r) {
    double squares = 0, fourths = 0;
    for (const sample *s = r->samples; s < r->samples + r->sample_count; s++) {
        double square = (double)s->weight * s->weight;
        squares += square;
        fourths += square * square;
    }
    return fourths > 0 && isfinite(fourths) ? (size_t)(squares * squares / fourths) : 0;
}

/* The weighted inputs that some samples give the expert's gate and up, or else its down. NULL values on
 * failure. */
static matrix_view compute_inputs(rounder *r, int side, const sample *first, size_t count, bool of_down,
                                  error *err) {
    const routed_text *text = r->text;
    const float *all = side == WANTED ? text->exact_inputs : text->seen.inputs;
    size_t width = text->width, hidden = r->hidden_width;
    matrix_view out = dense(r->inputs[side], count, width);
    for (size_t i = 0; i < count; i++)
        memcpy(out.values + i * width, all + first[i].row * width, width * sizeof *all);
    if (of_down) {
        matrix_view gates = dense(r->hidden[side], count, hidden);
        algebra_apply(r->workers, gates, out, dense(r->readers[side], hidden, width));
        algebra_apply(r->workers, dense(r->ups, count, hidden), out,
                      dense(r->readers[side] + hidden * width, hidden, width));
        if (!gating_apply(&r->activate, gates.values, r->ups, count, err))
            return (matrix_view){0};
        out = gates;
    }
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < out.columns; j++)
            out.values[i * out.columns + j] *= first[i].weight;
    return out;
}

/* Fills the Hessian and, if there is drift, the correction that undoes what it can of it. */
static bool gather_hessian(rounder *r, bool of_down, hessian *H, error *err) {
    matrix_view sums = dense(r->drift_sums, H->columns, H->columns);
    memset(sums.values, 0, sums.rows * sums.columns * sizeof *sums.values);
    for (size_t at = 0; at < r->sample_count; at += CHUNK) {
        size_t count = MIN(CHUNK, r->sample_count - at);
        matrix_view seen = compute_inputs(r, SEEN, r->samples + at, count, of_down, err);
        if (!seen.values)
            return false;
        hessian_add(H, seen, r->workers);
        if (!r->text->exact_inputs)
            continue;
        matrix_view drift = compute_inputs(r, WANTED, r->samples + at, count, of_down, err);
        if (!drift.values)
            return false;
        for (size_t i = 0; i < count * drift.columns; i++)
            drift.values[i] -= seen.values[i];
        algebra_add_cross(r->workers, sums, drift, seen);
    }
    H->samples = effective_samples(r);
    return hessian_damp(H, err) && (!r->text->exact_inputs || hessian_regress(H, sums, r->workers, err));
}

static uint8_t *blocks_of(const rounder *r, int weight) {
    const tensor *t = &r->text->exact->weights[weight];
    return (uint8_t *)r->job->blocks[weight] +
           r->expert * t->dims[1] * type_row_bytes(r->job->types[weight], t->dims[0]);
}

/* Rounds the expert's part of the weights from `first` up to `end`, which have the same input. */
static bool round_readers(rounder *r, int first, int end, bool is_down, error *err) {
    const experts_job *job = r->job;
    const sublayer_run *run = r->text->exact;
    correction change = {r->text->exact_inputs ? r->drift_sums : NULL, true};
    hessian H = {0};
    bool ok = true;
    for (int weight = first; ok && weight < end; weight++) {
        const source_tensor *t = sublayer_source(run, weight);
        if (!job->blocks[weight])
            continue;
        ok = ((H.values || (hessian_open(&H, t->info.dims[0], err) && gather_hessian(r, is_down, &H, err))) &&
              gptq_quantize(t, r->expert, change, &H, job->types[weight], blocks_of(r, weight), r->workers,
                            err)) ||
             sublayer_blame(t, err);
        ok = ok && (!job->inspect || job->inspect(job->context, weight, r->expert, &H, err));
    }
    hessian_close(&H);
    return ok;
}

/* Without drift each matrix is measured alone, so `down` then sees what the source's gate and up give. */
static bool load_readers(rounder *r, int first, int end, error *err) {
    read_scratch scratch = {0};
    bool ok = true;
    size_t at = 0;
    for (int weight = first; ok && weight < end; weight++) {
        const source_tensor *t = sublayer_source(r->text->exact, weight);
        size_t rows = t->info.dims[1], count = rows * t->info.dims[0];
        ok = source_read_rows(t, r->expert * rows, rows, r->readers[WANTED] + at, &scratch, err);
        if (r->text->exact_inputs && r->job->blocks[weight])
            quant_decode(r->job->types[weight], blocks_of(r, weight), r->readers[SEEN] + at, count);
        else
            memcpy(r->readers[SEEN] + at, r->readers[WANTED] + at, count * sizeof(float));
        at += count;
    }
    read_scratch_free(&scratch);
    return ok;
}

bool experts_round(const routed_text *text, experts_job *job, pool *workers, error *err) {
    rounder r = {.text = text, .job = job, .workers = workers};
    int first = text->exact->sublayer->routed.first, down = text->exact->sublayer->routed.end - 1;
    bool ok = rounder_open(&r, err);
    for (int weight = first; ok && weight <= down; weight++) {
        const tensor *t = &text->exact->weights[weight];
        if (!quant_grid(job->types[weight]))
            continue;
        job->blocks[weight] = calloc(tensor_rows(t), type_row_bytes(job->types[weight], t->dims[0]));
        ok = job->blocks[weight] || fail_memory(err);
    }
    for (; ok && r.expert < spec_of(text)->down->dims[2]; r.expert++) {
        choose_samples(&r);
        ok = round_readers(&r, first, down, false, err) && load_readers(&r, first, down, err) &&
             round_readers(&r, down, down + 1, true, err);
    }
    gating_close(&r.activate);
    arena_free(&r.mem);
    return ok;
}
