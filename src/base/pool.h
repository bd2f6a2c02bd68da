/* A persistent pool for parallel loops. One thread at a time gives it work, and joins in. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct pool pool;

/* `worker` is below pool_size() and distinct among the tasks that run at once: an index for scratch space. */
typedef void pool_task(void *context, size_t task, int worker);

/* 0 threads means system_thread_count(). */
pool *pool_create(int threads, error *err);
void pool_destroy(pool *workers);
int pool_size(const pool *workers);
/* Runs tasks 0 to count - 1, handed out in order, and returns when all are done. */
void pool_run(pool *workers, size_t count, pool_task *run, void *context);
