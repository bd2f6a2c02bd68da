#include "support.h"

#include <math.h>

#include "base/half.h"
#include "bf16.h"

typedef struct format {
    float (*widen)(uint16_t);
    uint16_t (*narrow)(float);
    int mantissa_bits, bias;
    uint16_t infinity;
} format;

static const format f16 = {f16_to_f32, f32_to_f16, 10, 15, 0x7c00};
static const format bf16 = {bf16_to_f32, f32_to_bf16, 7, 127, 0x7f80};

/* By the definition; the bits of infinity give the power of two that follows the largest value. */
static double magnitude(const format *type, int bits) {
    int exponent = bits >> type->mantissa_bits, mantissa = bits & ((1 << type->mantissa_bits) - 1);
    if (exponent)
        mantissa += 1 << type->mantissa_bits;
    return ldexp(mantissa, (exponent ? exponent : 1) - type->bias - type->mantissa_bits);
}

static void every_value_and_every_tie_is_exact(void **state) {
    const format *type = *state;
    for (int bits = 0; bits <= 0xffff; bits++) {
        int rest = bits & 0x7fff;
        if (rest >= type->infinity)
            continue;
        double sign = bits & 0x8000 ? -1 : 1;
        float value = (float)(sign * magnitude(type, rest));
        float tie = (float)(sign * (magnitude(type, rest) + magnitude(type, rest + 1)) / 2);
        assert_int_equal(float_bits(type->widen(bits)), float_bits(value));
        assert_int_equal(type->narrow(value), bits);
        assert_int_equal(type->narrow(nextafterf(tie, 0)), bits);
        assert_int_equal(type->narrow(tie), bits + (bits & 1));
        assert_int_equal(type->narrow(nextafterf(tie, tie * INFINITY)), bits + 1);
    }
}

static void infinities_and_nans_stay_so(void **state) {
    const format *type = *state;
    assert_true(type->widen(type->infinity) == INFINITY);
    assert_int_equal(type->narrow(-INFINITY), type->infinity | 0x8000);
    for (int bits = type->infinity + 1; bits < 0x8000; bits++)
        assert_true(isnan(type->widen(type->narrow(type->widen(bits)))));
    assert_true(isnan(type->widen(type->narrow(float_from_bits(0x7f800001)))));
    assert_true(isnan(type->widen(type->narrow(float_from_bits(0xffffffff)))));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_prestate(every_value_and_every_tie_is_exact, (void *)&f16),
        cmocka_unit_test_prestate(every_value_and_every_tie_is_exact, (void *)&bf16),
        cmocka_unit_test_prestate(infinities_and_nans_stay_so, (void *)&f16),
        cmocka_unit_test_prestate(infinities_and_nans_stay_so, (void *)&bf16),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
