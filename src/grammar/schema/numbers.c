#include "grammar/schema/numbers.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/util.h"

number_limit limit_of(const json_t *number) {
    const char *digits = json_big_digits(number);
    if (digits)
        return (number_limit){fmaxl(-DBL_MAX, fminl(strtold(digits, NULL), DBL_MAX)), digits};
    if (json_is_integer(number))
        return (number_limit){.value = (long double)json_integer_value(number)};
    return (number_limit){.value = json_real_value(number)};
}

int limit_compare(number_limit a, number_limit b) {
    if (a.value != b.value || (!a.digits && !b.digits))
        return (a.value > b.value) - (a.value < b.value);
    char spelled[DBL_MAX_10_EXP + 3] = "";
    if (!a.digits || !b.digits)
        snprintf(spelled, sizeof spelled, "%.0Lf", a.value);
    return compare_decimal_integers(a.digits ? a.digits : spelled, b.digits ? b.digits : spelled);
}

static long double number_above(long double limit) {
    if (fabsl(limit) < 0x1p53L)
        return nextafter((double)limit, INFINITY);
    return fmaxl(limit + 1, nextafterl(limit, INFINITY));
}

number_limit limit_exclude(workshop shop, number_limit limit, bool upper) {
    size_t size = limit.digits ? strlen(limit.digits) : 0;
    /* No number that we write is near a longer one. */
    char *text = size && size <= NUMBER_LENGTH_LIMIT + 1
                     ? arena_printf(shop.mem, "-0%s", limit.digits + (limit.value < 0))
                     : NULL;
    if (!size || size > NUMBER_LENGTH_LIMIT + 1 || !budget_got(shop.cost, text != NULL))
        return (number_limit){.value = upper ? -number_above(-limit.value) : number_above(limit.value)};
    bool grows = upper == (limit.value < 0);
    char *digit = text + strlen(text) - 1;
    for (; *digit == (grows ? '9' : '0'); digit--)
        *digit = grows ? '0' : '9';
    *digit += grows ? 1 : -1;
    text += strspn(text, "-0");
    if (limit.value < 0)
        *--text = '-';
    return (number_limit){strtold(text, NULL), text};
}

/* A magnitude without an exponent, cut off where no number that we write reaches. */
typedef struct decimal {
    char whole[NUMBER_LENGTH_LIMIT + 2], fraction[NUMBER_LENGTH_LIMIT + 2];
} decimal;

/* A fraction gets the shortest digits that read back as the same double: those that its author wrote. */
static bool spell(long double value, decimal *out) {
    *out = (decimal){0};
    value = fabsl(value);
    if (value == floorl(value)) {
        snprintf(out->whole, sizeof out->whole, "%.0Lf", value);
        return true;
    }
    buffer text = {0};
    json_write_real(&text, (double)value);
    const char *digits = buffer_text(&text), *exponent = strchr(digits, 'e');
    size_t whole = exponent ? 0 : strcspn(digits, "."), size = 0;
    snprintf(out->whole, sizeof out->whole, "%.*s", (int)MAX(whole, 1), exponent ? "0" : digits);
    for (long zeros = exponent ? -strtol(exponent + 1, NULL, 10) - 1 : 0; zeros && size < NUMBER_LENGTH_LIMIT;
         zeros--)
        out->fraction[size++] = '0';
    for (const char *c = digits + whole; *c && c != exponent && size <= NUMBER_LENGTH_LIMIT; c++)
        if (*c != '.')
            out->fraction[size++] = *c;
    bool ok = !text.failed;
    buffer_free(&text);
    return ok;
}

bool step_from_number(long double value, number_step *step) {
    decimal digits;
    if (value <= 0 || value > STEP_UNITS_LIMIT || !spell(value, &digits))
        return false;
    step->decimals = (uint32_t)strlen(digits.fraction);
    long double units = roundl(value * powl(10, step->decimals));
    step->units = (uint32_t)fminl(units, STEP_UNITS_LIMIT);
    return units <= STEP_UNITS_LIMIT && step->decimals < NUMBER_EXACT_DIGITS - 2;
}

number_step step_combine(number_step a, number_step b) {
    if (!a.units || !b.units)
        return a.units ? a : b;
    if (a.decimals < b.decimals)
        return step_combine(b, a);
    /* The smallest multiple of b that a divides. */
    uint64_t scaled = b.units, x = a.units;
    for (uint32_t i = b.decimals; i < a.decimals; i++)
        scaled = scaled * 10 % a.units;
    while (scaled) {
        uint64_t remainder = x % scaled;
        x = scaled;
        scaled = remainder;
    }
    return (number_step){(uint32_t)MIN(a.units / x * b.units, UINT32_MAX), b.decimals};
}

typedef struct limit_test {
    long double limit;
    bool upper;
    decimal digits;
} limit_test;

typedef enum number_phase {
    IN_WHOLE,
    IN_FRACTION,
    IN_EXPONENT,
    PASSED, /* an exponent of two digits that keeps the limit */
} number_phase;

/* How the digits so far compare with the limit's. Bytes only, as it is a key. */
typedef struct comparison {
    uint8_t phase;
    bool negative;
    bool scientific;  /* one digit before the point and that not 0, so that an exponent gives the decade */
    uint8_t position; /* digits read in this phase, as far as they matter */
    int8_t order;     /* of the magnitudes */
    int8_t exponent_sign, exponent;
} comparison;

static int whole_order(const limit_test *test, comparison now) {
    size_t size = strlen(test->digits.whole);
    return now.position == size ? now.order : now.position < size ? -1 : 1;
}

/* An exponent is allowed only where its whole decade keeps the limit. */
static bool decade_passes(const limit_test *test, comparison now, int exponent) {
    long double near = powl(10, now.exponent_sign < 0 ? -exponent : exponent) * 0.999L, far = near * 10.02L;
    long double lowest = now.negative ? -far : near, highest = now.negative ? -near : far;
    return test->upper ? highest <= test->limit : lowest >= test->limit;
}

static bool passes(const limit_test *test, comparison now) {
    if (now.phase >= IN_EXPONENT)
        return now.phase == PASSED || (now.position && decade_passes(test, now, now.exponent));
    int order = now.phase == IN_WHOLE ? whole_order(test, now) : now.order;
    if (!order && (now.phase == IN_WHOLE ? 0 : now.position) < strlen(test->digits.fraction))
        order = -1;
    if (test->limit != 0 && now.negative != (test->limit < 0))
        order = 1;
    order = now.negative ? -order : order;
    return test->upper ? order <= 0 : order >= 0;
}

static bool step_exponent(const limit_test *test, comparison *now, char c) {
    if (c == '+' || c == '-') {
        now->exponent_sign = c == '-' ? -1 : 0;
        return !now->position;
    }
    if (c < '0' || c > '9')
        return false;
    if (!now->position++) {
        now->exponent = (int8_t)(c - '0');
        return true;
    }
    bool passed = decade_passes(test, *now, now->exponent * 10 + c - '0');
    *now = (comparison){.phase = PASSED};
    return passed;
}

static void step_digit(const limit_test *test, comparison *now, char c) {
    const char *digits = now->phase == IN_WHOLE ? test->digits.whole : test->digits.fraction;
    size_t size = strlen(digits);
    int wanted = now->position < size ? digits[now->position] : '0';
    if (!now->order)
        now->order = (int8_t)((c > wanted) - (c < wanted));
    if (now->phase == IN_FRACTION) {
        now->position = now->order ? 0 : now->position + (now->position < size);
        return;
    }
    now->scientific = !now->position && c != '0';
    now->position += now->position <= MAX(size, (size_t)NUMBER_EXACT_DIGITS);
    if (now->position > size)
        now->order = 1;
}

static bool step_comparison(const limit_test *test, comparison *now, char c) {
    if (now->phase >= IN_EXPONENT)
        return now->phase == IN_EXPONENT && step_exponent(test, now, c);
    comparison was = *now;
    switch (c) {
    case '+':
        return false;
    case '-':
        now->negative = true;
        return was.phase == IN_WHOLE && !was.position;
    case '.':
        /* A reader rounds a number with a point to a double, which could carry a long one past the limit. */
        *now =
            (comparison){IN_FRACTION, was.negative, was.scientific, .order = (int8_t)whole_order(test, was)};
        return was.phase == IN_WHOLE && was.position <= NUMBER_EXACT_DIGITS;
    case 'E':
    case 'e':
        *now = (comparison){.phase = IN_EXPONENT, .negative = was.negative};
        return was.scientific;
    default:
        step_digit(test, now, c);
        return true;
    }
}

static bool explore_limit(dfa_builder *builder, const void *key, size_t size, void *context) {
    for (const char *c = "+-.0123456789Ee"; *c; c++) {
        comparison next = *(const comparison *)key;
        if (step_comparison(context, &next, *c))
            dfa_add_edge(builder, *c, *c, &next, size);
    }
    return passes(context, *(const comparison *)key);
}

const dfa *numbers_within(workshop shop, number_limit limit, bool upper) {
    limit_test test = {.limit = limit.value, .upper = upper};
    if (isinf(limit.value))
        return upper == (limit.value > 0) ? &dfa_everything : &dfa_nothing;
    if (limit.digits)
        snprintf(test.digits.whole, sizeof test.digits.whole, "%s", limit.digits + (limit.value < 0));
    else if (!budget_got(shop.cost, spell(limit.value, &test.digits)))
        return NULL;
    return dfa_explore(shop, &(comparison){0}, sizeof(comparison), explore_limit, &test);
}

typedef struct division {
    uint32_t remainder;
    int32_t decimals; /* read so far; -1 before the point */
} division;

static bool explore_step(dfa_builder *builder, const void *key, size_t size, void *context) {
    const number_step *step = context;
    division now = *(const division *)key;
    if (now.decimals < 0) {
        dfa_add_edge(builder, '-', '-', &now, size);
        dfa_add_edge(builder, '.', '.', &(division){now.remainder, 0}, size);
    }
    if (now.decimals == (int32_t)step->decimals)
        dfa_add_edge(builder, '0', '0', &now, size);
    for (int digit = 0; digit < 10 && now.decimals < (int32_t)step->decimals; digit++) {
        division next = {(now.remainder * UINT64_C(10) + digit) % step->units,
                         now.decimals + (now.decimals >= 0)};
        dfa_add_edge(builder, '0' + digit, '0' + digit, &next, size);
    }
    uint64_t remainder = now.remainder;
    for (uint32_t i = MAX(now.decimals, 0); i < step->decimals; i++)
        remainder = remainder * 10 % step->units;
    return !remainder;
}

const dfa *numbers_in_step(workshop shop, number_step step) {
    if (!step.units)
        return &dfa_everything;
    if (!budget_require(shop.cost, step.units <= STEP_UNITS_LIMIT))
        return NULL;
    return dfa_explore(shop, &(division){.decimals = -1}, sizeof(division), explore_step, &step);
}
