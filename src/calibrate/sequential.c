#include "calibrate/sequential.h"

#include <stdlib.h>

#include "base/report.h"
#include "calibrate/baseline.h"
#include "calibrate/divergence.h"
#include "calibrate/experts.h"
#include "calibrate/gptq.h"

/* Beside EXACT and ROUNDED: the model with plain rounding, which sees only the held-out text. */
enum {
    PLAIN = ROUNDED + 1,
    VERSIONS,
};

/* The sums of one weight's squared inputs in the source model, for the importance matrix. */
typedef struct input_squares {
    matrix_view sums; /* [matrix][column] */
    float *counts;
} input_squares;

typedef struct sequential_pass {
    const sequential_job *job;
    const cut_model *model;
    compute *on;
    rounded_model *out;
    activations rows[VERSIONS];
    const sublayer *sublayer;
    sublayer_run runs[VERSIONS];
    input_squares squares[SUBLAYER_MAX_WEIGHTS];
    bool exact_has_passed; /* through the current sublayer, with the fitted text */
    device_arena mem, sublayer_mem;
} sequential_pass;

static size_t index_of(const sequential_pass *r, int weight) {
    return r->sublayer->weights[weight];
}

static const tensor *planned(const sequential_pass *r, int weight) {
    return &r->job->planned[index_of(r, weight)];
}

static void add_squares(void *context, const weight_use *use) {
    const sequential_pass *r = context;
    const input_squares *squares = &r->squares[use->weight];
    matrix_view sums = rows_of(squares->sums, use->matrix, 1);
    sums.stride = 0;
    algebra_add_sums(r->on, sums, 1, use->input, use->input);
    if (squares->counts)
        squares->counts[use->matrix] += (float)use->input.rows;
}

static void watch_exact_inputs(sequential_pass *r, bool watches) {
    r->runs[EXACT].pass.tape.watch = watches ? add_squares : NULL;
    r->runs[EXACT].pass.tape.context = r;
}

static matrix_view input_of(const sublayer_run *run, int weight) {
    const tape *t = &run->pass.tape;
    for (size_t i = 0; i < t->uses.count; i++)
        if (t->uses.items[i].weight == weight)
            return t->uses.items[i].input;
    return NO_MATRIX;
}

/* The drift is in the input, or for a matrix that adds to the residual, in the residual after it. For a
 * sublayer's last input this also takes the source model through it, which saves a run. */
static void observe(sequential_pass *r, const sublayer_input *in, hessian *H) {
    const sublayer *s = r->sublayer;
    const float *weights = r->job->measured->tensors[index_of(r, in->first)].token_weights;
    bool passes = in + 1 == s->inputs + s->input_count && !cut_is_head(r->model, s);
    watch_exact_inputs(r, passes);
    for (text_rows chunk = {0}; sublayer_next_batch(&r->runs[EXACT], fitted_rows(r->job->text), &chunk);) {
        matrix_view compared[2];
        for (int version = EXACT; version <= ROUNDED; version++) {
            sublayer_run *run = &r->runs[version];
            bool runs_all = in->adds_to_residual || (passes && version == EXACT);
            run->pass.tape.until = runs_all ? NULL : &run->weights.tensors[in->first];
            matrix_view after = sublayer_apply(run, r->rows[version], chunk).value;
            compared[version] = in->adds_to_residual ? after : input_of(run, in->first);
            run->pass.tape.until = NULL;
        }
        if (passes)
            sublayer_store(&r->runs[EXACT], r->rows[EXACT], chunk);
        algebra_add(r->on, compared[EXACT], -1, compared[ROUNDED], NO_MATRIX);
        hessian_add(H, input_of(&r->runs[ROUNDED], in->first), weights + chunk.first, compared[EXACT]);
    }
    for (int version = EXACT; version <= ROUNDED; version++)
        tape_clear(&r->runs[version].pass.tape);
    watch_exact_inputs(r, false);
    r->exact_has_passed = passes;
}

static bool is_fitted(const sequential_pass *r, int weight) {
    return r->out->is_fitted[index_of(r, weight)];
}

static void use_blocks(sequential_pass *r, int weight) {
    sublayer_set(&r->runs[ROUNDED], weight, planned(r, weight)->type,
                 r->out->weights.blocks[index_of(r, weight)]);
}

static void round_weight(sequential_pass *r, int weight, hessian *H, bool drift_of_inputs) {
    const sublayer_run *exact = &r->runs[EXACT];
    size_t index = index_of(r, weight);
    gptq_job job = {&exact->pass.tape,
                    &exact->weights.tensors[weight],
                    0,
                    H,
                    drift_of_inputs,
                    &r->job->measured->tensors[index].feedback,
                    planned(r, weight)->type};
    error why;
    if (is_fitted(r, weight) && !r->on->failed &&
        sublayer_note(exact, weight, gptq_quantize(&job, r->out->weights.blocks[index], &why), &why))
        use_blocks(r, weight);
}

static void round_input(sequential_pass *r, const sublayer_input *in) {
    size_t columns = planned(r, in->first)->dims[0];
    bool is_needed = false;
    for (int weight = in->first; weight < in->end; weight++)
        is_needed |= is_fitted(r, weight);
    if (!is_needed)
        return;
    hessian H;
    error why;
    hessian_open(&H, r->on, columns, in->adds_to_residual ? r->model->width : columns);
    observe(r, in, &H);
    sublayer_note(&r->runs[EXACT], in->first, hessian_damp(&H, &why) && hessian_regress(&H, &why), &why);
    for (int weight = in->first; weight < in->end; weight++)
        round_weight(r, weight, &H, !in->adds_to_residual);
    hessian_close(&H);
}

static void round_embedding(sequential_pass *r) {
    if (!r->sublayer->weight_count || !is_fitted(r, 0))
        return;
    hessian H;
    error why;
    sublayer_load(&r->runs[EXACT], 0);
    sublayer_note(&r->runs[EXACT], 0, sensitivity_open_embedding(r->job->measured, r->model, &H, &why), &why);
    round_weight(r, 0, &H, false);
    hessian_close(&H);
}

/* The counts of the current sublayer's layer. */
static uint32_t *expert_tokens(const sequential_pass *r) {
    return r->job->expert_tokens + (size_t)r->sublayer->layer * (size_t)r->model->model->shape.experts;
}

/* Routed experts go first, so that a shared one can make up for them. */
static void round_sublayer(sequential_pass *r) {
    const sublayer *s = r->sublayer;
    if (cut_is_embedding(r->model, s))
        round_embedding(r);
    if (s->routed.end)
        experts_round(&(experts_job){{&r->runs[EXACT], &r->runs[ROUNDED]},
                                     {r->rows[EXACT], r->rows[ROUNDED]},
                                     fitted_rows(r->job->text),
                                     r->job->measured,
                                     &r->out->weights,
                                     r->out->is_fitted,
                                     expert_tokens(r)});
    for (int weight = s->routed.first; weight < s->routed.end; weight++)
        if (is_fitted(r, weight))
            use_blocks(r, weight);
    for (int i = 0; i < s->input_count; i++)
        round_input(r, &s->inputs[i]);
}

/* NULL if the planned type changes nothing. */
static void *round_plainly(sequential_pass *r, int weight, const imatrix *importance, device_arena *mem) {
    const tensor *t = planned(r, weight);
    if (t->type == TYPE_F32 || t->type == r->runs[EXACT].weights.tensors[weight].type)
        return NULL;
    error why;
    void *blocks = spill_take(mem, t->size);
    if (blocks)
        compute_note(r->on,
                     baseline_encode(sublayer_source(&r->runs[EXACT], weight), importance, t->type, blocks,
                                     r->on->workers, &why),
                     &why);
    return blocks;
}

/* Narrowing to 16 bits is not calibrated, nor is a table of per-layer inputs. Later matrices must see the
 * errors of those too, so they are rounded at once. A tied head has its blocks already. */
static bool open_weight(sequential_pass *r, int weight) {
    size_t index = index_of(r, weight);
    void **blocks = &r->out->weights.blocks[index];
    const tensor *t = planned(r, weight);
    bool is_new = !*blocks;
    if (is_new) {
        r->out->is_fitted[index] = quant_grid(t->type) && !r->sublayer->is_by_head[weight] &&
                                   (weight == 0 || !cut_is_embedding(r->model, r->sublayer));
        *blocks = is_fitted(r, weight) ? spill_take(&r->out->mem, t->size)
                                       : round_plainly(r, weight, NULL, &r->out->mem);
    }
    if (*blocks && !(is_new && is_fitted(r, weight)))
        use_blocks(r, weight);
    if (!cut_is_embedding(r->model, r->sublayer) && !cut_is_head(r->model, r->sublayer))
        r->squares[weight] = (input_squares){matrix_zeros(&r->sublayer_mem, t->dims[2], t->dims[0]),
                                             HOST_NEW(&r->sublayer_mem, float, t->dims[2])};
    return is_new;
}

/* As llama-imatrix does, this leaves out the embedding and the head. */
static void measure_importance(sequential_pass *r) {
    bool is_measured = !cut_is_embedding(r->model, r->sublayer);
    watch_exact_inputs(r, is_measured);
    if (!r->exact_has_passed)
        sublayer_advance(&r->runs[EXACT], r->rows[EXACT], r->rows[EXACT].residual, fitted_rows(r->job->text));
    watch_exact_inputs(r, false);
    for (int weight = 0; is_measured && !r->on->failed && weight < r->sublayer->weight_count; weight++) {
        const tensor *t = planned(r, weight);
        imatrix_entry *entry = imatrix_add(&r->out->importance, t->name, t->dims[0], t->dims[2]);
        if (!compute_note(r->on, entry, NULL))
            return;
        compute_read(r->on, entry->sums, r->squares[weight].sums.values,
                     matrix_bytes(r->squares[weight].sums));
        for (size_t matrix = 0; matrix < entry->matrices; matrix++)
            entry->counts[matrix] = r->squares[weight].counts[matrix];
    }
}

/* Takes all three models through a sublayer whose weights are rounded. */
static void pass_through(sequential_pass *r) {
    const calibration_text text = r->job->text;
    bool at_head = cut_is_head(r->model, r->sublayer);
    if (!at_head)
        measure_importance(r);
    sublayer_copy(&r->runs[PLAIN], &r->runs[ROUNDED]);
    for (int weight = 0; weight < r->sublayer->weight_count; weight++) {
        void *blocks =
            is_fitted(r, weight) ? round_plainly(r, weight, &r->out->importance, &r->sublayer_mem) : NULL;
        if (blocks)
            sublayer_set(&r->runs[PLAIN], weight, planned(r, weight)->type, blocks);
    }
    if (at_head) {
        prediction others[] = {{&r->runs[ROUNDED], r->rows[ROUNDED], r->out->divergences},
                               {&r->runs[PLAIN], r->rows[PLAIN], r->out->plain}};
        divergence_measure((prediction){&r->runs[EXACT], r->rows[EXACT], NULL}, others, COUNT_OF(others),
                           text);
        return;
    }
    sublayer_advance(&r->runs[ROUNDED], r->rows[ROUNDED], r->rows[ROUNDED].residual, fitted_rows(text));
    for (int version = 0; version < VERSIONS; version++)
        sublayer_advance(&r->runs[version], r->rows[version], r->rows[version].residual, held_out_rows(text));
}

/* Saves or loads a sublayer's rounded weights, and ends the entry. */
static bool transfer_sublayer(sequential_pass *r, resume_entry *e, error *err) {
    for (int weight = 0; weight < r->sublayer->weight_count; weight++) {
        if (!is_fitted(r, weight))
            continue;
        resume_transfer(e, r->out->weights.blocks[index_of(r, weight)], planned(r, weight)->size);
        if (!e->saving)
            use_blocks(r, weight);
    }
    if (r->sublayer->routed.end)
        resume_transfer(e, expert_tokens(r), (size_t)r->model->model->shape.experts * sizeof(uint32_t));
    return resume_end(e, err);
}

/* A sublayer that an earlier run rounded only has to be passed through again. */
static bool round_or_resume(sequential_pass *r, size_t index, error *err) {
    resume_entry e;
    if (resume_begin_load(&e, r->job->store, &r->job->key, index))
        return transfer_sublayer(r, &e, err);
    round_sublayer(r);
    return compute_check(r->on, err) &&
           (!resume_begin_save(&e, r->job->store, &r->job->key, index) || transfer_sublayer(r, &e, err));
}

static bool do_sublayer(sequential_pass *r, size_t index, error *err) {
    r->sublayer = &r->model->sublayers.items[index];
    r->exact_has_passed = false;
    sublayer_open(&r->runs[EXACT], r->model, index, NULL);
    sublayer_copy(&r->runs[ROUNDED], &r->runs[EXACT]);
    bool has_new = false;
    for (int weight = 0; weight < r->sublayer->weight_count; weight++)
        has_new |= open_weight(r, weight);
    bool ok = compute_check(r->on, err) && (!has_new || round_or_resume(r, index, err));
    if (ok)
        pass_through(r);
    for (int version = VERSIONS; version-- > 0;)
        sublayer_close(&r->runs[version]);
    device_arena_free(&r->sublayer_mem);
    return ok && compute_check(r->on, err);
}

bool sequential_round(rounded_model *out, const sequential_job *job, error *err) {
    const cut_model *m = job->model;
    const text_rows held_out = held_out_rows(job->text), all = {.count = held_out.first + held_out.count};
    *out = (rounded_model){.weights.planned = job->planned, .mem.on = m->on};
    sequential_pass r = {job, m, m->on, out, .mem.on = m->on, .sublayer_mem.on = m->on};
    out->weights.blocks = HOST_NEW(&out->mem, void *, m->src->tensors.count);
    out->is_fitted = HOST_NEW(&out->mem, bool, m->src->tensors.count);
    out->divergences = HOST_NEW(&out->mem, float, held_out.count);
    out->plain = HOST_NEW(&out->mem, float, held_out.count);
    out->teacher = r.rows[EXACT] = activations_new(m, job->text.tokens, all, &out->mem);
    r.rows[ROUNDED] = activations_new(m, job->text.tokens, all, &r.mem);
    r.rows[PLAIN] = activations_new(m, job->text.tokens, held_out, &r.mem);
    progress shown = {.label = "calibrating", .unit = "tokens", .total = all.count};
    bool ok = compute_check(m->on, err) && progress_set(&shown, 0, err);
    for (size_t i = 0, count = m->sublayers.count; ok && i < count; i++)
        ok = do_sublayer(&r, i, err) && progress_set(&shown, shown.total * (i + 1) / count, err);
    progress_end(&shown);
    device_arena_free(&r.mem);
    return ok;
}

void rounded_model_close(rounded_model *r) {
    imatrix_free(&r->importance);
    free(r->weights.norms.items);
    device_arena_free(&r->mem);
    *r = (rounded_model){0};
}
