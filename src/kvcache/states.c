#include "kvcache/states.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

enum {
    LEAST_SNAPSHOTS = 3, /* what one turn leaves: a boundary, the prompt and the reply */
};

bool states_init(state_pool *pool, backend *store, uint64_t memory, error *err) {
    *pool = (state_pool){.store = store};
    if (!store->state_count)
        return true;
    pool->slots = calloc((size_t)store->state_count, sizeof *pool->slots);
    if (!pool->slots)
        return fail_memory(err);
    pool->count = store->state_count;
    uint64_t affordable = MAX(memory / MAX(store->state_bytes, 1), LEAST_SNAPSHOTS);
    pool->budget = (int)MIN(affordable, (uint64_t)pool->count);
    return true;
}

static bool begins(const snapshot *s, const cache_namespace *within, const int32_t *tokens, int limit) {
    return within && s->cache_namespace == within && s->count <= limit &&
           memcmp(s->tokens, tokens, (size_t)s->count * sizeof *tokens) == 0;
}

static void drop(state_pool *pool, snapshot *gone) {
    for (snapshot *s = pool->slots; s < pool->slots + pool->count; s++)
        if (s->base == gone->count && begins(gone, s->cache_namespace, s->tokens, s->count))
            s->base = gone->base;
    cache_namespace_release(gone->cache_namespace);
    free(gone->tokens);
    *gone = (snapshot){0};
    pool->kept--;
}

void states_free(state_pool *pool) {
    for (snapshot *s = pool->slots; pool->kept; s++)
        if (s->cache_namespace)
            drop(pool, s);
    free(pool->slots);
}

/* The tokens that a snapshot saves, times its chance of being wanted. Evicting one of a long prompt's
 * snapshots raises the value of the next, so those that are left stay spread out. */
static double value_of(const state_pool *pool, const snapshot *s) {
    return (double)(s->count - s->base) * s->worth / (double)(pool->clock - s->used + 1);
}

/* The least valuable snapshot, which is `spared` only if there is no other; NULL if there is none. */
static snapshot *least_valuable(state_pool *pool, const snapshot *spared) {
    snapshot *least = NULL;
    for (snapshot *s = pool->slots; s < pool->slots + pool->count; s++)
        if (s->cache_namespace &&
            (!least || least == spared || (s != spared && value_of(pool, s) < value_of(pool, least))))
            least = s;
    return least;
}

/* Takes the lowest empty state, because those that were never used cost no memory. */
static int take(state_pool *pool, const snapshot *spared) {
    if (pool->held + pool->kept == pool->count)
        drop(pool, least_valuable(pool, spared));
    int index = 0;
    while (pool->slots[index].held || pool->slots[index].cache_namespace)
        index++;
    pool->slots[index].held = true;
    pool->held++;
    return index;
}

static void give_back(state_pool *pool, int index) {
    pool->slots[index].held = false;
    pool->held--;
}

static snapshot *furthest(const state_pool *pool, const cache_namespace *within, const int32_t *tokens,
                          int limit, int *reach) {
    snapshot *best = NULL;
    *reach = 0;
    for (int i = 0; within && i < pool->count; i++) {
        snapshot *s = &pool->slots[i];
        if (s->cache_namespace != within || s->floor > limit || s->count <= *reach)
            continue;
        int same = common_prefix(s->tokens, tokens, MIN(s->count, limit));
        if (same >= s->floor && same > *reach) {
            best = s;
            *reach = same;
        }
    }
    return best;
}

int states_reach(const state_pool *pool, const cache_namespace *within, const int32_t *tokens, int limit) {
    int reach = limit;
    if (pool->count)
        furthest(pool, within, tokens, limit, &reach);
    return reach;
}

const snapshot *states_find(const state_pool *pool, const cache_namespace *within, const int32_t *tokens,
                            int limit) {
    const snapshot *best = NULL;
    for (int i = 0; i < pool->count; i++)
        if ((!best || pool->slots[i].count > best->count) && begins(&pool->slots[i], within, tokens, limit))
            best = &pool->slots[i];
    return best;
}

static void touch(state_pool *pool, snapshot *s, snapshot_worth worth) {
    s->worth = MAX(s->worth, worth);
    s->used = ++pool->clock;
}

bool states_start(state_pool *pool, state_hold *hold, const page_table *table, const int32_t *tokens,
                  error *err) {
    if (!pool->count)
        return true;
    int reach;
    snapshot *source = furthest(pool, table->cache_namespace, tokens, table->filled, &reach);
    *hold = (state_hold){.floor = source ? source->floor : 0, .last_snapshot = reach};
    if (source)
        touch(pool, source, WORTH_CHECKPOINT);
    hold->index = take(pool, source);
    int from = source ? (int)(source - pool->slots) : hold->index;
    return from == hold->index || pool->store->calls->copy_state(pool->store, hold->index, from, err);
}

void states_advance(const state_pool *pool, state_hold *hold, int end) {
    hold->floor = MAX(hold->floor, end - pool->store->state_rewind);
}

/* Whether the table's state should become a snapshot. If it is one already, that one counts as used. */
static bool is_new(state_pool *pool, const page_table *table, const int32_t *tokens, snapshot_worth worth) {
    const snapshot *known = states_find(pool, table->cache_namespace, tokens, table->filled);
    if (!known || known->count < table->filled)
        return table->cache_namespace && table->filled;
    touch(pool, pool->slots + (known - pool->slots), worth);
    return false;
}

static void label(state_pool *pool, int index, const state_hold *hold, const page_table *table,
                  const int32_t *tokens, snapshot_worth worth) {
    size_t size = (size_t)table->filled * sizeof *tokens;
    int32_t *copy = malloc(size);
    if (!copy)
        return;
    const snapshot *earlier = states_find(pool, table->cache_namespace, tokens, table->filled);
    pool->slots[index] = (snapshot){.cache_namespace = cache_namespace_hold(table->cache_namespace),
                                    .tokens = memcpy(copy, tokens, size),
                                    .count = table->filled,
                                    .floor = hold->floor,
                                    .base = earlier ? earlier->count : 0};
    touch(pool, &pool->slots[index], worth);
    pool->kept++;
}

static void keep_to_budget(state_pool *pool) {
    if (pool->kept == pool->budget)
        drop(pool, least_valuable(pool, NULL));
}

bool states_keep(state_pool *pool, state_hold *hold, const page_table *table, const int32_t *tokens,
                 snapshot_worth worth, error *err) {
    hold->last_snapshot = table->filled;
    if (pool->held == pool->count || !is_new(pool, table, tokens, worth))
        return true;
    keep_to_budget(pool);
    int index = take(pool, NULL);
    give_back(pool, index);
    label(pool, index, hold, table, tokens, worth);
    return pool->store->calls->copy_state(pool->store, index, hold->index, err);
}

void states_stop(state_pool *pool, state_hold *hold, const page_table *table, const int32_t *tokens) {
    if (!pool->count)
        return;
    states_settle(pool, hold, true);
    give_back(pool, hold->index);
    if (is_new(pool, table, tokens, WORTH_CHECKPOINT)) {
        keep_to_budget(pool);
        label(pool, hold->index, hold, table, tokens, WORTH_CHECKPOINT);
    }
}

bool states_back_up(state_pool *pool, state_hold *hold, error *err) {
    hold->backup = take(pool, NULL);
    hold->has_backup = true;
    return pool->store->calls->copy_state(pool->store, hold->backup, hold->index, err);
}

void states_settle(state_pool *pool, state_hold *hold, bool undo) {
    if (!hold->has_backup)
        return;
    give_back(pool, undo ? hold->index : hold->backup);
    hold->index = undo ? hold->backup : hold->index;
    hold->has_backup = false;
}
