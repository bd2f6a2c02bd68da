/* The filters that walk a sequence. They return a generator where Jinja does, because a template can tell it
 * from a list: a generator is always true, has no length and can be read only once. */
#include "jinja/builtins.h"
#include "jinja/operators.h"
#include "jinja/print.h"

enum {
    REJECTS = 1,
    BY_ATTRIBUTE = 2,
};

/* A step of an attribute path is an index if it is all digits. */
static value path_key(value step) {
    int64_t index = 0;
    for (size_t i = 0; i < step.count; i++) {
        if (step.text[i] < '0' || step.text[i] > '9' || i == 18)
            return step;
        index = index * 10 + step.text[i] - '0';
    }
    return step.count ? value_int(index) : step;
}

/* Follows a path such as "function.name" or "0", if there is one. */
static value follow(interpreter *interp, value item, value path, value fallback) {
    if (path.kind != VALUE_STRING)
        return value_is_given(path) ? value_subscript(interp, item, path) : item;
    for (size_t start = 0, end; start <= path.count; start = end + 1) {
        end = str_find(interp, path, value_literal("."), start);
        end = end == STR_NOT_FOUND ? path.count : end;
        item = value_subscript(interp, item, path_key(str_slice(path, start, end)));
        if (item.kind == VALUE_UNDEFINED && value_is_given(fallback))
            item = fallback;
    }
    return item;
}

static value attributes_of(interpreter *interp, value items, value path, value fallback) {
    value found = value_empty(VALUE_LIST);
    for (size_t i = 0; i < items.count; i++)
        list_push(interp, &found, follow(interp, items.items[i], path, fallback));
    return found;
}

/* The sort key of an item. */
static value key_of(interpreter *interp, value item, value path, value case_sensitive) {
    value key = follow(interp, item, path, value_empty(VALUE_ABSENT));
    return key.kind == VALUE_STRING && !value_truth(case_sensitive) ? str_change_case(interp, key, CASE_LOWER)
                                                                    : key;
}

static value length(interpreter *interp, const builtin_call *call) {
    value v = call->self;
    if (!value_has_length(v))
        value_reject(interp, v, "something with a length");
    return value_int((int64_t)(v.kind == VALUE_STRING      ? str_length(interp, v)
                               : v.kind == VALUE_UNDEFINED ? 0
                                                           : v.count));
}

static value to_list(interpreter *interp, const builtin_call *call) {
    return value_iterate(interp, call->self);
}

static value end_item(interpreter *interp, const builtin_call *call) {
    value v = call->self, items = v.kind == VALUE_STRING ? v : value_iterate(interp, v);
    if (v.kind == VALUE_GENERATOR && call->variant)
        value_reject(interp, v, "a sequence");
    if (v.kind == VALUE_GENERATOR)
        value_store(interp, &v.items[0], list_slice(items, 1, items.count));
    return value_subscript(interp, items, value_int(call->variant));
}

static value reverse(interpreter *interp, const builtin_call *call) {
    value reversed = list_reverse(interp, value_iterate(interp, call->self));
    if (call->self.kind == VALUE_STRING)
        return str_join(interp, value_literal(""), reversed);
    return call->self.kind == VALUE_GENERATOR ? reversed : value_generator(interp, reversed);
}

static value join(interpreter *interp, const builtin_call *call) {
    value items = value_iterate(interp, call->self), strings = value_empty(VALUE_LIST);
    for (size_t i = 0; i < items.count; i++)
        list_push(
            interp, &strings,
            value_str(interp, follow(interp, items.items[i], call->args[1], value_empty(VALUE_ABSENT))));
    return str_join(interp, value_str(interp, value_or(call->args[0], value_literal(""))), strings);
}

static value sum(interpreter *interp, const builtin_call *call) {
    value items =
        attributes_of(interp, value_iterate(interp, call->self), call->args[0], value_empty(VALUE_ABSENT));
    value total = value_or(call->args[1], value_int(0));
    for (size_t i = 0; i < items.count; i++)
        total = value_operate(interp, OPERATOR_ADD, total, items.items[i]);
    return total;
}

static value pairs_of(interpreter *interp, value dict) {
    if (dict.kind != VALUE_DICT)
        value_reject(interp, dict, "a dict");
    value pairs = dict_view(interp, dict, VALUE_ITEMS);
    pairs.kind = VALUE_LIST;
    return pairs;
}

static value to_items(interpreter *interp, const builtin_call *call) {
    return value_generator(interp, call->self.kind == VALUE_UNDEFINED ? value_empty(VALUE_LIST)
                                                                      : pairs_of(interp, call->self));
}

static value sort_dict(interpreter *interp, const builtin_call *call) {
    value pairs = pairs_of(interp, call->self), keys = value_empty(VALUE_LIST);
    value by = value_or(call->args[1], value_literal("key"));
    if (!value_is_word(by, "key") && !value_is_word(by, "value"))
        interpreter_fail(interp, "dictsort sorts by key or by value");
    for (size_t i = 0; i < pairs.count; i++)
        list_push(interp, &keys,
                  key_of(interp, pairs.items[i], value_int(value_is_word(by, "value")), call->args[0]));
    return list_sort(interp, pairs, keys, value_truth(call->args[2]));
}

static value sort(interpreter *interp, const builtin_call *call) {
    value items = value_iterate(interp, call->self), keys = value_empty(VALUE_LIST),
          paths = value_empty(VALUE_LIST);
    if (call->args[2].kind == VALUE_STRING)
        paths = str_split(interp, call->args[2], value_literal(","), -1, false);
    else
        list_push(interp, &paths, call->args[2]);
    for (size_t i = 0; i < items.count; i++) {
        value key = value_empty(VALUE_LIST);
        for (size_t j = 0; j < paths.count; j++)
            list_push(interp, &key, key_of(interp, items.items[i], paths.items[j], call->args[1]));
        list_push(interp, &keys, key);
    }
    return list_sort(interp, items, keys, value_truth(call->args[0]));
}

static value extreme(interpreter *interp, const builtin_call *call) {
    value items = value_iterate(interp, call->self), best = value_empty(VALUE_UNDEFINED), best_key = best;
    interpreter_spend(interp, items.count);
    for (size_t i = 0; i < items.count; i++) {
        value key = key_of(interp, items.items[i], call->args[1], call->args[0]);
        if (!i || value_truth(value_operate(interp, (operator_kind)call->variant, key, best_key))) {
            best = items.items[i];
            best_key = key;
        }
    }
    return best;
}

static value unique(interpreter *interp, const builtin_call *call) {
    value items = value_iterate(interp, call->self), firsts = value_empty(VALUE_DICT);
    interpreter_spend(interp, items.count);
    for (size_t i = 0; i < items.count; i++) {
        value key = key_of(interp, items.items[i], call->args[1], call->args[0]);
        if (dict_get(interp, firsts, key).kind == VALUE_ABSENT)
            dict_add(interp, &firsts, key, items.items[i]);
    }
    return value_generator(interp, value_iterate(interp, dict_view(interp, firsts, VALUE_VALUES)));
}

static value batch(interpreter *interp, const builtin_call *call) {
    value items = value_iterate(interp, call->self), rows = value_empty(VALUE_LIST);
    if (value_need_integer(interp, call->args[0]) < 1)
        interpreter_fail(interp, "a batch needs at least one item");
    size_t size = (size_t)call->args[0].integer;
    for (size_t at = 0; at < items.count; at += size) {
        value row = list_slice(items, at, items.count - at < size ? items.count : at + size);
        while (row.count < size && value_is_given(call->args[1]))
            list_push(interp, &row, call->args[1]);
        list_push(interp, &rows, row);
    }
    return value_generator(interp, rows);
}

/* Jinja's filters skip a false value, so None counts as an empty list. */
static value items_if_true(interpreter *interp, value v) {
    return value_truth(v) ? value_iterate(interp, v) : value_empty(VALUE_LIST);
}

static value shift(interpreter *interp, call_arguments *arguments) {
    value all = arguments->positional;
    if (!all.count)
        interpreter_fail(interp, "the name of a filter or of an attribute is missing");
    arguments->positional = list_slice(all, 1, all.count);
    return all.items[0];
}

static value map(interpreter *interp, const builtin_call *call) {
    value items = items_if_true(interp, call->self), mapped = value_empty(VALUE_LIST);
    call_arguments rest = call->rest;
    value path = dict_get(interp, rest.named, value_literal("attribute"));
    if (!rest.positional.count && path.kind != VALUE_ABSENT)
        return value_generator(interp, attributes_of(interp, items, path,
                                                     dict_get(interp, rest.named, value_literal("default"))));
    value name = shift(interp, &rest);
    const builtin *filter = builtin_filter(name);
    if (!filter)
        builtin_fail_unknown(interp, "filter", name);
    for (size_t i = 0; i < items.count; i++)
        list_push(interp, &mapped, builtin_run(interp, filter, items.items[i], rest));
    return value_generator(interp, mapped);
}

static value choose(interpreter *interp, const builtin_call *call) {
    value items = items_if_true(interp, call->self), kept = value_empty(VALUE_LIST);
    call_arguments rest = call->rest;
    value path = call->variant & BY_ATTRIBUTE ? shift(interp, &rest) : value_empty(VALUE_ABSENT);
    const builtin *test = NULL;
    if (rest.positional.count && items.count) {
        value name = shift(interp, &rest);
        test = builtin_test(name);
        if (!test)
            builtin_fail_unknown(interp, "test", name);
    }
    interpreter_spend(interp, items.count);
    for (size_t i = 0; i < items.count; i++) {
        value subject = follow(interp, items.items[i], path, value_empty(VALUE_ABSENT));
        if (value_truth(test ? builtin_run(interp, test, subject, rest) : subject) !=
            (call->variant & REJECTS))
            list_push(interp, &kept, items.items[i]);
    }
    return value_generator(interp, kept);
}

const builtin jinja_list_filters[] = {
    {"length", length, "", 0},
    {"count", length, "", 0},
    {"list", to_list, "", 0},
    {"first", end_item, "", 0},
    {"last", end_item, "", -1},
    {"reverse", reverse, "", 0},
    {"join", join, "?d ?attribute", 0},
    {"sum", sum, "?attribute ?start", 0},
    {"items", to_items, "", 0},
    {"dictsort", sort_dict, "?case_sensitive ?by ?reverse", 0},
    {"sort", sort, "?reverse ?case_sensitive ?attribute", 0},
    {"min", extreme, "?case_sensitive ?attribute", OPERATOR_LESS},
    {"max", extreme, "?case_sensitive ?attribute", OPERATOR_GREATER},
    {"unique", unique, "?case_sensitive ?attribute", 0},
    {"batch", batch, "linecount ?fill_with", 0},
    {"map", map, "*", 0},
    {"select", choose, "*", 0},
    {"reject", choose, "*", REJECTS},
    {"selectattr", choose, "*", BY_ATTRIBUTE},
    {"rejectattr", choose, "*", BY_ATTRIBUTE | REJECTS},
    {0},
};
