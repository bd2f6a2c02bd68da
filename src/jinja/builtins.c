#include "jinja/builtins.h"

#include "jinja/str.h"

static const builtin *find(const builtin *table, value name) {
    for (; name.kind == VALUE_STRING && name.count && table->name; table++)
        if (table->name[0] == name.text[0] && value_is_word(name, table->name))
            return table;
    return NULL;
}

const builtin *builtin_filter(value name) {
    const builtin *found = find(jinja_value_filters, name);
    return found ? found : find(jinja_list_filters, name);
}

const builtin *builtin_test(value name) {
    return find(jinja_tests, name);
}

value builtin_function(value name) {
    const builtin *found = find(jinja_functions, name);
    return (value){.kind = found ? VALUE_FUNCTION : VALUE_ABSENT, .builtin = found};
}

value builtin_method(interpreter *interp, value self, value name) {
    const builtin *found = self.kind == VALUE_STRING ? find(jinja_string_methods, name)
                           : self.kind == VALUE_DICT ? find(jinja_dict_methods, name)
                           : self.kind == VALUE_LOOP ? find(jinja_loop_methods, name)
                           : value_is_array(self)    ? find(jinja_list_methods, name)
                                                     : NULL;
    if (!found)
        return value_empty(VALUE_ABSENT);
    if (!found->run)
        return value_undefined(name);
    value method = value_with_slots(interp, VALUE_FUNCTION, 1);
    value_store(interp, &method.items[0], self);
    method.builtin = found;
    return method;
}

static void bind_arguments(interpreter *interp, const builtin *function, call_arguments given, value *args) {
    size_t index = 0, named = 0;
    for (const char *at = function->parameters; *at; index++) {
        bool optional = *at == '?';
        value name = {.kind = VALUE_STRING, .text = at + optional, .count = strcspn(at + optional, " ")};
        at = name.text + name.count + (name.text[name.count] == ' ');
        if (index < given.positional.count) {
            args[index] = given.positional.items[index];
            continue;
        }
        args[index] = dict_get(interp, given.named, name);
        if (args[index].kind != VALUE_ABSENT)
            named++;
        else if (!optional)
            interpreter_fail(interp, "%s needs the argument '%.*s'", function->name, str_shown(name),
                             name.text);
    }
    if (given.positional.count > index || given.named.count > named)
        interpreter_fail(interp, "%s was given an argument that it does not take", function->name);
}

value builtin_run(interpreter *interp, const builtin *function, value self, call_arguments arguments) {
    builtin_call call = {.self = self, .rest = arguments, .variant = function->variant};
    if (function->parameters[0] != '*')
        bind_arguments(interp, function, arguments, call.args);
    interpreter_enter(interp);
    value result = function->run(interp, &call);
    interpreter_leave(interp);
    return result;
}

void builtin_fail_unknown(interpreter *interp, const char *kind, value name) {
    name = value_need_string(interp, name);
    interpreter_fail(interp, "the %s '%.*s' is unknown or not supported", kind, str_shown(name), name.text);
}
