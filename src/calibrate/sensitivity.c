#include "calibrate/sensitivity.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "calibrate/divergence.h"
#include "calibrate/experts.h"
#include "calibrate/gptq.h"
#include "convert/plan.h"
#include "quant/quant.h"

#define PROBE_TYPE TYPE_Q4_0

/* A cost that is 30% off changes a matrix's best size by only a fifth of a bit a weight, so a few hundred
 * tokens are enough for each probe. */
enum {
    PIECE_LENGTH = 64,
    TOKENS_A_PIECE = 2560, /* of the whole text */
    LEAST_PIECES = 2,
    MOST_PIECES = 16,
    SAMPLE_RUN = 8, /* neighbouring rows, which a transposed source reads much faster */
    LEAST_GATHERED = 4,
    SAMPLED_EXPERTS = 8, /* of a tensor, whose rows are rounded to every type */
    SAVES = 8,           /* in a pass; each holds the activations of every probe */
};

/* Some sequences, and their activations at the current sublayer. */
typedef struct sequence_set {
    activations rows;
    int length, count;
} sequence_set;

/* The model with one matrix rounded to PROBE_TYPE. */
typedef struct probe {
    size_t tensor;
    bool owns_side; /* rather than sharing the pieces' */
    activations rows;
    double loss; /* on the sample of rows, as the tensor's `costs` are at first */
    double kl;
    kl_sums held_out;
} probe;

typedef struct sensitivity_pass {
    sensitivity *out;
    const cut_model *model;
    pool *workers;
    size_t width;
    sequence_set gathered, pieces;   /* the first give Hessians; the second are what probes start from */
    int fitted_pieces;               /* the pieces after these are held out, and do not change the costs */
    const bool *counts[MOST_PIECES]; /* for the rows of each held-out piece */
    float *before;                   /* the pieces' residual before the current sublayer */
    ARRAY(probe) probes;
    hessian inputs[SUBLAYER_MAX_WEIGHTS];
    arena mem, sublayer_mem;
} sensitivity_pass;

static bool sensitivity_covers(const tensor *t) {
    return plan_is_quantizable(t) && t->dims[0] % SMALL_BLOCK == 0;
}

bool sensitivity_tries(const tensor *t, tensor_type type) {
    return quant_grid(type) && t->dims[0] % (size_t)type_layout_of(type)->block_values == 0;
}

static size_t row_count(const sequence_set *t) {
    return (size_t)t->count * (size_t)t->length;
}

/* Takes the beginnings of evenly spaced sequences. `phase` is the fraction of one spacing to skip first. */
static void take_sequences(sequence_set *t, int32_t *tokens, calibration_text text, int length, int count,
                           double phase) {
    *t = (sequence_set){
        .rows.tokens = tokens, .length = MIN(length, text.length), .count = MIN(count, text.fitted)};
    for (int i = 0; i < t->count; i++) {
        size_t from = (size_t)((i + phase) * text.fitted / t->count);
        memcpy(tokens + (size_t)i * t->length, text.tokens + from * text.length,
               (size_t)t->length * sizeof *tokens);
    }
}

/* A piece's first rows have little context. */
static int unscored_rows(const sequence_set *pieces) {
    return pieces->length / 4;
}

/* Adds the piece in which most rows count, if any do, of those that start at these held-out tokens. It begins
 * with its sequence's first token, which may be BOS. */
static void add_held_out_piece(sensitivity_pass *s, int32_t *tokens, calibration_text text,
                               const bool *counts, size_t first, size_t end) {
    size_t length = (size_t)s->pieces.length, best = 0, most = 0;
    for (size_t at = first; at < end; at++) {
        if (at % text.length + length > (size_t)text.length)
            continue;
        size_t counted = 0;
        for (size_t row = (size_t)unscored_rows(&s->pieces); row < length; row++)
            counted += counts[at + row];
        best = counted > most ? at : best;
        most = MAX(most, counted);
    }
    if (!most)
        return;
    const int32_t *held_out = text.tokens + (size_t)text.fitted * text.length;
    int32_t *piece = tokens + row_count(&s->pieces);
    memcpy(piece, held_out + best, length * sizeof *piece);
    piece[0] = held_out[best - best % text.length];
    s->counts[s->pieces.count++ - s->fitted_pieces] = counts + best;
}

sensitivity_sample sensitivity_sample_of(calibration_text text) {
    int tokens = calibration_tokens(text);
    int pieces = MIN(MAX(tokens / TOKENS_A_PIECE, LEAST_PIECES), MOST_PIECES);
    /* Only the sum over all matrices is reported for held-out text, so a third as many pieces are enough. */
    int held_out = CEIL_DIV(pieces, 3);
    return (sensitivity_sample){MAX(tokens / text.length / 4, LEAST_GATHERED), pieces, held_out,
                                (pieces + held_out) * MIN(PIECE_LENGTH, text.length)};
}

static bool take_text(sensitivity_pass *s, calibration_text text, const bool *counts, error *err) {
    sensitivity_sample sample = sensitivity_sample_of(text);
    int32_t *gathered = ARENA_NEW(&s->mem, int32_t, ((size_t)sample.sequences * text.length));
    int32_t *tokens = ARENA_NEW(&s->mem, int32_t, ((size_t)2 * MOST_PIECES * PIECE_LENGTH));
    if (!gathered || !tokens)
        return fail_memory(err);
    take_sequences(&s->gathered, gathered, text, text.length, sample.sequences, 0);
    take_sequences(&s->pieces, tokens, text, PIECE_LENGTH, sample.pieces, 0.8);
    s->fitted_pieces = s->pieces.count;
    size_t held_out = (size_t)text.held_out[KIND_CORPUS], parts = (size_t)sample.held_out_pieces;
    for (size_t i = 0; s->out->complete && i < parts; i++)
        add_held_out_piece(s, tokens, text, counts, held_out * i / parts, held_out * (i + 1) / parts);
    s->before = ARENA_NEW(&s->mem, float, row_count(&s->pieces) * s->width);
    return (s->before || fail_memory(err)) &&
           activations_fill(&s->gathered.rows, s->model, row_count(&s->gathered), &s->mem, err) &&
           activations_fill(&s->pieces.rows, s->model, row_count(&s->pieces), &s->mem, err);
}

static const source_tensor *tensor_at(const sensitivity_pass *s, size_t index) {
    return &s->model->src->tensors.items[index];
}

static bool open_inputs(sensitivity_pass *s, const sublayer_run *run, float **copies, error *err) {
    for (int i = 0; i < run->sublayer->input_count; i++) {
        size_t columns = run->weights[run->sublayer->inputs[i].first].dims[0];
        copies[i] = ARENA_NEW(&s->sublayer_mem, float, (size_t)s->gathered.length *columns);
        if (!(copies[i] || fail_memory(err)) || !hessian_open(&s->inputs[i], columns, err))
            return false;
    }
    return true;
}

static void close_inputs(sensitivity_pass *s) {
    for (size_t i = 0; i < COUNT_OF(s->inputs); i++)
        hessian_close(&s->inputs[i]);
    arena_free(&s->sublayer_mem);
}

/* Takes the gathered sequences through a sublayer, or up to the head's matrix, and notes the inputs. */
static bool gather(sensitivity_pass *s, sublayer_run *run, bool is_head, error *err) {
    const sublayer *st = run->sublayer;
    float *copies[SUBLAYER_MAX_WEIGHTS] = {0};
    if (!open_inputs(s, run, copies, err))
        return false;
    size_t rows = (size_t)s->gathered.length;
    for (size_t k = 0; k < (size_t)s->gathered.count; k++) {
        activations in = activations_at(s->model, s->gathered.rows, k * rows);
        float *residual = in.residual;
        const float *after = sublayer_apply(run, &(sublayer_work){(int)rows, in, copies, is_head, NULL}, err);
        if (!after)
            return false;
        if (!is_head)
            memcpy(residual, after, rows * s->width * sizeof *residual);
        for (int i = 0; i < st->input_count; i++) {
            matrix_view input = dense(copies[i], rows, s->inputs[i].columns);
            if (st->inputs[i].adds_to_residual)
                sublayer_weigh_rows(input, dense(residual, rows, s->width));
            hessian_add(&s->inputs[i], input, s->workers);
        }
    }
    for (int i = 0; i < st->input_count; i++)
        if (!hessian_damp(&s->inputs[i], err))
            return source_blame(tensor_at(s, st->weights[st->inputs[i].first]), err);
    return true;
}

static float *read_sample(sensitivity_pass *s, const source_tensor *t, size_t matrix, error *err) {
    size_t columns = t->info.dims[0], rows = t->info.dims[1];
    float *sample = ARENA_NEW(&s->sublayer_mem, float, (size_t)SEARCH_ROWS *columns);
    read_scratch scratch = {0};
    bool ok = sample || fail_memory(err);
    size_t run = rows < SEARCH_ROWS ? 1 : SAMPLE_RUN, slack = MAX(rows / (SEARCH_ROWS / run), run) - run + 1;
    for (size_t i = 0; ok && i < SEARCH_ROWS; i += run)
        ok = source_read_rows(t, matrix * rows + i * rows / SEARCH_ROWS + mix64(i + 1) % slack, run,
                              sample + i * columns, &scratch, err);
    read_scratch_free(&scratch);
    return ok ? sample : NULL;
}

/* Adds to a tensor's costs what a sample of one of its matrices loses in each type. */
static bool try_types(sensitivity_pass *s, size_t index, size_t matrix, hessian *H, error *err) {
    const source_tensor *t = tensor_at(s, index);
    tensor_type types[TYPE_LIMIT];
    double losses[TYPE_LIMIT], noise_losses[2] = {0};
    size_t count = 0;
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (sensitivity_tries(&t->info, type))
            types[count++] = type;
    const float *sample = read_sample(s, t, matrix, err);
    if (!sample)
        return false;
    if (!gptq_try_types(sample, H, types, count, losses, s->workers, err))
        return sublayer_blame(t, err);
    for (size_t row = 0; row < SEARCH_ROWS; row++, sample += H->columns)
        for (size_t j = 0; j < H->columns; j++)
            for (size_t k = 0; k < 2; k++)
                noise_losses[k] += (double)sample[j] * sample[j] * H->noise[k * H->columns + j];
    for (size_t i = 0; i < count; i++)
        s->out->costs[index][types[i]] +=
            losses[i] + noise_losses[type_layout_of(types[i])->block_values == SUPER_BLOCK];
    return true;
}

/* try_types() for a tensor that is rounded without a Hessian. */
static bool try_types_plainly(sensitivity_pass *s, size_t index, error *err) {
    const source_tensor *t = tensor_at(s, index);
    size_t columns = t->info.dims[0], count = SEARCH_ROWS * columns;
    const float *sample = read_sample(s, t, 0, err);
    float *blocks = ARENA_NEW(&s->sublayer_mem, float, count),
          *back = ARENA_NEW(&s->sublayer_mem, float, count);
    if (!sample || !((blocks && back) || fail_memory(err)))
        return false;
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!sensitivity_tries(&t->info, type))
            continue;
        quant_encode(type, sample, blocks, SEARCH_ROWS, columns, NULL);
        quant_decode(type, blocks, back, count);
        for (size_t i = 0; i < count; i++)
            s->out->costs[index][type] += (double)(back[i] - sample[i]) * (back[i] - sample[i]);
    }
    return true;
}

/* Sets a weight's costs, and gives it the probe type in `changed`. Without a Hessian it is rounded plainly.
 */
static bool change_weight(sensitivity_pass *s, sublayer_run *changed, int weight, hessian *H, error *err) {
    size_t index = changed->sublayer->weights[weight];
    if (!H)
        return try_types_plainly(s, index, err) && sublayer_encode(changed, weight, PROBE_TYPE, err);
    return try_types(s, index, 0, H, err) &&
           gptq_quantize_in_place(changed, weight, (correction){0}, H, PROBE_TYPE, s->workers, err);
}

/* Gives a probe its memory, and adds it. */
static bool push_probe(sensitivity_pass *s, probe *next, error *err) {
    next->rows =
        (activations){.tokens = s->pieces.rows.tokens, .side = next->owns_side ? NULL : s->pieces.rows.side};
    return activations_fill(&next->rows, s->model, row_count(&s->pieces), &s->mem, err) &&
           (array_push(&s->probes, *next) || fail_memory(err));
}

/* Adds a probe for a weight that has been changed, and takes it through that sublayer unless it is the head.
 */
static bool add_probe(sensitivity_pass *s, sublayer_run *changed, int weight, error *err) {
    const cut_model *m = s->model;
    size_t index = changed->sublayer->weights[weight], rows = row_count(&s->pieces);
    probe next = {index, changed->sublayer == m->sublayers.items, .loss = s->out->costs[index][PROBE_TYPE]};
    if (!push_probe(s, &next, err))
        return false;
    memcpy(next.rows.kv, s->pieces.rows.kv, rows * m->kv_width * sizeof(float));
    activations in = next.rows;
    in.residual = s->before;
    return changed->sublayer == m->sublayers.items + m->sublayers.count - 1 ||
           sublayer_advance(changed, in, next.rows.residual, s->pieces.length, s->pieces.count, err);
}

static bool probe_weight(sensitivity_pass *s, const sublayer_run *exact, int weight, hessian *H, error *err) {
    if (!sensitivity_covers(&exact->weights[weight]))
        return true;
    sublayer_run changed;
    sublayer_copy(&changed, exact);
    bool ok = change_weight(s, &changed, weight, H, err) && add_probe(s, &changed, weight, err);
    sublayer_close(&changed);
    return ok;
}

typedef struct expert_sampler {
    sensitivity_pass *owner;
    const sublayer_run *exact;
} expert_sampler;

static bool sample_expert(void *context, int weight, size_t expert, hessian *H, error *err) {
    const expert_sampler *e = context;
    return expert % CEIL_DIV(e->exact->weights[weight].dims[2], SAMPLED_EXPERTS) ||
           try_types(e->owner, e->exact->sublayer->weights[weight], expert, H, err);
}

/* A GGUF gives all the experts of a tensor one type, so they are one probe. */
static bool probe_experts(sensitivity_pass *s, sublayer_run *exact, error *err) {
    const sublayer_input *routed = &exact->sublayer->routed;
    experts_job job = {.inspect = sample_expert, .context = &(expert_sampler){s, exact}};
    for (int w = routed->first; w < routed->end; w++)
        job.types[w] = sensitivity_covers(&exact->weights[w]) ? PROBE_TYPE : TYPE_F32;
    routed_text text;
    bool ok = routed_open(&text, exact, row_count(&s->gathered), false, err) &&
              routed_observe(&text, exact, s->gathered.rows, s->gathered.length, s->gathered.count, err) &&
              experts_round(&text, &job, s->workers, err);
    routed_close(&text);
    for (int w = routed->first; w < routed->end; w++) {
        if (!job.blocks[w])
            continue;
        sublayer_run changed;
        sublayer_copy(&changed, exact);
        sublayer_give(&changed, w, PROBE_TYPE, job.blocks[w]);
        ok = ok && add_probe(s, &changed, w, err);
        sublayer_close(&changed);
    }
    return ok;
}

static bool advance(sublayer_run *run, const sequence_set *t, activations rows, error *err) {
    return sublayer_advance(run, rows, rows.residual, t->length, t->count, err);
}

static bool advance_pieces(sensitivity_pass *s, sublayer_run *exact, error *err) {
    memcpy(s->before, s->pieces.rows.residual, row_count(&s->pieces) * s->width * sizeof *s->before);
    for (size_t i = 0; i < s->probes.count; i++)
        if (!advance(exact, &s->pieces, s->probes.items[i].rows, err))
            return false;
    return advance(exact, &s->pieces, s->pieces.rows, err);
}

static bool sensitivity_embedding(sensitivity_pass *s, sublayer_run *exact, error *err) {
    bool ok = advance(exact, &s->gathered, s->gathered.rows, err) && advance_pieces(s, exact, err) &&
              probe_weight(s, exact, 0, &s->out->embedding, err);
    for (int w = 1; ok && s->out->complete && w < exact->sublayer->weight_count; w++)
        ok = probe_weight(s, exact, w, NULL, err);
    return ok;
}

static bool sensitivity_layer(sensitivity_pass *s, sublayer_run *exact, error *err) {
    if (!advance_pieces(s, exact, err))
        return false;
    if (!s->out->complete)
        return advance(exact, &s->gathered, s->gathered.rows, err);
    bool ok = (!exact->sublayer->routed.end || probe_experts(s, exact, err)) && gather(s, exact, false, err);
    for (int i = 0; ok && i < exact->sublayer->input_count; i++)
        for (int w = exact->sublayer->inputs[i].first; ok && w < exact->sublayer->inputs[i].end; w++)
            ok = probe_weight(s, exact, w, &s->inputs[i], err);
    return ok;
}

/* Adds to each probe's KL its share from one piece. The last probe is the head's own. */
static bool score_piece(sensitivity_pass *s, sublayer_run *exact, sublayer_run *changed, int piece,
                        error *err) {
    int skipped = unscored_rows(&s->pieces), rows = s->pieces.length - skipped;
    const bool *counts = piece < s->fitted_pieces ? NULL : s->counts[piece - s->fitted_pieces] + skipped;
    size_t at = ((size_t)piece * s->pieces.length + skipped) * s->width;
    float *base = s->pieces.rows.residual + at;
    kl_base against;
    bool ok = kl_base_open(&against, exact, base, rows, err);
    for (probe *p = s->probes.items, *end = p + s->probes.count; ok && p < end; p++) {
        kl_sums fitted = {0}, *sums = counts ? &p->held_out : &fitted;
        ok = p + 1 == end
                 ? kl_base_compare(&against, changed, base, counts, sums, s->workers, err)
                 : kl_base_compare(&against, exact, p->rows.residual + at, counts, sums, s->workers, err);
        p->kl += fitted.sum / rows / s->fitted_pieces;
    }
    kl_base_close(&against);
    return ok;
}

/* A tied matrix has two probes. */
static bool set_held_out_factors(sensitivity_pass *s, error *err) {
    if (s->pieces.count == s->fitted_pieces)
        return true;
    size_t count = s->model->src->tensors.count;
    double *fitted = ARENA_NEW(&s->mem, double, count);
    double *factors = s->out->held_out_factors = calloc(count, sizeof *factors);
    if (!fitted || !factors)
        return fail_memory(err);
    const probe *end = s->probes.items + s->probes.count;
    for (const probe *p = s->probes.items; p < end; p++)
        fitted[p->tensor] += p->kl;
    for (const probe *p = s->probes.items; p < end; p++)
        if (fitted[p->tensor] > 0)
            factors[p->tensor] += p->held_out.sum / p->held_out.count / fitted[p->tensor];
    return true;
}

static double kl_per_loss(const probe *p) {
    return p->loss > 0 ? p->kl / p->loss : 0;
}

/* The two uses of a tied matrix become one Hessian, in units of the head's. */
static bool join_uses(sensitivity_pass *s, probe *embedding, const probe *head, error *err) {
    hessian *joined = &s->out->embedding;
    if (kl_per_loss(head) > 0) {
        hessian_close(joined);
        *joined = s->inputs[0];
        s->inputs[0] = (hessian){0};
        hessian_blend(joined, 1, (float)(kl_per_loss(embedding) / kl_per_loss(head)));
    }
    /* The head's probe now scales the costs alone, so this one must leave them as they are. */
    *embedding = (probe){.tensor = head->tensor, .loss = 1, .kl = 1};
    memset(s->out->costs[head->tensor], 0, sizeof(type_costs));
    return try_types(s, head->tensor, 0, joined, err);
}

static bool sensitivity_head(sensitivity_pass *s, sublayer_run *exact, error *err) {
    sublayer_run changed;
    sublayer_copy(&changed, exact);
    memset(s->out->costs[exact->sublayer->weights[0]], 0,
           sizeof(type_costs)); /* a tied head has the embedding's costs so far */
    bool ok = gather(s, exact, true, err) && change_weight(s, &changed, 0, &s->inputs[0], err) &&
              add_probe(s, &changed, 0, err);
    for (int piece = 0; ok && piece < s->pieces.count; piece++)
        ok = score_piece(s, exact, &changed, piece, err);
    sublayer_close(&changed);
    ok = ok && set_held_out_factors(s, err);
    if (ok && s->model->model->shape.tied)
        ok = join_uses(s, s->probes.items, s->probes.items + s->probes.count - 1, err);
    for (size_t i = 0; ok && i < s->probes.count; i++)
        for (tensor_type type = 0; type < TYPE_LIMIT; type++)
            s->out->costs[s->probes.items[i].tensor][type] *= kl_per_loss(&s->probes.items[i]);
    return ok;
}

static void transfer_rows(resume_entry *e, const cut_model *m, activations rows, size_t count,
                          bool with_side) {
    resume_transfer(e, rows.residual, count * m->width * sizeof(float));
    resume_transfer(e, rows.side, with_side ? count * m->side_width * sizeof(float) : 0);
    resume_transfer(e, rows.kv, count * m->kv_width * sizeof(float));
}

static bool transfer_probes(sensitivity_pass *s, resume_entry *e, error *err) {
    size_t count = s->probes.count, rows = row_count(&s->pieces);
    resume_transfer(e, &count, sizeof count);
    transfer_rows(e, s->model, s->gathered.rows, row_count(&s->gathered), true);
    transfer_rows(e, s->model, s->pieces.rows, rows, true);
    for (size_t i = 0; !e->failed && i < count; i++) {
        probe p = e->saving ? s->probes.items[i] : (probe){0};
        resume_transfer(e, &p.tensor, sizeof p.tensor);
        resume_transfer(e, &p.owns_side, sizeof p.owns_side);
        resume_transfer(e, &p.loss, sizeof p.loss);
        if (!e->saving && !push_probe(s, &p, err))
            return false;
        transfer_rows(e, s->model, p.rows, rows, p.owns_side);
    }
    return true;
}

static bool transfer_results(sensitivity_pass *s, resume_entry *e, error *err) {
    sensitivity *out = s->out;
    size_t count = s->pieces.count > s->fitted_pieces ? s->model->src->tensors.count : 0;
    if (count && !e->saving && !(out->held_out_factors = calloc(count, sizeof(double))))
        return fail_memory(err);
    resume_transfer(e, out->held_out_factors, count * sizeof(double));
    if (s->model->model->shape.tied)
        resume_transfer(e, out->embedding.values, s->width * s->width * sizeof(float));
    return true;
}

/* Saves or loads the pass as it is after `*done` sublayers, and ends the entry. */
static bool transfer_pass(sensitivity_pass *s, resume_entry *e, size_t *done, error *err) {
    resume_transfer(e, done, sizeof *done);
    resume_transfer(e, s->out->costs, s->model->src->tensors.count * sizeof *s->out->costs);
    bool ok = (*done < s->model->sublayers.count ? transfer_probes : transfer_results)(s, e, err);
    return resume_end(e, ok ? err : NULL) && ok;
}

static bool sensitivity_sublayers(sensitivity_pass *s, const sensitivity_job *job, error *err) {
    size_t count = s->model->sublayers.count, done = 0;
    progress shown = {
        .label = "measuring", .unit = "tokens", .total = (uint64_t)s->gathered.count * s->gathered.length};
    resume_entry e;
    bool ok =
        (!resume_begin_load(&e, job->store, job->key, job->complete) || transfer_pass(s, &e, &done, err)) &&
        progress_set(&shown, shown.total * done / count, err);
    while (ok && done < count) {
        size_t i = done++;
        sublayer_run exact;
        ok = sublayer_open(&exact, s->model, i, err) && (i == 0         ? sensitivity_embedding
                                                         : done < count ? sensitivity_layer
                                                                        : sensitivity_head)(s, &exact, err);
        sublayer_close(&exact);
        close_inputs(s);
        bool is_due = done * SAVES / count > i * SAVES / count;
        if (ok && is_due && resume_begin_save(&e, job->store, job->key, job->complete))
            ok = transfer_pass(s, &e, &done, err);
        ok = ok && progress_set(&shown, shown.total * done / count, err);
    }
    progress_end(&shown);
    return ok;
}

bool sensitivity_run(sensitivity *out, const sensitivity_job *job, error *err) {
    const cut_model *m = job->model;
    *out =
        (sensitivity){.costs = calloc(m->src->tensors.count, sizeof *out->costs), .complete = job->complete};
    sensitivity_pass s = {.out = out, .model = m, .workers = job->workers, .width = m->width};
    size_t columns = (size_t)m->model->shape.width;
    if (!(out->costs || fail_memory(err)) || !hessian_open(&out->embedding, columns, err))
        return false;
    /* An embedding's row is looked up, not multiplied, so its H is the identity. */
    hessian_blend(&out->embedding, 0, 1);
    if (!job->complete && (!m->model->shape.tied || columns % SMALL_BLOCK))
        return true;
    if (columns % SMALL_BLOCK)
        return fail(err,
                    "%s: rows of %zu weights don't divide into blocks, so there are no types to choose from; "
                    "use -q f16",
                    m->src->origin.path, columns);
    bool ok = take_text(&s, job->text, job->counts, err) && sensitivity_sublayers(&s, job, err);
    free(s.probes.items);
    arena_free(&s.mem);
    return ok;
}

void sensitivity_free(sensitivity *s) {
    free(s->costs);
    free(s->held_out_factors);
    hessian_close(&s->embedding);
    *s = (sensitivity){0};
}
