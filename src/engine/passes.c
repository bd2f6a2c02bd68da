#include "engine/passes.h"

#include "base/arena.h"
#include "base/report.h"
#include "base/util.h"

enum {
    MOST_LANES = 16,     /* sequences in the cache at once */
    POOL_TOKENS = 16384, /* unless one sequence is longer */
    MOST_OUTPUTS = 128,
};

/* A batch being filled. Each lane owns a fixed range of pages, and the state of its number. */
typedef struct packer {
    backend *runner;
    int lanes, lane_pages;
    int32_t *pages, *tokens, *outputs, *targets;
    segment segments[MOST_LANES];
    batch work;
    arena mem;
} packer;

void passes_fit_options(int context, size_t count, backend_options *options) {
    int64_t each = ROUND_UP((int64_t)context, PAGE_TOKENS);
    options->context = context;
    options->states = (int)MAX(MIN((int64_t)MIN(count, MOST_LANES), POOL_TOKENS / each), 1);
    options->cache_tokens = each * options->states;
    options->max_outputs = MOST_OUTPUTS;
}

static bool packer_open(packer *p, backend *runner, error *err) {
    *p = (packer){.runner = runner, .lane_pages = CEIL_DIV(runner->context, PAGE_TOKENS)};
    p->lanes = MIN(MIN(runner->page_count / p->lane_pages, runner->max_outputs), MOST_LANES);
    if (runner->state_count)
        p->lanes = MIN(p->lanes, runner->state_count);
    p->pages = ARENA_NEW(&p->mem, int32_t, (size_t)runner->page_count);
    p->tokens = ARENA_NEW(&p->mem, int32_t, (size_t)runner->max_rows);
    p->outputs = ARENA_NEW(&p->mem, int32_t, (size_t)runner->max_outputs);
    p->targets = ARENA_NEW(&p->mem, int32_t, (size_t)runner->max_outputs);
    if (!p->pages || !p->tokens || !p->outputs || !p->targets)
        return fail_memory(err);
    for (int i = 0; i < runner->page_count; i++)
        p->pages[i] = i;
    return p->lanes > 0 || fail(err, "the cache cannot hold one sequence of %d tokens", runner->context);
}

static void begin_batch(packer *p) {
    p->work = (batch){.segments = p->segments, .tokens = p->tokens, .outputs = p->outputs};
}

/* Adds as many of the positions [from, end) as fit, and returns how many. Each from the prompt's last token
 * on is an output. `length` is the segment's. */
static int add_rows(packer *p, int lane, const passage *text, int from, int end, int length) {
    batch *work = &p->work;
    int at = from;
    for (; at < end && work->rows < p->runner->max_rows; at++) {
        if (at >= text->prompt - 1) {
            if (work->output_count == p->runner->max_outputs)
                break;
            p->targets[work->output_count] = text->tokens[at + 1];
            p->outputs[work->output_count++] = work->rows;
        }
        p->tokens[work->rows++] = text->tokens[at];
    }
    if (at > from)
        p->segments[work->segment_count++] = (segment){.rows = at - from,
                                                       .position = from,
                                                       .pages = p->pages + (size_t)lane * p->lane_pages,
                                                       .state = lane,
                                                       .length = length};
    return at - from;
}

static uint64_t count_rows(const passage *list, size_t count) {
    uint64_t rows = 0;
    for (size_t i = 0; i < count; i++)
        rows += (uint64_t)list[i].length - 1;
    return rows;
}

bool passes_score(backend *runner, const passage *list, size_t count, const char *label, point_sink *sink,
                  void *context, error *err) {
    packer p;
    progress job = {.label = label, .unit = "tokens", .total = count_rows(list, count)};
    bool ok = packer_open(&p, runner, err) && progress_set(&job, 0, err);
    int fed = 0;
    for (size_t next = 0; ok && next < count;) {
        begin_batch(&p);
        p.work.wants_hidden = true;
        for (; next < count && p.work.segment_count < p.lanes; next++, fed = 0) {
            fed += add_rows(&p, (int)(next % (size_t)p.lanes), &list[next], fed, list[next].length - 1,
                            list[next].length);
            if (fed < list[next].length - 1)
                break;
        }
        batch_result result;
        ok = runner->calls->run(runner, &p.work, &result, err) &&
             sink(context, &(scored_points){p.work.output_count, result.logits, result.hidden, p.targets},
                  err) &&
             progress_set(&job, job.done + (uint64_t)p.work.rows, err);
    }
    progress_end(&job);
    arena_free(&p.mem);
    return ok;
}

typedef struct writer {
    packer batch;
    const writing_rule *rule;
    passage *list;
    size_t count, next;
    passage *active[MOST_LANES];
    int fed[MOST_LANES];
    bool is_long[MOST_LANES];      /* what was fed belongs to a sequence past the backend's short_context */
    passage *sampling[MOST_LANES]; /* one for each output of the batch */
    sample_params sampling_params[MOST_LANES];
} writer;

static bool is_written(const passage *text) {
    return !text || text->prompt >= text->length;
}

/* Gives idle lanes new passages, and fills a batch. It is empty when all is written. */
static void gather(writer *w) {
    batch *work = &w->batch.work;
    begin_batch(&w->batch);
    work->sampling_params = w->sampling_params;
    for (int lane = 0; lane < w->batch.lanes; lane++) {
        for (; is_written(w->active[lane]) && w->next < w->count; w->fed[lane] = 0)
            w->active[lane] = &w->list[w->next++];
        passage *text = w->active[lane];
        if (is_written(text))
            continue;
        bool is_long = w->batch.runner->short_context && text->prompt > w->batch.runner->short_context;
        if (is_long != w->is_long[lane])
            w->fed[lane] = 0;
        w->is_long[lane] = is_long;
        int output = work->output_count;
        w->fed[lane] += add_rows(&w->batch, lane, text, w->fed[lane], text->prompt, text->prompt);
        if (work->output_count == output)
            continue;
        w->sampling[output] = text;
        w->sampling_params[output] = w->rule->how;
        w->sampling_params[output].key =
            mix64(mix64(w->rule->how.key + (uint64_t)(text - w->list)) + text->prompt);
    }
}

bool passes_write(backend *runner, passage *list, size_t count, const writing_rule *rule, error *err) {
    writer w = {.rule = rule, .list = list, .count = count};
    progress job = {.label = rule->label, .unit = "tokens", .total = count_rows(list, count)};
    bool ok = packer_open(&w.batch, runner, err) && progress_set(&job, 0, err);
    const batch *work = &w.batch.work;
    while (ok) {
        gather(&w);
        if (!work->rows)
            break;
        batch_result result;
        ok = runner->calls->run(runner, work, &result, err);
        for (int i = 0; ok && i < work->output_count; i++) {
            passage *text = w.sampling[i];
            int length = text->length;
            if (result.sampled[i] == SAMPLE_DAMAGED) {
                ok = fail(err, "the model gives NaN: it is damaged, so download or convert it again, or on a "
                               "GPU its activations pass the range of f16, so use --device cpu");
                break;
            }
            text->tokens[text->prompt++] = result.sampled[i];
            if (rule->after_token)
                rule->after_token(rule->context, text, (size_t)(text - list));
            job.total -= (uint64_t)(length - text->length);
        }
        ok = ok && progress_set(&job, job.done + (uint64_t)work->rows, err);
    }
    progress_end(&job);
    arena_free(&w.batch.mem);
    return ok;
}
