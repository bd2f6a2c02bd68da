/* The methods of Python's str, list and dict that do not mutate their object. */
#include <utf8proc.h>

#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

enum {
    FROM_RIGHT = 1,
    MUST_FIND = 2,
};

enum {
    CLASS_SPACE = 1,
    CLASS_LETTER = 2,
    CLASS_DIGIT = 4,
    CLASS_NUMBER = 8,
};

static int64_t limit_of(interpreter *interp, value limit) {
    return value_need_integer(interp, value_or(limit, value_int(-1)));
}

static value strip(interpreter *interp, const builtin_call *call) {
    return str_strip(interp, call->self, call->args[0], (str_sides)call->variant);
}

static value split(interpreter *interp, const builtin_call *call) {
    return str_split(interp, call->self, call->args[0], limit_of(interp, call->args[1]), call->variant);
}

static value split_lines(interpreter *interp, const builtin_call *call) {
    return str_split_lines(interp, call->self, value_truth(call->args[0]));
}

static value partition(interpreter *interp, const builtin_call *call) {
    value parts = str_split(interp, call->self, value_need_string(interp, call->args[0]), 1, call->variant);
    value s = call->self, out = value_empty(VALUE_TUPLE);
    size_t start = parts.count == 2 ? parts.items[0].count : call->variant ? 0 : s.count;
    size_t end = parts.count == 2 ? start + call->args[0].count : start;
    list_push(interp, &out, str_slice(s, 0, start));
    list_push(interp, &out, str_slice(s, start, end));
    list_push(interp, &out, str_slice(s, end, s.count));
    return out;
}

static value join(interpreter *interp, const builtin_call *call) {
    return str_join(interp, call->self, value_iterate(interp, call->args[0]));
}

static value replace(interpreter *interp, const builtin_call *call) {
    return str_replace(interp, call->self, value_need_string(interp, call->args[0]),
                       value_need_string(interp, call->args[1]), limit_of(interp, call->args[2]));
}

static value format(interpreter *interp, const builtin_call *call) {
    return str_format(interp, call->self, call->rest.positional, call->rest.named);
}

static value change_case(interpreter *interp, const builtin_call *call) {
    return str_change_case(interp, call->self, (str_casing)call->variant);
}

static value has_case(interpreter *interp, const builtin_call *call) {
    return value_bool(str_has_case(interp, call->self, (str_casing)call->variant));
}

static int class_of(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO)
        return CLASS_LETTER;
    if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO)
        return category == UTF8PROC_CATEGORY_ND ? CLASS_DIGIT | CLASS_NUMBER : CLASS_NUMBER;
    return str_is_space(code) ? CLASS_SPACE : 0;
}

static value has_class(interpreter *interp, const builtin_call *call) {
    value s = call->self;
    size_t at = 0;
    while (at < s.count && (class_of(str_code(s, at)) & call->variant))
        at = str_next(s, at);
    interpreter_spend(interp, at);
    return value_bool(s.count && at == s.count);
}

/* The part of the string between the optional second and third arguments. */
static value window(interpreter *interp, const builtin_call *call) {
    if (!value_is_given(call->args[1]) && !value_is_given(call->args[2]))
        return call->self;
    return value_slice(interp, call->self, call->args[1], call->args[2], value_empty(VALUE_ABSENT));
}

static bool has_affix(interpreter *interp, value s, value affix, bool at_end) {
    if (value_need_string(interp, affix).count > s.count)
        return false;
    size_t start = at_end ? s.count - affix.count : 0;
    return value_equal(interp, str_slice(s, start, start + affix.count), affix);
}

static value has_any_affix(interpreter *interp, const builtin_call *call) {
    value s = window(interp, call), affixes = call->args[0];
    if (affixes.kind != VALUE_TUPLE)
        return value_bool(has_affix(interp, s, affixes, call->variant));
    interpreter_spend(interp, affixes.count);
    for (size_t i = 0; i < affixes.count; i++)
        if (has_affix(interp, s, affixes.items[i], call->variant))
            return value_bool(true);
    return value_bool(false);
}

static value remove_affix(interpreter *interp, const builtin_call *call) {
    value s = call->self;
    size_t size = has_affix(interp, s, call->args[0], call->variant) ? call->args[0].count : 0;
    return call->variant ? str_slice(s, 0, s.count - size) : str_slice(s, size, s.count);
}

static value find(interpreter *interp, const builtin_call *call) {
    value s = window(interp, call), part = value_need_string(interp, call->args[0]);
    size_t at = call->variant & FROM_RIGHT ? str_find_last(interp, s, part) : str_find(interp, s, part, 0);
    if (at != STR_NOT_FOUND)
        return value_int(
            (int64_t)str_length(interp, str_slice(call->self, 0, (size_t)(s.text - call->self.text) + at)));
    if (call->variant & MUST_FIND)
        interpreter_fail(interp, "index() did not find the substring");
    return value_int(-1);
}

static value count_parts(interpreter *interp, const builtin_call *call) {
    value s = window(interp, call), part = value_need_string(interp, call->args[0]);
    return value_int(
        (int64_t)(part.count ? str_split(interp, s, part, -1, false).count - 1 : str_length(interp, s) + 1));
}

static value pad(interpreter *interp, const builtin_call *call) {
    value fill = value_need_string(interp, value_or(call->args[1], value_literal(" ")));
    return str_pad(interp, call->self, value_need_integer(interp, call->args[0]), fill,
                   (str_sides)call->variant);
}

static value zero_fill(interpreter *interp, const builtin_call *call) {
    value s = call->self, out = str_slice(s, 0, s.count && (s.text[0] == '-' || s.text[0] == '+'));
    int64_t width = value_need_integer(interp, call->args[0]);
    width -= width > 0 && out.count;
    str_append(interp, &out,
               str_pad(interp, str_slice(s, out.count, s.count), width, value_literal("0"), SIDE_LEFT));
    return out;
}

const builtin jinja_string_methods[] = {
    {"strip", strip, "?chars", SIDE_BOTH},
    {"lstrip", strip, "?chars", SIDE_LEFT},
    {"rstrip", strip, "?chars", SIDE_RIGHT},
    {"split", split, "?sep ?maxsplit", 0},
    {"rsplit", split, "?sep ?maxsplit", FROM_RIGHT},
    {"splitlines", split_lines, "?keepends", 0},
    {"partition", partition, "sep", 0},
    {"rpartition", partition, "sep", FROM_RIGHT},
    {"startswith", has_any_affix, "prefix ?start ?end", 0},
    {"endswith", has_any_affix, "suffix ?start ?end", FROM_RIGHT},
    {"removeprefix", remove_affix, "prefix", 0},
    {"removesuffix", remove_affix, "suffix", FROM_RIGHT},
    {"find", find, "sub ?start ?end", 0},
    {"rfind", find, "sub ?start ?end", FROM_RIGHT},
    {"index", find, "sub ?start ?end", MUST_FIND},
    {"rindex", find, "sub ?start ?end", MUST_FIND | FROM_RIGHT},
    {"count", count_parts, "sub ?start ?end", 0},
    {"join", join, "iterable", 0},
    {"replace", replace, "old new ?count", 0},
    {"format", format, "*", 0},
    {"lower", change_case, "", CASE_LOWER},
    {"upper", change_case, "", CASE_UPPER},
    {"capitalize", change_case, "", CASE_CAPITALIZE},
    {"title", change_case, "", CASE_TITLE},
    {"islower", has_case, "", CASE_LOWER},
    {"isupper", has_case, "", CASE_UPPER},
    {"isspace", has_class, "", CLASS_SPACE},
    {"isalpha", has_class, "", CLASS_LETTER},
    {"isalnum", has_class, "", CLASS_LETTER | CLASS_NUMBER},
    {"isdigit", has_class, "", CLASS_DIGIT},
    {"isdecimal", has_class, "", CLASS_DIGIT},
    {"isnumeric", has_class, "", CLASS_NUMBER},
    {"center", pad, "width ?fillchar", SIDE_BOTH},
    {"ljust", pad, "width ?fillchar", SIDE_RIGHT},
    {"rjust", pad, "width ?fillchar", SIDE_LEFT},
    {"zfill", zero_fill, "width", 0},
    {0},
};

static value copy(interpreter *interp, const builtin_call *call) {
    (void)interp;
    return call->self;
}

static value search_items(interpreter *interp, const builtin_call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.count; i++) {
        count += value_equal(interp, call->self.items[i], call->args[0]);
        if (count && call->variant == MUST_FIND)
            return value_int((int64_t)i);
    }
    if (call->variant == MUST_FIND)
        interpreter_fail(interp, "index() did not find the item");
    return value_int(count);
}

const builtin jinja_list_methods[] = {
    {"copy", copy, "", 0},
    {"count", search_items, "value", 0},
    {"index", search_items, "value", MUST_FIND},
    {0},
};

static value get(interpreter *interp, const builtin_call *call) {
    return value_or(dict_get(interp, call->self, call->args[0]),
                    value_or(call->args[1], value_empty(VALUE_NONE)));
}

static value view(interpreter *interp, const builtin_call *call) {
    return dict_view(interp, call->self, (value_kind)call->variant);
}

const builtin jinja_dict_methods[] = {
    {"get", get, "key ?default", 0},
    {"items", view, "", VALUE_ITEMS},
    {"keys", view, "", VALUE_KEYS},
    {"values", view, "", VALUE_VALUES},
    {"copy", copy, "", 0},
    /* Jinja's sandbox makes the mutating methods undefined. They still shadow a dict's key of the same name.
     */
    {.name = "clear"},
    {.name = "pop"},
    {.name = "popitem"},
    {.name = "setdefault"},
    {.name = "update"},
    {0},
};
