/* How a running GPU hands rows to the CPU. Kernels write a job's rows into host memory and stamp them; a
 * thread that watches the stamps multiplies the rows and stamps its answer, which a later kernel waits for.
 * So a whole decode step is launched at once. That thread never calls the driver, so nothing that blocks the
 * launching thread can keep a waiting kernel from its answer. */
#pragma once

#include <stdatomic.h>

#include "backend/offload/expert_cache.h"

/* Memory that both sides can reach. A job's ticket is its op's index plus 1. */
typedef struct mailbox_memory {
    atomic_int *posted;   /* one a row: the ticket of the job whose input and routes it holds */
    atomic_int *answered; /* the ticket of the job whose result `results` holds */
    host_route *routes;
    float *inputs, *results;
} mailbox_memory;

typedef struct mailbox_job {
    int op, rows;
    expert_cache *cache; /* for experts: tells the CPU what to leave out, and learns from the routes */
    int used;
} mailbox_job;

typedef struct mailbox mailbox;

/* For batches of up to `most_jobs` jobs. */
mailbox *mailbox_create(host_weights *host, mailbox_memory memory, int most_jobs, error *err);
void mailbox_destroy(mailbox *box);

/* Clears the stamps for a batch of so many rows. No job may be unfinished. */
void mailbox_begin(mailbox *box, int rows);
/* Jobs are submitted in the order of their ops, each before the kernel that posts it is launched. */
void mailbox_submit(mailbox *box, mailbox_job job);
/* Sleeps until every job is finished, or for about so long. Returns whether they are. */
bool mailbox_wait(mailbox *box, double seconds);
/* Finishes the jobs that a failed GPU will never post. */
void mailbox_abandon(mailbox *box);
/* Runs a job that has been posted, on this thread, while no other is unfinished. The CPU takes the experts
 * whose place is negative; with no places it takes none, and only the cache learns. */
void mailbox_serve(mailbox *box, const mailbox_job *job, const int32_t *places);
/* Read it while no job is unfinished. */
expert_hits mailbox_hits(const mailbox *box);
