#include "jinja/print.h"

#include <inttypes.h>
#include <math.h>
#include <utf8proc.h>

#include "jinja/operators.h"

enum {
    REAL_STEPS = 100,      /* finding the shortest digits is slow */
    LONGEST_RUN = 1 << 16, /* keeps the scratch buffer small, since the memory limit does not count it */
};

static bool is_printable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void write_quoted(interpreter *interp, value *out, value s) {
    const char *quote = memchr(s.text, '\'', s.count) && !memchr(s.text, '"', s.count) ? "\"" : "'";
    str_append_word(interp, out, quote);
    for (size_t at = 0; at < s.count; at = str_next(s, at)) {
        int32_t code = str_code(s, at);
        if (code == *quote || code == '\\')
            buffer_printf(&interp->scratch, "\\%c", code);
        else if (code == '\n' || code == '\r' || code == '\t')
            buffer_puts(&interp->scratch, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
        else if (is_printable(code))
            buffer_append(&interp->scratch, s.text + at, str_next(s, at) - at);
        else
            buffer_printf(&interp->scratch,
                          code < 0x100     ? "\\x%02x"
                          : code < 0x10000 ? "\\u%04x"
                                           : "\\U%08x",
                          (unsigned)code);
        str_take_scratch(interp, out, str_is_masked(s, at));
    }
    str_append_word(interp, out, quote);
}

static void write_number(interpreter *interp, value *out, value v) {
    if (v.kind == VALUE_REAL) {
        interpreter_spend(interp, REAL_STEPS);
        json_write_real(&interp->scratch, v.real);
    } else {
        buffer_printf(&interp->scratch, "%" PRId64, v.integer);
    }
    str_take_scratch(interp, out, false);
}

static void write_repr(interpreter *interp, value *out, value v);

static void write_container(interpreter *interp, value *out, const char *open, value v, const char *close) {
    bool is_dict = v.kind == VALUE_DICT;
    str_append_word(interp, out, open);
    for (size_t i = 0; i < (is_dict ? 2 * v.count : v.count); i++) {
        if (i)
            str_append_word(interp, out, is_dict && i % 2 ? ": " : ", ");
        write_repr(interp, out, v.items[i]);
    }
    str_append_word(interp, out, close);
}

static void write_repr(interpreter *interp, value *out, value v) {
    interpreter_enter(interp);
    switch (v.kind) {
    case VALUE_BOOL:
        str_append_word(interp, out, v.integer ? "True" : "False");
        break;
    case VALUE_INT:
    case VALUE_REAL:
        write_number(interp, out, v);
        break;
    case VALUE_BIG_INT:
        str_append_word(interp, out, v.text);
        break;
    case VALUE_STRING:
        write_quoted(interp, out, v);
        break;
    case VALUE_LIST:
        write_container(interp, out, "[", v, "]");
        break;
    case VALUE_TUPLE:
        write_container(interp, out, "(", v, v.count == 1 ? ",)" : ")");
        break;
    case VALUE_KEYS:
    case VALUE_VALUES:
    case VALUE_ITEMS:
        str_append_word(interp, out, value_type_name(v));
        write_container(interp, out, "([", v, "])");
        break;
    case VALUE_DICT:
        write_container(interp, out, "{", v, "}");
        break;
    case VALUE_NAMESPACE:
        write_container(interp, out, "<Namespace {", v.items[0], "}>");
        break;
    case VALUE_UNDEFINED:
    case VALUE_NONE:
        str_append_word(interp, out, value_type_name(v));
        break;
    default: /* Python would add an address, which nothing can depend on */
        buffer_printf(&interp->scratch, "<%s>", value_type_name(v));
        str_take_scratch(interp, out, false);
    }
    interpreter_leave(interp);
}

value value_repr(interpreter *interp, value v) {
    value out = value_literal("");
    write_repr(interp, &out, v);
    return out;
}

value value_str(interpreter *interp, value v) {
    return v.kind == VALUE_STRING ? v : v.kind == VALUE_UNDEFINED ? value_literal("") : value_repr(interp, v);
}

static void write_json_string(interpreter *interp, value *out, value s, bool ascii) {
    interpreter_spend(interp, s.count / 4);
    str_append_word(interp, out, "\"");
    for (size_t start = 0, end = 0; start < s.count; start = end) {
        while (end < s.count && end - start < LONGEST_RUN && str_is_masked(s, end) == str_is_masked(s, start))
            end = str_next(s, end);
        json_write_string(&interp->scratch, s.text + start, end - start, ascii);
        buffer_consume(&interp->scratch, 1); /* the runs share one pair of quotes */
        buffer_truncate(&interp->scratch, interp->scratch.size - 1);
        str_take_scratch(interp, out, str_is_masked(s, start));
    }
    str_append_word(interp, out, "\"");
}

static value json_scalar(interpreter *interp, value v) {
    if (v.kind == VALUE_NONE || v.kind == VALUE_BOOL)
        return value_literal(v.kind == VALUE_NONE ? "null" : v.integer ? "true" : "false");
    if (!value_is_number(v))
        value_reject(interp, v, "something that JSON can hold");
    if (v.kind == VALUE_REAL && !isfinite(v.real))
        return value_literal(isnan(v.real) ? "NaN" : v.real < 0 ? "-Infinity" : "Infinity");
    return value_repr(interp, v);
}

static void new_line(interpreter *interp, value *out, const json_style *style, int level) {
    if (style->indent.kind == VALUE_ABSENT)
        return;
    interpreter_spend(interp, (size_t)level);
    str_append_word(interp, out, "\n");
    for (int i = 0; i < level; i++)
        str_append(interp, out, style->indent);
}

static void write_json(interpreter *interp, value *out, value v, const json_style *style, int level) {
    bool is_dict = v.kind == VALUE_DICT;
    if (v.kind == VALUE_STRING) {
        write_json_string(interp, out, v, style->ascii);
        return;
    }
    if (!is_dict && !value_is_array(v)) {
        str_append(interp, out, json_scalar(interp, v));
        return;
    }
    value members = is_dict ? dict_view(interp, v, VALUE_ITEMS) : v;
    if (is_dict && style->sort_keys)
        members = list_sort(interp, members, dict_view(interp, v, VALUE_KEYS), false);
    interpreter_enter(interp);
    str_append_word(interp, out, is_dict ? "{" : "[");
    for (size_t i = 0; i < members.count; i++) {
        value member = members.items[i];
        if (i)
            str_append(interp, out, style->comma);
        new_line(interp, out, style, level + 1);
        if (is_dict) {
            value key = member.items[0];
            write_json_string(interp, out, key.kind == VALUE_STRING ? key : json_scalar(interp, key),
                              style->ascii);
            str_append(interp, out, style->colon);
        }
        write_json(interp, out, is_dict ? member.items[1] : member, style, level + 1);
    }
    if (members.count)
        new_line(interp, out, style, level);
    str_append_word(interp, out, is_dict ? "}" : "]");
    interpreter_leave(interp);
}

value value_to_json(interpreter *interp, value v, const json_style *style) {
    value out = value_literal("");
    write_json(interp, &out, v, style, 0);
    return out;
}
