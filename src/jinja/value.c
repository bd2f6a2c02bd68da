#include "jinja/value.h"

#include <stdlib.h>

#include "base/util.h"
#include "jinja/str.h"

value value_undefined(value name) {
    value v = name.kind == VALUE_STRING ? name : value_literal("");
    v.kind = VALUE_UNDEFINED;
    return v;
}

const char *value_type_name(value v) {
    static const char *const names[] = {
        [VALUE_ABSENT] = "nothing",
        [VALUE_UNDEFINED] = "Undefined",
        [VALUE_NONE] = "None",
        [VALUE_BOOL] = "bool",
        [VALUE_INT] = "int",
        [VALUE_BIG_INT] = "int",
        [VALUE_REAL] = "float",
        [VALUE_STRING] = "str",
        [VALUE_LIST] = "list",
        [VALUE_TUPLE] = "tuple",
        [VALUE_KEYS] = "dict_keys",
        [VALUE_VALUES] = "dict_values",
        [VALUE_ITEMS] = "dict_items",
        [VALUE_DICT] = "dict",
        [VALUE_GENERATOR] = "generator",
        [VALUE_NAMESPACE] = "Namespace",
        [VALUE_LOOP] = "LoopContext",
        [VALUE_MACRO] = "Macro",
        [VALUE_FUNCTION] = "function",
    };
    return names[v.kind];
}

bool value_truth(value v) {
    if (v.kind <= VALUE_NONE)
        return false;
    if (value_is_integer(v) || v.kind == VALUE_REAL)
        return v.kind == VALUE_REAL ? v.real != 0 : v.integer != 0;
    return !value_has_length(v) || v.count > 0;
}

void value_reject(interpreter *interp, value v, const char *wanted) {
    if (v.kind != VALUE_UNDEFINED)
        interpreter_fail(interp, "expected %s, not %s", wanted, value_type_name(v));
    if (!v.count)
        interpreter_fail(interp, "expected %s, not an undefined value", wanted);
    interpreter_fail(interp, "'%.*s' is undefined", str_shown(v), v.text);
}

int64_t value_need_integer(interpreter *interp, value v) {
    if (v.kind == VALUE_BIG_INT)
        interpreter_fail(interp, "an integer does not fit 64 bits");
    if (!value_is_integer(v))
        value_reject(interp, v, "an integer");
    return v.integer;
}

double value_need_number(interpreter *interp, value v) {
    if (!value_is_number(v))
        value_reject(interp, v, "a number");
    if (v.kind == VALUE_BIG_INT) {
        interpreter_spend(interp, v.count);
        return strtod(v.text, NULL);
    }
    return v.kind == VALUE_REAL ? v.real : (double)v.integer;
}

value value_need_string(interpreter *interp, value v) {
    if (v.kind != VALUE_STRING)
        value_reject(interp, v, "a string");
    return v;
}

value value_truncate(interpreter *interp, double real) {
    if (!(real >= -0x1p63 && real < 0x1p63))
        interpreter_fail(interp, "%g does not fit a 64-bit integer", real);
    return value_int((int64_t)real);
}

static bool containers_equal(interpreter *interp, value a, value b) {
    bool equal = a.count == b.count;
    interpreter_enter(interp);
    for (size_t i = 0; equal && a.items != b.items && i < a.count; i++)
        equal = a.kind == VALUE_DICT
                    ? value_equal(interp, a.items[2 * i + 1], dict_get(interp, b, a.items[2 * i]))
                    : value_equal(interp, a.items[i], b.items[i]);
    interpreter_leave(interp);
    return equal;
}

bool value_equal(interpreter *interp, value a, value b) {
    interpreter_spend(interp, 1);
    if (value_is_integer(a) && value_is_integer(b))
        return a.integer == b.integer;
    if (value_is_number(a) && value_is_number(b) && (a.kind == VALUE_REAL || b.kind == VALUE_REAL))
        return value_need_number(interp, a) == value_need_number(interp, b);
    if (a.kind != b.kind)
        return false;
    if (a.kind <= VALUE_NONE)
        return true;
    if (a.kind == VALUE_STRING || a.kind == VALUE_BIG_INT)
        return a.count == b.count && str_compare(interp, a, b) == 0;
    if (value_has_length(a))
        return containers_equal(interp, a, b);
    return a.owner == b.owner && a.items == b.items;
}

value value_iterate(interpreter *interp, value v) {
    value list = value_empty(VALUE_LIST);
    if (v.kind == VALUE_STRING) {
        for (size_t at = 0; at < v.count; at = str_next(v, at))
            list_push(interp, &list, str_slice(v, at, str_next(v, at)));
    } else if (v.kind == VALUE_DICT) {
        list = dict_view(interp, v, VALUE_KEYS);
    } else if (v.kind == VALUE_GENERATOR) {
        list = value_hold(interp, v.items[0]);
        value_store(interp, &v.items[0], value_empty(VALUE_LIST));
    } else if (!value_has_length(v)) {
        value_reject(interp, v, "something to loop over");
    } else if (v.kind != VALUE_UNDEFINED) {
        list = v;
    }
    list.kind = VALUE_LIST;
    return list;
}

value value_generator(interpreter *interp, value list) {
    value generator = value_with_slots(interp, VALUE_GENERATOR, 1);
    value_store(interp, &generator.items[0], list);
    return generator;
}

static void add_slots(interpreter *interp, block *b, const value *items, size_t count) {
    interpreter_spend(interp, count);
    for (size_t i = 0; i < count; i++) {
        if (items[i].owner)
            items[i].owner->references++;
        b->slots[b->used++] = items[i];
    }
}

static void append_items(interpreter *interp, value *list, const value *items, size_t count) {
    block *b = list->owner;
    if (!b || list->items + list->count != b->slots + b->used || b->capacity - b->used < count) {
        b = interpreter_allocate(interp, MAX(list->count + list->count / 2 + count, (size_t)4), false);
        add_slots(interp, b, list->items, list->count);
        list->owner = b;
        list->items = b->slots;
    }
    add_slots(interp, b, items, count);
    list->count += count;
}

void list_push(interpreter *interp, value *list, value item) {
    append_items(interp, list, &item, 1);
}

void list_extend(interpreter *interp, value *list, value more) {
    append_items(interp, list, more.items, more.count);
}

value list_slice(value list, size_t start, size_t end) {
    if (start >= end)
        return value_empty(list.kind);
    list.items += start;
    list.count = end - start;
    return list;
}

value list_reverse(interpreter *interp, value list) {
    value reversed = value_empty(VALUE_LIST);
    for (size_t i = list.count; i-- > 0;)
        list_push(interp, &reversed, list.items[i]);
    return reversed;
}

static value list_pair(interpreter *interp, value first, value second) {
    value pair = value_empty(VALUE_TUPLE);
    append_items(interp, &pair, (value[]){first, second}, 2);
    return pair;
}

static value *dict_find(interpreter *interp, value dict, value key) {
    if (key.kind == VALUE_LIST || key.kind == VALUE_DICT)
        value_reject(interp, key, "a string, a number or a tuple as a key");
    interpreter_spend(interp, dict.count / 8);
    for (value *entry = dict.items; dict.count--; entry += 2) {
        /* Most lookups are of a name, and most names differ in length or in their first byte. */
        if (key.kind == VALUE_STRING && entry->kind == VALUE_STRING &&
            (key.count != entry->count || (key.count && key.text[0] != entry->text[0])))
            continue;
        if (value_equal(interp, key, *entry))
            return entry + 1;
    }
    return NULL;
}

value dict_get(interpreter *interp, value dict, value key) {
    const value *found = dict_find(interp, dict, key);
    return found ? *found : value_empty(VALUE_ABSENT);
}

void dict_add(interpreter *interp, value *dict, value key, value item) {
    dict->count *= 2;
    append_items(interp, dict, (value[]){key, item}, 2);
    dict->count /= 2;
}

void dict_set(interpreter *interp, value *dict, value key, value item) {
    value *found = dict_find(interp, *dict, key);
    if (found)
        value_store(interp, found, item);
    else
        dict_add(interp, dict, key, item);
}

value dict_view(interpreter *interp, value dict, value_kind kind) {
    value view = value_empty(kind);
    for (size_t i = 0; i < dict.count; i++) {
        value key = dict.items[2 * i], item = dict.items[2 * i + 1];
        list_push(interp, &view,
                  kind == VALUE_KEYS     ? key
                  : kind == VALUE_VALUES ? item
                                         : list_pair(interp, key, item));
    }
    return view;
}

value namespace_create(interpreter *interp, value outer) {
    value space = value_with_slots(interp, VALUE_NAMESPACE, 2);
    value_store(interp, &space.items[0], value_empty(VALUE_DICT));
    value_store(interp, &space.items[1], outer);
    return space;
}

value namespace_get(interpreter *interp, value space, value name) {
    for (; space.kind == VALUE_NAMESPACE; space = space.items[1]) {
        const value *found = dict_find(interp, space.items[0], name);
        if (found)
            return value_hold(interp, *found);
    }
    return value_empty(VALUE_ABSENT);
}

void namespace_set(interpreter *interp, value space, value name, value item) {
    value names = space.items[0];
    dict_set(interp, &names, name, item);
    value_store(interp, &space.items[0], names);
}
