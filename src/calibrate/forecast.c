#include "calibrate/forecast.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/spelling.h"
#include "base/system.h"
#include "base/util.h"
#include "calibrate/backward.h"
#include "calibrate/gptq.h"
#include "calibrate/sensitivity.h"
#include "convert/reference.h"

/* Costs are in multiply-adds of a large product, or in weights that GPTQ rounds to a k-quant. */
#define PASSES_TO_MEASURE 3.0      /* over each token: forward, again to record, and backward */
#define PASSES_TO_ROUND 3.5        /* over each fitted token, of the source and the rounded model */
#define PASSES_TO_REFINE 4.0       /* as in measuring, and the weights' gradients */
#define PASSES_TO_JUDGE 8.0        /* over each held-out token: four models, in f32 at half the speed */
#define PASSES_A_WRITTEN_TOKEN 3.0 /* since a step of decoding has few rows */
#define OVERHEAD 1.5               /* of attention, and the work along rows */
#define COST_OF_A_LOGIT 500.0      /* its exponentials */
#define TRIAL_ROUNDINGS 40.0       /* of a sample of rows to every type; the codebooks are slow */
/* A GPU waits for the host, which reads and sends each weight several times. */
#define GPU_SECONDS_A_WEIGHT 14e-9
/* That a thread takes to round a weight plainly. Files under CODEBOOK_BITS a weight are mostly of codebooks.
 */
#define PLAIN_SECONDS 12e-9
#define PLAIN_CODEBOOK_SECONDS 80e-9
#define CODEBOOK_BITS 3.5

enum {
    TRIED_ROWS = 64,
    TRIED_EXPERTS = 4,   /* of a tensor */
    LOGIT_COPIES = 1536, /* rows of logits that are held at once */
    BYTES_A_BLOCK = 16,  /* of what refines it */
};

/* Sums over the sublayers. */
typedef struct census {
    double active;         /* the weights that a token multiplies before the head */
    double head;           /* and those in it */
    double weights;        /* all */
    double tried;          /* the weights of the samples */
    double squares, cubes; /* of the inputs' widths: for each token, and for each Hessian */
    double feedback;       /* each weight times the length of its row */
    double shares;         /* see row_feedback */
    double sublayer_bytes; /* the most that one holds */
    double working_bytes;  /* likewise, of what lies on the device */
} census;

static void count_sublayer(census *c, const cut_model *m, const sublayer *s) {
    const model_shape *shape = &m->model->shape;
    bool is_head = cut_is_head(m, s);
    double weights = 0, widest = 0;
    for (int w = 0; w < s->weight_count; w++) {
        const tensor *t = &cut_source(m, s, w)->info;
        double columns = (double)t->dims[0], each = columns * (double)t->dims[1],
               matrices = (double)t->dims[2];
        bool routed = cut_is_routed(s, w);
        bool has_hessian = routed && (w == s->routed.first || w + 1 == s->routed.end);
        for (int i = 0; i < s->input_count; i++)
            has_hessian |= s->inputs[i].first == w;
        double used = routed ? shape->experts_used : 1;
        *(is_head ? &c->head : &c->active) += cut_is_embedding(m, s) ? 0 : used * each;
        c->tried += has_hessian ? TRIED_ROWS * columns * MIN(matrices, TRIED_EXPERTS) : 0;
        c->squares += has_hessian ? used * columns * columns : 0;
        c->cubes += has_hessian ? matrices * columns * columns * columns : 0;
        c->feedback += matrices * each * columns;
        c->shares += sensitivity_feeds_rows(m, s, w) ? (double)feedback_share_count(t->dims[1]) : 0;
        weights += matrices * each;
        widest = MAX(widest, columns);
    }
    c->weights += is_head && shape->tied ? 0 : weights;
    /* The source's weights and a plain rounding; five square matrices, and a dozen rows a token of a batch.
     */
    c->sublayer_bytes = MAX(c->sublayer_bytes, 3 * weights);
    c->working_bytes = MAX(c->working_bytes,
                           sizeof(float) * widest * (5 * widest + 12.0 * (double)m->on->device->batch_rows));
}

typedef struct effort {
    double products, roundings, host_seconds;
    double memory, kept; /* bytes: of the host at the peak, and on disk for resuming */
} effort;

static effort count_effort(const cut_model *m, const calibration_workload *work) {
    census c = {0};
    for (size_t i = 0; i < m->sublayers.count; i++)
        count_sublayer(&c, m, &m->sublayers.items[i]);
    const model_shape *shape = &m->model->shape;
    double fitted = (double)fitted_rows(work->text).count, held_out = (double)held_out_rows(work->text).count;
    double tokens = fitted + held_out, files = (double)work->files, body = OVERHEAD * c.active;
    double scoring = c.head + COST_OF_A_LOGIT * shape->vocabulary;
    size_t stride = backward_stride(m, (size_t)tokens), residuals = m->sublayers.count / stride + stride + 1;
    double row_bytes = sizeof(float) * (double)(m->width + m->side_width + m->kv_width),
           shares = 2 * c.shares;
    effort e = {.kept = (double)work->bytes + shares};
    e.products =
        tokens * ((PASSES_TO_MEASURE + (stride > 1)) * body + 2 * scoring + c.squares / 2 + c.shares) +
        files * (fitted * ((PASSES_TO_ROUND + PASSES_TO_REFINE) * body + 3 * scoring + 1.5 * c.squares) +
                 PASSES_TO_JUDGE * held_out * (body + scoring) + 4 * c.cubes + 2 * c.feedback);
    e.roundings = files * c.weights + (work->chooses_types ? TRIAL_ROUNDINGS * c.tried : 0);
    e.host_seconds = m->on->device->is_host ? 0 : GPU_SECONDS_A_WEIGHT * c.weights * (files + 0.5);
    bool has_codebooks = 8 * (double)work->bytes < CODEBOOK_BITS * files * c.weights;
    e.host_seconds += files * c.weights * (has_codebooks ? PLAIN_CODEBOOK_SECONDS : PLAIN_SECONDS) /
                      pool_size(m->on->workers);
    double file_bytes =
        files ? (double)work->bytes / files +
                    BYTES_A_BLOCK * c.weights / (m->width % SUPER_BLOCK ? SMALL_BLOCK : SUPER_BLOCK)
              : 0;
    double measuring = sizeof(float) * (double)(residuals * m->width) * tokens;
    if (m->on->device->is_host)
        e.memory = MAX(measuring, file_bytes + 3 * row_bytes * tokens) + c.working_bytes +
                   sizeof(float) * LOGIT_COPIES * (double)shape->vocabulary;
    else
        e.memory = MAX(measuring - (double)m->on->limit / 2, file_bytes);
    e.memory += c.sublayer_bytes + shares;
    if (work->writes_text) {
        double written = (double)work->text.from_corpus * work->text.length;
        e.products += PASSES_A_WRITTEN_TOKEN * written * (c.active + c.head);
        /* A source that does not fit is read a few layers at a time. */
        e.memory = MAX(e.memory, MIN(2 * c.weights, (double)system_available_memory()));
    }
    return e;
}

/* Does the two kinds of work in turn, at a size that fills the device, and scales their times to the effort.
 */
static bool time_effort(const effort *e, compute *c, double *seconds, error *err) {
    size_t n = c->device->is_host ? 512 : 2048,
           rows = c->device->is_host ? (size_t)pool_size(c->workers) * SEARCH_ROWS : n;
    device_arena mem = {.on = c};
    float *values = HOST_NEW(&mem, float, (rows * n));
    void *blocks = host_take(&mem, rows, n);
    uint64_t seed = 0;
    for (size_t i = 0; values && i < rows * n; i++)
        values[i] = random_unit(&seed) - 0.5f;
    tensor weight = {.type = TYPE_F32, .dims = {n, rows, 1, 1}, .data = values};
    matrix_view a = matrix_zeros(&mem, 4 * rows, n), b = matrix_zeros(&mem, n, n),
                out = matrix_new(&mem, 4 * rows, n);
    hessian H;
    hessian_open(&H, c, n, 0);
    gptq_job job = {&(tape){.weights = &(tape_weights){0}}, &weight, .H = &H, .type = TYPE_Q4_K};
    bool ok = hessian_damp(&H, err);
    double products = 0, roundings = 0;
    /* Round 0 pays for what happens only once. */
    for (int round = 0; ok && (round < 2 || products + roundings < MIN(*seconds / 200, 1)); round++) {
        double start = system_seconds();
        algebra_multiply(c, (matrix_product){out, a, b, .b_transposed = true, .factor = 1});
        ok = compute_check(c, err);
        double middle = system_seconds();
        ok = ok && gptq_quantize(&job, blocks, err);
        products += round ? middle - start : 0;
        roundings += round ? system_seconds() - middle : 0;
        *seconds = e->host_seconds + (e->products * products / (double)(a.rows * n * n) +
                                      e->roundings * roundings / (double)(rows * n)) /
                                         MAX(round, 1);
    }
    hessian_close(&H);
    device_arena_free(&mem);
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

static void log_effort(const effort *e, double seconds, const calibration_workload *work, const compute *c) {
    char duration[32], sizes[3][16];
    log_line(LOG_NOTE,
             "calibrating on %d tokens will take about %s on %s, %s of memory, %s of disk for the "
             "output, and %s in ingot's cache until it ends",
             calibration_tokens(work->text), format_duration(seconds, duration), c->name,
             format_size((uint64_t)e->memory, sizes[0]), format_size(work->bytes, sizes[1]),
             format_size((uint64_t)e->kept, sizes[2]));
    uint64_t available = system_available_memory();
    if (e->memory > (double)available)
        log_line(LOG_WARN, "only %s of memory is free; free more, or lower --calibration-tokens",
                 format_size(available, sizes[0]));
}

static bool log_copy(const source *src, error *err) {
    const char *type = reference_copy_type(&src->origin, src->adapter_folder, err);
    if (!type)
        return false;
    uint64_t bytes = source_parameter_count(src) * (strcmp(type, "f32") == 0 ? 4 : 2);
    char size[16];
    log_line(LOG_NOTE,
             "the model writes its text from an unquantized GGUF of about %s, which stays in ingot's cache; "
             "--corpus needs none",
             format_size(bytes, size));
    return true;
}

bool forecast_log(const source *src, const calibration_workload *work, error *err) {
    cut_model m = {0};
    compute c;
    bool ok = compute_open(&c, &work->where, err) && cut_model_open(&m, src, work->text.length, &c, err);
    effort e = ok ? count_effort(&m, work) : (effort){0};
    double seconds = 0;
    ok = ok && time_effort(&e, &c, &seconds, err);
    if (ok)
        log_effort(&e, seconds, work, &c);
    if (ok && work->writes_text && (!src->file || src->adapter_folder))
        ok = log_copy(src, err);
    cut_model_close(&m);
    compute_close(&c);
    return ok;
}
