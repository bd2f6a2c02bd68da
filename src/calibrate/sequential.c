#include "calibrate/sequential.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "calibrate/experts.h"
#include "calibrate/gptq.h"

enum {
    SCORED_ROWS = 128, /* at a time, since a row of logits is large */
};

/* The model as the source has it, as it is being written, and with plain rounding. */
enum {
    EXACT,
    ROUNDED,
    PLAIN,
    VERSIONS,
};

struct sequential_pass {
    const cut_model *model;
    calibration_text text;
    const bool *counts;
    hessian *embedding;
    const tensor *planned;
    pool *workers;
    size_t width, sequence_size; /* in floats */
    activations rows[VERSIONS];  /* PLAIN has only the held-out sequences; its other pages stay untouched */
    sublayer_run runs[VERSIONS];
    void *tied; /* the rounded embedding, kept for the head */
    bool at_head;
    sequential_verdict *verdict;
    size_t done;                                  /* sublayers */
    encoded_tensor rounded[SUBLAYER_MAX_WEIGHTS]; /* of the latest sublayer, whose runs own the data */
    int rounded_count, given_count;
    progress job;
    arena mem;
};

/* What the fitted sequences say about one input of a sublayer. The drift is how far the rounded model has
 * strayed: in the input, or for a matrix that adds to the residual, in the residual after it. */
typedef struct input_statistics {
    hessian H;
    matrix_view drift_sums;                 /* of drift' * input */
    float *inputs[2][SUBLAYER_MAX_WEIGHTS]; /* one sequence's, for EXACT and ROUNDED */
    arena mem;
} input_statistics;

static activations activations_of(const sequential_pass *r, int version, int sequence) {
    return activations_at(r->model, r->rows[version], (size_t)sequence * (size_t)r->text.length);
}

static bool advance(sequential_pass *r, int version, int first, error *err) {
    activations rows = activations_of(r, version, first);
    return sublayer_advance(&r->runs[version], rows, rows.residual, r->text.length, r->text.count - first,
                            err);
}

static bool statistics_open(input_statistics *e, const sequential_pass *r, int input, error *err) {
    const sublayer_run *run = &r->runs[EXACT];
    const sublayer_input *in = &run->sublayer->inputs[input];
    size_t columns = run->weights[in->first].dims[0], drifts = in->adds_to_residual ? r->width : columns;
    *e = (input_statistics){0};
    e->drift_sums = dense(ARENA_NEW(&e->mem, float, (drifts * columns)), drifts, columns);
    for (int version = EXACT; version <= ROUNDED; version++)
        e->inputs[version][input] = ARENA_NEW(&e->mem, float, (size_t)r->text.length *columns);
    if (!e->drift_sums.values || !e->inputs[EXACT][input] || !e->inputs[ROUNDED][input])
        return fail_memory(err);
    return hessian_open(&e->H, columns, err);
}

/* Adds one sequence to an input's statistics. For a sublayer's last input, it also advances the source
 * model's residual, which saves a run. */
static bool observe(sequential_pass *r, input_statistics *e, int input, int sequence, error *err) {
    const sublayer *s = r->runs[EXACT].sublayer;
    bool adds = s->inputs[input].adds_to_residual, advances = input + 1 == s->input_count && !r->at_head;
    float *after[2];
    for (int version = EXACT; version <= ROUNDED; version++) {
        sublayer_work work = {r->text.length, activations_of(r, version, sequence), e->inputs[version],
                              !adds && !(advances && version == EXACT), NULL};
        after[version] = sublayer_apply(&r->runs[version], &work, err);
        if (!after[version])
            return false;
    }
    if (advances)
        memcpy(activations_of(r, EXACT, sequence).residual, after[EXACT], r->sequence_size * sizeof(float));

    size_t rows = (size_t)r->text.length;
    matrix_view seen = dense(e->inputs[ROUNDED][input], rows, e->H.columns);
    matrix_view drift = dense(adds ? after[ROUNDED] : e->inputs[EXACT][input], rows, e->drift_sums.rows);
    const float *wanted = adds ? after[EXACT] : drift.values, *got = adds ? drift.values : seen.values;
    for (size_t i = 0; i < rows * drift.columns; i++)
        drift.values[i] = wanted[i] - got[i];
    if (adds) {
        sublayer_weigh_rows(seen, dense(after[EXACT], rows, r->width));
        sublayer_weigh_rows(drift, dense(after[EXACT], rows, r->width));
    }
    hessian_add(&e->H, seen, r->workers);
    algebra_add_cross(r->workers, e->drift_sums, drift, seen);
    return true;
}

static tensor_type type_of(const sequential_pass *r, int weight) {
    return r->planned[r->runs[EXACT].sublayer->weights[weight]].type;
}

static void offer_weight(sequential_pass *r, int weight) {
    const sublayer_run *run = &r->runs[ROUNDED];
    r->rounded[r->rounded_count++] =
        (encoded_tensor){run->sublayer->weights[weight], run->weights[weight].data};
}

static bool round_weight(sequential_pass *r, int weight, correction change, hessian *H, error *err) {
    tensor_type type = type_of(r, weight);
    if (!quant_grid(type))
        return true;
    if (!gptq_quantize_in_place(&r->runs[ROUNDED], weight, change, H, type, r->workers, err))
        return false;
    offer_weight(r, weight);
    return true;
}

static void count_routes(const sequential_pass *r, const routed_text *text) {
    const model_shape *shape = &r->model->model->shape;
    int layer = text->exact->sublayer->layer;
    routed_count(text, r->verdict->expert_tokens + (size_t)layer * (size_t)shape->experts);
}

/* The rounded model's own router decides which rows each expert is fitted to. */
static bool sequential_experts(sequential_pass *r, error *err) {
    const sublayer_input *routed = &r->runs[EXACT].sublayer->routed;
    int length = r->text.length, count = fitted_count(r->text);
    experts_job job = {0};
    for (int weight = routed->first; weight < routed->end; weight++)
        job.types[weight] = type_of(r, weight);
    routed_text text;
    bool ok = routed_open(&text, &r->runs[EXACT], (size_t)length * (size_t)count, true, err) &&
              routed_observe_exact(&text, &r->runs[EXACT], r->rows[EXACT], length, count, err) &&
              routed_observe(&text, &r->runs[ROUNDED], r->rows[ROUNDED], length, count, err) &&
              experts_round(&text, &job, r->workers, err);
    if (ok)
        count_routes(r, &text);
    routed_close(&text);
    for (int weight = routed->first; weight < routed->end; weight++) {
        if (!job.blocks[weight])
            continue;
        sublayer_give(&r->runs[ROUNDED], weight, job.types[weight], job.blocks[weight]);
        offer_weight(r, weight);
    }
    return ok;
}

static bool sequential_input(sequential_pass *r, int input, error *err) {
    const sublayer_input *in = &r->runs[EXACT].sublayer->inputs[input];
    input_statistics e;
    bool ok = statistics_open(&e, r, input, err);
    for (int sequence = 0; ok && sequence < fitted_count(r->text); sequence++)
        ok = observe(r, &e, input, sequence, err);
    ok = ok && ((hessian_damp(&e.H, err) && hessian_regress(&e.H, e.drift_sums, r->workers, err)) ||
                sublayer_blame(sublayer_source(&r->runs[EXACT], in->first), err));
    for (int weight = in->first; ok && weight < in->end; weight++)
        ok = round_weight(r, weight, (correction){e.drift_sums.values, !in->adds_to_residual}, &e.H, err);
    hessian_close(&e.H);
    arena_free(&e.mem);
    return ok;
}

static bool open_sublayer(sequential_pass *r, size_t index, error *err) {
    if (!sublayer_open(&r->runs[EXACT], r->model, index, err))
        return false;
    sublayer_copy(&r->runs[ROUNDED], &r->runs[EXACT]);
    sublayer_copy(&r->runs[PLAIN], &r->runs[EXACT]);
    for (int weight = 0; weight < r->runs[EXACT].sublayer->weight_count; weight++) {
        tensor_type type = type_of(r, weight);
        if (type == TYPE_F32 || type == r->runs[EXACT].weights[weight].type)
            continue;
        /* Narrowing to 16 bits is not calibrated, nor is a table of per-layer inputs, but later matrices see
         * their errors. */
        bool calibrated = quant_grid(type) && (index > 0 || weight == 0);
        if (!sublayer_encode(&r->runs[PLAIN], weight, type, err) ||
            (!calibrated && !sublayer_encode(&r->runs[ROUNDED], weight, type, err)))
            return false;
    }
    return true;
}

static bool sequential_embedding(sequential_pass *r, error *err) {
    if (!round_weight(r, 0, (correction){0}, r->embedding, err) || !advance(r, EXACT, 0, err) ||
        !advance(r, ROUNDED, 0, err) || !advance(r, PLAIN, fitted_count(r->text), err))
        return false;
    if (r->model->model->shape.tied)
        r->tied = sublayer_take(&r->runs[ROUNDED], 0);
    return true;
}

/* Routed experts go first, so that a shared one can make up for them. */
static bool sequential_layer(sequential_pass *r, error *err) {
    const sublayer *s = r->runs[EXACT].sublayer;
    if (s->routed.end && !sequential_experts(r, err))
        return false;
    for (int input = 0; input < s->input_count; input++)
        if (!sequential_input(r, input, err))
            return false;
    int held_out = fitted_count(r->text);
    return advance(r, EXACT, s->input_count ? held_out : 0, err) && advance(r, ROUNDED, 0, err) &&
           advance(r, PLAIN, held_out, err);
}

static bool sequential_head(sequential_pass *r, error *err) {
    r->at_head = true;
    if (r->tied)
        sublayer_give(&r->runs[ROUNDED], 0, type_of(r, 0), r->tied);
    r->tied = NULL;
    bool ok = r->model->model->shape.tied || sequential_input(r, 0, err);
    size_t length = (size_t)r->text.length, end = (size_t)r->text.count * length;
    size_t step = MIN(SCORED_ROWS, length);
    for (size_t first = (size_t)fitted_count(r->text) * length, row = first; ok && row < end; row += step) {
        const bool *counts = r->counts + (row - first);
        kl_base against;
        size_t at = row * r->width;
        ok = kl_base_open(&against, &r->runs[EXACT], r->rows[EXACT].residual + at, (int)MIN(step, end - row),
                          err) &&
             kl_base_compare(&against, &r->runs[ROUNDED], r->rows[ROUNDED].residual + at, counts,
                             &r->verdict->calibrated, r->workers, err) &&
             kl_base_compare(&against, &r->runs[PLAIN], r->rows[PLAIN].residual + at, counts,
                             &r->verdict->plain, r->workers, err);
        kl_base_close(&against);
    }
    return ok;
}

sequential_pass *sequential_open(const sequential_job *job, error *err) {
    sequential_pass *r = malloc(sizeof *r);
    if (!r) {
        fail_memory(err);
        return NULL;
    }
    size_t tokens = (size_t)job->text.count * (size_t)job->text.length;
    *r = (sequential_pass){
        .model = job->model,
        .text = job->text,
        .counts = job->counts,
        .embedding = job->embedding,
        .planned = job->planned,
        .workers = job->workers,
        .width = job->model->width,
        .sequence_size = (size_t)job->text.length * job->model->width,
        .verdict = job->verdict,
        .job = {.label = "calibrating", .unit = "tokens", .total = tokens},
    };
    bool ok = progress_set(&r->job, 0, err);
    for (int version = 0; ok && version < VERSIONS; version++) {
        r->rows[version].tokens = r->text.tokens;
        ok = activations_fill(&r->rows[version], r->model, tokens, &r->mem, err);
    }
    if (ok)
        return r;
    sequential_close(r);
    return NULL;
}

static void close_sublayer(sequential_pass *r) {
    for (int version = VERSIONS; version-- > 0;)
        sublayer_close(&r->runs[version]);
    r->rounded_count = r->given_count = 0;
}

void sequential_close(sequential_pass *r) {
    if (!r)
        return;
    close_sublayer(r);
    progress_end(&r->job);
    free(r->tied);
    arena_free(&r->mem);
    free(r);
}

bool sequential_next(sequential_pass *r, encoded_tensor *out, error *err) {
    size_t count = r->model->sublayers.count;
    while (r->given_count == r->rounded_count && r->done < count) {
        size_t i = r->done++;
        close_sublayer(r);
        if (!open_sublayer(r, i, err) ||
            !(i == 0          ? sequential_embedding
              : i + 1 < count ? sequential_layer
                              : sequential_head)(r, err) ||
            !progress_set(&r->job, r->job.total * r->done / count, err))
            return false;
    }
    *out = r->given_count < r->rounded_count ? r->rounded[r->given_count++] : (encoded_tensor){0};
    return true;
}
