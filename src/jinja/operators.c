#include "jinja/operators.h"

#include <math.h>

#include "base/util.h"
#include "jinja/builtins.h"
#include "jinja/interpreter.h"
#include "jinja/print.h"

static bool checked_power(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent /= 2)
        if ((exponent % 2 && !checked_mul(*result, base, result)) ||
            (exponent > 1 && !checked_mul(base, base, &base)))
            return false;
    return true;
}

/* False on overflow. Division rounds down, as in Python. */
static bool integer_arithmetic(operator_kind op, int64_t a, int64_t b, int64_t *result) {
    switch (op) {
    case OPERATOR_ADD:
        return checked_add(a, b, result);
    case OPERATOR_SUBTRACT:
        return !__builtin_sub_overflow(a, b, result);
    case OPERATOR_MULTIPLY:
        return checked_mul(a, b, result);
    case OPERATOR_POWER:
        return checked_power(a, b, result);
    default:
        if (b == -1) /* the one quotient that can overflow */
            return checked_mul(a, op == OPERATOR_MODULO ? 0 : b, result);
        bool adjust = a % b && (a < 0) != (b < 0);
        *result = op == OPERATOR_MODULO ? a % b + (adjust ? b : 0) : a / b - adjust;
        return true;
    }
}

static double real_modulo(double a, double b) {
    double rest = fmod(a, b);
    return rest == 0 ? copysign(0, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static double real_arithmetic(operator_kind op, double a, double b) {
    switch (op) {
    case OPERATOR_ADD:
        return a + b;
    case OPERATOR_SUBTRACT:
        return a - b;
    case OPERATOR_MULTIPLY:
        return a * b;
    case OPERATOR_DIVIDE:
        return a / b;
    case OPERATOR_FLOOR_DIVIDE:
        return round((a - real_modulo(a, b)) / b);
    case OPERATOR_MODULO:
        return real_modulo(a, b);
    default:
        return pow(a, b);
    }
}

static value arithmetic(interpreter *rt, operator_kind op, value a, value b) {
    double x = value_need_number(rt, a), y = value_need_number(rt, b);
    bool divides = op == OPERATOR_DIVIDE || op == OPERATOR_FLOOR_DIVIDE || op == OPERATOR_MODULO;
    bool inverts = op == OPERATOR_POWER && y < 0;
    if ((divides && !value_truth(b)) || (inverts && x == 0))
        interpreter_fail(rt, "division by zero");
    if (a.kind == VALUE_REAL || b.kind == VALUE_REAL || op == OPERATOR_DIVIDE || inverts)
        return value_real(real_arithmetic(op, x, y));
    int64_t result;
    if (!integer_arithmetic(op, value_need_integer(rt, a), value_need_integer(rt, b), &result))
        interpreter_fail(rt, "an integer does not fit 64 bits");
    return value_int(result);
}

value value_negate(interpreter *rt, value v) {
    return arithmetic(rt, OPERATOR_MULTIPLY, v, value_int(-1));
}

static value add(interpreter *rt, value a, value b) {
    if (a.kind != VALUE_STRING && !value_is_array(a))
        return arithmetic(rt, OPERATOR_ADD, a, b);
    if (b.kind != a.kind)
        value_reject(rt, b,
                     a.kind == VALUE_STRING ? "a string after +" : "the same kind of sequence after +");
    if (a.kind != VALUE_STRING) {
        list_extend(rt, &a, b);
    } else if (a.markup || b.markup) {
        a = str_escape(rt, a);
        str_append(rt, &a, str_escape(rt, b));
        a.markup = true;
    } else {
        str_append(rt, &a, b);
    }
    return a;
}

static value multiply(interpreter *rt, value a, value b) {
    value sequence = value_is_number(a) ? b : a, times = value_is_number(a) ? a : b;
    if (sequence.kind == VALUE_STRING)
        return str_repeat(rt, sequence, value_need_integer(rt, times));
    if (!value_is_array(sequence))
        return arithmetic(rt, OPERATOR_MULTIPLY, a, b);
    value repeated = value_empty(sequence.kind);
    for (int64_t left = value_need_integer(rt, times); sequence.count && left > 0; left--)
        list_extend(rt, &repeated, sequence);
    return repeated;
}

/* Negative, zero or positive; NaN if there is no order. */
static double compare(interpreter *rt, value a, value b) {
    if (value_is_integer(a) && value_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (a.kind == VALUE_BIG_INT && b.kind == VALUE_BIG_INT) {
        interpreter_spend(rt, (a.count + b.count) / 32);
        return compare_decimal_integers(a.text, b.text);
    }
    if (value_is_number(a))
        return value_equal(rt, a, b) ? 0 : value_need_number(rt, a) - value_need_number(rt, b);
    if (a.kind == VALUE_STRING)
        return str_compare(rt, a, value_need_string(rt, b));
    if (!value_is_array(a) || b.kind != a.kind)
        value_reject(rt, value_is_array(a) ? b : a, "two values that can be ordered");
    size_t i = 0, common = MIN(a.count, b.count);
    while (i < common && value_equal(rt, a.items[i], b.items[i]))
        i++;
    interpreter_enter(rt);
    double order = i < common ? compare(rt, a.items[i], b.items[i]) : (double)a.count - (double)b.count;
    interpreter_leave(rt);
    return order;
}

static bool contains(interpreter *rt, value container, value item) {
    if (container.kind == VALUE_STRING)
        return str_find(rt, container, value_need_string(rt, item), 0) != STR_NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return dict_get(rt, container, item).kind != VALUE_ABSENT;
    value list = value_iterate(rt, container);
    for (size_t i = 0; i < list.count; i++) {
        if (!value_equal(rt, list.items[i], item))
            continue;
        if (container.kind == VALUE_GENERATOR)
            value_store(rt, &container.items[0], list_slice(list, i + 1, list.count));
        return true;
    }
    return false;
}

value value_operate(interpreter *rt, operator_kind op, value a, value b) {
    switch (op) {
    case OPERATOR_ADD:
        return add(rt, a, b);
    case OPERATOR_CONCATENATE:
        a = value_str(rt, a);
        str_append(rt, &a, value_str(rt, b));
        return a;
    case OPERATOR_MULTIPLY:
        return multiply(rt, a, b);
    case OPERATOR_MODULO:
        return a.kind == VALUE_STRING ? str_percent(rt, a, b) : arithmetic(rt, op, a, b);
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
        return value_bool(value_equal(rt, a, b) == (op == OPERATOR_EQUAL));
    case OPERATOR_LESS:
        return value_bool(compare(rt, a, b) < 0);
    case OPERATOR_LESS_EQUAL:
        return value_bool(compare(rt, a, b) <= 0);
    case OPERATOR_GREATER:
        return value_bool(compare(rt, a, b) > 0);
    case OPERATOR_GREATER_EQUAL:
        return value_bool(compare(rt, a, b) >= 0);
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return value_bool(contains(rt, b, a) == (op == OPERATOR_IN));
    default:
        return arithmetic(rt, op, a, b);
    }
}

/* The positions from `start` to `end` in the order of their keys, by merging. */
static value sorted_positions(interpreter *rt, value keys, size_t start, size_t end, bool reverse) {
    value merged = value_empty(VALUE_LIST);
    if (end - start == 1)
        list_push(rt, &merged, value_int((int64_t)start));
    if (end - start <= 1)
        return merged;
    value left = sorted_positions(rt, keys, start, (start + end) / 2, reverse);
    value right = sorted_positions(rt, keys, (start + end) / 2, end, reverse);
    while (left.count && right.count) {
        double order = compare(rt, keys.items[left.items->integer], keys.items[right.items->integer]);
        value *next = (reverse ? order < 0 : order > 0) ? &right : &left;
        list_push(rt, &merged, next->items[0]);
        *next = list_slice(*next, 1, next->count);
    }
    list_extend(rt, &merged, left.count ? left : right);
    return merged;
}

value list_sort(interpreter *rt, value items, value keys, bool reverse) {
    value order = sorted_positions(rt, keys, 0, keys.count, reverse), sorted = value_empty(VALUE_LIST);
    for (size_t i = 0; i < order.count; i++)
        list_push(rt, &sorted, items.items[order.items[i].integer]);
    return sorted;
}

/* What Python's getattr() finds, or absent. */
static value own_attribute(interpreter *rt, value v, value name) {
    if (name.kind != VALUE_STRING)
        return value_empty(VALUE_ABSENT);
    if (v.kind == VALUE_NAMESPACE)
        return namespace_get(rt, v, name);
    value found = v.kind == VALUE_LOOP ? loop_attribute(rt, v, name) : value_empty(VALUE_ABSENT);
    return found.kind == VALUE_ABSENT ? builtin_method(rt, v, name) : found;
}

/* What Python's v[key] finds, or absent. */
static value own_item(interpreter *rt, value v, value key) {
    if (v.kind == VALUE_UNDEFINED)
        value_reject(rt, v, "something with attributes or items");
    if (v.kind == VALUE_DICT && key.kind != VALUE_LIST && key.kind != VALUE_DICT)
        return dict_get(rt, v, key);
    if (!value_is_integer(key) || (v.kind != VALUE_STRING && !value_is_array(v)))
        return value_empty(VALUE_ABSENT);
    int64_t index = key.integer;
    if (index < 0)
        index += (int64_t)(v.kind == VALUE_STRING ? str_length(rt, v) : v.count);
    size_t at = v.kind == VALUE_STRING ? str_offset(rt, v, (size_t)index) : (size_t)index;
    if (at >= v.count)
        return value_empty(VALUE_ABSENT);
    return v.kind == VALUE_STRING ? str_slice(v, at, str_next(v, at)) : v.items[at];
}

value value_attribute(interpreter *rt, value v, value name) {
    value found = own_attribute(rt, v, name);
    return found.kind == VALUE_ABSENT ? value_or(own_item(rt, v, name), value_undefined(name)) : found;
}

value value_subscript(interpreter *rt, value v, value key) {
    value found = own_item(rt, v, key);
    return found.kind == VALUE_ABSENT ? value_or(own_attribute(rt, v, key), value_undefined(key)) : found;
}

static int64_t slice_bound(interpreter *rt, value bound, int64_t length, bool backward, int64_t fallback) {
    if (!value_is_given(bound))
        return fallback;
    int64_t at = value_need_integer(rt, bound) < 0 ? bound.integer + length : bound.integer;
    return MAX(MIN(at, length - backward), -(int64_t)backward);
}

value value_slice(interpreter *rt, value v, value start, value stop, value step) {
    bool is_string = v.kind == VALUE_STRING;
    if (!is_string && !value_is_array(v))
        value_reject(rt, v, "a string or a list to slice");
    int64_t length = (int64_t)(is_string ? str_length(rt, v) : v.count);
    int64_t stride = value_is_given(step) ? value_need_integer(rt, step) : 1;
    if (!stride)
        interpreter_fail(rt, "a slice's step can't be zero");
    stride = MIN(stride, length + 1);
    int64_t from = slice_bound(rt, start, length, stride < 0, stride < 0 ? length - 1 : 0);
    int64_t to = slice_bound(rt, stop, length, stride < 0, stride < 0 ? -1 : length);
    if (stride == 1 && is_string)
        return str_slice(v, str_offset(rt, v, (size_t)from), str_offset(rt, v, (size_t)MAX(from, to)));
    if (stride == 1)
        return list_slice(v, (size_t)from, (size_t)to);
    value items = value_iterate(rt, v), picked = value_empty(is_string ? VALUE_LIST : v.kind);
    for (int64_t at = from; stride < 0 ? at > to : at < to; at += stride)
        list_push(rt, &picked, items.items[at]);
    return is_string ? str_join(rt, value_literal(""), picked) : picked;
}
