/* Starting a thread. */
#pragma once

#include <pthread.h>

enum {
    THREAD_STACK =
        8 << 20, /* as usual on Linux; macOS would give 512 KB, too little for the parsers' limits */
};

/* As pthread_create(). */
int thread_start(pthread_t *thread, void *(*run)(void *), void *argument);
