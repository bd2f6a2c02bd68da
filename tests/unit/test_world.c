/* Rank 0 of two, against a scripted MPI. The clock moves only when MPI is polled, so no load can matter. */
#include <stdatomic.h>
#include <string.h>

#include "base/report.h"
#include "cluster/mpi_transport.h"
#include "cluster/world.h"
#include "support.h"

#define TICK_SECONDS 0.25
#define TIMEOUT 1.0

static atomic_int ticks;
static atomic_bool aborted;

double __wrap_system_seconds(void); /* NOLINT(*-reserved-identifier, cert-dcl*) */

double __wrap_system_seconds(void) { /* NOLINT(*-reserved-identifier, cert-dcl*) */
    return TICK_SECONDS * (aborted ? ++ticks : ticks);
}

static bool start(int *rank, int *size, error *err) {
    (void)err;
    *rank = 0;
    *size = 2;
    return true;
}

/* One heartbeat a round, and nothing else. */
static bool probe(envelope *out, error *err) {
    (void)err;
    static bool found;
    found = !found;
    *out = (envelope){found ? 1 : -1, TAG_HEARTBEAT, 1};
    ticks += !found;
    return true;
}

static bool begin_send(envelope label, const void *data, transfer *out, error *err) {
    (void)label, (void)data, (void)out, (void)err;
    return true;
}

static bool begin_receive(envelope label, void *data, transfer *out, error *err) {
    (void)out, (void)err;
    memset(data, 0, label.size);
    return true;
}

static bool test(transfer *begun, bool *done, error *err) {
    (void)begun, (void)err;
    return *done = true;
}

static void abort_job(void) {
    aborted = true;
}

static void a_stage_that_hangs_but_sends_pulses_ends_the_job(void **state) {
    static const mpi_module mpi = {"", start, probe, begin_send, begin_receive, test, NULL, abort_job};
    static world *volatile ranks; /* a failed one is never freed */
    (void)state;
    error err;
    ranks = world_join(&mpi, TIMEOUT, &err);
    assert_ok(ranks, &err);
    assert_fails(world_receive(ranks, 1, CHANNEL_RESULT, &(buffer){0}, &err), &err, "a stage is stuck");
    assert_true(ticks * TICK_SECONDS >= 20 * TIMEOUT && report_cancelled());
    assert_false(world_leave(ranks));
    assert_true(aborted);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stage_that_hangs_but_sends_pulses_ends_the_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
