/* Every vector kernel against its plain C twin, bit for bit, and the twins against double arithmetic. */
#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cpu/matmul.h"
#include "backend/cpu/pack.h"
#include "base/arena.h"
#include "base/half.h"
#include "bf16.h"
#include "quant/coded.h"
#include "quant/quant.h"
#include "random_model.h"

static arena mem;
static uint64_t seed = 1;

#define FOR_EACH_VECTOR_TIER(tier)                                                                           \
    for (isa id = ISA_C + 1; id < ISA_COUNT; id++)                                                           \
        for (const kernels *(tier) = isa_supported(id) ? kernels_for(id) : NULL; (tier); (tier) = NULL)

static void assert_same(const void *got, const void *expected, size_t size, isa tier, const char *what) {
    if (memcmp(got, expected, size) != 0)
        fail_msg("%s: the %s kernel differs from the C one", what, isa_name(tier));
}

static float *copy_of(const float *values, size_t count) {
    float *copy = (float *)arena_copy(&mem, values, count * sizeof *values);
    require(copy);
    return copy;
}

static float *run_matmul(const kernels *tier, const tensor *weights, const float *bias, const float *in,
                         int rows, bool mapped) {
    error err;
    cpu_context cpu = {tier, pool_create(1, &err)};
    matrix m;
    matrix_plan(&m, weights, tier);
    size_t size = matrices_place(&m, 1, mapped ? 0 : UINT64_MAX, NULL);
    if (size && m.rows % PANEL == 0 && weights->dims[0] % BLOCK == 0)
        assert_int_equal(size, weights->size); /* no type grows in memory */
    matrices_place(&m, 1, size, arena_alloc(&mem, size + 1, 1));
    assert_ok(cpu.workers && matrices_pack(&m, 1, tier, cpu.workers, &err), &err);
    operand x = {0};
    x.forms[m.form] = arena_alloc(&mem, (size_t)rows * m.blocks, form_bytes(m.form));
    projection part = {&m, bias, NULL};
    float *out = random_floats(&mem, &seed, (size_t)rows * m.rows, 1);
    row_plan plan = {.strips = ARENA_NEW(&mem, strip, rows)};
    row_plan_add(&plan, rows, 0);
    operand_begin(&x, &plan, &part, 1);
    operand_fill(&cpu, &x, in, (int)weights->dims[0], NULL, NULL);
    matmul_run(&cpu, &x, &part, 1, out, m.rows, false);
    pool_destroy(cpu.workers);
    return out;
}

/* Rounding an input to int8 moves it by at most half a step; without that, only f32 rounding is left. */
static void assert_near_exact(const float *out, const tensor *t, const float *bias, const float *in,
                              int rows) {
    size_t columns = t->dims[0], outputs = t->dims[1];
    float *weights = random_floats(&mem, &seed, columns * outputs, 1);
    quant_decode(t->type, t->data, weights, columns * outputs);
    for (size_t i = 0; i < rows * outputs; i++) {
        const float *w = weights + i % outputs * columns, *x = in + i / outputs * columns;
        double exact = bias[i % outputs], squares = 1e-3;
        for (size_t k = 0; k < columns; k++) {
            exact += (double)w[k] * x[k];
            squares += (double)w[k] * w[k];
        }
        if (!(fabs(out[i] - exact) <= sqrt(squares) * (quant_unpacker(t->type) ? 0.015 : 2e-5)))
            fail_msg("%s: output %zu is %g, not %g", type_name(t->type), i, out[i], exact);
    }
}

static void check_matmul(const tensor *weights, const float *in, int rows) {
    const float *bias = random_floats(&mem, &seed, weights->dims[1], 0.1f);
    const float *expected = run_matmul(&kernels_c, weights, bias, in, rows, false);
    assert_near_exact(expected, weights, bias, in, rows);
    FOR_EACH_VECTOR_TIER (tier) {
        for (int mapped = 0; mapped < 2; mapped++)
            assert_same(run_matmul(tier, weights, bias, in, rows, mapped), expected,
                        rows * weights->dims[1] * sizeof(float), id, type_name(weights->type));
    }
}

static void matmuls_of_every_type_match(void **state) {
    (void)state;
    static const int row_counts[] = {1, 2, 3, 7, 13, 32, STRIP - 3, STRIP + 6};
    for (int type = 0; type < TYPE_LIMIT; type++) {
        for (size_t i = 0; quant_can_decode(type) && i < COUNT_OF(row_counts); i++) {
            int block = type_layout_of(type)->block_values;
            int columns = block == 1 ? 77 : block * (block == SUPER_BLOCK ? 2 : 11), rows = row_counts[i];
            if (rows == 3) /* more than one piece of mapped weights */
                columns += 16 * SUPER_BLOCK;
            const tensor *weights = random_tensor(&mem, &seed, type, columns, i % 2 ? 37 : 64);
            check_matmul(weights, random_floats(&mem, &seed, (size_t)rows * columns, 1), rows);
        }
        arena_free(&mem);
    }
}

static void the_bf16_tile_only_rounds_its_inputs(void **state) {
    (void)state;
    if (!cpu_has_fast_bf16())
        skip_without_hardware("fast bf16 dot products");
#ifdef __x86_64__
    kernels paired = kernels_avx512vnni;
    kernels_use_pairs(&paired);
    for (int rows = 1; rows < STRIP + 6; rows++) {
        int columns = rows == 3 ? 17 * SUPER_BLOCK : 77, outputs = rows % 2 ? 37 : 64;
        const tensor *weights = random_tensor(&mem, &seed, TYPE_BF16, columns, outputs);
        float *in = random_floats(&mem, &seed, (size_t)rows * columns, 1);
        const float *got = run_matmul(&paired, weights, NULL, in, rows, rows % 3 == 0);
        for (int i = 0; i < rows * columns; i++)
            in[i] = bf16_to_f32(f32_to_bf16(in[i]));
        assert_same(got, run_matmul(&kernels_c, weights, NULL, in, rows, false),
                    (size_t)rows * outputs * sizeof *got, ISA_AVX512VNNI, "bf16 pairs");
        arena_free(&mem);
    }
#endif
}

/* The largest codes times the largest inputs is where a 16-bit running sum would overflow. */
static void extreme_codes_do_not_overflow(void **state) {
    (void)state;
    static const uint8_t fillers[] = {0xff, 0x7f, 0x80, 0x77, 0x00};
    enum {
        ROWS = 4
    };
    float in[ROWS * SUPER_BLOCK];
    for (int i = 0; i < ROWS * SUPER_BLOCK; i++) {
        /* The last two rows are just within the limit of a bounded block. */
        int row = i / SUPER_BLOCK,
            code = row < 2 || i % 16 == 0 || i % 16 == 2 ? 127 : (BOUNDED_SUM - 127) / 7;
        in[i] = (float)(row % 2 ? -code : code) / 127;
    }
    for (int type = 0; type < TYPE_LIMIT; type++) {
        for (size_t i = 0; quant_unpacker(type) && i < COUNT_OF(fillers); i++) {
            tensor *weights = random_tensor(&mem, &seed, type, SUPER_BLOCK, 3);
            fill_codes(weights, fillers[i]);
            check_matmul(weights, in, ROWS);
        }
    }
}

static void quantizing_matches(void **state) {
    (void)state;
    enum {
        BLOCKS = 40
    };
    float *in = random_floats(&mem, &seed, BLOCKS * BLOCK, 1);
    for (int i = 0; i < BLOCKS * BLOCK; i++) /* zeros, ties, then magnitudes from subnormal to huge */
        in[i] = i < BLOCK       ? 0
                : i < 2 * BLOCK ? (i == BLOCK ? 127 : (float)(i - 48) + 0.5f)
                                : ldexpf(in[i], i / BLOCK * 7 - 160);
    for (int i = 0; i < BLOCK; i++) /* too flat for a bounded block */
        in[(BLOCKS - 1) * BLOCK + i] = 100 - (float)i;
    for (int bounded = 0; bounded < 2; bounded++) {
        int8_block expected[BLOCKS], got[BLOCKS];
        kernels_c.quantize(in, BLOCKS, expected, 1, bounded);
        int magnitudes[BLOCKS][4] = {0};
        for (int i = 0; i < BLOCKS * BLOCK; i++) {
            const int8_block *b = &expected[i / BLOCK];
            assert_true(fabsf(b->scale * b->codes[i % BLOCK] - in[i]) <= 0.501f * b->scale + 1e-30f);
            int *sum = &magnitudes[i / BLOCK][i / 16 % 2 * 2 + i / 2 % 2];
            *sum += abs(b->codes[i % BLOCK]);
            assert_true(!bounded || *sum <= BOUNDED_SUM);
        }
        assert_int_equal(expected[1].codes[0], 127);
        assert_int_equal(expected[BLOCKS - 1].codes[0], bounded ? BOUNDED_CODE : 127);
        FOR_EACH_VECTOR_TIER (tier) {
            tier->quantize(in, BLOCKS, got, 1, bounded);
            assert_same(got, expected, sizeof got, id, "quantize");
        }
    }
}

static void expect_nan_kept(const kernels *tier, int at) {
    float *values = random_floats(&mem, &seed, BLOCK, 1);
    values[at] = NAN;
    int8_block rounded;
    tier->quantize(values, 1, &rounded, 1, at % 2);
    assert_true(isnan(rounded.scale));
    assert_true(isnan(tier->softmax(values, BLOCK).sum));
}

static void quantizing_and_softmax_keep_a_nan(void **state) {
    (void)state;
    for (int at = 0; at < BLOCK; at++) {
        expect_nan_kept(&kernels_c, at);
        FOR_EACH_VECTOR_TIER (tier)
            expect_nan_kept(tier, at);
    }
}

static void norms_match(void **state) {
    (void)state;
    for (int count = 1; count < 200; count += 9) {
        float *in = random_floats(&mem, &seed, count, 3), expected[200], got[200];
        norm how = {random_floats(&mem, &seed, count, 1), count % 4 < 2 ? in : NULL, 1e-5f,
                    .centered = count % 2};
        kernels_c.normalize(in, expected, count, &how);
        FOR_EACH_VECTOR_TIER (tier) {
            tier->normalize(in, got, count, &how);
            assert_same(got, expected, count * sizeof *got, id, "normalize");
        }
    }
}

static void activations_match(void **state) {
    (void)state;
    enum {
        COUNT = 1024
    };
    float *in = random_floats(&mem, &seed, COUNT, 8), *gates = random_floats(&mem, &seed, COUNT, 1);
    for (int i = 0; i < 64; i++)
        in[i] *= 100;
    for (activation function = ACTIVATION_SILU; function <= ACTIVATION_GELU_ERF; function++) {
        float *expected = copy_of(in, COUNT);
        kernels_c.activate(expected, function ? NULL : gates, COUNT, function);
        for (int i = 0; i < COUNT; i++) {
            double x = in[i], inner = sqrt(2 / M_PI) * (x + 0.044715 * x * x * x);
            double step = function == ACTIVATION_GELU_ERF ? erf(x / sqrt(2)) : tanh(inner);
            double exact = function ? 0.5 * x * (1 + step) : gates[i] * x / (1 + exp(-x));
            assert_true(fabs(expected[i] - exact) <= 1e-6 * (1 + fabs(exact)));
        }
        FOR_EACH_VECTOR_TIER (tier) {
            float *got = copy_of(in, COUNT);
            tier->activate(got, function ? NULL : gates, COUNT, function);
            assert_same(got, expected, COUNT * sizeof *got, id, "activate");
        }
    }
}

static uint16_t *random_halves(size_t count) {
    uint16_t *halves = ARENA_NEW(&mem, uint16_t, count);
    require(halves);
    for (size_t i = 0; i < count; i++)
        halves[i] = f32_to_f16(random_unit(&seed) - 0.5f);
    return halves;
}

static void attention_products_match(void **state) {
    (void)state;
    for (int round = 0; round < 44; round++) {
        product job = {.a_stride = PAGE_TOKENS,
                       .queries = 1 + round % 15,
                       .b_is_f16 = round % 2,
                       .first = round % 5,
                       .end = PAGE_TOKENS - round,
                       .width = BLOCK * (1 + round % 7),
                       .adds = round % 4 < 2};
        job.out_stride = job.width + 3;
        size_t count = (size_t)job.queries * job.out_stride, size = PAGE_TOKENS * (size_t)job.width;
        job.a = random_floats(&mem, &seed, (size_t)job.queries * PAGE_TOKENS, 1);
        job.next = job.b = job.b_is_f16 ? (void *)random_halves(size) : random_floats(&mem, &seed, size, 1);
        job.next_bytes = size;
        float *before = random_floats(&mem, &seed, count, 1), *expected = job.out = copy_of(before, count);
        kernels_c.multiply(&job);
        FOR_EACH_VECTOR_TIER (tier) {
            job.out = copy_of(before, count);
            tier->multiply(&job);
            assert_same(job.out, expected, count * sizeof(float), id, "multiply");
        }
    }
}

static void indexer_scores_match(void **state) {
    (void)state;
    for (int heads = 1; heads < 30; heads++) {
        const int size = BLOCK * (1 + heads % 3);
        const size_t keys = (size_t)size * PAGE_TOKENS;
        float expected[PAGE_TOKENS], scores[PAGE_TOKENS];
        indexing job = {{.a = random_floats(&mem, &seed, (size_t)heads * size, 1),
                         .a_stride = size,
                         .queries = heads,
                         .b = heads % 2 ? (void *)random_halves(keys) : random_floats(&mem, &seed, keys, 1),
                         .b_is_f16 = heads % 2,
                         .end = size,
                         .width = PAGE_TOKENS},
                        random_floats(&mem, &seed, (size_t)heads, 1),
                        expected};
        job.products.next = job.products.b;
        kernels_c.score_keys(&job);
        job.scores = scores;
        FOR_EACH_VECTOR_TIER (tier) {
            memset(scores, 1, sizeof scores);
            tier->score_keys(&job);
            assert_same(scores, expected, sizeof scores, id, "score_keys");
        }
    }
}

static void softmax_matches_and_ignores_hidden_scores(void **state) {
    (void)state;
    for (int round = 0; round < 16; round++) {
        int count = BLOCK * (round + 1);
        float *scores = random_floats(&mem, &seed, count, 8 * (float)round);
        for (int k = 0; k < count; k += round + 1)
            scores[k] = -INFINITY;
        float *weights = copy_of(scores, count);
        softmax_total expected = kernels_c.softmax(weights, count);
        double sum = 0;
        for (int k = 0; k < count; sum += weights[k++])
            assert_true(fabs(weights[k] - exp2((double)scores[k] - expected.max)) <=
                        (isfinite(scores[k]) ? 1e-6 : 0));
        assert_true(fabs(sum - expected.sum) < 1e-5 && (round ? sum >= 1 : sum == 0));
        FOR_EACH_VECTOR_TIER (tier) {
            float *values = copy_of(scores, count);
            softmax_total got = tier->softmax(values, count);
            assert_same(values, weights, count * sizeof(float), id, "softmax weights");
            assert_same(&got, &expected, sizeof got, id, "softmax total");
        }
    }
}

static void logistic_curves_match_and_keep_a_nan(void **state) {
    (void)state;
    enum {
        COUNT = 4 * BLOCK
    };
    const logistic_activation function = {2.0f / 30, 60, -30};
    float *in = random_floats(&mem, &seed, COUNT, 100);
    in[0] = NAN;
    float *expected = copy_of(in, COUNT);
    kernels_c.logistic(expected, COUNT, &function);
    assert_true(isnan(expected[0]));
    for (int i = 1; i < COUNT; i++)
        assert_true(fabs(expected[i] - 30 * tanh(in[i] / 30.0)) < 2e-5);
    FOR_EACH_VECTOR_TIER (tier) {
        float *got = copy_of(in, COUNT);
        tier->logistic(got, COUNT, &function);
        assert_true(isnan(got[0]));
        assert_same(got + 1, expected + 1, (COUNT - 1) * sizeof *got, id, "logistic");
    }
}

static void narrowing_matches_and_stays_finite(void **state) {
    (void)state;
    enum {
        COUNT = 8 * BLOCK
    };
    float *in = random_floats(&mem, &seed, COUNT, 1);
    for (int i = 0; i < COUNT; i++)
        in[i] = ldexpf(in[i], i / 4 - 32);
    uint16_t expected[COUNT], got[COUNT];
    kernels_c.narrow_f16(in, expected, COUNT);
    for (int i = 0; i < COUNT; i++)
        assert_true(isfinite(f16_to_f32(expected[i])));
    FOR_EACH_VECTOR_TIER (tier) {
        tier->narrow_f16(in, got, COUNT);
        assert_same(got, expected, sizeof got, id, "narrow");
    }
}

static void widening_matches(void **state) {
    (void)state;
    enum {
        BLOCKS = 3,
        COUNT = BLOCKS * BLOCK * PAGE_TOKENS
    };
    const uint16_t *halves = random_halves(COUNT);
    static float expected[2][COUNT], got[2][COUNT];
    kernels_c.widen_f16(halves, expected[0], COUNT);
    for (int form = 0; form < 4; form++) {
        coded_array in = {(const uint8_t *)halves, halves, BLOCKS, form % 2, form / 2};
        kernels_c.widen_codes(&in, expected[1]);
        FOR_EACH_VECTOR_TIER (tier) {
            tier->widen_f16(halves, got[0], COUNT);
            tier->widen_codes(&in, got[1]);
            assert_same(got, expected, sizeof got, id, "widen");
        }
    }
}

int main(void) {
    for (isa tier = ISA_C + 1; tier < ISA_COUNT; tier++)
        print_message("%s: %s\n", isa_name(tier),
                      isa_supported(tier) ? "checked" : "skipped, this CPU lacks it");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmuls_of_every_type_match),
        cmocka_unit_test(the_bf16_tile_only_rounds_its_inputs),
        cmocka_unit_test(extreme_codes_do_not_overflow),
        cmocka_unit_test(quantizing_matches),
        cmocka_unit_test(quantizing_and_softmax_keep_a_nan),
        cmocka_unit_test(norms_match),
        cmocka_unit_test(activations_match),
        cmocka_unit_test(attention_products_match),
        cmocka_unit_test(indexer_scores_match),
        cmocka_unit_test(softmax_matches_and_ignores_hidden_scores),
        cmocka_unit_test(logistic_curves_match_and_keep_a_nan),
        cmocka_unit_test(narrowing_matches_and_stays_finite),
        cmocka_unit_test(widening_matches),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    arena_free(&mem);
    return failed;
}
