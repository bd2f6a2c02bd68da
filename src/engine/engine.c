#include "engine/engine.h"

#include <stdlib.h>
#include <string.h>

#include "base/report.h"
#include "base/system.h"
#include "base/thread.h"
#include "base/util.h"
#include "engine/runner.h"
#include "engine/speculative/speculation.h"

#define RESTORE_SECONDS 0.1 /* of reading states from disk, between two steps */
#define IMAGE_SECONDS 0.1   /* of encoding images, between two steps */

enum {
    SNAPSHOT_SHARE = 4, /* the part of the free memory, and at least of the states, that snapshots get */
    DEFAULT_WAITING = 1024,
};

struct engine {
    engine_model parts;
    bool shares_states;
    int context;
    int64_t capacity; /* requests in flight */
    pthread_t thread;
    wakeup wakeup;

    /* Under the wakeup's lock. */
    sequence *arrivals, **arrivals_end;
    int in_flight;
    bool stopping;
    engine_stats published;

    /* Only the engine's thread uses the rest. Others may read `failure` once the published stats say that
     * there is one. */
    cache_namespace *cache_namespaces;
    image_numbers image_numbers;
    page_pool pool;
    state_pool states;
    scheduler scheduler;
    speculator speculator;
    runner runner;
    disk_cache *disk;   /* or NULL */
    double last_finish; /* when a step last finished */
    engine_stats stats;
    error failure;
};

/* Moves new requests to the scheduler, and returns whether the engine was told to stop. */
static bool take_arrivals(engine *eng) {
    sequence **end = &eng->scheduler.list;
    while (*end)
        end = &(*end)->next;
    pthread_mutex_lock(&eng->wakeup.lock);
    *end = eng->arrivals;
    eng->arrivals = NULL;
    eng->arrivals_end = &eng->arrivals;
    bool stopping = eng->stopping;
    pthread_mutex_unlock(&eng->wakeup.lock);
    for (sequence *seq = *end; seq; seq = seq->next) {
        scheduler_welcome(&eng->scheduler, seq);
        if (!images_number(&seq->images, &eng->image_numbers, seq->tokens)) {
            cache_namespace_release(seq->table.cache_namespace);
            seq->table.cache_namespace = NULL;
        }
        if (seq->table.cache_namespace)
            seq->table.cache_namespace =
                cache_namespace_intern(&eng->cache_namespaces, seq->table.cache_namespace);
    }
    return stopping;
}

static void check_readers(engine *eng) {
    for (sequence *seq = eng->scheduler.list; seq; seq = seq->next) {
        mailbox_status status = mailbox_check(&seq->box);
        seq->room = status.room;
        if (status.abandoned)
            sequence_end(seq, FINISH_FAILED, "cancelled");
    }
}

static void publish_stats(engine *eng, int retired) {
    engine_stats *stats = &eng->stats;
    stats->running = eng->scheduler.running;
    stats->pages_in_use = eng->pool.in_use;
    stats->pages_cached = eng->pool.cached;
    stats->preemptions = eng->scheduler.preemptions;
    stats->generated_tokens = eng->runner.generated;
    stats->drafted_tokens = eng->runner.drafted;
    stats->accepted_tokens = eng->runner.accepted;
    stats->snapshots = eng->states.kept;
    pthread_mutex_lock(&eng->wakeup.lock);
    eng->in_flight -= retired;
    eng->published = *stats;
    pthread_mutex_unlock(&eng->wakeup.lock);
}

static void save_state(engine *eng, sequence *seq) {
    cached_sequence view = sequence_cache_view(seq);
    if (eng->disk && seq->table.cache_namespace && seq->table.filled && eng->stats.healthy)
        disk_cache_save(eng->disk, &view);
}

/* Statistics are published before EVENT_END, so a caller that has seen that event finds its request counted
 * and room in the queue. */
static void retire_ended(engine *eng) {
    sequence *ended = NULL;
    int count = 0;
    for (sequence **link = &eng->scheduler.list, *seq; (seq = *link);) {
        if (!eng->stats.healthy)
            sequence_end(seq, FINISH_FAILED, eng->failure.message);
        if (seq->status != SEQUENCE_FINISHED || (seq->in_flight && eng->stats.healthy)) {
            link = &seq->next;
            continue;
        }
        save_state(eng, seq);
        speculator_remember(&eng->speculator, seq);
        scheduler_stop(&eng->scheduler, seq);
        cache_namespace_release(seq->table.cache_namespace);
        *link = seq->next;
        seq->next = ended;
        ended = seq;
        count++;
    }
    publish_stats(eng, count);
    for (sequence *next; ended; ended = next) {
        next = ended->next;
        sequence_hand_back(ended);
    }
}

/* With LongRoPE, all that a sequence computed while it was short is of no use once it is long. It starts
 * again from position 0, as in transformers, and in a namespace where only long sequences share state. */
static void restart_long_sequences(engine *eng) {
    int short_context = eng->parts.device->short_context;
    for (sequence *seq = eng->scheduler.list; seq && short_context; seq = seq->next) {
        if (seq->is_long || seq->size <= short_context)
            continue;
        save_state(eng, seq);
        scheduler_stop(&eng->scheduler, seq);
        seq->is_long = true;
        seq->table.cache_namespace =
            cache_namespace_for_long(&eng->cache_namespaces, seq->table.cache_namespace);
    }
}

/* Restores from disk the prefixes of sequences that just got their pages. Sets *busy if some are left for the
 * next turn. */
static bool restore_states(engine *eng, bool *busy, error *err) {
    double deadline = system_seconds() + RESTORE_SECONDS;
    for (sequence *seq = eng->scheduler.list; seq; seq = seq->next) {
        if (seq->status != SEQUENCE_RESTORING)
            continue;
        int before = seq->table.filled;
        cached_sequence view = sequence_cache_view(seq);
        bool uses_disk = eng->disk && seq->table.cache_namespace;
        if (uses_disk && !disk_cache_restore(eng->disk, &view, &seq->restore, deadline, err))
            return false;
        seq->from_disk += seq->table.filled - before;
        if (uses_disk && !seq->restore.finished)
            *busy = true;
        else
            seq->status = SEQUENCE_PREFILLING;
    }
    return true;
}

/* Works on the images that running sequences need next, the oldest first. Returns whether there were any. */
static bool encode_images(engine *eng) {
    double deadline = system_seconds() + IMAGE_SECONDS;
    bool worked = false;
    for (sequence *seq = eng->scheduler.list; seq; seq = seq->next) {
        while (sequence_is_running(seq) && images_ready_until(&seq->images, seq->table.filled) < seq->size &&
               images_ask(&seq->images, seq->table.filled)) {
            if (worked && system_seconds() > deadline)
                return true;
            worked = true;
            error err;
            if (!images_advance(&seq->images, seq->table.filled, &err))
                sequence_fail(seq, &err);
        }
    }
    return worked;
}

static void count_first_steps(engine *eng) {
    for (sequence *seq = eng->scheduler.list; seq; seq = seq->next) {
        if (!seq->rows || seq->steps++ > 0)
            continue;
        seq->counts.cached = seq->table.filled;
        eng->stats.prompt_tokens += (uint64_t)seq->counts.prompt;
        eng->stats.cached_tokens += (uint64_t)seq->counts.cached;
        eng->stats.disk_tokens += (uint64_t)MIN(seq->from_disk, seq->counts.cached);
    }
}

/* Leaves the scheduler's step without rows if there is nothing to start. */
static bool start_step(engine *eng, bool *busy, error *err) {
    scheduler *plan = &eng->scheduler;
    restart_long_sequences(eng);
    if (!scheduler_place(plan, err) || !restore_states(eng, busy, err))
        return false;
    *busy |= encode_images(eng);
    if (eng->runner.overlaps)
        scheduler_plan(plan, 1, 0);
    else
        scheduler_plan(plan, eng->runner.depth, eng->runner.in_flight);
    if (!plan->step.rows)
        return true;
    count_first_steps(eng);
    publish_stats(eng, 0);
    if (!speculator_plan(&eng->speculator, plan, err) || !runner_submit(&eng->runner, plan, err))
        return false;
    /* The end of a prompt is where a repeat, or a next turn that rewrites the reply, will look for a state.
     */
    for (sequence *seq = plan->list; seq; seq = seq->next)
        if (seq->rows && !seq->draft_count && !seq->ran_ahead && seq->table.filled == seq->counts.prompt)
            save_state(eng, seq);
    return true;
}

static bool finish_step(engine *eng, error *err) {
    const inflight_batch *finished = runner_collect(&eng->runner, &eng->scheduler, err);
    if (!finished)
        return false;
    double now = system_seconds(), added = now - MAX(finished->started, eng->last_finish);
    double seconds = eng->runner.overlaps ? added : now - finished->started;
    scheduler_measure(&eng->scheduler, &finished->plan, seconds);
    speculator_measure(&eng->speculator, &finished->plan, seconds);
    eng->stats.steps++;
    eng->stats.busy_seconds += added;
    eng->last_finish = now;
    return true;
}

/* Results are waited for only when no other step can be started, or when the next needs their tokens. */
static bool step(engine *eng, bool *busy, error *err) {
    const runner *r = &eng->runner;
    if (r->overlaps && r->in_flight &&
        (runner_must_land(r) || speculator_awaits_tokens(&eng->speculator, &eng->scheduler))) {
        *busy = true;
        return finish_step(eng, err);
    }
    if (!start_step(eng, busy, err))
        return false;
    *busy |= r->in_flight > 0;
    bool may_start_more = eng->scheduler.step.rows && r->in_flight < r->depth;
    return !r->in_flight || may_start_more || finish_step(eng, err);
}

static void give_up(engine *eng) {
    eng->stats.healthy = false;
    error_prefix(&eng->failure, "the backend failed, and the model must be loaded again");
    log_line(LOG_WARN, "%s", eng->failure.message);
    eng->runner.in_flight = 0;
    retire_ended(eng);
}

static void *engine_thread(void *context) {
    engine *eng = context;
    for (;;) {
        bool stopping = take_arrivals(eng), busy = false;
        check_readers(eng);
        retire_ended(eng);
        if (eng->stats.healthy && !step(eng, &busy, &eng->failure))
            give_up(eng);
        retire_ended(eng);
        if (eng->stats.healthy && eng->disk && !disk_cache_pump(eng->disk, &eng->failure)) {
            give_up(eng);
            continue;
        }
        if (stopping && !eng->runner.in_flight &&
            !(eng->stats.healthy && eng->disk && disk_cache_has_backlog(eng->disk)))
            return NULL;
        if (!busy)
            wakeup_wait(&eng->wakeup);
    }
}

static void free_engine(engine *eng) {
    disk_cache_close(eng->disk);
    pages_free(&eng->pool);
    states_free(&eng->states);
    image_numbers_free(&eng->image_numbers);
    runner_free(&eng->runner);
    speculator_free(&eng->speculator);
    wakeup_destroy(&eng->wakeup);
    free(eng);
}

/* Saved pages hold the drafter's keys and values too, and its device may lay them out otherwise next time. */
static bool open_disk_cache(engine *eng, const engine_options *options, error *err) {
    const engine_model *parts = &eng->parts;
    const backend *draft = parts->draft.device;
    digest both[2] = {parts->weights}, identity = parts->weights;
    if (draft && !(sha256_bytes(draft->profile, strlen(draft->profile), &both[1], err) &&
                   sha256_bytes(both, sizeof both, &identity, err)))
        return false;
    state_header header = state_header_of(parts->store, parts->device->profile, identity);
    eng->disk = disk_cache_open(options->cache_dir, options->cache_size, header, &eng->pool, &eng->states,
                                &eng->wakeup, err);
    return eng->disk != NULL;
}

static bool start(engine *eng, const engine_options *options, error *err) {
    backend *store = eng->parts.store;
    uint64_t memory = options->snapshot_memory;
    if (!memory && store->state_count)
        memory = system_available_memory() / SNAPSHOT_SHARE;
    if (!pages_init(&eng->pool, store->page_count, err) || !states_init(&eng->states, store, memory, err) ||
        !runner_init(&eng->runner, &eng->parts, err))
        return false;
    eng->speculator = speculator_of(options, eng->runner.drafter, eng->runner.overlaps);
    if (options->cache_dir && eng->shares_states && !open_disk_cache(eng, options, err))
        return false;
    int status = thread_start(&eng->thread, engine_thread, eng);
    return status == 0 || fail(err, "cannot start the engine's thread: %s", strerror(status));
}

engine *engine_create(const engine_model *parts, const engine_options *options, error *err) {
    engine *eng = malloc(sizeof *eng);
    if (!eng) {
        fail_memory(err);
        return NULL;
    }
    backend *compute = parts->device, *store = parts->store ? parts->store : compute;
    bool is_on_gpu = compute->device_bytes && !compute->is_divided && compute->stream_seconds == 0;
    int usual = is_on_gpu ? ENGINE_DEFAULT_RUNNING_ON_GPU : ENGINE_DEFAULT_RUNNING;
    int max_running = options->max_running > 0 ? options->max_running : usual;
    max_running = MIN(max_running, MIN(compute->max_rows, compute->max_outputs));
    if (store->state_count)
        max_running = MIN(max_running, store->state_count - store->state_count / SNAPSHOT_SHARE);
    if (max_running < options->max_running)
        log_line(LOG_NOTE, "the batch size or the memory lets %d sequences run at once, not %d", max_running,
                 options->max_running);
    *eng = (engine){
        .parts = *parts,
        .shares_states = !options->no_prefix_cache,
        .context = (int)MIN(compute->context, (int64_t)store->page_count * PAGE_TOKENS),
        .capacity =
            (int64_t)max_running + (options->max_waiting > 0 ? options->max_waiting : DEFAULT_WAITING),
        .wakeup = WAKEUP_INITIALIZER,
        .arrivals_end = &eng->arrivals,
        .scheduler = {.device = compute,
                      .store = store,
                      .pool = &eng->pool,
                      .states = &eng->states,
                      .max_running = max_running},
        .stats = {.healthy = true, .pages = store->page_count},
    };
    eng->parts.store = store;
    eng->published = eng->stats;
    if (start(eng, options, err))
        return eng;
    free_engine(eng);
    return NULL;
}

void engine_destroy(engine *eng) {
    if (!eng)
        return;
    pthread_mutex_lock(&eng->wakeup.lock);
    eng->stopping = true;
    pthread_mutex_unlock(&eng->wakeup.lock);
    wakeup_signal(&eng->wakeup);
    pthread_join(eng->thread, NULL);
    free_engine(eng);
}

int64_t engine_capacity(const engine *eng) {
    return eng->capacity;
}

int engine_context(const engine *eng) {
    return eng->context;
}

bool engine_check_length(const engine *eng, size_t prompt_size, int max_tokens, error *err) {
    size_t context = (size_t)eng->context;
    if (prompt_size < context || (prompt_size == context && max_tokens == 0))
        return true;
    return fail_as(err, ERROR_USAGE, PROMPT_TOO_LONG "%s", prompt_size, context - (prompt_size == context),
                   context, prompt_size == context ? ", the reply included" : "");
}

static bool enqueue(engine *eng, sequence *seq, error *err) {
    pthread_mutex_lock(&eng->wakeup.lock);
    bool healthy = eng->published.healthy, accepted = healthy && eng->in_flight < eng->capacity;
    if (accepted) {
        eng->in_flight++;
        *eng->arrivals_end = seq;
        eng->arrivals_end = &seq->next;
    }
    pthread_mutex_unlock(&eng->wakeup.lock);
    if (!healthy)
        return fail(err, "%s", eng->failure.message);
    if (!accepted)
        return fail_as(err, ERROR_BUSY, "the queue is full with %lld requests; try again later",
                       (long long)eng->capacity);
    wakeup_signal(&eng->wakeup);
    return true;
}

generation *engine_submit(engine *eng, const engine_request *request, error *err) {
    if (!engine_check_length(eng, request->prompt_size, request->max_tokens, err))
        return NULL;
    sequence *seq =
        sequence_create(&eng->parts, request, eng->context, eng->shares_states, &eng->wakeup, err);
    if (!seq || enqueue(eng, seq, err))
        return seq;
    cache_namespace_release(seq->table.cache_namespace);
    sequence_free(seq);
    return NULL;
}

void engine_wake(engine *eng) {
    wakeup_signal(&eng->wakeup);
}

static mailbox *mailbox_at(const void *list, int index) {
    generation *gen = ((generation *const *)list)[index];
    return gen ? &gen->box : NULL;
}

int generation_read_any(generation *const *list, int count, double timeout, engine_event *out) {
    return mailbox_read_any(list, count, mailbox_at, timeout, out);
}

void generation_release(generation *gen) {
    if (gen && mailbox_abandon(&gen->box))
        sequence_free(gen);
}

engine_stats engine_get_stats(engine *eng) {
    pthread_mutex_lock(&eng->wakeup.lock);
    engine_stats stats = eng->published;
    stats.waiting = eng->in_flight - stats.running;
    pthread_mutex_unlock(&eng->wakeup.lock);
    return stats;
}
