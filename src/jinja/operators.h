/* What Jinja's operators, attributes and subscripts do. */
#pragma once

#include "jinja/value.h"

typedef enum operator_kind {
    OPERATOR_ADD,
    OPERATOR_SUBTRACT,
    OPERATOR_CONCATENATE,
    OPERATOR_MULTIPLY,
    OPERATOR_DIVIDE,
    OPERATOR_FLOOR_DIVIDE,
    OPERATOR_MODULO,
    OPERATOR_POWER,
    OPERATOR_EQUAL,
    OPERATOR_NOT_EQUAL,
    OPERATOR_LESS,
    OPERATOR_LESS_EQUAL,
    OPERATOR_GREATER,
    OPERATOR_GREATER_EQUAL,
    OPERATOR_IN,
    OPERATOR_NOT_IN,
} operator_kind;

value value_operate(interpreter *interp, operator_kind op, value a, value b);
value value_negate(interpreter *interp, value v);
/* A stable sort of the items by their keys. */
value list_sort(interpreter *interp, value items, value keys, bool reverse);

/* `v.name` prefers a method to a key and `v[key]` a key to a method. Both are undefined if there is neither.
 */
value value_attribute(interpreter *interp, value v, value name);
value value_subscript(interpreter *interp, value v, value key);
/* `v[start:stop:step]`, where each of the three may be absent or None. */
value value_slice(interpreter *interp, value v, value start, value stop, value step);
