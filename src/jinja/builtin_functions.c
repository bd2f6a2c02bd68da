/* The global functions: Jinja's own, and the two that transformers adds. */
#include <stdlib.h>
#include <time.h>

#include "base/util.h"
#include "jinja/builtins.h"
#include "jinja/print.h"

enum {
    LONGEST_RANGE = 100000, /* as in Jinja's sandbox */
};

static value make_range(interpreter *interp, const builtin_call *call) {
    bool has_start = call->args[1].kind != VALUE_ABSENT;
    int64_t at = has_start ? value_need_integer(interp, call->args[0]) : 0;
    int64_t stop = value_need_integer(interp, call->args[has_start]);
    int64_t step = value_need_integer(interp, value_or(call->args[2], value_int(1)));
    if (!step)
        interpreter_fail(interp, "a range's step can't be zero");
    value range = value_empty(VALUE_LIST);
    while (step > 0 ? at < stop : at > stop) {
        if (range.count == LONGEST_RANGE)
            interpreter_fail(interp, "a range has more than %d items", LONGEST_RANGE);
        list_push(interp, &range, value_int(at));
        if (!checked_add(at, step, &at))
            break;
    }
    return range;
}

static void set_pairs(interpreter *interp, value *dict, value source) {
    value pairs =
        source.kind == VALUE_DICT ? dict_view(interp, source, VALUE_ITEMS) : value_iterate(interp, source);
    for (size_t i = 0; i < pairs.count; i++) {
        value pair = value_iterate(interp, pairs.items[i]);
        if (pair.count != 2)
            interpreter_fail(interp, "a dict is made of pairs, not of %zu values", pair.count);
        dict_set(interp, dict, pair.items[0], pair.items[1]);
    }
}

static value make_dict(interpreter *interp, const builtin_call *call) {
    value dict = value_empty(VALUE_DICT);
    if (call->rest.positional.count > 1)
        interpreter_fail(interp, "a dict or namespace takes at most one argument without a name");
    if (call->rest.positional.count)
        set_pairs(interp, &dict, call->rest.positional.items[0]);
    set_pairs(interp, &dict, call->rest.named);
    return dict;
}

static value make_namespace(interpreter *interp, const builtin_call *call) {
    value space = namespace_create(interp, value_empty(VALUE_ABSENT));
    value_store(interp, &space.items[0], make_dict(interp, call));
    return space;
}

static value raise_exception(interpreter *interp, const builtin_call *call) {
    value message = value_str(interp, call->args[0]);
    interpreter_fail(interp, "%.*s", str_shown(message), message.text);
}

static value strftime_now(interpreter *interp, const builtin_call *call) {
    const char *epoch = getenv("SOURCE_DATE_EPOCH");
    bool fixed = epoch && *epoch;
    time_t now = fixed ? (time_t)strtoll(epoch, NULL, 10) : time(NULL);
    struct tm parts;
    if (!(fixed ? gmtime_r(&now, &parts) : localtime_r(&now, &parts)))
        interpreter_fail(interp, "the time is out of range; check SOURCE_DATE_EPOCH");

    value format = value_need_string(interp, call->args[0]), out = value_literal("");
    char pattern[256] = {0}, text[1024];
    if (format.count >= sizeof pattern)
        interpreter_fail(interp, "a time format is longer than %zu bytes", sizeof pattern - 1);
    memcpy(pattern, format.text, format.count);
    interpreter_spend(interp, 100);
    bool masked = str_mask(format) && memchr(str_mask(format), 1, format.count);
    str_append_bytes(interp, &out, text, strftime(text, sizeof text, pattern, &parts), masked);
    return out;
}

const builtin jinja_functions[] = {
    {"dict", make_dict, "*", 0},
    {"namespace", make_namespace, "*", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"range", make_range, "start ?stop ?step", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
