/* Lets any thread wake one that sleeps. A signal that comes while it is awake is kept for its next wait. */
#pragma once

#include <pthread.h>
#include <stdbool.h>

/* Users may guard data of their own with the lock. */
typedef struct wakeup {
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool signalled;
} wakeup;

#define WAKEUP_INITIALIZER                                                                                   \
    { PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, false }

void wakeup_signal(wakeup *self);
/* The same, for a caller that holds the lock. */
void wakeup_signal_locked(wakeup *self);
void wakeup_wait(wakeup *self);
void wakeup_destroy(wakeup *self);
