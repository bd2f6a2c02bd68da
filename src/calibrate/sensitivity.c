#include "calibrate/sensitivity.h"

#include "base/report.h"
#include "base/system.h"
#include "calibrate/survey.h"

enum {
    SAVES = 8,        /* the most in a pass; each holds all that is known so far */
    WORK_A_SAVE = 20, /* the least time between saves, in durations of the last one */
};

/* An activation switches each of its inputs by itself, so their gradients have little in common. */
static bool feeds_activation(const cut_model *m, const sublayer *s, int weight) {
    const tensor *t = &m->model->file->tensors[s->weights[weight]];
    for (const op *o = s->ops; o < s->ops + s->op_count; o++)
        if ((o->kind == OP_FFN && (o->ffn.gate.weight == t || o->ffn.up.weight == t)) ||
            (o->kind == OP_EXPERTS && (o->experts.gate == t || o->experts.up == t)))
            return true;
    return false;
}

bool sensitivity_feeds_rows(const cut_model *m, const sublayer *s, int weight) {
    return !cut_is_embedding(m, s) && !cut_is_head(m, s) && !s->is_by_head[weight] &&
           cut_source(m, s, weight)->info.dims[0] % SMALL_BLOCK == 0 && !feeds_activation(m, s, weight);
}

static bool has_token_weights(const sublayer *s, int weight) {
    bool is_first = s->routed.end && weight == s->routed.first;
    for (int i = 0; i < s->input_count; i++)
        is_first |= s->inputs[i].first == weight;
    return is_first;
}

static size_t embedding_width(const cut_model *m) {
    return (size_t)m->model->shape.width;
}

static void make_room(sensitivity *out, const sensitivity_job *job) {
    const cut_model *m = job->model;
    out->tensors = HOST_NEW(&out->mem, tensor_sensitivity, m->src->tensors.count);
    out->embedding = HOST_NEW(&out->mem, float, (embedding_width(m) * embedding_width(m)));
    for (const sublayer *s = m->sublayers.items; out->tensors && s < m->sublayers.items + m->sublayers.count;
         s++) {
        for (int weight = 0; weight < s->weight_count; weight++) {
            tensor_sensitivity *t = &out->tensors[s->weights[weight]];
            size_t rows = cut_source(m, s, weight)->info.dims[1];
            if (has_token_weights(s, weight))
                t->token_weights = HOST_NEW(&out->mem, float, fitted_rows(job->text).count);
            if (sensitivity_feeds_rows(m, s, weight))
                t->feedback =
                    (row_feedback){false, HOST_NEW(&out->mem, int32_t, rows),
                                   spill_take(&out->mem, feedback_share_count(rows) * sizeof(uint16_t))};
        }
    }
}

static void transfer_tensor(resume_entry *e, tensor_sensitivity *t, size_t rows, size_t tokens) {
    resume_transfer(e, t->costs, sizeof t->costs);
    resume_transfer(e, &t->longest_input, sizeof t->longest_input);
    resume_transfer(e, &t->fitted, sizeof t->fitted);
    resume_transfer(e, &t->held_out, sizeof t->held_out);
    resume_transfer(e, t->token_weights, t->token_weights ? tokens * sizeof(float) : 0);
    resume_transfer(e, &t->feedback.is_used, sizeof(bool));
    resume_transfer(e, t->feedback.order, t->feedback.is_used ? rows * sizeof(int32_t) : 0);
    resume_transfer(e, t->feedback.shares,
                    t->feedback.is_used ? feedback_share_count(rows) * sizeof(uint16_t) : 0);
}

static void transfer_stash(resume_entry *e, compute *c, float *stash, size_t bytes) {
    device_arena mem = {.on = c};
    void *copy = stash ? spill_take(&mem, bytes) : NULL;
    if (copy && e->saving)
        compute_read(c, copy, stash, bytes);
    resume_transfer(e, copy, copy ? bytes : 0);
    if (copy && !e->saving)
        compute_copy(c, stash, copy, bytes);
    /* What a failed compute reads must not be kept. */
    if (c->failed)
        e->failed = !compute_check(c, &e->why);
    device_arena_free(&mem);
}

/* Saves or loads what is known when `*left` sublayers are still to be passed, and ends the entry. */
static bool transfer_pass(sensitivity *out, const sensitivity_job *job, backward_pass *pass, resume_entry *e,
                          size_t *left, error *err) {
    const cut_model *m = job->model;
    size_t bytes = pass->rows.count * sizeof(float);
    resume_transfer(e, left, sizeof *left);
    resume_transfer(e, out->embedding, embedding_width(m) * embedding_width(m) * sizeof(float));
    for (const sublayer *s = m->sublayers.items + *left; s < m->sublayers.items + m->sublayers.count; s++)
        for (int weight = 0; weight < s->weight_count; weight++)
            transfer_tensor(e, &out->tensors[s->weights[weight]], cut_source(m, s, weight)->info.dims[1],
                            fitted_rows(job->text).count);
    if (*left) {
        transfer_stash(e, m->on, pass->gradients.residual, bytes * m->width);
        transfer_stash(e, m->on, pass->gradients.side, bytes * m->side_width);
        transfer_stash(e, m->on, pass->gradients.kv, bytes * m->kv_width);
    }
    return resume_end(e, err);
}

static bool go_back(sensitivity *out, const sensitivity_job *job, backward_pass *pass, error *err) {
    const cut_model *m = job->model;
    size_t count = m->sublayers.count, left = count;
    progress shown = {.label = "measuring", .unit = "tokens", .total = pass->rows.count};
    resume_entry e;
    bool ok = (!resume_begin_load(&e, job->store, job->key, job->wants_costs) ||
               transfer_pass(out, job, pass, &e, &left, err)) &&
              progress_set(&shown, shown.total * (count - left) / count, err);
    if (ok && left)
        backward_begin(pass, job->text.tokens, left - 1);
    for (double next_save = 0; ok && left;) {
        survey_sublayer(out, job, pass, --left);
        ok = compute_check(m->on, err);
        double now = system_seconds();
        bool is_due = left == 0 || (left * SAVES / count < (left + 1) * SAVES / count && now >= next_save);
        if (ok && is_due && resume_begin_save(&e, job->store, job->key, job->wants_costs)) {
            ok = transfer_pass(out, job, pass, &e, &left, err);
            next_save = now + WORK_A_SAVE * (system_seconds() - now);
        }
        ok = ok && progress_set(&shown, shown.total * (count - left) / count, err);
    }
    progress_end(&shown);
    return ok;
}

bool sensitivity_run(sensitivity *out, const sensitivity_job *job, error *err) {
    const cut_model *m = job->model;
    *out = (sensitivity){.has_costs = job->wants_costs, .mem.on = m->on};
    if (job->wants_costs && embedding_width(m) % SMALL_BLOCK)
        return fail(err,
                    "%s: rows of %zu weights don't divide into blocks, so there are no types to choose from; "
                    "use -q f16",
                    m->src->origin.path, embedding_width(m));
    backward_pass pass;
    make_room(out, job);
    backward_open(&pass, m, NULL, (size_t)job->text.count * (size_t)job->text.length);
    bool ok = compute_check(m->on, err) && go_back(out, job, &pass, err);
    backward_close(&pass);
    size_t counted = 0;
    for (int row = 0; row < job->text.held_out[KIND_CORPUS]; row++)
        counted += job->counts[row];
    out->has_held_out = counted > 0;
    for (size_t i = 0; ok && counted && i < m->src->tensors.count; i++)
        out->tensors[i].held_out *= (double)fitted_rows(job->text).count / (double)counted;
    return ok;
}

void sensitivity_free(sensitivity *s) {
    device_arena_free(&s->mem);
    *s = (sensitivity){0};
}

bool sensitivity_open_embedding(const sensitivity *s, const cut_model *m, hessian *H, error *err) {
    hessian_open(H, m->on, embedding_width(m), 0);
    compute_copy(m->on, H->values.values, s->embedding, matrix_bytes(H->values));
    return hessian_damp_by(H, 0, err);
}
