#include "calibrate/sequential.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "calibrate/baseline.h"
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
    resume_store *store;
    digest key;
    size_t width, sequence_size; /* in floats */
    activations rows[VERSIONS];  /* PLAIN has only the held-out sequences; its other pages stay untouched */
    sublayer_run runs[VERSIONS];
    input_sums sums[SUBLAYER_MAX_WEIGHTS]; /* of the source model's inputs to the current sublayer */
    void *tied;                            /* the rounded embedding, kept for the head */
    bool at_head;
    sequential_verdict *verdict;
    size_t done;                                  /* sublayers */
    encoded_tensor rounded[SUBLAYER_MAX_WEIGHTS]; /* of the latest sublayer, whose runs own the data */
    int rounded_count, given_count;
    progress job;
    arena mem, sublayer_mem;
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

static bool advance(sequential_pass *r, int version, int first, int end, error *err) {
    activations rows = activations_of(r, version, first);
    return sublayer_advance(&r->runs[version], rows, rows.residual, r->text.length, end - first, err);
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
 * model's residual and sums all its inputs, which saves a run. */
static bool observe(sequential_pass *r, input_statistics *e, int input, int sequence, error *err) {
    const sublayer *s = r->runs[EXACT].sublayer;
    bool adds = s->inputs[input].adds_to_residual, advances = input + 1 == s->input_count && !r->at_head;
    float *after[2];
    r->runs[EXACT].sums = advances ? r->sums : NULL;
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

static bool round_weight(sequential_pass *r, int weight, correction change, hessian *H, error *err) {
    tensor_type type = type_of(r, weight);
    return !quant_grid(type) ||
           gptq_quantize_in_place(&r->runs[ROUNDED], weight, change, H, type, r->workers, err);
}

/* The counts of the current sublayer's layer. */
static uint32_t *expert_tokens(const sequential_pass *r) {
    size_t layer = (size_t)r->runs[EXACT].sublayer->layer;
    return r->verdict->expert_tokens + layer * (size_t)r->model->model->shape.experts;
}

/* The rounded model's own router decides which rows each expert is fitted to. */
static bool sequential_experts(sequential_pass *r, error *err) {
    const sublayer_input *routed = &r->runs[EXACT].sublayer->routed;
    int length = r->text.length, count = r->text.fitted;
    experts_job job = {0};
    for (int weight = routed->first; weight < routed->end; weight++)
        job.types[weight] = type_of(r, weight);
    routed_text text;
    bool ok = routed_open(&text, &r->runs[EXACT], (size_t)length * (size_t)count, true, err) &&
              routed_observe_exact(&text, &r->runs[EXACT], r->rows[EXACT], length, count, err) &&
              routed_observe(&text, &r->runs[ROUNDED], r->rows[ROUNDED], length, count, err) &&
              experts_round(&text, &job, r->workers, err);
    if (ok)
        routed_count(&text, expert_tokens(r));
    routed_close(&text);
    for (int weight = routed->first; weight < routed->end; weight++)
        if (job.blocks[weight])
            sublayer_give(&r->runs[ROUNDED], weight, job.types[weight], job.blocks[weight]);
    return ok;
}

static bool sequential_input(sequential_pass *r, int input, error *err) {
    const sublayer_input *in = &r->runs[EXACT].sublayer->inputs[input];
    input_statistics e;
    bool ok = statistics_open(&e, r, input, err);
    for (int sequence = 0; ok && sequence < r->text.fitted; sequence++)
        ok = observe(r, &e, input, sequence, err);
    ok = ok && ((hessian_damp(&e.H, err) && hessian_regress(&e.H, e.drift_sums, r->workers, err)) ||
                sublayer_blame(sublayer_source(&r->runs[EXACT], in->first), err));
    for (int weight = in->first; ok && weight < in->end; weight++)
        ok = round_weight(r, weight, (correction){e.drift_sums.values, !in->adds_to_residual}, &e.H, err);
    hessian_close(&e.H);
    arena_free(&e.mem);
    return ok;
}

static bool at_embedding(const sequential_pass *r) {
    return r->runs[EXACT].sublayer == r->model->sublayers.items;
}

/* Narrowing to 16 bits is not calibrated, nor is a table of per-layer inputs. */
static bool is_calibrated(const sequential_pass *r, int weight) {
    return quant_grid(type_of(r, weight)) && (weight == 0 || !at_embedding(r)) &&
           !r->runs[EXACT].sublayer->is_by_head[weight];
}

static bool round_plainly(sequential_pass *r, int version, int weight, error *err) {
    tensor_type type = type_of(r, weight);
    if (type == TYPE_F32 || type == r->runs[EXACT].weights[weight].type)
        return true;
    const imatrix *importance = is_calibrated(r, weight) ? &r->verdict->importance : NULL;
    void *blocks = sublayer_retype(&r->runs[version], weight, type, err);
    return blocks && baseline_encode(sublayer_source(&r->runs[EXACT], weight), importance, type, blocks,
                                     r->workers, err);
}

static bool open_sublayer(sequential_pass *r, size_t index, error *err) {
    sublayer_run *exact = &r->runs[EXACT];
    if (!sublayer_open(exact, r->model, index, err))
        return false;
    sublayer_copy(&r->runs[ROUNDED], exact);
    sublayer_copy(&r->runs[PLAIN], exact);
    r->at_head = index + 1 == r->model->sublayers.count;
    for (int weight = 0; weight < exact->sublayer->weight_count; weight++) {
        if (!input_sums_open(&r->sums[weight], &exact->weights[weight], &r->sublayer_mem))
            return fail_memory(err);
        /* Later matrices must see the errors of those that are not calibrated too. */
        if (!is_calibrated(r, weight) && !round_plainly(r, ROUNDED, weight, err))
            return false;
    }
    return true;
}

/* Routed experts go first, so that a shared one can make up for them. */
static bool round_sublayer(sequential_pass *r, error *err) {
    const sublayer *s = r->runs[EXACT].sublayer;
    if (at_embedding(r))
        return round_weight(r, 0, (correction){0}, r->embedding, err);
    bool ok = !s->routed.end || sequential_experts(r, err);
    for (int input = 0; ok && input < s->input_count; input++)
        ok = sequential_input(r, input, err);
    return ok;
}

/* Takes the source model through the fitted sequences, unless observe() has, and keeps its inputs' sums. */
static bool measure_importance(sequential_pass *r, bool observed, error *err) {
    sublayer_run *exact = &r->runs[EXACT];
    exact->sums = at_embedding(r) ? NULL : r->sums;
    bool ok = observed || advance(r, EXACT, 0, r->text.fitted, err);
    for (int weight = 0; ok && exact->sums && weight < exact->sublayer->weight_count; weight++)
        ok = input_sums_store(&r->sums[weight], &exact->weights[weight], &r->verdict->importance) ||
             fail_memory(err);
    exact->sums = NULL;
    return ok;
}

static bool score_rows(sequential_pass *r, size_t row, size_t count, kind_verdict *v, error *err) {
    const bool *counts = r->counts + (row - held_out_start(r->text, KIND_CORPUS));
    size_t at = row * r->width;
    double calibrated[SCORED_ROWS];
    kl_base against;
    bool ok = kl_base_open(&against, &r->runs[EXACT], r->rows[EXACT].residual + at, (int)count, err) &&
              kl_base_compare(&against, &r->runs[ROUNDED], r->rows[ROUNDED].residual + at, counts,
                              &v->calibrated, r->workers, err);
    if (ok)
        memcpy(calibrated, against.divergences, count * sizeof *calibrated);
    ok = ok && kl_base_compare(&against, &r->runs[PLAIN], r->rows[PLAIN].residual + at, counts, &v->plain,
                               r->workers, err);
    for (size_t i = 0; ok && i < count; i++)
        if (counts[i])
            kl_add(&v->excess, calibrated[i] - against.divergences[i]);
    kl_base_close(&against);
    return ok;
}

static bool score_held_out(sequential_pass *r, error *err) {
    size_t step = MIN(SCORED_ROWS, (size_t)r->text.length);
    bool ok = true;
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++) {
        size_t row = held_out_start(r->text, kind), end = row + (size_t)r->text.held_out[kind];
        for (; ok && row < end; row += step)
            ok = score_rows(r, row, MIN(step, end - row), &r->verdict->kinds[kind], err);
    }
    return ok;
}

/* Takes all three models through a sublayer whose weights are rounded. */
static bool pass_through(sequential_pass *r, bool observed, error *err) {
    bool ok = r->at_head || measure_importance(r, observed, err);
    for (int weight = 0; ok && weight < r->runs[EXACT].sublayer->weight_count; weight++)
        ok = round_plainly(r, PLAIN, weight, err);
    if (r->at_head)
        return ok && score_held_out(r, err);
    int fitted = r->text.fitted, count = r->text.count;
    return ok && advance(r, EXACT, fitted, count, err) && advance(r, ROUNDED, 0, count, err) &&
           advance(r, PLAIN, fitted, count, err);
}

/* Saves or loads a sublayer's rounded weights, and ends the entry. */
static bool transfer_sublayer(sequential_pass *r, resume_entry *e, error *err) {
    sublayer_run *run = &r->runs[ROUNDED];
    bool ok = true;
    for (int weight = 0; ok && weight < run->sublayer->weight_count; weight++) {
        if (!is_calibrated(r, weight))
            continue;
        ok = e->saving || sublayer_retype(run, weight, type_of(r, weight), err);
        if (ok)
            resume_transfer(e, run->owned[weight], run->weights[weight].size);
    }
    if (run->sublayer->routed.end)
        resume_transfer(e, expert_tokens(r), (size_t)r->model->model->shape.experts * sizeof(uint32_t));
    return resume_end(e, ok ? err : NULL) && ok;
}

/* A sublayer that an earlier run rounded only has to be passed through again. */
static bool round_or_resume(sequential_pass *r, error *err) {
    resume_entry e;
    if (resume_begin_load(&e, r->store, &r->key, r->done))
        return transfer_sublayer(r, &e, err) && pass_through(r, false, err);
    return round_sublayer(r, err) &&
           (!resume_begin_save(&e, r->store, &r->key, r->done) || transfer_sublayer(r, &e, err)) &&
           pass_through(r, r->runs[EXACT].sublayer->input_count > 0, err);
}

static bool sequential_sublayer(sequential_pass *r, error *err) {
    sublayer_run *rounded = &r->runs[ROUNDED];
    const sublayer *s = rounded->sublayer;
    bool tied = r->model->model->shape.tied;
    if (r->at_head && tied) {
        if (r->tied)
            sublayer_give(rounded, 0, type_of(r, 0), r->tied);
        r->tied = NULL;
        return pass_through(r, false, err);
    }
    if (!round_or_resume(r, err))
        return false;
    for (int weight = 0; weight < s->weight_count; weight++)
        if (is_calibrated(r, weight))
            r->rounded[r->rounded_count++] =
                (encoded_tensor){s->weights[weight], rounded->weights[weight].data};
    if (at_embedding(r) && tied)
        r->tied = sublayer_take(rounded, 0);
    return true;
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
        .store = job->store,
        .key = job->key,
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
    arena_free(&r->sublayer_mem);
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
        if (!open_sublayer(r, i, err) || !sequential_sublayer(r, err) ||
            !progress_set(&r->job, r->job.total * r->done / count, err))
            return false;
    }
    *out = r->given_count < r->rounded_count ? r->rounded[r->given_count++] : (encoded_tensor){0};
    return true;
}
