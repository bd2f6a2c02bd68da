#include "support.h"

#include <stdatomic.h>
#include <unistd.h>

#include "base/pool.h"

enum {
    MOST_TASKS = 40,
    MOST_THREADS = 4,
};

typedef struct tally {
    int runs[MOST_TASKS], threads;
    atomic_bool busy[MOST_THREADS], clashed;
} tally;

static void count_run(void *context, size_t task, int worker) {
    tally *seen = context;
    if (worker < 0 || worker >= seen->threads || atomic_exchange(&seen->busy[worker], true)) {
        seen->clashed = true;
        return;
    }
    seen->runs[task]++;
    seen->busy[worker] = false;
}

static void each_task_runs_once_on_a_worker_of_its_own(void **state) {
    (void)state;
    for (int threads = 1; threads <= MOST_THREADS; threads++) {
        error err;
        pool *workers = pool_create(threads, &err);
        assert_ok(workers, &err);
        assert_int_equal(pool_size(workers), threads);
        for (size_t loop = 0; loop < 2000; loop++) {
            tally seen = {.threads = threads};
            pool_run(workers, loop % MOST_TASKS, count_run, &seen);
            assert_false(seen.clashed);
            for (size_t task = 0; task < MOST_TASKS; task++)
                assert_int_equal(seen.runs[task], task < loop % MOST_TASKS);
        }
        pool_destroy(workers);
    }
}

/* Returns only once all tasks run at the same time. */
static void meet(void *context, size_t task, int worker) {
    (void)task, (void)worker;
    atomic_int *arrived = context;
    for (++*arrived; *arrived < MOST_THREADS;)
        usleep(100);
}

static void idle_workers_come_back(void **state) {
    (void)state;
    error err;
    pool *workers = pool_create(MOST_THREADS, &err);
    assert_ok(workers, &err);
    for (int round = 0; round < 3; round++) {
        atomic_int arrived = 0;
        pool_run(workers, MOST_THREADS, meet, &arrived);
        assert_int_equal(arrived, MOST_THREADS);
        usleep(50000);
    }
    pool_destroy(workers);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once_on_a_worker_of_its_own),
        cmocka_unit_test(idle_workers_come_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
