#include "eval/teacher/quality.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/pool.h"
#include "base/quantile.h"
#include "base/util.h"

/* One point. A loss is minus the log probability of the token that really comes next. */
typedef struct point {
    double kl, loss, teacher_loss, cosine;
    bool same_top, was_read;
} point;

typedef struct comparison {
    const teacher *teacher;
    const bool *counts; /* for each of its points */
    pool *workers;
    float *rows; /* one of the teacher's for each worker */
    const scored_points *batch;
    point *points; /* of the batch */
    size_t done, counted, same_top;
    double *kls, loss, teacher_loss, cosine, least_cosine;
} comparison;

static size_t most_likely(const float *logits, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++)
        best = logits[i] > logits[best] ? i : best;
    return best;
}

static void compare_logits(point *out, const float *exact, const float *ours, size_t count, int32_t target) {
    size_t exact_top = most_likely(exact, count), our_top = most_likely(ours, count);
    double exact_sum = 0, our_sum = 0, weighted = 0;
    for (size_t i = 0; i < count; i++) {
        float a = exact[i] - exact[exact_top], b = ours[i] - ours[our_top];
        double weight = expf(a);
        exact_sum += weight;
        our_sum += expf(b);
        weighted += weight * ((double)a - b);
    }
    double kl = weighted / exact_sum + log(our_sum / exact_sum);
    out->kl = kl < 0 ? 0 : kl;
    out->loss = log(our_sum) - ((double)ours[target] - ours[our_top]);
    out->teacher_loss = log(exact_sum) - ((double)exact[target] - exact[exact_top]);
    out->same_top = exact_top == our_top;
}

double quality_kl(const float *exact, const float *ours, size_t vocabulary) {
    point found;
    compare_logits(&found, exact, ours, vocabulary, 0);
    return found.kl;
}

static double cosine(const float *a, const float *b, size_t count) {
    double ab = 0, aa = 0, bb = 0;
    for (size_t i = 0; i < count; i++) {
        ab += (double)a[i] * b[i];
        aa += (double)a[i] * a[i];
        bb += (double)b[i] * b[i];
    }
    return aa * bb > 0 ? ab / sqrt(aa * bb) : aa == bb;
}

static void compare_point(void *context, size_t index, int worker) {
    const comparison *c = context;
    size_t vocabulary = (size_t)c->teacher->plan.vocabulary, width = (size_t)c->teacher->plan.width;
    float *row = c->rows + (size_t)worker * (vocabulary + width);
    point *p = &c->points[index];
    p->was_read = teacher_read_row(c->teacher, c->done + index, row, NULL);
    compare_logits(p, row, c->batch->logits + index * vocabulary, vocabulary, c->batch->targets[index]);
    p->cosine = cosine(row + vocabulary, c->batch->hidden + index * width, width);
}

static bool compare_batch(void *context, const scored_points *some, error *err) {
    comparison *c = context;
    c->batch = some;
    pool_run(c->workers, (size_t)some->count, compare_point, c);
    for (const point *p = c->points; p < c->points + some->count; p++) {
        if (!p->was_read)
            return fail(err, "%s: can no longer be read; was it changed?", c->teacher->file.path);
        if (!isfinite(p->kl + p->loss + p->cosine))
            return fail(err, "the model gives NaN or infinity, so it is damaged; convert it again");
        if (!c->counts[c->done++])
            continue;
        c->kls[c->counted++] = p->kl;
        c->same_top += p->same_top;
        c->loss += p->loss;
        c->teacher_loss += p->teacher_loss;
        c->cosine += p->cosine;
        c->least_cosine = MIN(c->least_cosine, p->cosine);
    }
    return true;
}

static double bounded_exp(double x) {
    return MIN(exp(x), DBL_MAX);
}

static json_t *summarize_points(comparison *c) {
    double count = (double)c->counted, mean = 0, squares = 0;
    for (size_t i = 0; i < c->counted; i++)
        mean += c->kls[i] / count;
    for (size_t i = 0; i < c->counted; i++)
        squares += (c->kls[i] - mean) * (c->kls[i] - mean);
    double p95 = quantile(c->kls, c->counted, 0.95);
    return json_pack("{sI sf sf sf sf sf sf sf sf sf sf}", "points", (json_int_t)c->counted, "kl_mean", mean,
                     "kl_standard_error", sqrt(squares / MAX(count - 1, 1) / count), "kl_p95", p95, "kl_max",
                     c->kls[c->counted - 1], "top1_agreement", (double)c->same_top / count, "perplexity",
                     bounded_exp(c->loss / count), "teacher_perplexity", bounded_exp(c->teacher_loss / count),
                     "perplexity_ratio", bounded_exp((c->loss - c->teacher_loss) / count), "hidden_cosine",
                     c->cosine / count, "hidden_cosine_min", c->least_cosine);
}

static uint64_t hash_prompt(const passage *text) {
    return fnv1a(FNV1A_START, text->tokens, (size_t)text->prompt * sizeof *text->tokens);
}

/* A continuation stands in for a passage's first points, so it counts if the first of them does. `leniently`,
 * any point will do. Equal prompts count once. Returns how many are chosen. */
static size_t choose_prompts(const teacher_plan *plan, const bool *counts, bool leniently, uint64_t *hashes,
                             size_t *chosen) {
    size_t found = 0;
    for (size_t i = 0; i < plan->count; i++) {
        size_t points = (size_t)(plan->passages[i].length - plan->passages[i].prompt), same = 0;
        hashes[found] = hash_prompt(&plan->passages[i]);
        while (hashes[same] != hashes[found])
            same++;
        if (same == found && memchr(counts, true, leniently ? points : 1))
            chosen[found++] = i;
        counts += points;
    }
    return found;
}

static json_t *summarize_continuations(const teacher *t, const bool *counts, const int32_t *ours,
                                       arena *mem) {
    uint64_t *hashes = ARENA_NEW(mem, uint64_t, t->plan.count);
    size_t *chosen = ARENA_NEW(mem, size_t, t->plan.count);
    if (!hashes || !chosen)
        return NULL;
    size_t whole = 0, common = 0, prompts = choose_prompts(&t->plan, counts, false, hashes, chosen);
    prompts = prompts ? prompts : choose_prompts(&t->plan, counts, true, hashes, chosen);
    for (size_t i = 0; i < prompts; i++) {
        size_t start = chosen[i] * CONTINUATION_TOKENS, same = 0;
        while (same < CONTINUATION_TOKENS && ours[start + same] == t->continuations[start + same])
            same++;
        whole += same == CONTINUATION_TOKENS;
        common += same;
    }
    return json_pack("{sI sf sf}", "prompts", (json_int_t)prompts, "greedy_exact_match",
                     (double)whole / (double)prompts, "greedy_prefix_ratio",
                     (double)common / (double)(prompts * CONTINUATION_TOKENS));
}

static json_t *compare(const teacher *t, const bool *counts, backend *runner, pool *workers, arena *mem,
                       error *err) {
    const teacher_plan *plan = &t->plan;
    size_t row = (size_t)plan->vocabulary + (size_t)plan->width;
    comparison c = {.teacher = t,
                    .counts = counts,
                    .workers = workers,
                    .rows = ARENA_NEW(mem, float, (size_t)pool_size(workers) * row),
                    .points = ARENA_NEW(mem, point, (size_t)runner->max_outputs),
                    .kls = ARENA_NEW(mem, double, t->header.terms.rows),
                    .least_cosine = 1};
    bool ok =
        ((c.rows && c.points && c.kls) || fail_memory(err)) &&
        passes_score(runner, plan->passages, plan->count, "comparing predictions", compare_batch, &c, err);
    const int32_t *continuations = ok ? teacher_plan_continue(plan, runner, mem, err) : NULL;
    if (!continuations)
        return NULL;
    json_t *quality = summarize_points(&c);
    if (json_object_update_new(quality, summarize_continuations(t, counts, continuations, mem)) == 0)
        return quality;
    json_decref(quality);
    fail_memory(err);
    return NULL;
}

static bool check_same_model(const model *m, const teacher *t, error *err) {
    static const char remedy[] = "make a teacher from this model's source";
    const teacher_plan *plan = &t->plan;
    if (m->shape.vocabulary != plan->vocabulary || m->shape.width != plan->width)
        return fail(err, "has %d tokens and a width of %d, but the teacher's model (%s) has %d and %d; %s",
                    m->shape.vocabulary, m->shape.width, t->header.origin.name, plan->vocabulary, plan->width,
                    remedy);
    tokenizer *tok = tokenizer_load(&m->file->meta, err);
    digest spelling;
    bool ok = tok && teacher_plan_spelling(plan, tok, &spelling, err);
    tokenizer_free(tok);
    return ok && (memcmp(&spelling, &t->header.origin.spelling, sizeof spelling) == 0 ||
                  fail(err, "its tokens are not those of the teacher's model (%s); %s", t->header.origin.name,
                       remedy));
}

static json_t *with_left_out(json_t *quality, const overlap *points, error *err) {
    if (points->repeated)
        json_put(&quality, "repeated_points", json_integer((json_int_t)points->repeated));
    if (points->calibrated)
        json_put(&quality, "calibrated_points", json_integer((json_int_t)points->calibrated));
    if (!quality)
        fail_memory(err);
    return quality;
}

json_t *quality_measure(model *m, const teacher *t, const overlap *points, backend_options options,
                        error *err) {
    if (!check_same_model(m, t, err)) {
        fail_in(err, "%s", m->file->path);
        return NULL;
    }
    if (!points->counted)
        return with_left_out(json_pack("{si}", "points", 0), points, err);
    passes_fit_options(teacher_plan_context(&t->plan), t->plan.count, &options);
    arena mem = {0};
    backend *runner = model_start(m, &options, err);
    pool *workers = runner ? pool_create(options.threads, err) : NULL;
    json_t *quality = workers ? compare(t, points->counts, runner, workers, &mem, err) : NULL;
    pool_destroy(workers);
    backend_destroy(runner);
    arena_free(&mem);
    return quality ? with_left_out(quality, points, err) : NULL;
}
