#include "base/wakeup.h"

void wakeup_signal_locked(wakeup *self) {
    self->signalled = true;
    pthread_cond_signal(&self->changed);
}

void wakeup_signal(wakeup *self) {
    pthread_mutex_lock(&self->lock);
    wakeup_signal_locked(self);
    pthread_mutex_unlock(&self->lock);
}

void wakeup_wait(wakeup *self) {
    pthread_mutex_lock(&self->lock);
    while (!self->signalled)
        pthread_cond_wait(&self->changed, &self->lock);
    self->signalled = false;
    pthread_mutex_unlock(&self->lock);
}

void wakeup_destroy(wakeup *self) {
    pthread_cond_destroy(&self->changed);
    pthread_mutex_destroy(&self->lock);
}
