/* Manages a backend's states, which hold what is not in the paged KV cache: recurrent layers and sliding
 * windows. A running sequence advances one. A snapshot keeps a copy as it was after some tokens, because such
 * a state, unlike pages, cannot be truncated to a prefix. */
#pragma once

#include "kvcache/pages.h"

/* How likely a snapshot is to be wanted, in proportion. */
typedef enum snapshot_worth {
    WORTH_NOTHING = 0,
    WORTH_INTERVAL = 1,   /* wherever a step happened to end */
    WORTH_CHECKPOINT = 8, /* where prompts are known, or likely, to diverge */
} snapshot_worth;

typedef struct snapshot {
    cache_namespace *cache_namespace; /* NULL unless the state is a snapshot */
    int32_t *tokens;
    int count;
    int floor; /* the lowest position from which the state can go on */
    int base;  /* the count of the snapshot that would serve if this one were gone */
    snapshot_worth worth;
    uint64_t used;
    bool held; /* by a running sequence, and then it is no snapshot */
} snapshot;

typedef struct state_pool {
    backend *store;
    snapshot *slots; /* one a state */
    int count;       /* 0 if the model has no states; every function here then does nothing */
    int held, kept, budget;
    uint64_t clock;
} state_pool;

/* A running sequence's state, which is always that of its page table's `filled` tokens. */
typedef struct state_hold {
    int index;
    int backup;        /* while `has_backup` */
    bool has_backup;   /* of the state before a draft that is being verified */
    int floor;         /* as in a snapshot */
    int last_snapshot; /* the position of the latest one that it took or came from */
} state_hold;

/* At most `memory` bytes go to snapshots, but there is room for a few in any case. */
bool states_init(state_pool *pool, backend *store, uint64_t memory, error *err);
void states_free(state_pool *pool);

static inline bool states_available(const state_pool *pool) {
    return !pool->count || pool->held < pool->count;
}

/* The furthest position, up to `limit`, from which a snapshot lets these tokens go on. */
int states_reach(const state_pool *pool, const cache_namespace *within, const int32_t *tokens, int limit);
/* The longest snapshot of a prefix of `limit` tokens, or NULL. Its state is its index in `slots`. */
const snapshot *states_find(const state_pool *pool, const cache_namespace *within, const int32_t *tokens,
                            int limit);

/* Gives a state to a table that was filled to what states_reach() said. One must be available. */
bool states_start(state_pool *pool, state_hold *hold, const page_table *table, const int32_t *tokens,
                  error *err);
/* Notes that the state has been run up to `end`. */
void states_advance(const state_pool *pool, state_hold *hold, int end);
/* Takes a snapshot, if there is a state to spare. */
bool states_keep(state_pool *pool, state_hold *hold, const page_table *table, const int32_t *tokens,
                 snapshot_worth worth, error *err);
/* Ends the hold, and leaves its state as a snapshot. */
void states_stop(state_pool *pool, state_hold *hold, const page_table *table, const int32_t *tokens);

/* Copies the state, so that a run can be undone. One must be available. */
bool states_back_up(state_pool *pool, state_hold *hold, error *err);
/* Gives up the backup or, with `undo`, the state that ran. */
void states_settle(state_pool *pool, state_hold *hold, bool undo);
