/* Which ceilings a run is compared with. The linker replaces speed_measure() with the script below. */
#include "support.h"

#include <math.h>

#include "eval/ceiling_share.h"

static const double *run_rates, *read_rates;

bool __wrap_speed_measure(model *m, backend *runner, cache_type cache, const workload *load, int runs,
                          speed *out, error *err) {
    (void)m, (void)runner, (void)cache, (void)err;
    static uint64_t last_seed;
    assert_true(runs == 1 && load->seed != last_seed);
    last_seed = load->seed;
    *out = (speed){.median = *run_rates++, .bytes = 1, .operations = 1};
    return true;
}

static bool scripted_ceilings(backend *self, ceilings *out, error *err) {
    (void)self, (void)err;
    *out = (ceilings){*read_rates++, 1000, "int8"};
    return true;
}

/* Three decode runs between four measurements. */
static ceiling_share measure(const double runs[3], const double reads[4], speed *s, ceilings *best) {
    backend runner = {.calls = &(const backend_calls){.measure_ceilings = scripted_ceilings}};
    run_rates = runs;
    read_rates = reads;
    ceiling_share share;
    error err;
    assert_ok(speed_measure_share(NULL, &runner, CACHE_F16, &(workload){.is_decode = true}, 3, s, &share,
                                  best, &err),
              &err);
    return share;
}

static void a_run_is_compared_with_the_ceilings_beside_it(void **state) {
    (void)state;
    speed s;
    ceilings best = {0};
    ceiling_share share = measure((double[]){32, 54, 63}, (double[]){40, 38, 60, 65}, &s, &best);
    assert_string_equal(share.bound, "bandwidth");
    assert_true(fabs(share.share - 0.9) < 1e-12 && share.rate == 60);
    assert_true(s.slowest == 32 && s.median == 54 && s.fastest == 63 && best.bytes_per_second == 65);
}

static void runs_that_beat_their_ceilings_have_no_share(void **state) {
    (void)state;
    speed s;
    ceilings best = {0};
    assert_null(measure((double[]){54, 54, 30}, (double[]){40, 40, 40, 40}, &s, &best).bound);
    assert_true(s.median == 54);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_run_is_compared_with_the_ceilings_beside_it),
        cmocka_unit_test(runs_that_beat_their_ceilings_have_no_share),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
