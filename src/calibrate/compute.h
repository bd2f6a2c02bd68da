/* The device that a calibration runs on, and its memory.
 *
 * After a failure, allocations give NULL, work is skipped and reads give zeros. So callers do not check each
 * step, only compute_check() before they trust a result. */
#pragma once

#include "backend/arrays.h"
#include "backend/backend.h"
#include "base/arena.h"
#include "base/buffer.h"

typedef struct device_block {
    void *memory;
    size_t bytes;
    bool is_file; /* of those that were spilled */
} device_block;

typedef ARRAY(device_block) block_list;

/* Blocks that were released, and are kept for the next request of their size. New memory is slow to get. */
typedef struct idle_blocks {
    block_list list;
    size_t bytes;
} idle_blocks;

/* A zeroed one is closed, and an open one must not move. */
typedef struct compute {
    array_device *device;
    pool *workers;
    char name[64];
    bool failed;
    error why;
    size_t limit, used, peak; /* bytes on the device; the peak includes idle blocks */
    idle_blocks idle, idle_on_host;
    int64_t host_room;        /* that stashes may still take of the host's memory */
    const char *spill_folder; /* where they go beyond that; may be NULL */
} compute;

/* Reads the options' device, threads and gpu_memory. Close it whether this succeeds or not. */
bool compute_open(compute *c, const backend_options *options, error *err);
void compute_close(compute *c);
/* Frees what is only kept for reuse, so that other work can have the device. */
void compute_trim(compute *c);
/* Waits for the device. Fails if anything has, or on an interrupt. */
bool compute_check(compute *c, error *err);
/* Records a failure of the caller's, unless `ok`. NULL stands for a lack of memory. Returns `ok`. */
bool compute_note(compute *c, bool ok, const error *why);

/* Allocations with one lifetime. One that is zeroed but for `on` is empty and ready. */
typedef struct device_arena {
    compute *on;
    block_list blocks, spilled;
    arena host;
} device_arena;

/* Not initialised. */
void *device_take(device_arena *mem, size_t bytes);
/* Zeroed host memory. Unlike the rest, a caller has to check it for NULL. */
#define HOST_NEW(mem, type, count) ((type *)host_take(mem, count, sizeof(type)))
void *host_take(device_arena *mem, size_t count, size_t size);
/* Host memory, not initialised, that lies in a temporary file if there is too little. It needs that check
 * too. */
void *spill_take(device_arena *mem, size_t bytes);
/* Room that only compute_copy() may touch: on the device while that has plenty, and otherwise spilled. */
void *stash_take(device_arena *mem, size_t bytes);
/* Whether the device has so much room that this many bytes can stay on it. */
bool compute_has_plenty(const compute *c, size_t bytes);
/* Releases what device_take() gave since `blocks.count` was `mark`. */
void device_arena_rewind(device_arena *mem, size_t mark);
void device_arena_free(device_arena *mem);

void compute_copy(compute *c, void *to, const void *from, size_t bytes);
/* A copy to the host. */
void compute_read(compute *c, void *to, const void *from, size_t bytes);
/* A new copy on the device. */
void *device_upload(device_arena *mem, const void *from, size_t bytes);
