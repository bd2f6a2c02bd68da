#include "backend/offload/handoff.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/thread.h"

enum {
    SPINS = 1 << 14, /* looks at a stamp before the thread starts to yield between them */
};

struct handoff {
    host_weights *host;
    handoff_memory memory;
    expert_hits hits;
    atomic_bool abandoned;
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t has_work, is_idle;
    /* Under the lock. */
    bool stopping;
    int submitted, finished;
    handoff_job jobs[];
};

static bool await_post(handoff *self, const handoff_job *job) {
    for (int row = 0, spins = 0; row < job->rows;) {
        if (atomic_load_explicit(&self->memory.posted[row], memory_order_acquire) == job->op + 1)
            row++;
        else if (self->abandoned)
            return false;
        else if (spins < SPINS)
            spins++;
        else
            sched_yield();
    }
    return true;
}

static void learn(handoff *self, const handoff_job *job, const host_route *routes) {
    self->hits.uses += (uint64_t)job->rows * job->used;
    self->hits.hits += (uint64_t)expert_cache_use(job->cache, routes, job->rows, job->used);
}

void handoff_serve(handoff *self, const handoff_job *job, const int32_t *places) {
    const handoff_memory *m = &self->memory;
    /* Once the answer is stamped, the GPU may post the next job over these routes. */
    if (job->cache)
        learn(self, job, m->routes);
    if (places || !job->cache)
        self->host->multiply(self->host, &(host_job){job->op, job->rows, m->inputs, m->results, m->routes,
                                                     places, job->adapters});
    atomic_store_explicit(m->answered, job->op + 1, memory_order_release);
}

static void *watch(void *argument) {
    handoff *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        if (self->finished == self->submitted) {
            pthread_cond_signal(&self->is_idle);
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        handoff_job job = self->jobs[self->finished];
        pthread_mutex_unlock(&self->lock);
        if (await_post(self, &job))
            handoff_serve(self, &job, job.cache ? job.cache->slots : NULL);
        else /* so that no kernel is left waiting */
            atomic_store(self->memory.answered, job.op + 1);
        pthread_mutex_lock(&self->lock);
        self->finished++;
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void release(handoff *self) {
    pthread_cond_destroy(&self->is_idle);
    pthread_cond_destroy(&self->has_work);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

handoff *handoff_create(host_weights *host, handoff_memory memory, int most_jobs, error *err) {
    handoff *self = calloc(1, sizeof *self + (size_t)most_jobs * sizeof(handoff_job));
    if (!self) {
        fail_memory(err);
        return NULL;
    }
    self->host = host;
    self->memory = memory;
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->is_idle, NULL);
    sigset_t all, before; /* signals are for the application's threads */
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* it may read a mapped file that has shrunk; see file_watch.h */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = thread_start(&self->thread, watch, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!status)
        return self;
    release(self);
    fail(err, "cannot start a thread: %s", strerror(status));
    return NULL;
}

void handoff_destroy(handoff *self) {
    if (!self)
        return;
    pthread_mutex_lock(&self->lock);
    self->abandoned = self->stopping = true;
    pthread_cond_signal(&self->has_work);
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    release(self);
}

void handoff_begin(handoff *self, int rows) {
    for (int row = 0; row < rows; row++)
        atomic_store_explicit(&self->memory.posted[row], 0, memory_order_relaxed);
    atomic_store(self->memory.answered, 0);
    pthread_mutex_lock(&self->lock);
    self->submitted = self->finished = 0;
    pthread_mutex_unlock(&self->lock);
}

void handoff_submit(handoff *self, handoff_job job) {
    pthread_mutex_lock(&self->lock);
    self->jobs[self->submitted++] = job;
    pthread_cond_signal(&self->has_work);
    pthread_mutex_unlock(&self->lock);
}

bool handoff_wait(handoff *self, double seconds) {
    struct timespec until = system_deadline(seconds);
    pthread_mutex_lock(&self->lock);
    while (self->finished < self->submitted && !pthread_cond_timedwait(&self->is_idle, &self->lock, &until))
        continue;
    bool idle = self->finished == self->submitted;
    pthread_mutex_unlock(&self->lock);
    return idle;
}

void handoff_abandon(handoff *self) {
    self->abandoned = true;
    while (!handoff_wait(self, 1))
        continue;
    self->abandoned = false;
}

expert_hits handoff_hits(const handoff *self) {
    return self->hits;
}
