#include "eval/speed.h"

#include <math.h>

#include "backend/cache_layout.h"
#include "backend/op_weights.h"
#include "base/quantile.h"
#include "base/report.h"
#include "base/system.h"
#include "base/util.h"

typedef struct trial {
    backend *runner;
    const workload *load;
    int vocabulary, pages_each;
    bool has_head;
    int32_t *pages, *tokens, *outputs;
    segment *segments;
    sample_params *greedy;
    uint64_t seed;
    bool in_flight;
} trial;

static bool land(trial *t, error *err) {
    bool was_in_flight = t->in_flight;
    t->in_flight = false;
    return !was_in_flight || t->runner->calls->collect(t->runner, &(batch_result){0}, err);
}

/* As in the engine, a batch is submitted before the one before it is collected, if the backend allows. */
static bool start_batch(trial *t, const batch *work, error *err) {
    if (!backend_overlaps(t->runner))
        return t->runner->calls->run(t->runner, work, &(batch_result){0}, err);
    return t->in_flight = t->runner->calls->submit(t->runner, work, err) && land(t, err);
}

static int pages_each(const workload *load) {
    return CEIL_DIV(load->depth + load->tokens, PAGE_TOKENS);
}

void workload_fit_options(const workload *load, backend_options *options) {
    options->context = MAX(options->context, load->depth + load->tokens);
    options->cache_tokens = MAX(options->cache_tokens, (int64_t)load->users * pages_each(load) * PAGE_TOKENS);
    options->states = MAX(options->states, load->users + 1);
    options->max_outputs = MAX(options->max_outputs, load->users);
}

/* Random tokens, so that an MoE or a repeating model cannot keep a few weights in the processor's cache. */
static bool step(trial *t, int users, int position, int rows, bool wants_token, error *err) {
    batch work = {.segments = t->segments,
                  .segment_count = users,
                  .rows = users * rows,
                  .tokens = t->tokens,
                  .outputs = t->outputs,
                  .output_count = wants_token && t->has_head ? users : 0,
                  .sampling_params = t->has_head ? t->greedy : NULL};
    for (int user = 0; user < users; user++) {
        t->segments[user] = (segment){.rows = rows,
                                      .position = position,
                                      .pages = t->pages + (size_t)user * t->pages_each,
                                      .state = user};
        t->outputs[user] = (user + 1) * rows - 1;
    }
    for (int row = 0; row < MIN(work.rows, t->runner->max_rows); row++)
        t->tokens[row] = (int32_t)(random_next(&t->seed) % (uint64_t)t->vocabulary);
    return report_continue(err) && start_batch(t, &work, err);
}

static bool prefill(trial *t, int first, int end, error *err) {
    for (int at = first, most = t->runner->max_rows; at < end; at += most)
        if (!step(t, 1, at, MIN(most, end - at), end - at <= most, err))
            return false;
    return land(t, err);
}

static bool run_once(trial *t, int tokens, error *err) {
    const workload *load = t->load;
    if (!load->is_decode)
        return prefill(t, load->depth, load->depth + tokens, err);
    for (int i = 0; i < tokens; i++)
        if (!step(t, load->users, load->depth + i, 1, true, err))
            return false;
    return land(t, err);
}

/* Every page and state starts as a copy of one real one: as slow to read as a real prompt's, and far quicker
 * to make. */
static bool warm_up(trial *t, error *err) {
    const workload *load = t->load;
    bool ok = prefill(t, 0, MIN(PAGE_TOKENS, load->depth + load->tokens), err);
    for (int page = 1; ok && page < load->users * t->pages_each; page++)
        ok = t->runner->calls->copy_page(t->runner, page, 0, err);
    /* By way of a spare one, so that all of the first user's is written too. */
    for (int user = load->users; ok && t->runner->state_count && user >= 0; user--)
        ok = t->runner->calls->copy_state(t->runner, user, user == load->users ? 0 : load->users, err);
    return ok && run_once(t, MIN(load->tokens, load->is_decode ? 4 : t->runner->max_rows), err);
}

static bool time_runs(trial *t, int runs, speed *out, error *err) {
    double rates[SPEED_MOST_RUNS];
    expert_hits before = t->runner->experts;
    for (int i = 0; i < runs; i++) {
        double start = system_seconds();
        if (!run_once(t, t->load->tokens, err))
            return false;
        rates[i] = (double)t->load->tokens * t->load->users / (system_seconds() - start);
    }
    double median = quantile(rates, (size_t)runs, 0.5);
    *out = (speed){.median = median, .slowest = rates[0], .fastest = rates[runs - 1]};
    out->experts =
        (expert_hits){t->runner->experts.uses - before.uses, t->runner->experts.hits - before.hits};
    return true;
}

/* Users share one reading of each matrix, and of each expert that any of them is sent to. A table is not
 * read. */
static void count_weights(op o, int users, speed *out) {
    weight_site sites[MATMUL_MAX_PARTS];
    int count = o.kind == OP_EMBED ? 0 : sites_of(&o, sites);
    double active = o.kind == OP_EXPERTS ? o.experts.used / (double)o.experts.down->dims[2] : 1;
    if (o.kind == OP_EXPERTS)
        sites[count++].weight = &o.experts.router;
    for (int i = 0; i < count; i++) {
        const tensor *t = *sites[i].weight;
        double share = t->dims[2] > 1 ? active : 1;
        if (i > 0 && t == *sites[i - 1].weight)
            continue;
        out->bytes += (1 - pow(1 - share, users)) * (double)t->size / users;
        if (o.out != SLOT_LOGITS)
            out->operations += 2 * share * (double)t->dims[0] * (double)tensor_rows(t);
    }
}

/* The mean over the workload's positions. Recurrent state is read and written back. */
static double memory_traffic(const op *o, const workload *load, cache_type cache) {
    cache_format format = cache_format_on_host(cache);
    double kv = 0;
    for (int position = load->depth; position < load->depth + load->tokens; position++)
        kv += op_bytes_read(o, &format, position);
    return kv / load->tokens + 2 * (double)op_memory_of(o, &format).recurrent_bytes;
}

static bool count_costs(model *m, const workload *load, cache_type cache, speed *out, error *err) {
    const program *prog =
        model_build(m, &(program_options){.end = m->shape.layers, .headless = m->shape.pooling}, err);
    for (int i = 0; prog && i < prog->op_count; i++) {
        count_weights(prog->ops[i], load->users, out);
        out->bytes += memory_traffic(&prog->ops[i], load, cache);
    }
    return prog != NULL;
}

bool speed_measure(model *m, backend *runner, cache_type cache, const workload *load, int runs, speed *out,
                   error *err) {
    arena mem = {0};
    size_t users = (size_t)load->users, pages = users * (size_t)pages_each(load);
    trial t = {
        .runner = runner,
        .load = load,
        .seed = load->seed,
        .vocabulary = m->shape.vocabulary,
        .pages_each = pages_each(load),
        .has_head = !m->shape.pooling,
        .pages = ARENA_NEW(&mem, int32_t, pages),
        .tokens = ARENA_NEW(&mem, int32_t, (size_t)runner->max_rows),
        .outputs = ARENA_NEW(&mem, int32_t, users),
        .segments = ARENA_NEW(&mem, segment, users),
        .greedy = ARENA_NEW(&mem, sample_params, users),
    };
    bool ok = (t.pages && t.tokens && t.outputs && t.segments && t.greedy) || fail_memory(err);
    if (ok && pages > (size_t)runner->page_count)
        ok = fail(err, "the workload needs %zu cache pages, but there are %d", pages, runner->page_count);
    if (ok && runner->state_count && load->users >= runner->state_count)
        ok =
            fail(err, "the workload needs %d states, but there are %d", load->users + 1, runner->state_count);
    for (size_t i = 0; ok && i < pages; i++)
        t.pages[i] = (int32_t)i;
    ok = ok && warm_up(&t, err) && time_runs(&t, runs, out, err) && count_costs(m, load, cache, out, err);
    arena_free(&mem);
    return ok;
}
