/* Values as text: Python's str(), repr(), json.dumps() and two kinds of format string. Every byte keeps the
 * mask of the string that it came from. */
#pragma once

#include "jinja/str.h"

value value_str(interpreter *interp, value v);
value value_repr(interpreter *interp, value v);

typedef struct json_style {
    value indent; /* a string, or absent for one line */
    value comma, colon;
    bool ascii, sort_keys;
} json_style;

value value_to_json(interpreter *interp, value v, const json_style *style);

/* format % operand */
value str_percent(interpreter *interp, value format, value operand);
/* format.format(*positional, **named) */
value str_format(interpreter *interp, value format, value positional, value named);
