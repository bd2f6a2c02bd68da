/* Moves pages and snapshots between the pools and the cache folder. Everything here runs on the engine's
 * thread. Trouble with the disk only ever causes a miss: a call fails only if the backend does. */
#pragma once

#include "engine/sequence.h"

typedef struct disk_cache disk_cache;

disk_cache *disk_cache_open(const engine_model *parts, const engine_options *options, page_pool *pool,
                            state_pool *states, wakeup *engine_wakeup, error *err);
/* Waits for the pages that were pumped, and drops the backlog. NULL is fine. */
void disk_cache_close(disk_cache *disk);

/* Extends a running sequence's state with saved pages until system_seconds() passes the deadline, and clears
 * seq->restoring once there are no more. */
bool disk_cache_restore(disk_cache *disk, sequence *seq, double deadline, error *err);

/* Adds a sequence's state, and the snapshots along it, to the backlog. That holds nothing: what a pool evicts
 * first is not saved. */
void disk_cache_save(disk_cache *disk, const sequence *seq);
/* Copies as much of the backlog as the writer has room for. The bell rings when it has more. */
bool disk_cache_pump(disk_cache *disk, error *err);
bool disk_cache_has_backlog(const disk_cache *disk);
