/* The filters that work on one value. Those that walk a sequence are in builtin_list_filters.c. */
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

enum {
    NUMBER_SIZE = 512, /* holds any double with ROUNDED_DIGITS after the point */
    ROUNDED_DIGITS = 100,
};

static value to_default(interpreter *interp, const builtin_call *call) {
    (void)interp;
    bool replaced =
        value_truth(call->args[1]) ? !value_truth(call->self) : call->self.kind == VALUE_UNDEFINED;
    return replaced ? value_or(call->args[0], value_literal("")) : call->self;
}

static value to_string(interpreter *interp, const builtin_call *call) {
    value s = value_str(interp, call->self);
    s.markup = s.markup || call->variant;
    return s;
}

static value escape(interpreter *interp, const builtin_call *call) {
    return str_escape(interp, value_str(interp, call->self));
}

static value change_case(interpreter *interp, const builtin_call *call) {
    return str_change_case(interp, value_str(interp, call->self), (str_casing)call->variant);
}

static value trim(interpreter *interp, const builtin_call *call) {
    return str_strip(interp, value_str(interp, call->self), call->args[0], SIDE_BOTH);
}

static value replace(interpreter *interp, const builtin_call *call) {
    return str_replace(interp, value_str(interp, call->self), value_str(interp, call->args[0]),
                       value_str(interp, call->args[1]),
                       value_is_given(call->args[2]) ? value_need_integer(interp, call->args[2]) : -1);
}

static value center(interpreter *interp, const builtin_call *call) {
    int64_t width = value_need_integer(interp, value_or(call->args[0], value_int(80)));
    return str_pad(interp, value_str(interp, call->self), width, value_literal(" "), SIDE_BOTH);
}

static value format(interpreter *interp, const builtin_call *call) {
    return str_percent(interp, value_str(interp, call->self),
                       call->rest.named.count ? call->rest.named : call->rest.positional);
}

/* An indentation is given as a string or as a number of spaces. */
static value indentation(interpreter *interp, value width) {
    return width.kind == VALUE_STRING
               ? width
               : str_repeat(interp, value_literal(" "), value_need_integer(interp, width));
}

static value indent(interpreter *interp, const builtin_call *call) {
    value prefix = indentation(interp, value_or(call->args[0], value_int(4)));
    value s = value_need_string(interp, call->self), out = value_literal("");
    str_append_word(interp, &s, "\n"); /* so that a final line end is kept */
    value lines = str_split_lines(interp, s, false);
    for (size_t i = 0; i < lines.count; i++) {
        if (i)
            str_append_word(interp, &out, "\n");
        if (i ? lines.items[i].count || value_truth(call->args[2]) : value_truth(call->args[1]))
            str_append(interp, &out, prefix);
        str_append(interp, &out, lines.items[i]);
    }
    return out;
}

static value shorten(interpreter *interp, const builtin_call *call) {
    value s = value_need_string(interp, call->self);
    value end = value_need_string(interp, value_or(call->args[2], value_literal("...")));
    int64_t length = value_need_integer(interp, value_or(call->args[0], value_int(255)));
    int64_t leeway = value_is_given(call->args[3]) ? value_need_integer(interp, call->args[3]) : 5;
    if (length < (int64_t)str_length(interp, end) || leeway < 0)
        interpreter_fail(interp, "truncate needs a length that holds its ending, and a leeway of 0 or more");
    if ((int64_t)str_length(interp, s) - length <= leeway)
        return s;
    s.count = str_offset(interp, s, (size_t)length - str_length(interp, end));
    if (!value_truth(call->args[1]))
        s = str_split(interp, s, value_literal(" "), 1, true).items[0];
    str_append(interp, &s, end);
    return s;
}

static value to_json(interpreter *interp, const builtin_call *call) {
    bool indented = value_is_given(call->args[1]);
    json_style style = {
        .indent = indented ? indentation(interp, call->args[1]) : value_empty(VALUE_ABSENT),
        .comma = value_literal(indented ? "," : ", "),
        .colon = value_literal(": "),
        .ascii = value_truth(call->args[0]),
        .sort_keys = value_truth(call->args[3]),
    };
    if (value_is_given(call->args[2])) {
        value separators = value_iterate(interp, call->args[2]);
        if (separators.count != 2)
            interpreter_fail(interp, "tojson needs two separators");
        style.comma = value_need_string(interp, separators.items[0]);
        style.colon = value_need_string(interp, separators.items[1]);
    }
    return value_to_json(interp, call->self, &style);
}

/* Copies a string for strtod() or strtoll(), without the spaces and underscores that Python allows. */
static bool number_text(interpreter *interp, value v, char out[NUMBER_SIZE]) {
    if (v.kind == VALUE_UNDEFINED)
        value_reject(interp, v, "a number");
    if (v.kind != VALUE_STRING)
        return false;
    v = str_strip(interp, v, value_empty(VALUE_ABSENT), SIDE_BOTH);
    if (!v.count || v.count >= NUMBER_SIZE || memchr(v.text, 0, v.count))
        return false;
    interpreter_spend(interp, v.count);
    for (size_t i = 0; i < v.count; i++)
        if (v.text[i] != '_' || !i || i + 1 == v.count || v.text[i - 1] == '_')
            *out++ = v.text[i];
    *out = 0;
    return true;
}

static bool read_real(interpreter *interp, value v, double *real) {
    char text[NUMBER_SIZE], *end;
    if (value_is_number(v)) {
        *real = value_need_number(interp, v);
        return true;
    }
    if (!number_text(interp, v, text) || strpbrk(text, "xX("))
        return false;
    *real = strtod(text, &end);
    return !*end;
}

static value to_real(interpreter *interp, const builtin_call *call) {
    double real;
    return read_real(interp, call->self, &real) ? value_real(real) : value_or(call->args[0], value_real(0));
}

static value to_integer(interpreter *interp, const builtin_call *call) {
    if (call->self.kind == VALUE_BIG_INT)
        return call->self;
    if (value_is_integer(call->self))
        return value_int(call->self.integer);
    int64_t base = value_need_integer(interp, value_or(call->args[1], value_int(10)));
    char text[NUMBER_SIZE], *end;
    if (number_text(interp, call->self, text) && base >= 2 && base <= 36) {
        errno = 0;
        int64_t integer = strtoll(text, &end, (int)base);
        if (!*end && !errno)
            return value_int(integer);
    }
    double real;
    if (read_real(interp, call->self, &real) && isfinite(real))
        return value_truncate(interp, real);
    return value_or(call->args[0], value_int(0));
}

static value absolute(interpreter *interp, const builtin_call *call) {
    bool negative = signbit(value_need_number(interp, call->self));
    return value_operate(interp, OPERATOR_MULTIPLY, call->self, value_int(negative ? -1 : 1));
}

static value round_number(interpreter *interp, const builtin_call *call) {
    int64_t digits = value_need_integer(interp, value_or(call->args[0], value_int(0)));
    double real = value_need_number(interp, call->self), scale = pow(10, (double)digits);
    value method = value_or(call->args[1], value_literal("common"));
    if (value_is_word(method, "ceil") || value_is_word(method, "floor"))
        return value_real((value_is_word(method, "ceil") ? ceil(real * scale) : floor(real * scale)) / scale +
                          0.0);
    if (!value_is_word(method, "common"))
        interpreter_fail(interp, "round's method must be common, ceil or floor");
    if (digits < 0) {
        double unit = pow(10, -(double)digits);
        real = nearbyint(real / unit) * unit;
        return call->self.kind == VALUE_REAL ? value_real(real) : value_truncate(interp, real);
    }
    if (call->self.kind != VALUE_REAL)
        return call->self.kind == VALUE_BIG_INT ? call->self : value_int(call->self.integer);
    char text[NUMBER_SIZE]; /* printing rounds the exact value, as Python does; scaling would round twice */
    interpreter_spend(interp, 100);
    snprintf(text, sizeof text, "%.*f", (int)MIN(digits, ROUNDED_DIGITS), real);
    return value_real(strtod(text, NULL));
}

const builtin jinja_value_filters[] = {
    {"default", to_default, "?default_value ?boolean", 0},
    {"d", to_default, "?default_value ?boolean", 0},
    {"string", to_string, "", false},
    {"safe", to_string, "", true},
    {"escape", escape, "", 0},
    {"e", escape, "", 0},
    {"lower", change_case, "", CASE_LOWER},
    {"upper", change_case, "", CASE_UPPER},
    {"capitalize", change_case, "", CASE_CAPITALIZE},
    {"title", change_case, "", CASE_WORDS},
    {"trim", trim, "?chars", 0},
    {"replace", replace, "old new ?count", 0},
    {"center", center, "?width", 0},
    {"format", format, "*", 0},
    {"indent", indent, "?width ?first ?blank", 0},
    {"truncate", shorten, "?length ?killwords ?end ?leeway", 0},
    {"tojson", to_json, "?ensure_ascii ?indent ?separators ?sort_keys", 0},
    {"float", to_real, "?default", 0},
    {"int", to_integer, "?default ?base", 0},
    {"abs", absolute, "", 0},
    {"round", round_number, "?precision ?method", 0},
    {0},
};
