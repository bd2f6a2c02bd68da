#include "calibrate/forecast.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "calibrate/gptq.h"
#include "calibrate/sensitivity.h"

/* Costs are in multiply-adds of a large f32 product, or in weights that GPTQ rounds to a k-quant. */
#define PASSES_A_FILE 4.0          /* over each fitted token, of the source and the rounded model */
#define PASSES_A_WRITTEN_TOKEN 3.0 /* since a step of decoding has few rows */
#define PASSES_A_PROBE_TOKEN 0.7   /* a probe starts halfway on average, but its batches are short */
#define COST_OF_A_LOGIT 300.0      /* its exponential */
#define PLAIN_ROUNDING 0.5         /* of the baseline, beside GPTQ's 1 */
#define TRIAL_ROUNDINGS 40.0       /* of a sample of rows to every type; the codebooks are slow */

enum {
    TIMED_COLUMNS = 256,
    TIMED_BAND = 384,   /* outputs for each thread */
    TRIED_EXPERTS = 8,  /* of a tensor */
    LOGIT_COPIES = 512, /* rows of logits that are held at once */
};

/* Sums over the sublayers. */
typedef struct census {
    double active;         /* the weights that a token multiplies before the head */
    double head;           /* and those in it */
    double weights;        /* all */
    double probes, tried;  /* tensors, and the weights of their samples */
    double squares, cubes; /* of the inputs' widths: for each token, and for each Hessian */
    double feedback;       /* each weight times the length of its row */
    double sublayer_bytes; /* the most that one holds */
} census;

static void count_sublayer(census *c, const cut_model *m, const sublayer *s) {
    const model_shape *shape = &m->model->shape;
    bool is_first = s == m->sublayers.items, is_head = s == m->sublayers.items + m->sublayers.count - 1;
    double weights = 0, widest = 0;
    for (int w = 0; w < s->weight_count; w++) {
        const tensor *t = &m->src->tensors.items[s->weights[w]].info;
        double columns = (double)t->dims[0], each = columns * (double)t->dims[1],
               matrices = (double)t->dims[2];
        bool routed = w >= s->routed.first && w < s->routed.end;
        bool has_hessian = routed && (w == s->routed.first || w + 1 == s->routed.end);
        for (int i = 0; i < s->input_count; i++)
            has_hessian |= s->inputs[i].first == w;
        double used = routed ? shape->experts_used : 1;
        *(is_head ? &c->head : &c->active) += is_first ? 0 : used * each;
        c->probes++;
        c->tried += SEARCH_ROWS * columns * MIN(matrices, TRIED_EXPERTS);
        c->squares += has_hessian ? used * columns * columns : 0;
        c->cubes += has_hessian ? matrices * columns * columns * columns : 0;
        c->feedback += matrices * each * columns;
        weights += matrices * each;
        widest = MAX(widest, columns);
    }
    c->weights += is_head && shape->tied ? 0 : weights;
    /* The source's weights and two roundings, each also as the backend lays it out; and five square matrices.
     */
    c->sublayer_bytes = MAX(c->sublayer_bytes, 7 * weights + 5 * sizeof(float) * widest * widest);
}

typedef struct effort {
    double products, roundings;
    double memory, kept; /* bytes: at the peak, and on disk for resuming */
} effort;

static effort count_effort(const cut_model *m, const calibration_workload *work) {
    census c = {0};
    for (size_t i = 0; i < m->sublayers.count; i++)
        count_sublayer(&c, m, &m->sublayers.items[i]);
    calibration_text text = work->text;
    const model_shape *shape = &m->model->shape;
    double row_bytes = sizeof(float) * (double)(m->width + m->side_width + m->kv_width);
    double fitted = (double)text.fitted * text.length, held_out = (double)text.count * text.length - fitted;
    double scoring = c.head + COST_OF_A_LOGIT * shape->vocabulary, files = (double)work->files;
    effort e = {.products = files * (fitted * (PASSES_A_FILE * c.active + 1.5 * c.squares) +
                                     3 * held_out * (c.active + scoring) + 2 * c.cubes + 1.5 * c.feedback),
                .roundings = files * (1 + PLAIN_ROUNDING) * c.weights,
                .memory = files ? row_bytes * ((shape->experts ? 4 : 2) * fitted + 3 * held_out) : 0,
                .kept = (double)work->bytes};
    if (work->chooses_types) {
        sensitivity_sample sample = sensitivity_sample_of(text);
        double gathered = (double)sample.sequences * text.length, probed = c.probes * sample.probe_tokens;
        e.products += gathered * (c.active + c.squares / 2) + c.cubes + c.feedback +
                      probed * (PASSES_A_PROBE_TOKEN * c.active + 0.75 * scoring);
        e.roundings += c.weights + TRIAL_ROUNDINGS * c.tried;
        e.memory = MAX(e.memory, row_bytes * (gathered + probed));
        e.kept = MAX(e.kept, row_bytes * (gathered + probed));
    }
    e.memory += c.sublayer_bytes + sizeof(float) * LOGIT_COPIES * (double)shape->vocabulary;
    if (work->writes_text) {
        double written = (double)text.from_corpus * text.length;
        e.products += PASSES_A_WRITTEN_TOKEN * written * (c.active + c.head);
        /* A source that does not fit is read a few layers at a time. */
        e.memory = MAX(e.memory, MIN(2 * c.weights, (double)system_available_memory()));
    }
    return e;
}

/* Does the two kinds of work in turn, with a task for each thread, and scales their times to the effort. */
static bool time_effort(const effort *e, pool *workers, double *seconds, error *err) {
    size_t threads = (size_t)pool_size(workers), n = TIMED_COLUMNS, outputs = threads * TIMED_BAND;
    arena mem = {0};
    hessian H = {0};
    float *weights = ARENA_NEW(&mem, float, (outputs * n)), *out = ARENA_NEW(&mem, float, (outputs * n));
    tensor_type *types = ARENA_NEW(&mem, tensor_type, threads);
    double *losses = ARENA_NEW(&mem, double, threads), products = 0, roundings = 0;
    bool ok = ((weights && out && types && losses) || fail_memory(err)) && hessian_open(&H, n, err);
    uint64_t seed = 0;
    for (size_t i = 0; ok && i < outputs * n; i++)
        weights[i] = random_unit(&seed) - 0.5f;
    for (size_t i = 0; ok && i < threads; i++)
        types[i] = TYPE_Q4_K;
    if (ok)
        hessian_blend(&H, 0, 1);
    /* Round 0 pays for what happens only once. */
    for (int round = 0; ok && (round < 2 || products + roundings < MIN(*seconds / 200, 1)); round++) {
        double start = system_seconds();
        algebra_apply(workers, dense(out, n, outputs), dense(weights, n, n), dense(weights, outputs, n));
        double middle = system_seconds();
        ok = gptq_try_types(weights, &H, types, threads, losses, workers, err);
        products += round ? middle - start : 0;
        roundings += round ? system_seconds() - middle : 0;
        *seconds = (e->products * products / (double)(outputs * n * n) +
                    e->roundings * roundings / (double)(threads * SEARCH_ROWS * n)) /
                   MAX(round, 1);
    }
    hessian_close(&H);
    arena_free(&mem);
    return ok;
}

static const char *format_duration(double seconds, char out[32]) {
    if (seconds < 90)
        snprintf(out, 32, "%.0f seconds", MAX(seconds, 2));
    else if (seconds < 90 * 60)
        snprintf(out, 32, "%.0f minutes", seconds / 60);
    else
        snprintf(out, 32, "%.1f hours", seconds / 3600);
    return out;
}

static void log_effort(const effort *e, double seconds, const calibration_workload *work, int threads) {
    char duration[32], sizes[3][16];
    log_line(LOG_NOTE,
             "calibrating on %d tokens will take about %s on %d thread%s, %s of memory, %s of disk for the "
             "output, and %s in ingot's cache until it ends",
             calibration_tokens(work->text), format_duration(seconds, duration), threads,
             threads == 1 ? "" : "s", format_size((uint64_t)e->memory, sizes[0]),
             format_size(work->bytes, sizes[1]), format_size((uint64_t)e->kept, sizes[2]));
    uint64_t available = system_available_memory();
    if (e->memory > (double)available)
        log_line(LOG_WARN, "only %s of memory is free; free more, or lower --calibration-tokens",
                 format_size(available, sizes[0]));
}

bool forecast_log(const source *src, const calibration_workload *work, error *err) {
    cut_model m = {0};
    pool *workers = pool_create(work->threads, err);
    bool ok = workers && algebra_load(err) && cut_model_open(&m, src, work->text.length, work->threads, err);
    effort e = ok ? count_effort(&m, work) : (effort){0};
    double seconds = 0;
    ok = ok && time_effort(&e, workers, &seconds, err);
    if (ok)
        log_effort(&e, seconds, work, pool_size(workers));
    cut_model_close(&m);
    pool_destroy(workers);
    return ok;
}
