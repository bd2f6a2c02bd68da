#include "engine/scheduler.h"

#include "base/util.h"

/* The time that a step may spend on prompts: little while replies are streaming, and otherwise as much as
 * lets a cancellation or a new request be noticed within a second. */
#define PREFILL_SECONDS_BESIDE_STREAMS 0.2
#define PREFILL_SECONDS_ALONE 0.6

enum {
    ROW_TILE = 16,         /* prefill comes in multiples of this, which suit the kernels */
    FIRST_ROWS = 64,       /* before any step was timed */
    DOUBLING_DEPTH = 4096, /* about where attention has doubled the cost of a row */
    WORTH_WAITING = 32,    /* tokens that another sequence is about to compute */
};

static bool is_paused(const sequence *seq) {
    return seq->room == 0;
}

void scheduler_stop(scheduler *s, sequence *seq) {
    pages_release(s->pool, &seq->table);
    s->running -= seq->running;
    seq->running = seq->restoring = false;
}

/* Preempts the youngest paused sequence or, failing that and if allowed, the youngest of all. */
static bool preempt(scheduler *s, bool only_paused) {
    sequence *victim = NULL;
    for (sequence *seq = s->list; seq; seq = seq->next)
        if (seq->running && (is_paused(seq) || (!only_paused && !(victim && is_paused(victim)))))
            victim = seq;
    if (victim) {
        scheduler_stop(s, victim);
        s->preemptions++;
    }
    return victim != NULL;
}

/* Whether a running sequence is about to compute state that this one could then share. */
static bool follows_another(scheduler *s, const sequence *seq) {
    int limit = sequence_first_output(seq);
    for (sequence *leader = s->list; leader && seq->table.scope; leader = leader->next) {
        if (!leader->running || is_paused(leader) || leader->table.scope != seq->table.scope ||
            sequence_rows_left(leader) == 1 || leader->table.filled >= limit)
            continue;
        int shared = common_prefix(leader->tokens, seq->tokens, MIN(leader->size, limit));
        if (shared == limit || shared - leader->table.filled >= WORTH_WAITING) {
            leader->backlog = MIN(leader->backlog, seq->size - leader->table.filled);
            return true;
        }
    }
    return false;
}

/* Takes a place and pages for all its tokens, or nothing. Some pages are left for the others to grow into. */
static bool find_room(scheduler *s, sequence *seq) {
    if (s->running == s->max_running && !preempt(s, true))
        return false;
    pages_share(s->pool, &seq->table, seq->tokens, sequence_first_output(seq));
    while (!pages_reserve(s->pool, &seq->table, seq->size, CEIL_DIV(s->running, 4))) {
        if (!preempt(s, true)) {
            pages_release(s->pool, &seq->table);
            return false;
        }
    }
    return true;
}

/* A page that matches only in part can't be shared, because this sequence will write the rest of it. */
static bool copy_partial_page(scheduler *s, sequence *seq, error *err) {
    page_table *table = &seq->table;
    page_match source = pages_find_next(s->pool, table, seq->tokens, sequence_first_output(seq));
    if (!source.tokens)
        return true;
    if (!s->device->calls->copy_page(s->device, table->pages[table->filled / PAGE_TOKENS], source.page, err))
        return false;
    pages_record(s->pool, table, seq->tokens, table->filled + source.tokens);
    return true;
}

bool scheduler_place(scheduler *s, error *err) {
    for (sequence *seq = s->list; seq; seq = seq->next) {
        while (seq->running && !is_paused(seq) && !pages_reserve(s->pool, &seq->table, seq->size, 0))
            preempt(s, false);
        seq->backlog = sequence_rows_left(seq);
    }
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (seq->running || is_paused(seq) || follows_another(s, seq))
            continue;
        if (!find_room(s, seq))
            break; /* none may overtake it, or a long prompt could wait for ever */
        seq->running = seq->restoring = true;
        s->running++;
        if (!copy_partial_page(s, seq, err))
            return false;
        seq->backlog = sequence_rows_left(seq);
    }
    return true;
}

static double row_work(int position) {
    return 1 + (double)position / DOUBLING_DEPTH;
}

/* The most rows that a sequence could add to this step, given the outputs that the batch has left. */
static int rows_possible(const sequence *seq, int outputs) {
    if (!seq->running || seq->restoring || is_paused(seq))
        return 0;
    int at = seq->table.filled + seq->rows, first_output = sequence_first_output(seq);
    int end = MIN(first_output + seq->room, MAX(at, first_output) + outputs);
    return MIN(end, seq->size) - at;
}

static void grant(scheduler *s, sequence *seq, int most, int *outputs) {
    int rows = MIN(most, rows_possible(seq, *outputs)), at = seq->table.filled + seq->rows;
    *outputs -= MAX(0, at + rows - MAX(at, sequence_first_output(seq)));
    seq->rows += rows;
    s->rows += rows;
    s->work += rows * row_work(at);
}

/* The size of a step that already has its decode rows. */
static int step_rows(const scheduler *s, int depth) {
    double seconds = s->rows ? PREFILL_SECONDS_BESIDE_STREAMS : PREFILL_SECONDS_ALONE;
    double rows = s->work_seconds > 0 ? seconds / (s->work_seconds * row_work(depth)) : FIRST_ROWS;
    int total = s->rows + (int)MIN(rows, s->device->max_rows);
    total = MAX(total / ROW_TILE * ROW_TILE, s->rows + ROW_TILE);
    return MIN(total, s->device->max_rows);
}

static sequence *least_backlog(const scheduler *s, int outputs) {
    sequence *best = NULL;
    for (sequence *seq = s->list; seq; seq = seq->next)
        if (rows_possible(seq, outputs) > 0 && (!best || seq->backlog < best->backlog))
            best = seq;
    return best;
}

void scheduler_plan(scheduler *s) {
    int outputs = s->device->max_outputs, depth = 0;
    sequence *oldest = NULL;
    s->rows = 0;
    s->work = 0;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        seq->rows = 0;
        if (sequence_rows_left(seq) == 1) {
            grant(s, seq, 1, &outputs);
        } else if (rows_possible(seq, 1) > 0) {
            oldest = oldest ? oldest : seq;
            depth = MAX(depth, seq->table.filled);
        }
    }
    /* Short prompts go first, but the oldest always gets a share, so that a stream of them can't starve it.
     */
    int decode_rows = s->rows, total = step_rows(s, depth);
    if (oldest)
        grant(s, oldest, CEIL_DIV(total - s->rows, 4), &outputs);
    for (sequence *seq; s->rows < total && (seq = least_backlog(s, outputs));)
        grant(s, seq, total - s->rows, &outputs);
    s->prefill_rows = s->rows - decode_rows;
}

void scheduler_measure(scheduler *s, double seconds) {
    /* A smaller step is bound by reading the weights, and says little about the cost of a row. */
    if (s->prefill_rows >= ROW_TILE)
        s->work_seconds = seconds / s->work;
}
