/* Jinja's tests: the names that may follow `is`. */
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

#define KIND(name) (1 << VALUE_##name)

enum {
    SEQUENCE_KINDS = KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT),
    ITERABLE_KINDS = SEQUENCE_KINDS | KIND(KEYS) | KIND(VALUES) | KIND(ITEMS) | KIND(GENERATOR) | KIND(LOOP),
};

static value is_kind(interpreter *interp, const builtin_call *call) {
    (void)interp;
    return value_bool(call->variant & (1 << call->self.kind));
}

static value is_constant(interpreter *interp, const builtin_call *call) {
    (void)interp;
    return value_bool(call->self.kind == VALUE_BOOL && call->self.integer == call->variant);
}

static value is_related(interpreter *interp, const builtin_call *call) {
    return value_operate(interp, (operator_kind)call->variant, call->self, call->args[0]);
}

static value has_remainder(interpreter *interp, const builtin_call *call) {
    value rest = value_operate(interp, OPERATOR_MODULO, call->self, value_or(call->args[0], value_int(2)));
    return value_bool(value_equal(interp, rest, value_int(call->variant)));
}

static value has_case(interpreter *interp, const builtin_call *call) {
    return value_bool(str_has_case(interp, value_str(interp, call->self), (str_casing)call->variant));
}

static value is_same(interpreter *interp, const builtin_call *call) {
    value a = call->self, b = call->args[0];
    return value_bool(a.kind == b.kind && value_equal(interp, a, b) &&
                      (a.kind <= VALUE_STRING || a.items == b.items));
}

static value is_builtin(interpreter *interp, const builtin_call *call) {
    (void)interp;
    return value_bool(call->variant ? builtin_test(call->self) : builtin_filter(call->self));
}

const builtin jinja_tests[] = {
    {"defined", is_kind, "", ~KIND(UNDEFINED)},
    {"undefined", is_kind, "", KIND(UNDEFINED)},
    {"none", is_kind, "", KIND(NONE)},
    {"boolean", is_kind, "", KIND(BOOL)},
    {"integer", is_kind, "", KIND(INT) | KIND(BIG_INT)},
    {"float", is_kind, "", KIND(REAL)},
    {"number", is_kind, "", KIND(BOOL) | KIND(INT) | KIND(BIG_INT) | KIND(REAL)},
    {"string", is_kind, "", KIND(STRING)},
    {"mapping", is_kind, "", KIND(DICT)},
    {"sequence", is_kind, "", SEQUENCE_KINDS},
    {"iterable", is_kind, "", ITERABLE_KINDS},
    {"callable", is_kind, "", KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(FUNCTION)},
    {"true", is_constant, "", true},
    {"false", is_constant, "", false},
    {"==", is_related, "other", OPERATOR_EQUAL},
    {"eq", is_related, "other", OPERATOR_EQUAL},
    {"equalto", is_related, "other", OPERATOR_EQUAL},
    {"!=", is_related, "other", OPERATOR_NOT_EQUAL},
    {"ne", is_related, "other", OPERATOR_NOT_EQUAL},
    {"<", is_related, "other", OPERATOR_LESS},
    {"lt", is_related, "other", OPERATOR_LESS},
    {"lessthan", is_related, "other", OPERATOR_LESS},
    {"<=", is_related, "other", OPERATOR_LESS_EQUAL},
    {"le", is_related, "other", OPERATOR_LESS_EQUAL},
    {">", is_related, "other", OPERATOR_GREATER},
    {"gt", is_related, "other", OPERATOR_GREATER},
    {"greaterthan", is_related, "other", OPERATOR_GREATER},
    {">=", is_related, "other", OPERATOR_GREATER_EQUAL},
    {"ge", is_related, "other", OPERATOR_GREATER_EQUAL},
    {"in", is_related, "seq", OPERATOR_IN},
    {"even", has_remainder, "", 0},
    {"odd", has_remainder, "", 1},
    {"divisibleby", has_remainder, "num", 0},
    {"lower", has_case, "", CASE_LOWER},
    {"upper", has_case, "", CASE_UPPER},
    {"sameas", is_same, "other", 0},
    {"filter", is_builtin, "", false},
    {"test", is_builtin, "", true},
    {0},
};
