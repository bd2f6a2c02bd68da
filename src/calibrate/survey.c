/* A token's *impact* on a matrix is the sum over its rows of the squared gradient times the row's squared
 * length. The token's KL is half that, times the square of what a row's relative error does to its input. */
#include "calibrate/survey.h"

#include <math.h>
#include <string.h>

#include "calibrate/costs.h"
#include "quant/quant.h"

enum {
    SAMPLED_EXPERTS = 4,
    MOST_SITES = SUBLAYER_MAX_WEIGHTS + 2 * SAMPLED_EXPERTS,
};

/* Matrices that have one input: of the weights from `first` up to `end`. */
typedef struct site {
    int first, end;
    size_t matrix;
    hessian H;
    const float *noise;
    matrix_view input; /* in the current batch, if it was used */
    float *impacts;
} site;

typedef struct weight_state {
    matrix_view norms;       /* the rows' squared lengths, of all its matrices */
    float *mean_norms;       /* over those matrices, on the host */
    double fitted, held_out; /* impacts */
    double gain;
    curvature G;
} weight_state;

typedef struct survey {
    sensitivity *out;
    const sensitivity_job *job;
    compute *on;
    sublayer_run run;
    weight_state weights[SUBLAYER_MAX_WEIGHTS];
    site sites[MOST_SITES];
    int site_count;
    device_arena mem;
} survey;

static tensor_sensitivity *result_of(const survey *s, int weight) {
    return &s->out->tensors[s->run.sublayer->weights[weight]];
}

static bool at_embedding(const survey *s) {
    return cut_is_embedding(s->job->model, s->run.sublayer);
}

static bool is_rounded_plainly(const survey *s, int weight) {
    return s->run.sublayer->is_by_head[weight] || (at_embedding(s) && weight > 0);
}

static void open_weight(survey *s, int weight) {
    const tensor *t = &s->run.weights.tensors[weight];
    const tape *owner = &s->run.pass.tape;
    weight_state *w = &s->weights[weight];
    w->gain = 1;
    if (at_embedding(s))
        return;
    size_t rows = tensor_rows(t), band = tape_band_rows(owner, t);
    matrix_view norms = matrix_new(&s->mem, rows, 1);
    for (size_t first = 0, mark = s->mem.blocks.count; first < rows;
         first += band, device_arena_rewind(&s->mem, mark)) {
        matrix_view values = tape_decode(owner, &s->mem, t, first, MIN(band, rows - first));
        ALGEBRA_MAP(s->on, dot, values, 0, rows_of(norms, first, band), values, values, .factor = 1);
    }
    w->norms = (matrix_view){norms.values, 1, rows, 0};
    if (!result_of(s, weight)->feedback.order)
        return;
    const float *all = matrix_read(&s->mem, norms);
    w->mean_norms = HOST_NEW(&s->mem, float, t->dims[1]);
    for (size_t i = 0; all && w->mean_norms && i < rows; i++)
        w->mean_norms[i % t->dims[1]] += all[i] / (float)t->dims[2];
    curvature_open(&w->G, s->on, t->dims[1]);
}

static site *find_site(survey *s, int weight, size_t matrix) {
    for (site *found = s->sites; found < s->sites + s->site_count; found++)
        if (weight >= found->first && weight < found->end && matrix == found->matrix)
            return found;
    return NULL;
}

static void add_site(survey *s, int first, int end, size_t matrix) {
    if (find_site(s, first, matrix))
        return;
    site *next = &s->sites[s->site_count++];
    *next = (site){first, end, matrix, .noise = NULL};
    /* Only costs need a Hessian here, and the embedding. */
    bool is_shared = s->run.sublayer->weights[first] == s->job->model->sublayers.items[0].weights[0];
    if (s->job->wants_costs || is_shared)
        hessian_open(&next->H, s->on, s->run.weights.tensors[first].dims[0], 0);
}

/* The experts that a few tokens chose first, so those that are often used are the likeliest. */
static void add_expert_sites(survey *s) {
    const sublayer *st = s->run.sublayer;
    size_t used = (size_t)st->ops[st->routed_op].experts.used;
    for (size_t i = 0; !s->on->failed && i < SAMPLED_EXPERTS; i++) {
        size_t expert = (size_t)s->run.pass.routed
                            .experts[(2 * i + 1) * s->run.pass.rows / ((size_t)2 * SAMPLED_EXPERTS) * used];
        add_site(s, st->routed.first, st->routed.end - 1, expert);
        add_site(s, st->routed.end - 1, st->routed.end, expert);
    }
}

/* A table's row is not multiplied: its error meets the gradient. So the two change places. For that, and
 * where there is no Hessian, the impact includes the mean square of what the error meets. NULL after a
 * failure. */
static float *impacts_of(survey *s, const weight_use *use) {
    device_arena *mem = &s->run.pass.tape.mem;
    matrix_view g = gradient_of(use->output);
    float *impacts = algebra_row_squares(
        mem, g,
        use->is_table ? NO_MATRIX
                      : columns_of(s->weights[use->weight].norms, use->matrix * g.columns, g.columns));
    if (use->is_table || is_rounded_plainly(s, use->weight)) {
        const float *squares = algebra_row_squares(mem, use->input, NO_MATRIX);
        for (size_t i = 0; impacts && squares && i < g.rows; i++)
            impacts[i] *= squares[i] / (float)use->input.columns;
    }
    error why;
    compute_note(s->on,
                 s->on->failed || quant_all_finite(impacts, g.rows) || cut_blame_damage(s->job->model, &why),
                 &why);
    return s->on->failed ? NULL : impacts;
}

static double sum_of(const float *values, size_t count) {
    double sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += values[i];
    return sum;
}

/* A few tokens have most of the impact. Weighing by its square root lets the others be heard too. */
static float *tempered(survey *s, const float *values, size_t count) {
    float *out = HOST_NEW(&s->run.pass.tape.mem, float, count);
    for (size_t i = 0; out && values && i < count; i++)
        out[i] = sqrtf(values[i]);
    return out;
}

static void keep_token_weights(survey *s, int weight, const float *weights, text_rows chunk) {
    float *kept = result_of(s, weight)->token_weights;
    if (kept && weights)
        memcpy(kept + chunk.first, weights, chunk.count * sizeof *weights);
}

static void note_lengths(survey *s, const weight_use *use) {
    const float *squares = algebra_row_squares(&s->run.pass.tape.mem, use->input, NO_MATRIX);
    float *longest = &result_of(s, use->weight)->longest_input;
    for (size_t i = 0; squares && i < use->input.rows; i++)
        *longest = fmaxf(*longest, sqrtf(squares[i]));
}

static void add_use(survey *s, const weight_use *use) {
    weight_state *w = &s->weights[use->weight];
    site *at = find_site(s, use->weight, use->matrix);
    size_t rows = use->input.rows;
    float *impacts = impacts_of(s, use);
    if (!impacts)
        return;
    w->fitted += sum_of(impacts, rows);
    if (s->job->wants_costs && !use->is_table)
        note_lengths(s, use);
    if (w->G.rows && !cut_is_routed(s->run.sublayer, use->weight))
        curvature_add(&w->G, gradient_of(use->output), tempered(s, impacts, rows));
    if (!at)
        return;
    for (size_t i = 0; at->impacts && i < rows; i++)
        impacts[i] += at->impacts[i];
    at->impacts = impacts;
    at->input = use->is_table ? unit_rows(&s->run.pass.tape.mem, gradient_of(use->output)) : use->input;
}

static void add_input(survey *s, site *at, text_rows chunk) {
    const float *weights = at->impacts ? tempered(s, at->impacts, at->input.rows) : NULL;
    at->impacts = NULL;
    if (weights && !at_embedding(s) && !cut_is_routed(s->run.sublayer, at->first))
        keep_token_weights(s, at->first, weights, chunk);
    if (!weights || !at->H.values.rows)
        return;
    hessian_add(&at->H, at->input, weights, NO_MATRIX);
    if (!at->noise && s->job->wants_costs && !at_embedding(s))
        at->noise = costs_of_narrowing(&s->mem, at->input, weights);
}

/* Rounding changes some routes, so the experts share what is known of their sum. */
static void add_routed(survey *s, text_rows chunk) {
    const sublayer_input *routed = &s->run.sublayer->routed;
    matrix_view g = gradient_of(s->run.pass.routed.output);
    const float *impacts = algebra_row_squares(&s->run.pass.tape.mem, g, NO_MATRIX);
    keep_token_weights(s, routed->first, tempered(s, impacts, g.rows), chunk);
    if (s->weights[routed->end - 1].G.rows)
        curvature_add(&s->weights[routed->end - 1].G, g, tempered(s, impacts, g.rows));
}

/* Held-out rows that do not count get no gradient. */
static void pass_batch(survey *s, backward_pass *pass, text_rows chunk) {
    variable out = sublayer_apply(&s->run, pass->in, chunk);
    if (cut_is_head(s->job->model, s->run.sublayer)) {
        device_arena *mem = &s->run.pass.tape.mem;
        size_t fitted = fitted_rows(s->job->text).count;
        float *factors = HOST_NEW(mem, float, chunk.count);
        for (size_t i = 0; factors && i < chunk.count; i++)
            factors[i] = chunk.first < fitted || s->job->counts[chunk.first + i - fitted];
        ALGEBRA_MAP(s->on, sketch, out.value, 0, gradient_of(out), out.value,
                    matrix_upload(mem, factors, chunk.count, 1), chunk.first);
    }
    sublayer_back(&s->run, pass->gradients, chunk);
}

static void survey_fitted(survey *s, backward_pass *pass) {
    const tape *t = &s->run.pass.tape;
    bool has_experts = s->run.sublayer->routed.end;
    for (text_rows chunk = {0}; sublayer_next_batch(&s->run, fitted_rows(s->job->text), &chunk);) {
        pass_batch(s, pass, chunk);
        if (has_experts && chunk.first == 0 && s->job->wants_costs)
            add_expert_sites(s);
        for (size_t i = 0; i < t->uses.count; i++)
            add_use(s, &t->uses.items[i]);
        for (int i = 0; i < s->site_count; i++)
            add_input(s, &s->sites[i], chunk);
        if (has_experts && !s->on->failed)
            add_routed(s, chunk);
    }
}

static void survey_held_out(survey *s, backward_pass *pass, text_kind kind) {
    const tape *t = &s->run.pass.tape;
    const sublayer *st = s->run.sublayer;
    size_t first = held_out_start(s->job->text, kind);
    text_rows all = {first, held_out_start(s->job->text, kind + 1) - first, false};
    for (text_rows chunk = {0}; sublayer_next_batch(&s->run, all, &chunk);) {
        pass_batch(s, pass, chunk);
        for (const weight_use *use = t->uses.items; use < t->uses.items + t->uses.count; use++) {
            weight_state *w = &s->weights[use->weight];
            const float *impacts = kind == KIND_CORPUS ? impacts_of(s, use) : NULL;
            w->held_out += impacts ? sum_of(impacts, use->input.rows) : 0;
            if (!cut_is_routed(st, use->weight))
                curvature_try(&w->G, gradient_of(use->output), kind);
        }
        if (st->routed.end)
            curvature_try(&s->weights[st->routed.end - 1].G, gradient_of(s->run.pass.routed.output), kind);
    }
}

static double half_mean_impact(const survey *s, int weight) {
    return s->weights[weight].fitted / (double)fitted_rows(s->job->text).count / 2;
}

static void add_costs(survey *s, int weight, const type_losses *sampled, double factor) {
    for (tensor_type type = 0; sampled->norms > 0 && type < TYPE_LIMIT; type++)
        result_of(s, weight)->costs[type] += factor * sampled->losses[type] / sampled->norms;
}

/* The trace of a site's H as a mean over the tokens. */
static double mean_trace(const site *at) {
    return at->H.weight > 0 ? sum_of(at->H.diagonal, at->H.values.rows) / at->H.weight : 0;
}

/* Each use of the embedding adds its Hessian in units of KL. The head comes first, and its costs are then
 * only those of narrowing its inputs. */
static void join_embedding(survey *s, site *at, type_losses *sampled) {
    const float *values = matrix_read(&s->mem, at->H.values);
    float factor = at->H.weight > 0 ? (float)(half_mean_impact(s, 0) / at->H.weight) : 0;
    for (size_t i = 0, n = at->H.values.rows; values && i < n; i++)
        for (size_t j = i; j < n; j++)
            s->out->embedding[i * n + j] += factor * values[i * n + j];
    if (!s->job->wants_costs)
        return;
    if (!at_embedding(s)) {
        costs_sample(&(costs_job){&s->run, 0, 1, 0, &at->H, 0, at->noise}, sampled);
        return;
    }
    hessian joined;
    error why;
    type_losses own[1] = {0};
    if (sublayer_note(&s->run, 0, sensitivity_open_embedding(s->out, s->job->model, &joined, &why), &why))
        costs_sample(&(costs_job){&s->run, 0, 1, 0, &joined, 1, NULL}, own);
    hessian_close(&joined);
    add_costs(s, 0, own, 1);
}

static void sample_sites(survey *s, type_losses *sampled, double *traces) {
    tape_clear(&s->run.pass.tape);
    for (site *at = s->sites; at < s->sites + s->site_count; at++) {
        error why;
        if (!at->H.values.rows || !sublayer_note(&s->run, at->first, hessian_damp(&at->H, &why), &why))
            continue;
        for (int weight = at->first; weight < at->end; weight++)
            traces[weight] = mean_trace(at);
        if (s->run.sublayer->weights[at->first] == s->job->model->sublayers.items[0].weights[0])
            join_embedding(s, at, sampled);
        else if (at->H.weight > 0)
            costs_sample(
                &(costs_job){&s->run, at->first, at->end, at->matrix, &at->H, 1 / at->H.weight, at->noise},
                sampled);
        hessian_close(&at->H);
    }
}

static void estimate_costs(survey *s) {
    type_losses sampled[SUBLAYER_MAX_WEIGHTS] = {0};
    double traces[SUBLAYER_MAX_WEIGHTS] = {0};
    sample_sites(s, sampled, traces);
    for (int weight = 0; s->job->wants_costs && weight < s->run.sublayer->weight_count; weight++) {
        const weight_state *w = &s->weights[weight];
        if (is_rounded_plainly(s, weight)) {
            costs_sample_plainly(&s->run, weight, &sampled[weight]);
            traces[weight] = (double)s->run.weights.tensors[weight].dims[0];
        }
        add_costs(s, weight, &sampled[weight], half_mean_impact(s, weight) * w->gain);
        result_of(s, weight)->fitted += w->fitted * traces[weight];
        result_of(s, weight)->held_out += w->held_out * traces[weight];
    }
}

void survey_sublayer(sensitivity *out, const sensitivity_job *job, backward_pass *pass, size_t index) {
    survey s = {.out = out, .job = job, .on = job->model->on, .mem.on = job->model->on};
    backward_enter(pass, index, &s.run);
    const sublayer *st = s.run.sublayer;
    for (int weight = 0; weight < st->weight_count; weight++)
        open_weight(&s, weight);
    for (int i = 0; i < st->input_count; i++)
        add_site(&s, st->inputs[i].first, st->inputs[i].end, 0);
    if (at_embedding(&s) && st->weight_count)
        add_site(&s, 0, 1, 0);
    survey_fitted(&s, pass);
    for (int weight = 0; weight < st->weight_count; weight++) {
        weight_state *w = &s.weights[weight];
        error why;
        if (w->G.rows)
            sublayer_note(
                &s.run, weight,
                curvature_factor(&w->G, w->mean_norms, &result_of(&s, weight)->feedback, &w->gain, &why),
                &why);
    }
    for (text_kind kind = 0; kind < TEXT_KINDS; kind++)
        survey_held_out(&s, pass, kind);
    for (int weight = 0; weight < st->weight_count; weight++) {
        weight_state *w = &s.weights[weight];
        row_feedback *feedback = &result_of(&s, weight)->feedback;
        feedback->is_used = w->G.rows && w->fitted > 0 && curvature_wins(&w->G);
        w->gain = feedback->is_used ? w->gain : 1;
        curvature_close(&w->G);
    }
    estimate_costs(&s);
    for (int i = 0; i < s.site_count; i++)
        hessian_close(&s.sites[i].H);
    sublayer_close(&s.run);
    device_arena_free(&s.mem);
}
