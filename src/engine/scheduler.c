#include "engine/scheduler.h"

#include <limits.h>

#include "base/util.h"

/* The time that a step may spend on prompts: little while replies are streaming, and otherwise as much as
 * lets a cancellation or a new request be noticed within a second. */
#define PREFILL_SECONDS_BESIDE_DECODES 0.2
#define PREFILL_SECONDS_ALONE 0.6
/* Where each step streams offloaded weights, those times grow with what that takes. Past this, even a first
 * step is as large as can be. */
#define SLOW_STREAM_SECONDS 0.05

enum {
    ROW_TILE = 16,         /* prefill comes in multiples of this, which suit the kernels */
    FIRST_ROWS = 64,       /* before any step was timed */
    DOUBLING_DEPTH = 4096, /* about where attention has doubled the cost of a row */
    WORTH_WAITING = 32,    /* the shortest shared prefix that is worth waiting for */
    SNAPSHOT_INTERVAL = 512,
    MOST_JOINING = 4,      /* choices that join their request in one step, beside other requests */
    LEAST_PIPED_ROWS = 32, /* a prompt is not cut finer than this to fill a pipeline */
};

static bool is_paused(const sequence *seq) {
    return seq->room == 0;
}

static bool wants_to_grow(const sequence *seq) {
    return (seq->status == SEQUENCE_RESTORING || sequence_is_running(seq)) && !is_paused(seq);
}

static bool same_group(const sequence *a, const sequence *b) {
    return a == b || (a->request.group && a->request.group == b->request.group);
}

void scheduler_welcome(scheduler *s, sequence *seq) {
    const sequence *eldest = s->list;
    while (!same_group(eldest, seq))
        eldest = eldest->next;
    seq->group_running = eldest->group_running;
}

static void count_running(scheduler *s, const sequence *changed, int change) {
    s->running += change;
    for (sequence *seq = s->list; seq; seq = seq->next)
        if (same_group(seq, changed))
            seq->group_running += change;
}

void scheduler_stop(scheduler *s, sequence *seq) {
    if (!sequence_has_pages(seq))
        return;
    states_stop(s->states, &seq->state, &seq->table, seq->tokens);
    pages_release(s->pool, &seq->table);
    count_running(s, seq, -1);
    if (seq->status != SEQUENCE_FINISHED)
        seq->status = SEQUENCE_WAITING;
}

/* Preempts the youngest paused sequence or, failing that, the youngest of the group that has the most
 * running, if those are at least `least_running`. One that is in flight has to land first, so it sits out a
 * step. */
static bool preempt(scheduler *s, int least_running) {
    sequence *victim = NULL;
    int highest = least_running;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        int rank = is_paused(seq) ? INT_MAX : seq->group_running;
        if (sequence_has_pages(seq) && rank >= highest) {
            victim = seq;
            highest = rank;
        }
    }
    if (victim)
        victim->carried = 0;
    if (!victim || victim->in_flight)
        return false;
    scheduler_stop(s, victim);
    s->preemptions++;
    return true;
}

/* The first position from `from` on where the sequence must stop for a snapshot, or INT_MAX. */
static int next_checkpoint(const scheduler *s, const sequence *seq, int from) {
    if (!s->states->count || !seq->table.cache_namespace)
        return INT_MAX;
    int next = checkpoint_positions_next(&seq->checkpoint_positions, from, seq->state.last_snapshot);
    next = seq->branch >= from ? MIN(next, seq->branch) : next;
    next = seq->meeting >= from ? MIN(next, seq->meeting) : next;
    bidirectional_range image = images_next_range(&seq->images, next);
    return image.end && image.start < next ? image.end : next;
}

static bool take_snapshot(scheduler *s, sequence *seq, error *err) {
    int filled = seq->table.filled, since = filled - seq->state.last_snapshot;
    if (!sequence_has_pages(seq) || seq->draft_count || !since)
        return true;
    bool at_checkpoint = next_checkpoint(s, seq, filled) == filled;
    return (!at_checkpoint && since < SNAPSHOT_INTERVAL) ||
           states_keep(s->states, &seq->state, &seq->table, seq->tokens,
                       at_checkpoint ? WORTH_CHECKPOINT : WORTH_INTERVAL, err);
}

/* Whether a running sequence is about to compute state that this one could then share. */
static bool follows_another(scheduler *s, const sequence *seq) {
    int limit = sequence_first_output(seq);
    for (sequence *leader = s->list; leader && seq->table.cache_namespace; leader = leader->next) {
        if (!wants_to_grow(leader) || leader->table.cache_namespace != seq->table.cache_namespace ||
            sequence_rows_left(leader) == 1 || leader->table.filled >= limit)
            continue;
        int shared = common_prefix(leader->tokens, seq->tokens, MIN(leader->size, limit));
        int usable = s->states->count ? leader->state.last_snapshot : leader->table.filled;
        if (shared == limit || (shared > leader->table.filled && shared - usable >= WORTH_WAITING)) {
            leader->backlog = MIN(leader->backlog, seq->size - leader->table.filled);
            leader->meeting = MIN(leader->meeting, shared);
            return true;
        }
    }
    return false;
}

/* Makes room for all of a sequence's tokens, and shares the cached full pages of its prefix. Returns the
 * position from which it goes on, or -1. Some pages are left for the running sequences to grow into. */
static int find_room(scheduler *s, sequence *seq) {
    /* A group with only one more than this one's would take its place back at once. */
    int unfair = seq->group_running + 2;
    if (s->running == s->max_running && !preempt(s, unfair))
        return -1;
    page_table *table = &seq->table;
    do {
        int paged =
            pages_reach(s->pool, table->cache_namespace, seq->tokens, sequence_first_output(seq)).tokens;
        int start = states_reach(s->states, table->cache_namespace, seq->tokens, paged);
        seq->branch = paged - start >= CHECKPOINT_SPACING ? paged : 0;
        pages_share(s->pool, table, seq->tokens, start);
        if (states_available(s->states) && pages_suffice(s->pool, table, seq->size, CEIL_DIV(s->running, 4)))
            return start;
        pages_release(s->pool, table);
    } while (preempt(s, unfair));
    return -1;
}

/* A page that matches only in part can't be shared, because this sequence will write the rest of it. It is
 * copied before more pages are taken. If the pool evicts that very page to hold the copy, there is nothing to
 * copy. */
static bool start_running(scheduler *s, sequence *seq, int start, error *err) {
    page_table *table = &seq->table;
    int32_t source = pages_find_next(s->pool, table, seq->tokens, start).page;
    pages_reserve(s->pool, table, start);
    int32_t copy = source < 0 ? source : table->pages[table->count - 1];
    pages_record(s->pool, table, seq->tokens, start);
    pages_reserve(s->pool, table, seq->size);
    seq->status = SEQUENCE_RESTORING;
    seq->restore = (restore_progress){0};
    count_running(s, seq, 1);
    return states_start(s->states, &seq->state, table, seq->tokens, err) &&
           (copy == source || s->store->calls->copy_page(s->store, copy, source, err));
}

/* The oldest waiting sequence of the groups that have the fewest running, or NULL. */
static sequence *next_to_start(scheduler *s) {
    sequence *best = NULL;
    for (sequence *seq = s->list; seq && !(best && best->group_running == 0); seq = seq->next)
        if (seq->status == SEQUENCE_WAITING && !is_paused(seq) && !seq->passed_over &&
            (!best || seq->group_running < best->group_running))
            best = seq;
    return best;
}

bool scheduler_place(scheduler *s, error *err) {
    bool short_of_pages = false;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (!take_snapshot(s, seq, err))
            return false;
        while (!short_of_pages && wants_to_grow(seq) &&
               !pages_reserve(s->pool, &seq->table, sequence_length(seq)))
            short_of_pages = !preempt(s, 1);
        seq->backlog = sequence_rows_left(seq);
        seq->meeting = INT_MAX;
        seq->passed_over = false;
    }
    int joining = 0;
    for (sequence *seq; !short_of_pages && (seq = next_to_start(s));) {
        seq->passed_over = true;
        if (follows_another(s, seq))
            continue;
        /* Each choice copies a page and a state, often into untouched memory, while the others wait. */
        if (seq->group_running && s->running > seq->group_running && ++joining > MOST_JOINING)
            break;
        int start = find_room(s, seq);
        if (start < 0)
            break; /* none may overtake it, or a long prompt could wait for ever */
        if (!start_running(s, seq, start, err))
            return false;
        seq->backlog = sequence_rows_left(seq);
    }
    return true;
}

void scheduler_record(scheduler *s, sequence *seq, int valid, int end) {
    bool undo = valid < end && s->states->count && !s->store->state_rewind;
    states_settle(s->states, &seq->state, undo);
    if (undo)
        return;
    states_advance(s->states, &seq->state, end);
    pages_record(s->pool, &seq->table, seq->tokens, valid);
}

static double row_work(int position) {
    return 1 + (double)position / DOUBLING_DEPTH;
}

static bool is_active(const sequence *seq) {
    return sequence_is_running(seq) && !is_paused(seq);
}

static bool is_decoding(const sequence *seq) {
    return is_active(seq) && (seq->status == SEQUENCE_DECODING || sequence_rows_left(seq) <= 1);
}

/* An image whose tokens see each other goes into a step whole, as its last rows, or waits for another step.
 */
static int keep_image_whole(const scheduler *s, const sequence *seq, int end) {
    bidirectional_range image = images_next_range(&seq->images, seq->table.filled);
    if (!image.end || end <= image.start)
        return end;
    int rows = image.end - MAX(image.start, seq->table.filled + seq->rows);
    return end >= image.end && rows <= s->device->max_rows - s->step.rows ? image.end : image.start;
}

/* The most rows that a sequence could add to this step. */
static int rows_possible(const scheduler *s, const sequence *seq) {
    if (!is_active(seq) || seq->draft_count)
        return 0;
    int filled = seq->table.filled, at = filled + seq->rows, first_output = sequence_first_output(seq);
    int outputs = s->device->max_outputs - s->step.outputs;
    int end = MIN(first_output + seq->room, MAX(at, first_output) + outputs);
    int checkpoint_position = next_checkpoint(s, seq, filled + 1),
        ready = images_ready_until(&seq->images, filled);
    end = MIN(MIN(end, seq->table.count * PAGE_TOKENS), MIN(checkpoint_position, ready));
    return MAX(keep_image_whole(s, seq, MIN(end, sequence_length(seq))) - at, 0);
}

static int grant(scheduler *s, sequence *seq, int most) {
    int possible = rows_possible(s, seq), rows = MIN(most, possible), at = seq->table.filled + seq->rows;
    bidirectional_range image = images_next_range(&seq->images, at);
    if (rows && at + rows > image.start && at + rows < image.end)
        rows = at < image.start ? image.start - at : possible;
    s->step.outputs += MAX(0, at + rows - MAX(at, sequence_first_output(seq)));
    seq->rows += rows;
    s->step.rows += rows;
    s->step.work += rows * row_work(at);
    return rows;
}

/* The number of rows for a step that already has its decode rows: chunked prefill fills the rest. */
static int step_rows(const scheduler *s, int position, bool beside_decodes, int share) {
    double bus = s->device->stream_seconds;
    double seconds =
        beside_decodes ? MAX(PREFILL_SECONDS_BESIDE_DECODES, 1.5 * bus) : MAX(PREFILL_SECONDS_ALONE, 3 * bus);
    int untimed_rows = bus > SLOW_STREAM_SECONDS ? s->device->max_rows : FIRST_ROWS;
    double rows = s->work_seconds > 0 ? seconds / scheduler_row_seconds(s, position) : untimed_rows;
    int total = s->step.rows + (int)MIN(rows, share);
    total = MAX(total / ROW_TILE * ROW_TILE, s->step.rows + ROW_TILE);
    return MIN(total, s->device->max_rows);
}

static sequence *least_backlog(const scheduler *s) {
    sequence *best = NULL;
    for (sequence *seq = s->list; seq; seq = seq->next)
        if (!is_decoding(seq) && (!best || seq->backlog < best->backlog) && rows_possible(s, seq) > 0)
            best = seq;
    return best;
}

/* Adds the decode rows. The slowest batch sets a pipeline's pace, so each gets an even share. Returns whether
 * any sequence is decoding. */
static bool plan_decodes(scheduler *s, int depth, int in_flight) {
    int decode_count = 0, ready = 0;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        seq->rows = 0;
        decode_count += is_decoding(seq);
        ready += is_decoding(seq) && rows_possible(s, seq) > 0;
    }
    int share = MIN(CEIL_DIV(decode_count, depth), CEIL_DIV(ready, depth - in_flight));
    for (sequence *seq = s->list; seq && s->step.decode_count < share; seq = seq->next)
        if (is_decoding(seq))
            s->step.decode_count += grant(s, seq, s->device->max_rows - s->step.rows) > 0;
    return decode_count > 0;
}

void scheduler_plan(scheduler *s, int depth, int in_flight) {
    s->step = (step_plan){0};
    bool beside_decodes = plan_decodes(s, depth, in_flight);
    int position = 0, decode_rows = s->step.rows;
    int64_t waiting_rows = 0;
    sequence *oldest = NULL;
    for (sequence *seq = s->list; seq; seq = seq->next) {
        if (is_decoding(seq) || !rows_possible(s, seq))
            continue;
        oldest = oldest ? oldest : seq;
        position = MAX(position, seq->table.filled);
        waiting_rows += sequence_rows_left(seq);
    }
    /* A pipeline's stages work at once only if a prompt comes in several pieces. */
    int share = s->device->max_rows;
    if (depth > 1)
        share = (int)MIN(share, MAX(CEIL_DIV(waiting_rows, depth), LEAST_PIPED_ROWS));
    /* Short prompts go first, but the oldest always gets a quarter of the rows, so that they cannot starve
     * it. */
    int total = step_rows(s, position, beside_decodes, share);
    if (oldest)
        grant(s, oldest, CEIL_DIV(total - s->step.rows, 4));
    for (sequence *seq; s->step.rows < total && (seq = least_backlog(s));)
        grant(s, seq, total - s->step.rows);
    s->step.prefill_rows = s->step.rows - decode_rows;
}

void scheduler_measure(scheduler *s, const step_plan *step, double seconds) {
    /* A smaller step is bound by reading or streaming the weights, and says little about the cost of a row.
     */
    if (step->prefill_rows >= ROW_TILE && seconds >= 1.25 * s->device->stream_seconds)
        s->work_seconds = seconds / step->work;
}

double scheduler_row_seconds(const scheduler *s, int position) {
    return s->work_seconds * row_work(position);
}
