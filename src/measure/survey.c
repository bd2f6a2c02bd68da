#include "measure/survey.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/util.h"
#include "convert/plan.h"
#include "measure/divergence.h"
#include "measure/rounding.h"

#define PROBE_TYPE TYPE_Q4_0

/* A cost that is 30% off misplaces a fifth of a bit, so a few hundred tokens a probe are enough. */
enum {
    PIECE_LENGTH = 64,
    TOKENS_A_PIECE = 2560, /* of the whole text */
    LEAST_PIECES = 2,
    MOST_PIECES = 16,
    SAMPLE_RUN = 8, /* neighbouring rows, which a transposed source reads much faster */
    LEAST_GATHERED = 4,
};

/* Sequences on their way through the model. */
typedef struct travellers {
    int32_t *tokens;
    float *stream;
    int length, count;
} travellers;

/* What is known of one input of a sublayer. Runtimes round it to 8 bits in blocks as long as the weights'
 * own, which buries small values that share a block with an outlier. */
typedef struct input_facts {
    metric cost;
    float *noise[2]; /* squared error a column, in small blocks and in super-blocks */
} input_facts;

typedef struct probe {
    size_t tensor;
    float *stream;
    double loss; /* on the sample of rows, as the tensor's `costs` are at first */
    double kl;
} probe;

typedef struct surveyor {
    survey *out;
    const cut_model *model;
    pool *workers;
    size_t width;
    travellers gathered, pieces; /* the first give Hessians; the second are what probes start from */
    float *before;               /* the pieces' stream before the current sublayer */
    ARRAY(probe) probes;
    input_facts inputs[SUBLAYER_MAX_WEIGHTS];
    arena mem, sublayer_mem;
} surveyor;

bool survey_covers(const tensor *t) {
    return plan_is_quantizable(t) && t->dims[0] % SMALL_BLOCK == 0;
}

bool survey_tries(const tensor *t, tensor_type type) {
    return quant_grid(type) && t->dims[0] % (size_t)type_layout_of(type)->block_values == 0;
}

static float *new_stream(surveyor *s, const travellers *t) {
    return ARENA_NEW(&s->mem, float, (size_t)t->count * t->length * s->width);
}

/* Takes the beginnings of evenly spaced sequences. `phase` is the share of a space to skip first. */
static bool recruit(surveyor *s, travellers *t, calibration_text text, int length, int count, double phase) {
    *t = (travellers){.length = MIN(length, text.length), .count = MIN(count, fitted_count(text))};
    t->tokens = ARENA_NEW(&s->mem, int32_t, (size_t)t->count * t->length);
    t->stream = new_stream(s, t);
    for (int i = 0; t->tokens && i < t->count; i++) {
        size_t from = (size_t)((i + phase) * fitted_count(text) / t->count);
        memcpy(t->tokens + (size_t)i * t->length, text.tokens + from * text.length,
               (size_t)t->length * sizeof *t->tokens);
    }
    return t->tokens && t->stream;
}

static const source_tensor *tensor_at(const surveyor *s, size_t index) {
    return &s->model->src->tensors.items[index];
}

static void add_rounding_noise(float *noise, matrix_view rows, size_t block) {
    for (size_t at = 0; rows.columns % block == 0 && at < rows.rows * rows.columns; at += block) {
        const float *x = rows.values + at;
        float most = 0, *sums = noise + at % rows.columns;
        for (size_t j = 0; j < block; j++)
            most = MAX(most, fabsf(x[j]));
        float variance = most * most / (127 * 127 * 12);
        for (size_t j = 0; j < block; j++)
            sums[j] += MIN(variance, x[j] * x[j]);
    }
}

static bool open_inputs(surveyor *s, const sublayer_run *run, float **copies, error *err) {
    for (int i = 0; i < run->sublayer->input_count; i++) {
        input_facts *facts = &s->inputs[i];
        size_t columns = run->weights[run->sublayer->inputs[i].first].dims[0];
        copies[i] = ARENA_NEW(&s->sublayer_mem, float, (size_t)s->gathered.length *columns);
        for (int k = 0; k < 2; k++)
            facts->noise[k] = ARENA_NEW(&s->sublayer_mem, float, columns);
        if (!copies[i] || !facts->noise[0] || !facts->noise[1])
            return fail_memory(err);
        if (!metric_open(&facts->cost, columns, err))
            return false;
    }
    return true;
}

static void close_inputs(surveyor *s) {
    for (size_t i = 0; i < COUNT_OF(s->inputs); i++)
        metric_close(&s->inputs[i].cost);
    arena_free(&s->sublayer_mem);
}

/* Takes the gathered sequences through a sublayer, or up to the head's matrix, and notes the inputs. */
static bool gather(surveyor *s, sublayer_run *run, bool is_head, error *err) {
    const sublayer *st = run->sublayer;
    float *copies[SUBLAYER_MAX_WEIGHTS] = {0};
    if (!open_inputs(s, run, copies, err))
        return false;
    size_t rows = (size_t)s->gathered.length;
    for (size_t k = 0; k < (size_t)s->gathered.count; k++) {
        float *stream = s->gathered.stream + k * rows * s->width;
        const float *after =
            sublayer_apply(run, &(sublayer_work){(int)rows, NULL, stream, copies, is_head}, err);
        if (!after)
            return false;
        if (!is_head)
            memcpy(stream, after, rows * s->width * sizeof *stream);
        for (int i = 0; i < st->input_count; i++) {
            matrix_view input = dense(copies[i], rows, s->inputs[i].cost.columns);
            if (st->inputs[i].adds_to_stream)
                sublayer_weigh_rows(input, dense(stream, rows, s->width));
            metric_add(&s->inputs[i].cost, input, s->workers);
            add_rounding_noise(s->inputs[i].noise[0], input, SMALL_BLOCK);
            add_rounding_noise(s->inputs[i].noise[1], input, SUPER_BLOCK);
        }
    }
    for (int i = 0; i < st->input_count; i++)
        if (!metric_settle(&s->inputs[i].cost, err))
            return source_blame(tensor_at(s, st->weights[st->inputs[i].first]), err);
    return true;
}

static float *read_sample(surveyor *s, const source_tensor *t, error *err) {
    size_t columns = t->info.dims[0], rows = tensor_rows(&t->info);
    float *sample = ARENA_NEW(&s->sublayer_mem, float, (size_t)SEARCH_ROWS *columns);
    read_scratch scratch = {0};
    bool ok = sample || fail_memory(err);
    size_t run = rows < SEARCH_ROWS ? 1 : SAMPLE_RUN, slack = MAX(rows / (SEARCH_ROWS / run), run) - run + 1;
    for (size_t i = 0; ok && i < SEARCH_ROWS; i += run)
        ok = source_read_rows(t, i * rows / SEARCH_ROWS + mix64(i + 1) % slack, run, sample + i * columns,
                              &scratch, err);
    read_scratch_free(&scratch);
    return ok ? sample : NULL;
}

/* Sets a tensor's costs to what its sample loses in each type. `noise` may be NULL. */
static bool try_types(surveyor *s, size_t index, metric *cost, float *const noise[2], error *err) {
    const source_tensor *t = tensor_at(s, index);
    tensor_type types[TYPE_LIMIT];
    double losses[TYPE_LIMIT], noise_losses[2] = {0};
    size_t count = 0;
    for (tensor_type type = 0; type < TYPE_LIMIT; type++)
        if (survey_tries(&t->info, type))
            types[count++] = type;
    const float *sample = read_sample(s, t, err);
    if (!sample)
        return false;
    if (!round_sample(sample, cost, types, count, losses, s->workers, err))
        return sublayer_blame(t, err);
    for (size_t row = 0; noise && row < SEARCH_ROWS; row++, sample += cost->columns)
        for (size_t j = 0; j < cost->columns; j++)
            for (int k = 0; k < 2; k++)
                noise_losses[k] += (double)sample[j] * sample[j] * noise[k][j];
    for (size_t i = 0; i < count; i++)
        s->out->costs[index][types[i]] =
            losses[i] + noise_losses[type_layout_of(types[i])->block_values == SUPER_BLOCK];
    return true;
}

/* Adds a probe, and makes `changed` the sublayer with that weight in the probe type. */
static probe *begin_probe(surveyor *s, sublayer_run *changed, int weight, metric *cost, float *const noise[2],
                          error *err) {
    size_t index = changed->sublayer->weights[weight];
    if (!try_types(s, index, cost, noise, err) ||
        !round_into_sublayer(changed, weight, (correction){0}, cost, PROBE_TYPE, s->workers, err))
        return NULL;
    probe next = {index, new_stream(s, &s->pieces), s->out->costs[index][PROBE_TYPE], 0};
    if (next.stream && array_push(&s->probes, next))
        return &s->probes.items[s->probes.count - 1];
    fail_memory(err);
    return NULL;
}

static bool advance(sublayer_run *run, const travellers *t, const float *in, float *out, error *err) {
    return sublayer_advance(run, t->tokens, in, out, t->length, t->count, err);
}

static bool send_probe(surveyor *s, const sublayer_run *exact, int weight, metric *cost,
                       float *const noise[2], error *err) {
    if (!survey_covers(&exact->weights[weight]))
        return true;
    sublayer_run changed;
    sublayer_copy(&changed, exact);
    const probe *p = begin_probe(s, &changed, weight, cost, noise, err);
    bool ok = p && advance(&changed, &s->pieces, s->before, p->stream, err);
    sublayer_close(&changed);
    return ok;
}

static bool advance_pieces(surveyor *s, sublayer_run *exact, error *err) {
    float *spare = s->before;
    s->before = s->pieces.stream;
    s->pieces.stream = spare;
    for (size_t i = 0; i < s->probes.count; i++)
        if (!advance(exact, &s->pieces, s->probes.items[i].stream, s->probes.items[i].stream, err))
            return false;
    return advance(exact, &s->pieces, s->before, s->pieces.stream, err);
}

static bool survey_embedding(surveyor *s, sublayer_run *exact, error *err) {
    return advance(exact, &s->gathered, s->gathered.stream, s->gathered.stream, err) &&
           advance_pieces(s, exact, err) && send_probe(s, exact, 0, &s->out->embedding, NULL, err);
}

static bool survey_layer(surveyor *s, sublayer_run *exact, error *err) {
    if (!advance_pieces(s, exact, err))
        return false;
    if (!s->out->complete)
        return advance(exact, &s->gathered, s->gathered.stream, s->gathered.stream, err);
    bool ok = gather(s, exact, false, err);
    for (int i = 0; ok && i < exact->sublayer->input_count; i++)
        for (int w = exact->sublayer->inputs[i].first; ok && w < exact->sublayer->inputs[i].end; w++)
            ok = send_probe(s, exact, w, &s->inputs[i].cost, s->inputs[i].noise, err);
    return ok;
}

/* Adds to each probe's KL its share from one piece. The last probe is the head's own. */
static bool score_piece(surveyor *s, sublayer_run *exact, sublayer_run *changed, int piece, error *err) {
    int skipped = s->pieces.length / 4, rows = s->pieces.length - skipped; /* those have little context */
    size_t at = ((size_t)piece * s->pieces.length + skipped) * s->width;
    const float *base = s->pieces.stream + at;
    kl_base against;
    bool ok = kl_base_open(&against, exact, base, rows, err);
    for (probe *p = s->probes.items, *end = p + s->probes.count; ok && p < end; p++) {
        kl_sums sums = {0};
        ok = p + 1 == end ? kl_base_compare(&against, changed, base, &sums, s->workers, err)
                          : kl_base_compare(&against, exact, p->stream + at, &sums, s->workers, err);
        p->kl += sums.sum / rows / s->pieces.count;
    }
    kl_base_close(&against);
    return ok;
}

static double kl_a_loss(const probe *p) {
    return p->loss > 0 ? p->kl / p->loss : 0;
}

/* The two uses of a tied matrix become one metric, in units of the head's. */
static bool join_uses(surveyor *s, probe *embedding, const probe *head, error *err) {
    metric *joined = &s->out->embedding;
    if (kl_a_loss(head) > 0) {
        metric_close(joined);
        *joined = s->inputs[0].cost;
        s->inputs[0].cost = (metric){0};
        metric_blend(joined, 1, (float)(kl_a_loss(embedding) / kl_a_loss(head)));
    }
    /* The head's probe now scales the costs alone, so this one must leave them as they are. */
    *embedding = (probe){.tensor = head->tensor, .loss = 1, .kl = 1};
    return try_types(s, head->tensor, joined, s->inputs[0].noise, err);
}

static bool survey_head(surveyor *s, sublayer_run *exact, error *err) {
    sublayer_run changed;
    sublayer_copy(&changed, exact);
    bool ok = gather(s, exact, true, err) &&
              begin_probe(s, &changed, 0, &s->inputs[0].cost, s->inputs[0].noise, err);
    for (int piece = 0; ok && piece < s->pieces.count; piece++)
        ok = score_piece(s, exact, &changed, piece, err);
    sublayer_close(&changed);
    if (ok && s->model->model->shape.tied)
        ok = join_uses(s, s->probes.items, s->probes.items + s->probes.count - 1, err);
    for (size_t i = 0; ok && i < s->probes.count; i++)
        for (tensor_type type = 0; type < TYPE_LIMIT; type++)
            s->out->costs[s->probes.items[i].tensor][type] *= kl_a_loss(&s->probes.items[i]);
    return ok;
}

static bool survey_sublayers(surveyor *s, error *err) {
    size_t count = s->model->sublayers.count;
    progress job = {
        .label = "measuring", .unit = "tokens", .total = (uint64_t)s->gathered.count * s->gathered.length};
    bool ok = progress_set(&job, 0, err);
    for (size_t i = 0; ok && i < count; i++) {
        sublayer_run exact;
        ok = sublayer_open(&exact, s->model, i, err) &&
             (i == 0          ? survey_embedding
              : i + 1 < count ? survey_layer
                              : survey_head)(s, &exact, err) &&
             progress_set(&job, job.total * (i + 1) / count, err);
        sublayer_close(&exact);
        close_inputs(s);
    }
    progress_end(&job);
    return ok;
}

bool survey_run(survey *out, const cut_model *m, calibration_text text, bool complete, pool *workers,
                error *err) {
    *out = (survey){.costs = calloc(m->src->tensors.count, sizeof *out->costs), .complete = complete};
    surveyor s = {.out = out, .model = m, .workers = workers, .width = (size_t)m->model->shape.width};
    if (!(out->costs || fail_memory(err)) || !metric_open(&out->embedding, s.width, err))
        return false;
    metric_blend(&out->embedding, 0, 1); /* a row that is looked up meets no input: its columns count alike */
    if (!complete && (!m->model->shape.tied || s.width % SMALL_BLOCK))
        return true;
    if (s.width % SMALL_BLOCK)
        return fail(err,
                    "%s: rows of %zu weights don't divide into blocks, so there are no types to choose from; "
                    "use -q f16",
                    m->src->origin.path, s.width);
    int pieces = MIN(MAX(text.count * text.length / TOKENS_A_PIECE, LEAST_PIECES), MOST_PIECES);
    bool ok = recruit(&s, &s.gathered, text, text.length, MAX(text.count / 4, LEAST_GATHERED), 0) &&
              recruit(&s, &s.pieces, text, PIECE_LENGTH, pieces, 0.8);
    s.before = ok ? new_stream(&s, &s.pieces) : NULL;
    ok = (s.before || fail_memory(err)) && survey_sublayers(&s, err);
    free(s.probes.items);
    arena_free(&s.mem);
    return ok;
}

void survey_free(survey *s) {
    free(s->costs);
    metric_close(&s->embedding);
    *s = (survey){0};
}
