#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu.h"
#include "base/util.h"
#include "calibrate/allocate.h"
#include "calibrate/gptq.h"
#include "quant/quant.h"
#include "random_model.h"

/* More rows than a strip has, and more columns than a band of the algebra. */
enum {
    ROWS = 70,
    COLUMNS = 256,
    SAMPLES = 1024,
    FACTORS = 24,
};

static struct {
    arena mem;
    pool *one, *three;
    float *weights, *inputs, *fresh_inputs;
    hessian H;
} the;

/* A few strong shared factors and weak noise, as activations have. */
static float *correlated_inputs(const float *loadings, uint64_t seed) {
    float *inputs = random_floats(&the.mem, &seed, SAMPLES * COLUMNS, 0.5f);
    float *factors = random_floats(&the.mem, &seed, SAMPLES * FACTORS, 1);
    algebra_add_product(dense(inputs, SAMPLES, COLUMNS), dense(factors, SAMPLES, FACTORS),
                        dense((float *)loadings, FACTORS, COLUMNS));
    return inputs;
}

static int set_up(void **state) {
    (void)state;
    error err;
    uint64_t seed = 1;
    assert_ok(algebra_load(&err), &err);
    the.one = pool_create(1, &err);
    the.three = pool_create(3, &err);
    require(the.one && the.three);
    the.weights = random_floats(&the.mem, &seed, ROWS * COLUMNS, 0.3f);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        the.weights[i] *= random_unit(&seed);
    const float *loadings = random_floats(&the.mem, &seed, FACTORS * COLUMNS, 1);
    the.inputs = correlated_inputs(loadings, 2);
    the.fresh_inputs = correlated_inputs(loadings, 3);
    assert_ok(hessian_open(&the.H, COLUMNS, &err), &err);
    hessian_add(&the.H, dense(the.inputs, SAMPLES, COLUMNS), the.three);
    assert_ok(hessian_damp(&the.H, &err), &err);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    hessian_close(&the.H);
    pool_destroy(the.one);
    pool_destroy(the.three);
    arena_free(&the.mem);
    return 0;
}

static bool try_rounding(const float *weights, correction change, tensor_type type, void *blocks,
                         pool *workers, error *err) {
    source_tensor t = {
        .info = {"w", TYPE_F32, 2, {COLUMNS, ROWS, 1, 1}, sizeof(float[ROWS][COLUMNS]), .data = weights}};
    return gptq_quantize(&t, 0, change, &the.H, type, blocks, workers, err);
}

static float *decoded(tensor_type type, const void *blocks) {
    float *values = ARENA_NEW(&the.mem, float, (size_t)ROWS *COLUMNS);
    require(values);
    quant_decode(type, blocks, values, ROWS * COLUMNS);
    return values;
}

static float *rounded(const float *weights, correction change, tensor_type type, pool *workers) {
    static uint8_t blocks[2 * ROWS * COLUMNS];
    error err;
    assert_ok(try_rounding(weights, change, type, blocks, workers, &err), &err);
    return decoded(type, blocks);
}

/* On inputs that the rounding never saw. */
static double output_error(const float *wanted, const float *values) {
    static float misses[COLUMNS][ROWS], outputs[SAMPLES * ROWS];
    for (int i = 0; i < ROWS * COLUMNS; i++)
        misses[i % COLUMNS][i / COLUMNS] = values[i] - wanted[i];
    memset(outputs, 0, sizeof outputs);
    algebra_add_product(dense(outputs, SAMPLES, ROWS), dense(the.fresh_inputs, SAMPLES, COLUMNS),
                        dense((float *)misses, COLUMNS, ROWS));
    double sum = 0;
    for (size_t i = 0; i < COUNT_OF(outputs); i++)
        sum += outputs[i] * outputs[i];
    return sum;
}

static void every_type_beats_plain_rounding_on_every_tier(void **state) {
    (void)state;
    static uint8_t blocks[2 * ROWS * COLUMNS];
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        bool plain_only = type == TYPE_MXFP4 || type == TYPE_Q2_0 || type == TYPE_TQ1_0 ||
                          type == TYPE_TQ2_0 || type == TYPE_IQ1_S || type == TYPE_IQ1_M;
        require((quant_grid(type) != NULL) ==
                (quant_can_encode(type) && type_layout_of(type)->block_values > 1 && !plain_only));
        if (!quant_grid(type))
            continue;
        quant_encode(type, the.weights, blocks, ROWS, COLUMNS, NULL);
        double plain = output_error(the.weights, decoded(type, blocks));
        for (isa tier = 0; tier < ISA_COUNT; tier++) {
            setenv("INGOT_ISA", isa_name(tier), 1);
            if (isa_active() != tier)
                continue;
            double ours = output_error(the.weights, rounded(the.weights, (correction){0}, type, the.one));
            if (!(ours < 0.4 * plain))
                fail_msg("%s on %s: %g against %g", type_name(type), isa_name(tier), ours, plain);
        }
        unsetenv("INGOT_ISA");
    }
}

static void the_reported_loss_is_that_of_the_stored_blocks(void **state) {
    (void)state;
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!quant_grid(type))
            continue;
        double reported, actual = 0;
        error err;
        assert_ok(gptq_try_types(the.weights, &the.H, &type, 1, &reported, the.one, &err), &err);
        float *misses = rounded(the.weights, (correction){0}, type, the.one);
        for (int i = 0; i < ROWS * COLUMNS; i++)
            misses[i] -= the.weights[i];
        for (const float *e = misses; e < misses + SEARCH_ROWS * COLUMNS; e += COLUMNS)
            for (int i = 0; i < COLUMNS; i++)
                for (int j = i; j < COLUMNS; j++)
                    actual += (i == j ? 1.0 : 2.0) * e[i] * e[j] * the.H.values[i * COLUMNS + j];
        if (fabs(reported / actual - 1) > 0.005)
            fail_msg("%s: reported %g, but it is %g", type_name(type), reported, actual);
    }
}

static void threads_change_nothing(void **state) {
    (void)state;
    assert_memory_equal(rounded(the.weights, (correction){0}, TYPE_Q4_K, the.one),
                        rounded(the.weights, (correction){0}, TYPE_Q4_K, the.three),
                        sizeof(float[ROWS][COLUMNS]));
}

static void corrections_move_the_target(void **state) {
    (void)state;
    static float half[COLUMNS][COLUMNS], wanted[ROWS * COLUMNS], added[ROWS * COLUMNS];
    for (int j = 0; j < COLUMNS; j++)
        half[(j + 1) % COLUMNS][j] = 0.5f;
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        added[i] = 0.5f * the.weights[i - i % COLUMNS + (i + 1) % COLUMNS];
        wanted[i] = the.weights[i] + added[i];
    }
    const correction changes[] = {{(float *)half, true}, {added, false}};
    for (size_t i = 0; i < COUNT_OF(changes); i++)
        require(output_error(wanted, rounded(the.weights, changes[i], TYPE_Q8_0, the.one)) <
                1e-3 * output_error(wanted, the.weights));
}

static void awkward_weights_stay_finite_and_huge_ones_fail(void **state) {
    (void)state;
    static float weights[ROWS * COLUMNS];
    static uint8_t blocks[2 * ROWS * COLUMNS];
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!quant_grid(type))
            continue;
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            const float kinds[] = {0, 0.25f, -0.25f, 1e-30f, 1e-6f * the.weights[i], 1e4f * the.weights[i]};
            weights[i] = kinds[i / COLUMNS % COUNT_OF(kinds)];
        }
        const float *values = rounded(weights, (correction){0}, type, the.one);
        require(quant_all_finite(values, ROWS * COLUMNS));
        /* A codebook is made for bell-shaped values, and comes only so near a constant row. */
        bool has_codebook = quant_grid(type)->points.levels;
        double squares = 0;
        for (int i = 0; i < 3 * COLUMNS; i++) {
            require(fabsf(values[i] - weights[i]) < 0.02f || (has_codebook && i >= COLUMNS));
            squares += pow(values[i] - weights[i], 2);
        }
        if (!(sqrt(squares / (2 * COLUMNS)) < 0.125))
            fail_msg("%s misses a constant by %g", type_name(type), sqrt(squares / (2 * COLUMNS)));
        error err;
        weights[5] = 1e12f;
        assert_fails(try_rounding(weights, (correction){0}, type, blocks, the.one, &err), &err, "too large");
    }
}

static void solving_undoes_multiplying(void **state) {
    (void)state;
    enum {
        N = 400,
        M = 200
    };
    uint64_t seed = 4;
    float *a = random_floats(&the.mem, &seed, 2 * N * N, 1), *x = random_floats(&the.mem, &seed, M * N, 1);
    static float upper[N * N], full[N * N], product[M * N];
    algebra_add_gram(the.three, dense(upper, N, N), dense(a, 2 * N, N), 1);
    algebra_add_cross(the.three, dense(full, N, N), dense(a, 2 * N, N), dense(a, 2 * N, N));
    algebra_add_product(dense(product, M, N), dense(x, M, N), dense(full, N, N));
    require(algebra_cholesky(the.three, dense(upper, N, N)));
    algebra_solve(the.three, dense(product, M, N), dense(upper, N, N));
    for (int i = 0; i < M * N; i++)
        require(fabsf(product[i] - x[i]) < 1e-3f);
    full[N * N - 1] = -1;
    require(!algebra_cholesky(the.three, dense(full, N, N)));
}

static void a_hessian_survives_dead_inputs_and_refuses_nan(void **state) {
    (void)state;
    float inputs[SMALL_BLOCK] = {0};
    hessian m;
    error err;
    assert_ok(hessian_open(&m, SMALL_BLOCK, &err), &err);
    hessian_add(&m, dense(inputs, 1, SMALL_BLOCK), the.one);
    assert_ok(hessian_damp(&m, &err) && hessian_cholesky(&m, GROUPS_OF_32, the.one, &err), &err);
    inputs[3] = NAN;
    hessian_add(&m, dense(inputs, 1, SMALL_BLOCK), the.one);
    assert_fails(hessian_damp(&m, &err), &err, "NaN");
    hessian_close(&m);
}

/* By trying every choice. */
static double least_cost(const menu *menus, size_t count, uint64_t budget) {
    double least = count ? INFINITY : 0;
    for (const offer *o = menus->offers; count && o < menus->offers + menus->count; o++)
        if (o->bytes <= budget)
            least = fmin(least, o->cost + least_cost(menus + 1, count - 1, budget - o->bytes));
    return least;
}

static void allocation_fits_and_is_as_good_as_exhaustive_search(void **state) {
    (void)state;
    enum {
        COUNT = 5
    };
    uint64_t seed = 5;
    for (int round = 0; round < 40; round++) {
        uint64_t scale = round % 2 ? 100 : 1ull << 33, budget = random_next(&seed) % (COUNT * scale);
        menu menus[COUNT + 1] = {0};
        for (menu *m = menus; m < menus + COUNT; m++)
            for (int count = 1 + (int)(random_next(&seed) % 5); m->count < count; m->count++)
                m->offers[m->count] =
                    (offer){.bytes = random_next(&seed) % scale, .cost = random_unit(&seed)};
        error err;
        assert_ok(allocate_types(menus, COUNT, 0, &err), &err);
        uint64_t smallest = allocated_bytes(menus, COUNT);
        assert_ok(allocate_types(menus, COUNT, budget, &err), &err);
        require(allocated_bytes(menus, COUNT) <= MAX(budget, smallest));
        double cost = 0;
        for (const menu *m = menus; m < menus + COUNT; m++)
            cost += m->offers[m->chosen].cost;
        require(cost <= least_cost(menus, COUNT, budget - budget / 5000) + 1e-9);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_type_beats_plain_rounding_on_every_tier),
        cmocka_unit_test(the_reported_loss_is_that_of_the_stored_blocks),
        cmocka_unit_test(threads_change_nothing),
        cmocka_unit_test(corrections_move_the_target),
        cmocka_unit_test(awkward_weights_stay_finite_and_huge_ones_fail),
        cmocka_unit_test(solving_undoes_multiplying),
        cmocka_unit_test(a_hessian_survives_dead_inputs_and_refuses_nan),
        cmocka_unit_test(allocation_fits_and_is_as_good_as_exhaustive_search),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
