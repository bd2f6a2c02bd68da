/* The thread that writes state files, so that the engine never waits for a disk. */
#pragma once

#include "base/wakeup.h"
#include "kvcache/cache_folder.h"

typedef struct state_writer state_writer;

typedef struct state_write {
    char path[PATH_MAX];
    int64_t used; /* the time of last use to give the file */
    buffer image; /* from state_file_start(), with its page in place */
} state_write;

/* From here on the folder's counts are the writer's. It signals the wakeup whenever a slot comes free. */
state_writer *state_writer_start(cache_folder *folder, wakeup *engine_wakeup, error *err);
/* Finishes the writes that were sent. NULL is fine. */
void state_writer_stop(state_writer *writer);

/* The slot of the queue to fill next, or NULL while the queue is full. */
state_write *state_writer_next(state_writer *writer);
void state_writer_send(state_writer *writer);
