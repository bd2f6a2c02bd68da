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
    compute one, three;
    float *weights, *inputs, *fresh_inputs;
    hessian H, H_of_three;
} the;

/* out += a b, for dense matrices on the host. */
static void add_product(float *out, const float *a, const float *b, size_t rows, size_t terms,
                        size_t columns) {
    algebra_multiply(&the.one, (matrix_product){dense(out, rows, columns), dense((float *)a, rows, terms),
                                                dense((float *)b, terms, columns), .factor = 1, .adds = true,
                                                .precise = true});
}

/* A few strong shared factors and weak noise, as activations and their gradients have. */
static float *correlated(const float *loadings, size_t columns, uint64_t seed) {
    float *rows = random_floats(&the.mem, &seed, SAMPLES * columns, 0.5f);
    add_product(rows, random_floats(&the.mem, &seed, SAMPLES * FACTORS, 1), loadings, SAMPLES, FACTORS,
                columns);
    return rows;
}

static const float *ones(void) {
    static float values[SAMPLES];
    for (int i = 0; i < SAMPLES; i++)
        values[i] = 1;
    return values;
}

static void open_hessian(hessian *H, compute *c) {
    error err;
    hessian_open(H, c, COLUMNS, 0);
    hessian_add(H, matrix_upload(&H->mem, the.inputs, SAMPLES, COLUMNS), ones(), NO_MATRIX);
    assert_ok(hessian_damp(H, &err), &err);
}

static int set_up(void **state) {
    (void)state;
    error err;
    uint64_t seed = 1;
    assert_ok(compute_open(&the.one, &(backend_options){.device = DEVICE_CPU, .threads = 1}, &err), &err);
    assert_ok(compute_open(&the.three, &(backend_options){.device = DEVICE_CPU, .threads = 3}, &err), &err);
    the.weights = random_floats(&the.mem, &seed, ROWS * COLUMNS, 0.3f);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        the.weights[i] *= random_unit(&seed);
    const float *loadings = random_floats(&the.mem, &seed, FACTORS * COLUMNS, 1);
    the.inputs = correlated(loadings, COLUMNS, 2);
    the.fresh_inputs = correlated(loadings, COLUMNS, 3);
    open_hessian(&the.H, &the.one);
    open_hessian(&the.H_of_three, &the.three);
    return 0;
}

static int tear_down(void **state) {
    (void)state;
    hessian_close(&the.H);
    hessian_close(&the.H_of_three);
    compute_close(&the.one);
    compute_close(&the.three);
    arena_free(&the.mem);
    return 0;
}

static bool try_rounding(const float *weights, gptq_job job, void *blocks, error *err) {
    job.owner = &(tape){.weights = &(tape_weights){0}};
    job.weight =
        &(tensor){"w", TYPE_F32, 2, {COLUMNS, ROWS, 1, 1}, sizeof(float[ROWS][COLUMNS]), .data = weights};
    job.H = job.H ? job.H : &the.H;
    return gptq_quantize(&job, blocks, err);
}

static float *decoded(tensor_type type, const void *blocks) {
    float *values = ARENA_NEW(&the.mem, float, (size_t)ROWS *COLUMNS);
    require(values);
    quant_decode(type, blocks, values, ROWS * COLUMNS);
    return values;
}

static float *rounded(const float *weights, gptq_job job) {
    static uint8_t blocks[2 * ROWS * COLUMNS];
    error err;
    assert_ok(try_rounding(weights, job, blocks, &err), &err);
    return decoded(job.type, blocks);
}

/* On inputs that the rounding never saw. With gradients, each token's errors are summed by its own. */
static double error_along(const float *wanted, const float *values, const float *gradients) {
    static float misses[COLUMNS][ROWS], outputs[SAMPLES][ROWS];
    for (int i = 0; i < ROWS * COLUMNS; i++)
        misses[i % COLUMNS][i / COLUMNS] = values[i] - wanted[i];
    memset(outputs, 0, sizeof outputs);
    add_product(outputs[0], the.fresh_inputs, misses[0], SAMPLES, COLUMNS, ROWS);
    double sum = 0;
    for (int token = 0; token < SAMPLES; token++) {
        double along = 0, squares = 0;
        for (int i = 0; i < ROWS; i++) {
            along += gradients ? outputs[token][i] * gradients[token * ROWS + i] : 0;
            squares += outputs[token][i] * outputs[token][i];
        }
        sum += gradients ? along * along : squares;
    }
    return sum;
}

static double output_error(const float *wanted, const float *values) {
    return error_along(wanted, values, NULL);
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
            double ours = output_error(the.weights, rounded(the.weights, (gptq_job){.type = type}));
            if (!(ours < 0.4 * plain))
                fail_msg("%s on %s: %g against %g", type_name(type), isa_name(tier), ours, plain);
        }
        unsetenv("INGOT_ISA");
    }
}

static void the_reported_loss_is_that_of_the_stored_blocks(void **state) {
    (void)state;
    const float *losses[TYPE_LIMIT];
    error err;
    assert_ok(gptq_try_types(dense(the.weights, ROWS, COLUMNS), &the.H, &the.H.mem, losses, &err), &err);
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        if (!quant_grid(type))
            continue;
        double reported = 0, actual = 0;
        for (int row = 0; row < ROWS; row++)
            reported += losses[type][row];
        float *misses = rounded(the.weights, (gptq_job){.type = type});
        for (int i = 0; i < ROWS * COLUMNS; i++)
            misses[i] -= the.weights[i];
        for (const float *e = misses; e < misses + ROWS * COLUMNS; e += COLUMNS)
            for (int i = 0; i < COLUMNS; i++)
                for (int j = i; j < COLUMNS; j++)
                    actual += (i == j ? 1.0 : 2.0) * e[i] * e[j] * the.H.values.values[i * COLUMNS + j];
        if (fabs(reported / actual - 1) > 0.005)
            fail_msg("%s: reported %g, but it is %g", type_name(type), reported, actual);
    }
}

static void threads_change_nothing(void **state) {
    (void)state;
    assert_memory_equal(rounded(the.weights, (gptq_job){.type = TYPE_Q4_K}),
                        rounded(the.weights, (gptq_job){.H = &the.H_of_three, .type = TYPE_Q4_K}),
                        sizeof(float[ROWS][COLUMNS]));
}

static void rows_make_up_for_each_other_as_predicted_unless_the_text_differs(void **state) {
    (void)state;
    uint64_t seed = 6;
    const float *loadings = random_floats(&the.mem, &seed, FACTORS * ROWS, 1),
                *fresh = correlated(loadings, ROWS, 8);
    static int32_t order[ROWS];
    static uint16_t shares[ROWS * ROWS];
    row_feedback feedback = {true, order, shares};
    curvature G;
    double gain;
    error err;
    curvature_open(&G, &the.one, ROWS);
    curvature_add(&G, dense(correlated(loadings, ROWS, 7), SAMPLES, ROWS), ones());
    assert_ok(curvature_factor(&G, ones(), &feedback, &gain, &err), &err);
    curvature_try(&G, dense((float *)fresh, SAMPLES, ROWS), KIND_CORPUS);
    double predicted = G.with[KIND_CORPUS] / G.without[KIND_CORPUS];
    require(curvature_wins(&G) && predicted < gain && gain < 0.7);
    double found =
        error_along(the.weights, rounded(the.weights, (gptq_job){.feedback = &feedback, .type = TYPE_Q5_K}),
                    fresh) /
        error_along(the.weights, rounded(the.weights, (gptq_job){.type = TYPE_Q5_K}), fresh);
    if (fabs(found / predicted - 1) > 0.3)
        fail_msg("feedback left %g of the error, not %g", found, predicted);
    curvature_try(&G, dense(random_floats(&the.mem, &seed, SAMPLES * ROWS, 1), SAMPLES, ROWS),
                  KIND_CORPUS + 1);
    require(!curvature_wins(&G));
    curvature_close(&G);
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
    const matrix_view drifts[] = {dense(added, ROWS, COLUMNS), dense(half[0], COLUMNS, COLUMNS)};
    for (size_t i = 0; i < COUNT_OF(drifts); i++) {
        the.H.drift = drifts[i];
        require(
            output_error(wanted, rounded(the.weights, (gptq_job){.drift_of_inputs = i, .type = TYPE_Q8_0})) <
            1e-3 * output_error(wanted, the.weights));
    }
    the.H.drift = NO_MATRIX;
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
        const float *values = rounded(weights, (gptq_job){.type = type});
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
        assert_fails(try_rounding(weights, (gptq_job){.type = type}, blocks, &err), &err, "too large");
    }
}

static void check_solving(compute *c) {
    enum {
        N = 900, /* more than one panel of the factorization */
        M = 200
    };
    uint64_t seed = 4;
    device_arena mem = {.on = c};
    const float *wanted = random_floats(&the.mem, &seed, M * N, 1);
    matrix_view a = matrix_upload(&mem, random_floats(&the.mem, &seed, 2 * N * N, 1), (size_t)2 * N, N);
    matrix_view upper = matrix_new(&mem, N, N), full = matrix_new(&mem, N, N), x = matrix_new(&mem, M, N);
    algebra_multiply(
        c, (matrix_product){upper, a, a, .a_transposed = true, .factor = 1, .precise = true, .upper = true});
    algebra_multiply(c, (matrix_product){full, a, a, .a_transposed = true, .factor = 1, .precise = true});
    algebra_multiply(
        c, (matrix_product){x, matrix_upload(&mem, wanted, M, N), full, .factor = 1, .precise = true});
    require(algebra_cholesky(&mem, upper));
    for (int half = 0; half < 2; half++)
        algebra_solve(c, (triangular_solve){x, upper, .transposed = half});
    const float *found = matrix_read(&mem, x);
    for (int i = 0; i < M * N; i++)
        require(fabsf(found[i] - wanted[i]) < 1e-3f);
    algebra_set(c, rows_of(diagonal_of(full), N - 1, 1), -1, NO_MATRIX, NO_MATRIX);
    require(!algebra_cholesky(&mem, full));
    device_arena_free(&mem);
}

/* Every layout, with ragged edges, against sums in double. */
static void check_products(compute *c) {
    enum {
        HEIGHT = 45,
        WIDTH = 70,
        TERMS = 301
    };
    uint64_t seed = 9;
    const float *a = random_floats(&the.mem, &seed, HEIGHT * TERMS, 1),
                *b = random_floats(&the.mem, &seed, TERMS * WIDTH, 1);
    for (int form = 0; form < 8; form++) {
        device_arena mem = {.on = c};
        matrix_product job = {matrix_zeros(&mem, HEIGHT, WIDTH), .a_transposed = form & 1,
                              .b_transposed = form & 2, .factor = 0.5f, .precise = form & 4};
        job.a = matrix_upload(&mem, a, job.a_transposed ? TERMS : HEIGHT, job.a_transposed ? HEIGHT : TERMS);
        job.b = matrix_upload(&mem, b, job.b_transposed ? WIDTH : TERMS, job.b_transposed ? TERMS : WIDTH);
        algebra_multiply(c, job);
        job.adds = true;
        algebra_multiply(c, job);
        const float *found = matrix_read(&mem, job.out);
        for (int i = 0; i < HEIGHT * WIDTH; i++) {
            double sum = 0;
            for (int k = 0, row = i / WIDTH, column = i % WIDTH; k < TERMS; k++)
                sum += (double)a[job.a_transposed ? k * HEIGHT + row : row * TERMS + k] *
                       b[job.b_transposed ? column * TERMS + k : k * WIDTH + column];
            require(fabs(found[i] - sum) < (job.precise ? 1e-4 : 0.1));
        }
        device_arena_free(&mem);
    }
}

static void products_and_solving_are_right_on_every_tier(void **state) {
    (void)state;
    check_solving(&the.three);
    for (isa tier = 0; tier < ISA_COUNT; tier++) {
        compute c;
        error err;
        setenv("INGOT_ISA", isa_name(tier), 1);
        assert_ok(compute_open(&c, &(backend_options){.device = DEVICE_CPU, .threads = 2}, &err), &err);
        check_products(&c);
        compute_close(&c);
    }
    unsetenv("INGOT_ISA");
}

static void a_hessian_survives_dead_inputs_and_refuses_nan(void **state) {
    (void)state;
    float inputs[SMALL_BLOCK] = {0};
    hessian m;
    error err;
    hessian_open(&m, &the.one, SMALL_BLOCK, 0);
    hessian_add(&m, dense(inputs, 1, SMALL_BLOCK), ones(), NO_MATRIX);
    assert_ok(hessian_damp(&m, &err) && hessian_cholesky(&m, GROUPS_OF_32, &err), &err);
    inputs[3] = NAN;
    hessian_add(&m, dense(inputs, 1, SMALL_BLOCK), ones(), NO_MATRIX);
    assert_fails(hessian_damp(&m, &err), &err, "NaN");
    hessian_close(&m);
}

/* The mean of g g' over many rows is diag(p) - p p', and the KL is the one that doubles give. */
static void check_logits(compute *c) {
    enum {
        TOKENS = 5,
        DRAWS = 20000
    };
    const float logits[TOKENS] = {2, 1, 0, -1, 1.5f}, others[TOKENS] = {2.1f, 0.8f, 0, -1, 1.4f};
    double p[TOKENS], q[TOKENS], p_total = 0, q_total = 0, kl = 0;
    for (int i = 0; i < TOKENS; i++)
        p_total += p[i] = exp((double)logits[i]), q_total += q[i] = exp((double)others[i]);
    for (int i = 0; i < TOKENS; i++) {
        p[i] /= p_total, q[i] /= q_total;
        kl += p[i] * log(p[i] / q[i]);
    }
    device_arena mem = {.on = c};
    matrix_view g = matrix_new(&mem, DRAWS, TOKENS), teacher = matrix_upload_row(&mem, logits, TOKENS),
                one = matrix_upload_row(&mem, ones(), 1);
    ALGEBRA_MAP(c, sketch, g, 0, g, teacher, one, 0);
    const float *drawn = matrix_read(&mem, g);
    for (int i = 0; i < TOKENS * TOKENS; i++) {
        double mean = 0;
        for (int row = 0; row < DRAWS; row++)
            mean += drawn[row * TOKENS + i / TOKENS] * drawn[row * TOKENS + i % TOKENS] / DRAWS;
        require(fabs(mean - p[i / TOKENS] * ((i / TOKENS == i % TOKENS) - p[i % TOKENS])) < 0.005);
    }
    ALGEBRA_MAP(c, divergence, teacher, 0, one, teacher, matrix_upload_row(&mem, others, TOKENS), g, 2);
    require(fabs(*matrix_read(&mem, one) / kl - 1) < 1e-3);
    drawn = matrix_read(&mem, rows_of(g, 0, 1));
    for (int i = 0; i < TOKENS; i++)
        require(fabs(drawn[i] - 2 * (q[i] - p[i])) < 1e-6);
    device_arena_free(&mem);
}

static void logits_give_the_fisher_information_and_the_kl(void **state) {
    (void)state;
    check_logits(&the.one);
}

static void a_gpu_computes_and_rounds_as_the_cpu_does(void **state) {
    (void)state;
    compute gpu;
    hessian H;
    error err;
    if (!compute_open(&gpu, &(backend_options){.device = DEVICE_CUDA, .threads = 1}, &err)) {
        compute_close(&gpu);
        skip_without_hardware("an NVIDIA GPU");
    }
    check_products(&gpu);
    check_solving(&gpu);
    check_logits(&gpu);
    open_hessian(&H, &gpu);
    int faults = 0;
    for (tensor_type type = 0; type < TYPE_LIMIT; type++) {
        static uint8_t blocks[2 * ROWS * COLUMNS];
        if (!quant_grid(type))
            continue;
        assert_ok(try_rounding(the.weights, (gptq_job){.H = &H, .type = type}, blocks, &err), &err);
        matrix_view back = matrix_new(&H.mem, ROWS, COLUMNS);
        algebra_decode(&gpu, back, type, blocks, false);
        const float *values = matrix_read(&H.mem, back), *stored = decoded(type, blocks);
        for (int i = 0; i < ROWS * COLUMNS; i++)
            require(fabsf(values[i] - stored[i]) < 1e-6f);
        double ratio = output_error(the.weights, stored) /
                       output_error(the.weights, rounded(the.weights, (gptq_job){.type = type}));
        print_message("%s: %.3f of the CPU's error\n", type_name(type), ratio);
        faults += !(ratio < 1.07);
    }
    require(faults == 0);
    hessian_close(&H);
    compute_close(&gpu);
}

static void a_stash_beyond_the_hosts_room_lies_in_a_file_without_a_name(void **state) {
    (void)state;
    compute c;
    error err;
    assert_ok(compute_open(&c, &(backend_options){.device = DEVICE_CPU, .threads = 1}, &err), &err);
    device_arena mem = {.on = &c};
    c.host_room = 0;
    c.spill_folder = "/tmp";
    float *kept = stash_take(&mem, sizeof(float[SAMPLES]));
    compute_copy(&c, kept, ones(), sizeof(float[SAMPLES]));
    assert_ok(compute_check(&c, &err), &err);
    assert_memory_equal(kept, ones(), sizeof(float[SAMPLES]));
    c.spill_folder = "/no/such/folder";
    require(!stash_take(&mem, 1));
    assert_fails(compute_check(&c, &err), &err, "/no/such/folder");
    device_arena_free(&mem);
    require(c.host_room == 0);
    compute_close(&c);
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
        cmocka_unit_test(rows_make_up_for_each_other_as_predicted_unless_the_text_differs),
        cmocka_unit_test(products_and_solving_are_right_on_every_tier),
        cmocka_unit_test(logits_give_the_fisher_information_and_the_kl),
        cmocka_unit_test(a_gpu_computes_and_rounds_as_the_cpu_does),
        cmocka_unit_test(a_stash_beyond_the_hosts_room_lies_in_a_file_without_a_name),
        cmocka_unit_test(a_hessian_survives_dead_inputs_and_refuses_nan),
        cmocka_unit_test(allocation_fits_and_is_as_good_as_exhaustive_search),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
