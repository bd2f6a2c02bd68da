#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu.h"
#include "base/half.h"
#include "base/util.h"
#include "bf16.h"
#include "quant/quant.h"

/* More rows than the widest vector has lanes, and a count of blocks that fills no vector. */
enum {
    ROWS = 19,
    COLUMNS = 768,
    COUNT = ROWS * COLUMNS
};

static float values[COUNT], importance[COLUMNS];

/* False if this CPU lacks the tier. */
static bool use_tier(isa tier) {
    setenv("INGOT_ISA", isa_name(tier), 1);
    return isa_active() == tier;
}

static int use_best_tier(void **state) {
    (void)state;
    return unsetenv("INGOT_ISA");
}

static void fill_smooth(void) {
    uint64_t seed = 1;
    for (int i = 0; i < COUNT; i++)
        values[i] = (random_unit(&seed) + random_unit(&seed) + random_unit(&seed) - 1.5f) * 0.05f;
    for (int i = 0; i < COLUMNS; i++)
        importance[i] = 0.5f + random_unit(&seed);
}

/* Blocks of every magnitude that a float has, with zero, constant and tied groups among them. */
static void fill_awkward(void) {
    fill_smooth();
    uint64_t seed = 2;
    for (int i = 0; i < COUNT; i++) {
        uint64_t group_kind = mix64(i / 32) % 8;
        int block = i / 256, exponent = block % 2 ? 0 : block * 5 - 150;
        float v = group_kind == 0 ? 0 : group_kind == 1 ? -0.03f : values[i];
        values[i] = ldexpf(group_kind == 2 ? roundf(v * 64) / 64 : v, exponent);
    }
    for (int i = 0; i < COLUMNS / 2; i++)
        importance[i] = random_unit(&seed) < 0.9f ? 0 : importance[i];
}

/* The blocks start at the result's second byte, an odd address, and end where the allocation does. */
static uint8_t *encoded(tensor_type type, const float *weights, size_t rows_a_call) {
    size_t row_bytes = type_row_bytes(type, COLUMNS);
    uint8_t *out = malloc(1 + ROWS * row_bytes);
    require(out);
    memset(out, (int)rows_a_call, 1 + ROWS * row_bytes); /* so that a byte left unwritten differs */
    for (size_t row = 0; row < ROWS; row += rows_a_call)
        quant_encode(type, values + row * COLUMNS, out + 1 + row * row_bytes, MIN(rows_a_call, ROWS - row),
                     COLUMNS, weights);
    return out;
}

static void assert_same_everywhere(tensor_type type, const float *weights) {
    require(use_tier(ISA_C));
    uint8_t *expected = encoded(type, weights, 4);
    for (int tier = 0; tier < ISA_COUNT; tier++) {
        if (!use_tier(tier))
            continue;
        uint8_t *actual = encoded(type, weights, ROWS);
        if (memcmp(actual + 1, expected + 1, ROWS * type_row_bytes(type, COLUMNS)) != 0)
            fail_msg("%s differs on %s", type_name(type), isa_name(tier));
        free(actual);
    }
    free(expected);
}

static void bytes_depend_on_neither_tier_nor_batch(void **state) {
    (void)state;
    fill_awkward();
    for (int type = 0; type < TYPE_LIMIT; type++) {
        if (quant_can_encode(type)) {
            assert_same_everywhere(type, NULL);
            assert_same_everywhere(type, importance);
        }
    }
}

/* The root of the squared error over the squared values, both weighted by `importance`. */
static double round_trip_error(tensor_type type, const float *weights) {
    static float decoded[COUNT];
    uint8_t *blocks = encoded(type, weights, ROWS);
    quant_decode(type, blocks + 1, decoded, COUNT);
    free(blocks);
    double miss = 0, total = 0;
    for (int i = 0; i < COUNT; i++) {
        miss += importance[i % COLUMNS] * pow(decoded[i] - values[i], 2);
        total += importance[i % COLUMNS] * pow(values[i], 2);
    }
    return sqrt(miss / total);
}

static void each_bit_halves_the_error(void **state) {
    (void)state;
    static const struct {
        tensor_type type;
        int bits;
    } cases[] = {
        {TYPE_Q2_K, 2},   {TYPE_Q3_K, 3},   {TYPE_Q4_0, 4},  {TYPE_Q4_1, 4},  {TYPE_Q4_K, 4},
        {TYPE_IQ4_NL, 4}, {TYPE_IQ4_XS, 4}, {TYPE_Q5_0, 5},  {TYPE_Q5_1, 5},  {TYPE_Q5_K, 5},
        {TYPE_Q6_K, 6},   {TYPE_Q8_0, 8},   {TYPE_IQ1_S, 1}, {TYPE_IQ1_M, 1}, {TYPE_IQ2_XXS, 2},
        {TYPE_IQ2_XS, 2}, {TYPE_IQ2_S, 2},  {TYPE_IQ3_S, 3},
    };
    fill_smooth();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        double plain = ldexp(round_trip_error(cases[i].type, NULL), cases[i].bits);
        double weighted = ldexp(round_trip_error(cases[i].type, importance), cases[i].bits);
        if (!(plain < 1.5 && weighted < 1.5))
            fail_msg("%s: %g and %g", type_name(cases[i].type), plain, weighted);
    }
}

static bool ignores_importance(tensor_type type) {
    return type == TYPE_Q8_0 || type == TYPE_MXFP4 || type == TYPE_Q2_0 || type == TYPE_TQ1_0 ||
           type == TYPE_TQ2_0;
}

static void ternary_types_store_ternary_values_exactly(void **state) {
    (void)state;
    static float decoded[COUNT];
    const tensor_type types[] = {TYPE_Q2_0, TYPE_TQ1_0, TYPE_TQ2_0};
    for (int i = 0; i < COUNT; i++)
        values[i] = (float)((int)(mix64(i) % 3) - 1) * (float)(1 + (i >> 8)) / 64;
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        uint8_t *blocks = encoded(types[i], NULL, ROWS);
        quant_decode(types[i], blocks + 1, decoded, COUNT);
        free(blocks);
        assert_memory_equal(decoded, values, sizeof values);
    }
}

static void importance_lowers_the_error_where_it_is_high(void **state) {
    (void)state;
    fill_smooth();
    for (int i = 0; i < COLUMNS; i += 8)
        importance[i] = 100;
    for (int type = 0; type < TYPE_LIMIT; type++)
        if (quant_can_encode(type) && type_layout_of(type)->block_values > 1 && !ignores_importance(type))
            require(round_trip_error(type, importance) < 0.9 * round_trip_error(type, NULL));
}

static void assert_halves_match(tensor_type type, float (*widen)(uint16_t), uint16_t (*narrow)(float)) {
    enum {
        ALL = 0xffff
    }; /* not a multiple of any vector; the one left out is a NaN */
    static uint16_t halves[ALL];
    static float wide[ALL];
    for (int i = 0; i < ALL; i++)
        halves[i] = i;
    quant_decode(type, halves, wide, ALL);
    for (int i = 0; i < ALL; i++)
        require(isnan(widen(i)) ? isnan(wide[i]) : float_bits(wide[i]) == float_bits(widen(i)));
    /* Each half, each tie between two, and the floats on either side of the tie. */
    for (int variant = 0; variant < 4; variant++) {
        for (int i = 0; i < ALL; i++) {
            float next = isinf(widen(i + 1)) ? 2.0 * widen(i) - widen(i - 1) : widen(i + 1);
            float tie = (float)(((double)widen(i) + next) / 2);
            wide[i] = variant == 3 ? widen(i) : float_from_bits(float_bits(tie) + variant - 1);
        }
        quant_encode(type, wide, halves, 1, ALL, NULL);
        for (int i = 0; i < ALL; i++)
            require(isnan(wide[i]) ? isnan(widen(halves[i])) : halves[i] == narrow(wide[i]));
    }
}

static void halves_match_the_scalar_conversions(void **state) {
    (void)state;
    for (int tier = 0; tier < ISA_COUNT; tier++) {
        if (use_tier(tier)) {
            assert_halves_match(TYPE_F16, f16_to_f32, f32_to_f16);
            assert_halves_match(TYPE_BF16, bf16_to_f32, f32_to_bf16);
        }
    }
}

static void finds_a_nan_or_infinity_at_any_place(void **state) {
    (void)state;
    const float bad[] = {NAN, -NAN, INFINITY, -INFINITY};
    float row[37] = {0x1.fffffep127f, -0x1.fffffep127f, 0x1p-149f, -0.0f};
    for (int tier = 0; tier < ISA_COUNT; tier++) {
        if (!use_tier(tier))
            continue;
        for (size_t i = 0; i < COUNT_OF(row) * COUNT_OF(bad); i++) {
            size_t at = i / COUNT_OF(bad);
            float kept = row[at];
            row[at] = bad[i % COUNT_OF(bad)];
            require(quant_all_finite(row, at) && !quant_all_finite(row, COUNT_OF(row)));
            row[at] = kept;
        }
    }
}

/* A file may hold any bytes. The sanitizers watch the reads here. */
static void any_block_decodes_to_exactly_its_values(void **state) {
    (void)state;
    const uint32_t untouched = 0x7fedcba9; /* a NaN that no f16 scale gives */
    uint64_t seed = 3;
    for (int type = 0; type < TYPE_LIMIT; type++) {
        if (!quant_can_decode(type))
            continue;
        size_t size = type_row_bytes(type, COLUMNS);
        uint8_t *blocks = malloc(size + 1);
        require(blocks);
        for (int round = 0; round < 16; round++) {
            for (size_t i = 0; i <= size; i++)
                blocks[i] = round ? random_next(&seed) : 0xff;
            for (int i = 0; i <= COLUMNS; i++)
                values[i] = float_from_bits(untouched);
            quant_decode(type, blocks + 1, values, COLUMNS);
            for (int i = 0; i <= COLUMNS; i++)
                require((float_bits(values[i]) == untouched) == (i == COLUMNS));
        }
        free(blocks);
    }
}

/* The values that the OCP's 8-bit float specification lists for E4M3, and each code of q2_0. */
static void f8_e4m3_and_q2_0_decode_to_known_values(void **state) {
    (void)state;
    const uint8_t bytes[] = {0x00, 0x01, 0x07, 0x08, 0x38, 0x7e, 0x80, 0xb9, 0xfe, 0x7f, 0xff};
    const float expected[] = {0, 0x1p-9f, 0.875f * 0x1p-6f, 0x1p-6f, 1, 448, -0.0f, -1.125f, -448};
    quant_decode(TYPE_F8_E4M3, bytes, values, sizeof bytes);
    assert_memory_equal(values, expected, sizeof expected);
    require(isnan(values[9]) && isnan(values[10]));
    const uint8_t block[18] = {0x00, 0x38, 0xe4, [17] = 0xc0}; /* d is 0.5 */
    quant_decode(TYPE_Q2_0, block, values, 64);
    assert_memory_equal(values, ((float[]){-0.5f, 0, 0.5f, 1, -0.5f}), 5 * sizeof(float));
    require(values[62] == -0.5f && values[63] == 1);
}

static void refuses_other_types(void **state) {
    (void)state;
    const int numbers[] = {TYPE_I32, 4, 15, TYPE_LIMIT, 1000, -1};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        require(!quant_can_decode(numbers[i]) && !quant_can_encode(numbers[i]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(bytes_depend_on_neither_tier_nor_batch, use_best_tier),
        cmocka_unit_test(each_bit_halves_the_error),
        cmocka_unit_test(ternary_types_store_ternary_values_exactly),
        cmocka_unit_test(importance_lowers_the_error_where_it_is_high),
        cmocka_unit_test_teardown(halves_match_the_scalar_conversions, use_best_tier),
        cmocka_unit_test_teardown(finds_a_nan_or_infinity_at_any_place, use_best_tier),
        cmocka_unit_test(any_block_decodes_to_exactly_its_values),
        cmocka_unit_test(f8_e4m3_and_q2_0_decode_to_known_values),
        cmocka_unit_test(refuses_other_types),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
