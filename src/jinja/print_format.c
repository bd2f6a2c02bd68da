/* Python's two kinds of format string: "%5.2f" % x and "{:>5.2f}".format(x). */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "jinja/print.h"

enum {
    LARGEST_WIDTH = 1 << 20,
};

typedef struct field {
    value fill;
    char align; /* '<', '>', '^', '=' (padding goes after the sign), or 0 for the type's own */
    char sign;  /* '+', ' ' or 0 */
    char type;
    int width, precision; /* a precision of -1 is none */
} field;

/* Removes the first byte if it is one of these, and returns it or 0. */
static char take(value *rest, const char *choices) {
    if (!rest->count || !rest->text[0] || !strchr(choices, rest->text[0]))
        return 0;
    *rest = str_slice(*rest, 1, rest->count);
    return rest->text[-1];
}

static int take_number(interpreter *interp, value *rest) {
    int number = 0;
    for (char digit; (digit = take(rest, "0123456789"));) {
        number = number * 10 + digit - '0';
        if (number > LARGEST_WIDTH)
            interpreter_fail(interp, "a number in a format is larger than %d", LARGEST_WIDTH);
    }
    return number;
}

/* Removes and returns what comes before the first of these bytes. */
static value take_until(value *rest, const char *stops) {
    size_t at = 0;
    while (at < rest->count && !(rest->text[at] && strchr(stops, rest->text[at])))
        at++;
    value before = str_slice(*rest, 0, at);
    *rest = str_slice(*rest, at, rest->count);
    return before;
}

static value format_magnitude(interpreter *interp, value v, const field *f) {
    double real = fabs(value_need_number(interp, v));
    int precision = f->precision < 0 ? 6 : f->precision;
    char type = (char)tolower(f->type);
    interpreter_spend(interp, 20 + (size_t)precision);
    if (type == 'd' && v.kind == VALUE_BIG_INT)
        return value_literal(v.text + (v.text[0] == '-'));
    if (type == 'd' || type == 'x' || type == 'o') {
        uint64_t whole = value_need_integer(interp, v) < 0 ? -(uint64_t)v.integer : (uint64_t)v.integer;
        buffer_printf(&interp->scratch,
                      type == 'd'   ? "%.*" PRIu64
                      : type == 'x' ? "%.*" PRIx64
                                    : "%.*" PRIo64,
                      MAX(f->precision, 1), whole);
    } else if (type == '%') {
        buffer_printf(&interp->scratch, "%.*f%%", precision, 100 * real);
    } else if (type || f->precision >= 0) {
        buffer_printf(&interp->scratch,
                      type == 'f'   ? "%.*f"
                      : type == 'e' ? "%.*e"
                                    : "%.*g",
                      precision, real);
    } else {
        return value_repr(interp, value_real(real));
    }
    value digits = value_literal("");
    str_take_scratch(interp, &digits, false);
    return type == f->type ? digits : str_change_case(interp, digits, CASE_UPPER);
}

static value format_field(interpreter *interp, value v, field f) {
    value text = value_literal("");
    if (!f.type && (v.kind == VALUE_INT || v.kind == VALUE_BIG_INT))
        f.type = 'd';
    if (f.type == 's' || (!f.type && v.kind != VALUE_REAL)) {
        text = value_str(interp, v);
        if (f.precision >= 0)
            text.count = str_offset(interp, text, (size_t)f.precision);
        f.align = f.align ? f.align : '<';
    } else {
        if (signbit(value_need_number(interp, v)))
            text = value_literal("-");
        else if (f.sign)
            text = value_literal(f.sign == '+' ? "+" : " ");
        int64_t width = f.align == '=' ? f.width - (int64_t)text.count : 0;
        str_append(interp, &text, str_pad(interp, format_magnitude(interp, v, &f), width, f.fill, SIDE_LEFT));
    }
    if (f.align == '^') /* odd padding goes to the right, unlike in str.center() */
        text = str_pad(interp, text, (f.width + (int64_t)str_length(interp, text)) / 2, f.fill, SIDE_LEFT);
    return str_pad(interp, text, f.width, f.fill, f.align == '<' || f.align == '^' ? SIDE_RIGHT : SIDE_LEFT);
}

static value argument_at(interpreter *interp, value arguments, size_t index) {
    if (index >= arguments.count)
        interpreter_fail(interp, "a format has more fields than arguments");
    return arguments.items[index];
}

static value argument_named(interpreter *interp, value arguments, value name) {
    if (arguments.kind != VALUE_DICT)
        value_reject(interp, arguments, "a dict");
    value found = dict_get(interp, arguments, name);
    if (found.kind == VALUE_ABSENT)
        interpreter_fail(interp, "a format has no argument named '%.*s'", str_shown(name), name.text);
    return found;
}

static value percent_field(interpreter *interp, value *rest, value v) {
    field f = {.fill = value_literal(" "), .align = '>'};
    for (char flag; (flag = take(rest, "-+ 0"));) {
        if (flag == '-' || (flag == '0' && f.align != '<'))
            f.align = flag == '-' ? '<' : '=';
        else if (flag != '0' && f.sign != '+')
            f.sign = flag;
    }
    f.width = take_number(interp, rest);
    f.precision = take(rest, ".") ? take_number(interp, rest) : -1;
    f.type = take(rest, "srdixXoeEfFgG");
    if (!f.type)
        interpreter_fail(interp, "this kind of %% format is not supported");
    if (f.type == 'r' || f.type == 's') {
        v = f.type == 'r' ? value_repr(interp, v) : v;
        f.type = 's';
    } else if (f.align == '=') {
        f.fill = value_literal("0");
    }
    if (f.type == 'd' || f.type == 'i') {
        v = v.kind == VALUE_REAL ? value_truncate(interp, v.real) : v;
        f.type = 'd';
    }
    return format_field(interp, v, f);
}

value str_percent(interpreter *interp, value format, value operand) {
    value out = value_literal(""), arguments = operand;
    if (operand.kind != VALUE_TUPLE) {
        arguments = value_empty(VALUE_TUPLE);
        list_push(interp, &arguments, operand);
    }
    size_t used = 0;
    interpreter_spend(interp, format.count);
    for (str_append(interp, &out, take_until(&format, "%")); take(&format, "%");
         str_append(interp, &out, take_until(&format, "%"))) {
        if (take(&format, "%")) {
            str_append_word(interp, &out, "%");
        } else if (take(&format, "(")) {
            value v = argument_named(interp, operand, take_until(&format, ")"));
            take(&format, ")");
            str_append(interp, &out, percent_field(interp, &format, v));
        } else {
            str_append(interp, &out, percent_field(interp, &format, argument_at(interp, arguments, used++)));
        }
    }
    if (used < arguments.count && operand.kind != VALUE_DICT && operand.kind != VALUE_LIST)
        interpreter_fail(interp, "a format has fewer fields than arguments");
    return out;
}

static field take_specification(interpreter *interp, value *rest) {
    field f = {.fill = value_literal(" ")};
    size_t first = rest->count ? str_next(*rest, 0) : 0;
    value after_fill = str_slice(*rest, first, rest->count);
    bool has_fill = first && rest->text[0] != '}' && (f.align = take(&after_fill, "<>^="));
    if (has_fill) {
        f.fill = str_slice(*rest, 0, first);
        *rest = after_fill;
    } else {
        f.align = take(rest, "<>^=");
    }
    f.sign = take(rest, "+ ");
    if (take(rest, "0") && !has_fill) {
        f.fill = value_literal("0");
        f.align = f.align ? f.align : '=';
    }
    f.width = take_number(interp, rest);
    f.precision = take(rest, ".") ? take_number(interp, rest) : -1;
    f.type = take(rest, "sdxXoeEfFgG%");
    return f;
}

value str_format(interpreter *interp, value format, value positional, value named) {
    value out = value_literal("");
    size_t used = 0;
    interpreter_spend(interp, format.count);
    for (str_append(interp, &out, take_until(&format, "{}")); format.count;
         str_append(interp, &out, take_until(&format, "{}"))) {
        value brace = str_slice(format, 0, 1);
        bool opens = take(&format, "{}") == '{';
        if (take(&format, opens ? "{" : "}")) {
            str_append(interp, &out, brace);
            continue;
        }
        value name = take_until(&format, "!:}"), digits = name;
        size_t index = name.count ? (size_t)take_number(interp, &digits) : used++;
        value v = digits.count ? argument_named(interp, named, name) : argument_at(interp, positional, index);
        if (take(&format, "!"))
            v = take(&format, "rs") == 'r' ? value_repr(interp, v) : value_str(interp, v);
        take(&format, ":");
        field f = take_specification(interp, &format);
        if (!opens || !take(&format, "}"))
            interpreter_fail(interp, "this kind of {} format is not supported");
        str_append(interp, &out, format_field(interp, v, f));
    }
    return out;
}
