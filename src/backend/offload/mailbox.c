#include "backend/offload/mailbox.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"

enum {
    SPINS = 1 << 14, /* looks at a stamp before the thread starts to yield between them */
};

struct mailbox {
    host_weights *host;
    mailbox_memory memory;
    expert_hits hits;
    atomic_bool abandoned;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_idle;
    /* Under the lock. */
    bool stopping;
    int submitted, finished;
    mailbox_job jobs[];
};

static bool await_post(mailbox *box, const mailbox_job *job) {
    for (int row = 0, spins = 0; row < job->rows;) {
        if (atomic_load_explicit(&box->memory.posted[row], memory_order_acquire) == job->op + 1)
            row++;
        else if (box->abandoned)
            return false;
        else if (spins < SPINS)
            spins++;
        else
            sched_yield();
    }
    return true;
}

static void learn(mailbox *box, const mailbox_job *job, const host_route *routes) {
    box->hits.uses += (uint64_t)job->rows * job->used;
    box->hits.hits += (uint64_t)expert_cache_use(job->cache, routes, job->rows, job->used);
}

void mailbox_serve(mailbox *box, const mailbox_job *job, const int32_t *places) {
    const mailbox_memory *m = &box->memory;
    /* Once the answer is stamped, the GPU may post the next job over these routes. */
    if (job->cache)
        learn(box, job, m->routes);
    if (places || !job->cache)
        box->host->multiply(box->host,
                            &(host_job){job->op, job->rows, m->inputs, m->results, m->routes, places});
    atomic_store_explicit(m->answered, job->op + 1, memory_order_release);
}

static void *watch(void *argument) {
    mailbox *box = argument;
    pthread_mutex_lock(&box->lock);
    while (!box->stopping) {
        if (box->finished == box->submitted) {
            pthread_cond_signal(&box->is_idle);
            pthread_cond_wait(&box->has_work, &box->lock);
            continue;
        }
        mailbox_job job = box->jobs[box->finished];
        pthread_mutex_unlock(&box->lock);
        if (await_post(box, &job))
            mailbox_serve(box, &job, job.cache ? job.cache->slots : NULL);
        else /* so that no kernel is left waiting */
            atomic_store(box->memory.answered, job.op + 1);
        pthread_mutex_lock(&box->lock);
        box->finished++;
    }
    pthread_mutex_unlock(&box->lock);
    return NULL;
}

static void release(mailbox *box) {
    pthread_cond_destroy(&box->is_idle);
    pthread_cond_destroy(&box->has_work);
    pthread_mutex_destroy(&box->lock);
    free(box);
}

mailbox *mailbox_create(host_weights *host, mailbox_memory memory, int most_jobs, error *err) {
    mailbox *box = calloc(1, sizeof *box + (size_t)most_jobs * sizeof(mailbox_job));
    if (!box) {
        fail_memory(err);
        return NULL;
    }
    box->host = host;
    box->memory = memory;
    pthread_mutex_init(&box->lock, NULL);
    pthread_cond_init(&box->has_work, NULL);
    pthread_cond_init(&box->is_idle, NULL);
    sigset_t all, before; /* signals are for the application's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = pthread_create(&box->thread, NULL, watch, box);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!status)
        return box;
    release(box);
    fail(err, "cannot start a thread: %s", strerror(status));
    return NULL;
}

void mailbox_destroy(mailbox *box) {
    if (!box)
        return;
    pthread_mutex_lock(&box->lock);
    box->abandoned = box->stopping = true;
    pthread_cond_signal(&box->has_work);
    pthread_mutex_unlock(&box->lock);
    pthread_join(box->thread, NULL);
    release(box);
}

void mailbox_begin(mailbox *box, int rows) {
    for (int row = 0; row < rows; row++)
        atomic_store_explicit(&box->memory.posted[row], 0, memory_order_relaxed);
    atomic_store(box->memory.answered, 0);
    pthread_mutex_lock(&box->lock);
    box->submitted = box->finished = 0;
    pthread_mutex_unlock(&box->lock);
}

void mailbox_submit(mailbox *box, mailbox_job job) {
    pthread_mutex_lock(&box->lock);
    box->jobs[box->submitted++] = job;
    pthread_cond_signal(&box->has_work);
    pthread_mutex_unlock(&box->lock);
}

bool mailbox_wait(mailbox *box, double seconds) {
    struct timespec until = system_deadline(seconds);
    pthread_mutex_lock(&box->lock);
    while (box->finished < box->submitted && !pthread_cond_timedwait(&box->is_idle, &box->lock, &until))
        continue;
    bool idle = box->finished == box->submitted;
    pthread_mutex_unlock(&box->lock);
    return idle;
}

void mailbox_abandon(mailbox *box) {
    box->abandoned = true;
    while (!mailbox_wait(box, 1))
        continue;
    box->abandoned = false;
}

expert_hits mailbox_hits(const mailbox *box) {
    return box->hits;
}
