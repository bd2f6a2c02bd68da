#include "grammar/schema/numbers.h"

#include <ctype.h>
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

number_limit limit_exclude(dfa_allocator alloc, number_limit limit, bool upper) {
    size_t size = limit.digits ? strlen(limit.digits) : 0;
    /* No number that we write is near a longer one. */
    char *text = size && size <= NUMBER_LENGTH_LIMIT + 1
                     ? arena_printf(alloc.mem, "-0%s", limit.digits + (limit.value < 0))
                     : NULL;
    if (!size || size > NUMBER_LENGTH_LIMIT + 1 || !budget_got(alloc.cost, text != NULL))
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
    /* In scientific notation, as the nearest double that keeps the limit: its significant digits, and the
     * sign and digits of its exponent, which has none if it is 0. */
    char mantissa[DBL_DECIMAL_DIG + 1], exponent[8];
    int exponent_sign;
    bool is_zero;
} limit_test;

static void spell_scientific(limit_test *test) {
    double value = (double)test->limit;
    if (test->upper ? value > test->limit : value < test->limit)
        value = nextafter(value, test->upper ? -INFINITY : INFINITY);
    value = fmin(fabs(value), DBL_MAX);
    char text[32];
    for (int decimals = 0; decimals < DBL_DECIMAL_DIG; decimals++) {
        snprintf(text, sizeof text, "%.*e", decimals, value);
        if (strtod(text, NULL) == value)
            break;
    }
    const char *c = text;
    for (size_t size = 0; *c != 'e'; c++)
        if (isdigit((uint8_t)*c))
            test->mantissa[size++] = *c;
    int exponent = (int)strtol(c + 1, NULL, 10);
    snprintf(test->exponent, sizeof test->exponent, "%.0d", abs(exponent) % 1000);
    test->exponent_sign = (exponent > 0) - (exponent < 0);
    test->is_zero = value == 0;
}

typedef enum number_phase {
    IN_WHOLE,
    IN_FRACTION,
    IN_EXPONENT,
} number_phase;

/* How a run of digits compares with one of the limit's, as far as it has been read. */
typedef struct digit_order {
    uint8_t position; /* counted only as far as it matters */
    int8_t order;
} digit_order;

/* The automaton's state. It has only bytes, and so no padding, as it is a key. */
typedef struct comparison {
    uint8_t phase;
    bool negative, negative_exponent;
    bool scientific;      /* there is one digit before the point, and it is not 0 */
    digit_order run;      /* of the digits of this phase */
    digit_order mantissa; /* of all digits before the exponent, while `scientific` holds */
} comparison;

static int8_t order_of(char digit, const char *digits, size_t position) {
    int wanted = position < strlen(digits) ? digits[position] : '0';
    return (int8_t)((digit > wanted) - (digit < wanted));
}

/* For digits that are aligned at the left, as after a point. */
static void step_left_aligned(digit_order *now, char digit, const char *digits) {
    if (!now->order)
        now->order = order_of(digit, digits, now->position);
    now->position = now->order ? 0 : now->position + (now->position < strlen(digits));
}

static int left_aligned_order(digit_order now, const char *digits) {
    return !now.order && now.position < strlen(digits) ? -1 : now.order;
}

/* For the digits of an integer, which are counted up to `most`. */
static void step_integer(digit_order *now, char digit, const char *digits, size_t most) {
    if (!now->order)
        now->order = order_of(digit, digits, now->position);
    now->position += now->position <= MAX(strlen(digits), most);
    if (now->position > strlen(digits))
        now->order = 1;
}

static int integer_order(digit_order now, const char *digits) {
    return now.position < strlen(digits) ? -1 : now.order;
}

static int magnitude_order(const limit_test *test, comparison now) {
    if (now.phase == IN_WHOLE)
        now.run = (digit_order){.order = (int8_t)integer_order(now.run, test->digits.whole)};
    if (now.phase != IN_EXPONENT)
        return left_aligned_order(now.run, test->digits.fraction);
    int sign = !now.run.position ? 0 : now.negative_exponent ? -1 : 1;
    int order = sign != test->exponent_sign ? sign - test->exponent_sign
                                            : sign * integer_order(now.run, test->exponent);
    return test->is_zero ? 1 : order ? order : now.mantissa.order;
}

static bool passes(const limit_test *test, comparison now) {
    int order = test->limit != 0 && now.negative != (test->limit < 0) ? 1 : magnitude_order(test, now);
    order = now.negative ? -order : order;
    return test->upper ? order <= 0 : order >= 0;
}

static void step_digit(const limit_test *test, comparison *now, char digit) {
    if (now->phase == IN_EXPONENT) {
        if (digit != '0' || now->run.position)
            step_integer(&now->run, digit, test->exponent, 0);
        return;
    }
    if (now->phase == IN_FRACTION) {
        step_left_aligned(&now->run, digit, test->digits.fraction);
    } else {
        now->scientific = !now->run.position && digit != '0';
        step_integer(&now->run, digit, test->digits.whole, NUMBER_EXACT_DIGITS);
    }
    if (now->scientific)
        step_left_aligned(&now->mantissa, digit, test->mantissa);
    else
        now->mantissa = (digit_order){0};
}

/* False if no number goes on with this character. */
static bool step_comparison(const limit_test *test, comparison *now, char c) {
    comparison was = *now;
    switch (c) {
    case '+':
        return was.phase == IN_EXPONENT;
    case '-':
        *(was.phase == IN_EXPONENT ? &now->negative_exponent : &now->negative) = true;
        return was.phase != IN_FRACTION && !was.run.position;
    case '.':
        /* A reader rounds a number with a point to a double, which could carry a long one past the limit. */
        now->phase = IN_FRACTION;
        now->run = (digit_order){.order = (int8_t)integer_order(was.run, test->digits.whole)};
        return was.phase == IN_WHOLE && was.run.position <= NUMBER_EXACT_DIGITS;
    case 'E':
    case 'e':
        *now = (comparison){IN_EXPONENT, was.negative,
                            .mantissa.order = (int8_t)left_aligned_order(was.mantissa, test->mantissa)};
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

const dfa *numbers_within(dfa_allocator alloc, number_limit limit, bool upper) {
    limit_test test = {.limit = limit.value, .upper = upper};
    if (isinf(limit.value))
        return upper == (limit.value > 0) ? &dfa_everything : &dfa_nothing;
    if (limit.digits)
        snprintf(test.digits.whole, sizeof test.digits.whole, "%s", limit.digits + (limit.value < 0));
    else if (!budget_got(alloc.cost, spell(limit.value, &test.digits)))
        return NULL;
    spell_scientific(&test);
    return dfa_explore(alloc, &(comparison){0}, sizeof(comparison), explore_limit, &test);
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

enum {
    LARGEST_EXPONENT = 99,
    /* The automaton has a state for each remainder at each decimal, so a large step gets fewer decimals. */
    SMALL_STEP_UNITS = 1000,
    MANTISSA_DECIMALS = 9,
    FEW_MANTISSA_DECIMALS = 2,
};

typedef enum scientific_phase {
    AT_MANTISSA,
    AT_POINT,
    IN_DECIMALS,
    AT_SIGN,
    AT_EXPONENT,
    IN_SECOND_DIGIT,
    AT_NUMBER_END,
} scientific_phase;

/* A state's key. The exponent phases have only the range that the digits still to come may spell. */
typedef struct scientific {
    int32_t phase;
    int32_t remainder, decimals;
    int32_t least, most;
    int32_t accepts;
} scientific;

static void add_scientific(dfa_builder *builder, char c, scientific next) {
    dfa_add_edge(builder, c, c, &next, sizeof next);
}

/* The zeros that must follow digits with this remainder to make a multiple; past any exponent if none do. */
static int32_t zeros_needed(uint32_t remainder, uint32_t units) {
    int32_t zeros = 0;
    for (; remainder && zeros < NUMBER_EXACT_DIGITS; zeros++)
        remainder = remainder * 10 % units;
    return remainder ? 2 * LARGEST_EXPONENT : zeros;
}

static void explore_mantissa(dfa_builder *builder, scientific now, const number_step *step) {
    int32_t units = (int32_t)step->units, decimals = (int32_t)step->decimals;
    if (now.phase == AT_MANTISSA)
        add_scientific(builder, '-', now);
    if (now.phase == AT_POINT)
        add_scientific(builder, '.', (scientific){IN_DECIMALS, .remainder = now.remainder});
    bool has_room = now.decimals < (units <= SMALL_STEP_UNITS ? MANTISSA_DECIMALS : FEW_MANTISSA_DECIMALS);
    for (int digit = now.phase == AT_MANTISSA; digit < 10 && now.phase != AT_POINT && has_room; digit++)
        add_scientific(builder, (char)('0' + digit),
                       (scientific){now.phase == AT_MANTISSA ? AT_POINT : IN_DECIMALS,
                                    .remainder = (now.remainder * 10 + digit) % units,
                                    .decimals = now.decimals + (now.phase == IN_DECIMALS)});
    /* Unless every integer is a multiple, the number must be an exact double. It is if its digits times the
     * power of 5 fit 53 bits, and a digit takes 10/3 bits and a factor of 5 takes 7/3. */
    int32_t most = zeros_needed(1 % step->units, step->units) <= decimals ? LARGEST_EXPONENT
                                                                          : (49 - now.decimals) * 3 / 7;
    int32_t least = now.decimals - decimals + zeros_needed((uint32_t)now.remainder, step->units);
    for (const char *c = "Ee"; *c && now.phase != AT_MANTISSA && least <= most; c++)
        add_scientific(builder, *c, (scientific){AT_SIGN, .least = least, .most = most});
}

static void explore_exponent(dfa_builder *builder, scientific now) {
    if (now.phase == AT_SIGN) {
        add_scientific(builder, '+', (scientific){AT_EXPONENT, .least = MAX(now.least, 0), .most = now.most});
        add_scientific(builder, '-', (scientific){AT_EXPONENT, .most = MAX(-now.least, -1)});
    }
    for (int digit = 0; digit < 10 && now.phase != AT_NUMBER_END; digit++) {
        scientific next = {AT_NUMBER_END, .accepts = digit >= now.least && digit <= now.most};
        if (now.phase != IN_SECOND_DIGIT) {
            next.phase = IN_SECOND_DIGIT;
            next.least = MIN(MAX(now.least - 10 * digit, 0), 10);
            next.most = MIN(MAX(now.most - 10 * digit, -1), 9);
        }
        add_scientific(builder, (char)('0' + digit), next);
    }
}

/* Multiples that have one digit before the point and an exponent, as Python prints small and large ones. */
static bool explore_scientific(dfa_builder *builder, const void *key, size_t size, void *context) {
    (void)size;
    scientific now = *(const scientific *)key;
    if (now.phase < AT_SIGN)
        explore_mantissa(builder, now, context);
    else
        explore_exponent(builder, now);
    return now.accepts;
}

const dfa *numbers_in_step(dfa_allocator alloc, number_step step, bool with_exponents) {
    if (!step.units)
        return &dfa_everything;
    if (!budget_require(alloc.cost, step.units <= STEP_UNITS_LIMIT))
        return NULL;
    const dfa *plain = dfa_explore(alloc, &(division){.decimals = -1}, sizeof(division), explore_step, &step);
    if (!with_exponents)
        return plain;
    return dfa_unite(alloc, plain,
                     dfa_explore(alloc, &(scientific){0}, sizeof(scientific), explore_scientific, &step));
}
