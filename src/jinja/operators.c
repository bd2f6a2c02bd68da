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

static value arithmetic(interpreter *interp, operator_kind op, value a, value b) {
    double x = value_need_number(interp, a), y = value_need_number(interp, b);
    bool divides = op == OPERATOR_DIVIDE || op == OPERATOR_FLOOR_DIVIDE || op == OPERATOR_MODULO;
    bool inverts = op == OPERATOR_POWER && y < 0;
    if ((divides && !value_truth(b)) || (inverts && x == 0))
        interpreter_fail(interp, "division by zero");
    if (a.kind == VALUE_REAL || b.kind == VALUE_REAL || op == OPERATOR_DIVIDE || inverts)
        return value_real(real_arithmetic(op, x, y));
    int64_t result;
    if (!integer_arithmetic(op, value_need_integer(interp, a), value_need_integer(interp, b), &result))
        interpreter_fail(interp, "an integer does not fit 64 bits");
    return value_int(result);
}

value value_negate(interpreter *interp, value v) {
    return arithmetic(interp, OPERATOR_MULTIPLY, v, value_int(-1));
}

static value add(interpreter *interp, value a, value b) {
    if (a.kind != VALUE_STRING && !value_is_array(a))
        return arithmetic(interp, OPERATOR_ADD, a, b);
    if (b.kind != a.kind)
        value_reject(interp, b,
                     a.kind == VALUE_STRING ? "a string after +" : "the same kind of sequence after +");
    if (a.kind != VALUE_STRING) {
        list_extend(interp, &a, b);
    } else if (a.markup || b.markup) {
        a = str_escape(interp, a);
        str_append(interp, &a, str_escape(interp, b));
        a.markup = true;
    } else {
        str_append(interp, &a, b);
    }
    return a;
}

static value multiply(interpreter *interp, value a, value b) {
    value sequence = value_is_number(a) ? b : a, times = value_is_number(a) ? a : b;
    if (sequence.kind == VALUE_STRING)
        return str_repeat(interp, sequence, value_need_integer(interp, times));
    if (!value_is_array(sequence))
        return arithmetic(interp, OPERATOR_MULTIPLY, a, b);
    value repeated = value_empty(sequence.kind);
    for (int64_t left = value_need_integer(interp, times); sequence.count && left > 0; left--)
        list_extend(interp, &repeated, sequence);
    return repeated;
}

/* Negative, zero or positive; NaN if there is no order. */
static double compare(interpreter *interp, value a, value b) {
    if (value_is_integer(a) && value_is_integer(b))
        return (a.integer > b.integer) - (a.integer < b.integer);
    if (a.kind == VALUE_BIG_INT && b.kind == VALUE_BIG_INT) {
        interpreter_spend(interp, (a.count + b.count) / 32);
        return compare_decimal_integers(a.text, b.text);
    }
    if (value_is_number(a))
        return value_equal(interp, a, b) ? 0 : value_need_number(interp, a) - value_need_number(interp, b);
    if (a.kind == VALUE_STRING)
        return str_compare(interp, a, value_need_string(interp, b));
    if (!value_is_array(a) || b.kind != a.kind)
        value_reject(interp, value_is_array(a) ? b : a, "two values that can be ordered");
    size_t i = 0, common = MIN(a.count, b.count);
    while (i < common && value_equal(interp, a.items[i], b.items[i]))
        i++;
    interpreter_enter(interp);
    double order = i < common ? compare(interp, a.items[i], b.items[i]) : (double)a.count - (double)b.count;
    interpreter_leave(interp);
    return order;
}

static bool contains(interpreter *interp, value container, value item) {
    if (container.kind == VALUE_STRING)
        return str_find(interp, container, value_need_string(interp, item), 0) != STR_NOT_FOUND;
    if (container.kind == VALUE_DICT)
        return dict_get(interp, container, item).kind != VALUE_ABSENT;
    value list = value_iterate(interp, container);
    for (size_t i = 0; i < list.count; i++) {
        if (!value_equal(interp, list.items[i], item))
            continue;
        if (container.kind == VALUE_GENERATOR)
            value_store(interp, &container.items[0], list_slice(list, i + 1, list.count));
        return true;
    }
    return false;
}

value value_operate(interpreter *interp, operator_kind op, value a, value b) {
    switch (op) {
    case OPERATOR_ADD:
        return add(interp, a, b);
    case OPERATOR_CONCATENATE:
        a = value_str(interp, a);
        str_append(interp, &a, value_str(interp, b));
        return a;
    case OPERATOR_MULTIPLY:
        return multiply(interp, a, b);
    case OPERATOR_MODULO:
        return a.kind == VALUE_STRING ? str_percent(interp, a, b) : arithmetic(interp, op, a, b);
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
        return value_bool(value_equal(interp, a, b) == (op == OPERATOR_EQUAL));
    case OPERATOR_LESS:
        return value_bool(compare(interp, a, b) < 0);
    case OPERATOR_LESS_EQUAL:
        return value_bool(compare(interp, a, b) <= 0);
    case OPERATOR_GREATER:
        return value_bool(compare(interp, a, b) > 0);
    case OPERATOR_GREATER_EQUAL:
        return value_bool(compare(interp, a, b) >= 0);
    case OPERATOR_IN:
    case OPERATOR_NOT_IN:
        return value_bool(contains(interp, b, a) == (op == OPERATOR_IN));
    default:
        return arithmetic(interp, op, a, b);
    }
}

/* The positions from `start` to `end` in the order of their keys, by merging. */
static value sorted_positions(interpreter *interp, value keys, size_t start, size_t end, bool reverse) {
    value merged = value_empty(VALUE_LIST);
    if (end - start == 1)
        list_push(interp, &merged, value_int((int64_t)start));
    if (end - start <= 1)
        return merged;
    value left = sorted_positions(interp, keys, start, (start + end) / 2, reverse);
    value right = sorted_positions(interp, keys, (start + end) / 2, end, reverse);
    while (left.count && right.count) {
        double order = compare(interp, keys.items[left.items->integer], keys.items[right.items->integer]);
        value *next = (reverse ? order < 0 : order > 0) ? &right : &left;
        list_push(interp, &merged, next->items[0]);
        *next = list_slice(*next, 1, next->count);
    }
    list_extend(interp, &merged, left.count ? left : right);
    return merged;
}

value list_sort(interpreter *interp, value items, value keys, bool reverse) {
    value order = sorted_positions(interp, keys, 0, keys.count, reverse), sorted = value_empty(VALUE_LIST);
    for (size_t i = 0; i < order.count; i++)
        list_push(interp, &sorted, items.items[order.items[i].integer]);
    return sorted;
}

/* What Python's getattr() finds, or absent. */
static value own_attribute(interpreter *interp, value v, value name) {
    if (name.kind != VALUE_STRING)
        return value_empty(VALUE_ABSENT);
    if (v.kind == VALUE_NAMESPACE)
        return namespace_get(interp, v, name);
    value found = v.kind == VALUE_LOOP ? loop_attribute(interp, v, name) : value_empty(VALUE_ABSENT);
    return found.kind == VALUE_ABSENT ? builtin_method(interp, v, name) : found;
}

/* What Python's v[key] finds, or absent. */
static value own_item(interpreter *interp, value v, value key) {
    if (v.kind == VALUE_UNDEFINED)
        value_reject(interp, v, "something with attributes or items");
    if (v.kind == VALUE_DICT && key.kind != VALUE_LIST && key.kind != VALUE_DICT)
        return dict_get(interp, v, key);
    if (!value_is_integer(key) || (v.kind != VALUE_STRING && !value_is_array(v)))
        return value_empty(VALUE_ABSENT);
    int64_t index = key.integer;
    if (index < 0)
        index += (int64_t)(v.kind == VALUE_STRING ? str_length(interp, v) : v.count);
    size_t at = v.kind == VALUE_STRING ? str_offset(interp, v, (size_t)index) : (size_t)index;
    if (at >= v.count)
        return value_empty(VALUE_ABSENT);
    return v.kind == VALUE_STRING ? str_slice(v, at, str_next(v, at)) : v.items[at];
}

value value_attribute(interpreter *interp, value v, value name) {
    value found = own_attribute(interp, v, name);
    return found.kind == VALUE_ABSENT ? value_or(own_item(interp, v, name), value_undefined(name)) : found;
}

value value_subscript(interpreter *interp, value v, value key) {
    value found = own_item(interp, v, key);
    return found.kind == VALUE_ABSENT ? value_or(own_attribute(interp, v, key), value_undefined(key)) : found;
}

static int64_t slice_bound(interpreter *interp, value bound, int64_t length, bool backward,
                           int64_t fallback) {
    if (!value_is_given(bound))
        return fallback;
    int64_t at = value_need_integer(interp, bound) < 0 ? bound.integer + length : bound.integer;
    return MAX(MIN(at, length - backward), -(int64_t)backward);
}

value value_slice(interpreter *interp, value v, value start, value stop, value step) {
    bool is_string = v.kind == VALUE_STRING;
    if (!is_string && !value_is_array(v))
        value_reject(interp, v, "a string or a list to slice");
    int64_t length = (int64_t)(is_string ? str_length(interp, v) : v.count);
    int64_t stride = value_is_given(step) ? value_need_integer(interp, step) : 1;
    if (!stride)
        interpreter_fail(interp, "a slice's step can't be zero");
    stride = MIN(stride, length + 1);
    int64_t from = slice_bound(interp, start, length, stride < 0, stride < 0 ? length - 1 : 0);
    int64_t to = slice_bound(interp, stop, length, stride < 0, stride < 0 ? -1 : length);
    if (stride == 1 && is_string)
        return str_slice(v, str_offset(interp, v, (size_t)from),
                         str_offset(interp, v, (size_t)MAX(from, to)));
    if (stride == 1)
        return list_slice(v, (size_t)from, (size_t)to);
    value items = value_iterate(interp, v), picked = value_empty(is_string ? VALUE_LIST : v.kind);
    for (int64_t at = from; stride < 0 ? at > to : at < to; at += stride)
        list_push(interp, &picked, items.items[at]);
    return is_string ? str_join(interp, value_literal(""), picked) : picked;
}
