/* How a running GPU hands rows to the CPU. Kernels write a job's rows into host memory and stamp them; a
 * thread that watches the stamps multiplies the rows and stamps its answer, which a later kernel waits for.
 * So a whole decode step is launched at once. That thread never calls the driver, so nothing that blocks the
 * launching thread can keep a waiting kernel from its answer. */
#pragma once

#include <stdatomic.h>

#include "backend/offload/expert_cache.h"

/* Memory that both sides can reach. A job's ticket is its op's index plus 1. */
typedef struct handoff_memory {
    atomic_int *posted;   /* one a row: the ticket of the job whose input and routes it holds */
    atomic_int *answered; /* the ticket of the job whose result `results` holds */
    host_route *routes;
    float *inputs, *results;
} handoff_memory;

typedef struct handoff_job {
    int op, rows;
    expert_cache *cache; /* for experts: tells the CPU what to leave out, and learns from the routes */
    int used;
    const int32_t *adapters; /* as in host_job */
} handoff_job;

typedef struct handoff handoff;

/* For batches of up to `most_jobs` jobs. */
handoff *handoff_create(host_weights *host, handoff_memory memory, int most_jobs, error *err);
void handoff_destroy(handoff *self);

/* Clears the stamps for a batch of so many rows. No job may be unfinished. */
void handoff_begin(handoff *self, int rows);
/* Jobs are submitted in the order of their ops, each before the kernel that posts it is launched. */
void handoff_submit(handoff *self, handoff_job job);
/* Sleeps until every job is finished, or for about so long. Returns whether they are. */
bool handoff_wait(handoff *self, double seconds);
/* Finishes the jobs that a failed GPU will never post. */
void handoff_abandon(handoff *self);
/* Runs a job that has been posted, on this thread, while no other is unfinished. The CPU takes the experts
 * whose place is negative; with no places it takes none, and only the cache learns. */
void handoff_serve(handoff *self, const handoff_job *job, const int32_t *places);
/* Read it while no job is unfinished. */
expert_hits handoff_hits(const handoff *self);
