/* Moves pages and snapshots between the pools and the cache folder. Everything here runs on the engine's
 * thread. Trouble with the disk only ever causes a miss: a call fails only if the backend does. */
#pragma once

#include "base/wakeup.h"
#include "kvcache/state_file.h"
#include "kvcache/states.h"

typedef struct disk_cache disk_cache;

/* The parts of a running sequence that are saved and restored. */
typedef struct cached_sequence {
    const int32_t *tokens;
    int size;
    int limit; /* the most positions that may come from the cache */
    const image_mark *images;
    int image_count;
    page_table *table;
    state_hold *state;
} cached_sequence;

/* How far a restore has come. Start with a zeroed one. */
typedef struct restore_progress {
    int goal;   /* the position of the snapshot that is being restored */
    int loaded; /* the positions whose pages are read */
    bool finished;
} restore_progress;

/* The pools' backend is `states->store`. `size_limit` is in bytes; 0 gives the default. */
disk_cache *disk_cache_open(const char *cache_dir, uint64_t size_limit, state_header header, page_pool *pool,
                            state_pool *states, wakeup *engine_wakeup, error *err);
/* Waits for the files that the writer has been given, and drops the backlog. NULL is fine. */
void disk_cache_close(disk_cache *disk);

/* Extends a sequence's cache with saved pages, until there are no more or system_seconds() passes the
 * deadline. */
bool disk_cache_restore(disk_cache *disk, const cached_sequence *seq, restore_progress *so_far,
                        double deadline, error *err);

/* Adds a sequence's pages, and the snapshots along it, to the backlog. That pins nothing: what a pool evicts
 * first is not saved. */
void disk_cache_save(disk_cache *disk, const cached_sequence *seq);
/* Copies as much of the backlog as the writer has room for. The wakeup is signalled when it has more. */
bool disk_cache_pump(disk_cache *disk, error *err);
bool disk_cache_has_backlog(const disk_cache *disk);
