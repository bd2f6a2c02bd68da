#include "base/pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/thread.h"

/* A decode step is hundreds of loops a few microseconds apart, so an idle worker spins first. It then yields,
 * in case the thread that it waits for needs its core, and at last sleeps. */
enum {
    SPINS = 512,
    YIELDS = 4096,
};

typedef struct member {
    pool *owner;
    pthread_t thread;
    int index;
} member;

/* There is no barrier: a loop ends when its tasks are done, so a preempted worker without a task delays
 * nobody. A worker claims a task by decrementing `unclaimed`, and may read the loop's fields only after a
 * claim. */
struct pool {
    _Alignas(64) atomic_long unclaimed;
    pool_task *run;
    void *context;
    size_t count;
    atomic_int sleepers;
    atomic_bool stopping;
    int size;
    _Alignas(64) atomic_size_t done;
    member *members;
    pthread_mutex_t lock;
    pthread_cond_t wake;
};

static void wait_a_moment(unsigned attempt) {
    if (attempt >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool run_tasks(pool *workers, int index) {
    size_t finished = 0;
    while (atomic_load_explicit(&workers->unclaimed, memory_order_relaxed) > 0) {
        long left = atomic_fetch_sub(&workers->unclaimed, 1);
        if (left <= 0)
            break;
        workers->run(workers->context, workers->count - (size_t)left, index);
        finished++;
    }
    if (finished)
        atomic_fetch_add(&workers->done, finished);
    return finished > 0;
}

static void sleep_until_needed(pool *workers) {
    pthread_mutex_lock(&workers->lock);
    workers->sleepers++;
    if (workers->unclaimed <= 0 && !workers->stopping)
        pthread_cond_wait(&workers->wake, &workers->lock);
    workers->sleepers--;
    pthread_mutex_unlock(&workers->lock);
}

static void wake_all(pool *workers) {
    pthread_mutex_lock(&workers->lock);
    pthread_cond_broadcast(&workers->wake);
    pthread_mutex_unlock(&workers->lock);
}

static void *member_main(void *argument) {
    const member *self = argument;
    for (unsigned idle = 0; !self->owner->stopping;) {
        if (run_tasks(self->owner, self->index)) {
            idle = 0;
        } else if (idle < SPINS + YIELDS) {
            wait_a_moment(idle++);
        } else {
            sleep_until_needed(self->owner);
            idle = 0;
        }
    }
    return NULL;
}

pool *pool_create(int threads, error *err) {
    threads = threads > 0 ? threads : system_thread_count();
    pool *workers = aligned_alloc(_Alignof(pool), sizeof *workers);
    member *members = calloc((size_t)threads, sizeof *members);
    if (!workers || !members) {
        free(workers);
        free(members);
        fail_memory(err);
        return NULL;
    }
    memset(workers, 0, sizeof *workers);
    workers->members = members;
    pthread_mutex_init(&workers->lock, NULL);
    pthread_cond_init(&workers->wake, NULL);

    sigset_t all, before; /* signals are for the application's threads */
    sigfillset(&all);
    sigdelset(&all, SIGBUS); /* a fault while this is blocked would kill the process; see file_watch.h */
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int status = 0;
    for (workers->size = 1; workers->size < threads && !status; workers->size += !status) {
        member *next = &members[workers->size];
        *next = (member){.owner = workers, .index = workers->size};
        status = thread_start(&next->thread, member_main, next);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status) {
        fail(err, "cannot start %d threads: %s; ask for fewer with -t", threads, strerror(status));
        pool_destroy(workers);
        return NULL;
    }
    return workers;
}

void pool_destroy(pool *workers) {
    if (!workers)
        return;
    workers->stopping = true;
    wake_all(workers);
    for (int i = 1; i < workers->size; i++)
        pthread_join(workers->members[i].thread, NULL);
    pthread_cond_destroy(&workers->wake);
    pthread_mutex_destroy(&workers->lock);
    free(workers->members);
    free(workers);
}

int pool_size(const pool *workers) {
    return workers->size;
}

void pool_run(pool *workers, size_t count, pool_task *run, void *context) {
    if (count <= 1 || workers->size == 1) {
        for (size_t task = 0; task < count; task++)
            run(context, task, 0);
        return;
    }
    workers->run = run;
    workers->context = context;
    workers->count = count;
    atomic_store_explicit(&workers->done, 0, memory_order_relaxed);
    workers->unclaimed = (long)count;
    if (workers->sleepers)
        wake_all(workers);
    run_tasks(workers, 0);
    for (unsigned attempt = 0; workers->done < count; attempt += attempt < SPINS)
        wait_a_moment(attempt);
}
