#include "jinja/interpreter.h"

#include "jinja/print.h"

value jinja_closure(const node *code, value scope) {
    return (value){.kind = VALUE_MACRO, .owner = scope.owner, .node = code};
}

value jinja_closure_scope(value closure) {
    return (value){.kind = VALUE_NAMESPACE, .owner = closure.owner, .items = closure.owner->slots};
}

jinja_frame jinja_capture(interpreter *rt, value scope) {
    jinja_frame frame = {scope, value_with_slots(rt, VALUE_LIST, 1).items};
    value_store(rt, frame.output, value_literal(""));
    return frame;
}

value jinja_render(interpreter *rt, const node *statements, value scope) {
    jinja_frame frame = jinja_capture(rt, scope);
    jinja_execute(rt, statements, frame);
    return *frame.output;
}

static value look_up(interpreter *rt, value name, value scope) {
    value found = namespace_get(rt, scope, name);
    return found.kind == VALUE_ABSENT ? value_or(builtin_function(name), value_undefined(name)) : found;
}

static value evaluate_sequence(interpreter *rt, const node *n, value_kind kind, value scope) {
    value list = value_empty(kind);
    for (const node *item = n->arguments; item; item = item->next)
        list_push(rt, &list, jinja_evaluate(rt, item, scope));
    return list;
}

static value evaluate_dict(interpreter *rt, const node *n, value scope) {
    value flat = evaluate_sequence(rt, n, VALUE_LIST, scope), dict = value_empty(VALUE_DICT);
    for (size_t i = 0; i < flat.count; i += 2)
        dict_set(rt, &dict, flat.items[i], flat.items[i + 1]);
    return dict;
}

static call_arguments evaluate_arguments(interpreter *rt, const node *call, value scope) {
    call_arguments out = {value_empty(VALUE_TUPLE), value_empty(VALUE_DICT)};
    for (const node *n = call->arguments; n; n = n->next) {
        bool is_wrapped = n->kind == NODE_KEYWORD || n->kind == NODE_SPREAD || n->kind == NODE_SPREAD_DICT;
        value v = jinja_evaluate(rt, is_wrapped ? n->subject : n, scope);
        if (!is_wrapped)
            list_push(rt, &out.positional, v);
        else if (n->kind == NODE_KEYWORD)
            dict_set(rt, &out.named, n->constant, v);
        else if (n->kind == NODE_SPREAD)
            list_extend(rt, &out.positional, value_iterate(rt, v));
        else if (v.kind != VALUE_DICT)
            value_reject(rt, v, "a dict after **");
        for (size_t i = 0; n->kind == NODE_SPREAD_DICT && i < v.count; i++)
            dict_set(rt, &out.named, value_need_string(rt, v.items[2 * i]), v.items[2 * i + 1]);
    }
    rt->line = call->line;
    return out;
}

static bool has_parameter(interpreter *rt, const node *parameters, value name) {
    while (parameters && !value_equal(rt, parameters->constant, name))
        parameters = parameters->next;
    return parameters;
}

/* Sets `varargs` and `kwargs` from the arguments that no parameter took. */
static void bind_extras(interpreter *rt, const node *macro, value positional, value named, value scope) {
    if ((positional.count && !(macro->flags & NODE_USES_VARARGS)) ||
        (named.count && !(macro->flags & NODE_USES_KWARGS)))
        interpreter_fail(rt, "the macro %.*s was given an argument that it does not take",
                         str_shown(macro->constant), macro->constant.text);
    if (macro->flags & NODE_USES_VARARGS)
        namespace_set(rt, scope, value_literal("varargs"), positional);
    if (macro->flags & NODE_USES_KWARGS)
        namespace_set(rt, scope, value_literal("kwargs"), named);
}

static value call_macro(interpreter *rt, value closure, call_arguments given) {
    const node *macro = closure.node;
    value scope = namespace_create(rt, jinja_closure_scope(closure));
    value positional = given.positional, unclaimed = value_empty(VALUE_DICT);
    const node *by_name = macro->arguments;
    for (; by_name && positional.count; by_name = by_name->next) {
        namespace_set(rt, scope, by_name->constant, positional.items[0]);
        positional = list_slice(positional, 1, positional.count);
    }
    for (size_t i = 0; i < given.named.count; i++) {
        value name = given.named.items[2 * i], v = given.named.items[2 * i + 1];
        if (has_parameter(rt, by_name, name) ||
            ((macro->flags & NODE_USES_CALLER) && value_is_word(name, "caller")))
            namespace_set(rt, scope, name, v);
        else
            dict_add(rt, &unclaimed, name, v);
    }
    bind_extras(rt, macro, positional, unclaimed, scope);
    for (const node *n = by_name; n; n = n->next)
        if (dict_get(rt, given.named, n->constant).kind == VALUE_ABSENT)
            namespace_set(rt, scope, n->constant,
                          n->subject ? jinja_evaluate(rt, n->subject, scope) : value_undefined(n->constant));
    return jinja_render(rt, macro->body, scope);
}

static value evaluate_call(interpreter *rt, const node *n, value subject, value scope) {
    call_arguments arguments = evaluate_arguments(rt, n, scope);
    if (n->kind != NODE_CALL) {
        if (!n->builtin)
            builtin_fail_unknown(rt, n->kind == NODE_FILTER ? "filter" : "test", n->constant);
        return builtin_run(rt, n->builtin, subject, arguments);
    }
    if (subject.kind == VALUE_MACRO)
        return call_macro(rt, subject, arguments);
    if (subject.kind == VALUE_LOOP)
        return loop_recurse(rt, subject, arguments);
    if (subject.kind != VALUE_FUNCTION)
        value_reject(rt, subject, "something to call");
    return builtin_run(rt, subject.builtin, subject.owner ? subject.owner->slots[0] : subject, arguments);
}

static value evaluate_comparison(interpreter *rt, const node *n, value left, value scope) {
    for (const node *link = n->arguments; link; link = link->next) {
        value right = jinja_evaluate(rt, link->arguments, scope);
        rt->line = link->line;
        if (!value_truth(value_operate(rt, link->op, left, right)))
            return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

/* The kinds of node that begin by evaluating their subject. */
static value apply(interpreter *rt, const node *n, value subject, value scope) {
    value operand;
    rt->line = n->line;
    switch (n->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(rt, subject, n->constant);
    case NODE_SUBSCRIPT:
        return value_subscript(rt, subject, jinja_evaluate(rt, n->arguments, scope));
    case NODE_SLICE:
        operand = evaluate_sequence(rt, n, VALUE_LIST, scope);
        return value_slice(rt, subject, operand.items[0], operand.items[1], operand.items[2]);
    case NODE_NOT:
        return value_bool(!value_truth(subject));
    case NODE_NEGATE:
        return value_negate(rt, subject);
    case NODE_AND:
    case NODE_OR:
        return value_truth(subject) == (n->kind == NODE_OR) ? subject
                                                            : jinja_evaluate(rt, n->arguments, scope);
    case NODE_BINARY:
        operand = jinja_evaluate(rt, n->arguments, scope);
        rt->line = n->line;
        return value_operate(rt, n->op, subject, operand);
    case NODE_COMPARE:
        return evaluate_comparison(rt, n, subject, scope);
    default:
        return evaluate_call(rt, n, subject, scope);
    }
}

static value evaluate(interpreter *rt, const node *n, value scope) {
    switch (n->kind) {
    case NODE_LITERAL:
        return n->constant;
    case NODE_NAME:
        return look_up(rt, n->constant, scope);
    case NODE_LIST:
        return evaluate_sequence(rt, n, VALUE_LIST, scope);
    case NODE_TUPLE:
        return evaluate_sequence(rt, n, VALUE_TUPLE, scope);
    case NODE_DICT:
        return evaluate_dict(rt, n, scope);
    case NODE_CHOICE:
        n = value_truth(jinja_evaluate(rt, n->condition, scope)) ? n->subject : n->otherwise;
        return n ? jinja_evaluate(rt, n, scope) : value_empty(VALUE_UNDEFINED);
    case NODE_CAPTURE:
        return jinja_render(rt, n->body, namespace_create(rt, scope));
    case NODE_MACRO:
        return jinja_closure(n, scope);
    default:
        return apply(rt, n, jinja_evaluate(rt, n->subject, scope), scope);
    }
}

value jinja_evaluate(interpreter *rt, const node *n, value scope) {
    interpreter_enter(rt);
    value result = evaluate(rt, n, scope);
    interpreter_leave(rt);
    return result;
}

void jinja_assign(interpreter *rt, const node *target, value v, value scope) {
    if (target->kind == NODE_TUPLE) {
        value items = value_iterate(rt, v);
        size_t count = 0;
        for (const node *part = target->arguments; part; part = part->next, count++)
            if (count < items.count)
                jinja_assign(rt, part, items.items[count], scope);
        if (count != items.count)
            interpreter_fail(rt, "expected %zu values to unpack, not %zu", count, items.count);
        return;
    }
    value space = target->kind == NODE_ATTRIBUTE ? jinja_evaluate(rt, target->subject, scope) : scope;
    if (space.kind != VALUE_NAMESPACE)
        value_reject(rt, space, "a namespace to set an attribute of");
    namespace_set(rt, space, target->constant, v);
}

static void write_output(interpreter *rt, const node *n, jinja_frame frame) {
    value piece = value_str(rt, jinja_evaluate(rt, n->subject, frame.scope)), text = *frame.output;
    str_append(rt, &text, piece);
    value_store(rt, frame.output, text);
}

static jinja_flow execute_if(interpreter *rt, const node *n, jinja_frame frame) {
    while (!value_truth(jinja_evaluate(rt, n->condition, frame.scope))) {
        n = n->otherwise;
        if (!n || n->kind != NODE_IF || n->next) /* anything but an elif, which needs no recursion */
            return jinja_execute(rt, n, frame);
    }
    return jinja_execute(rt, n->body, frame);
}

static jinja_flow execute_with(interpreter *rt, const node *n, jinja_frame frame) {
    value inner = namespace_create(rt, frame.scope);
    for (const node *set = n->arguments; set; set = set->next)
        jinja_assign(rt, set->target, jinja_evaluate(rt, set->subject, frame.scope), inner);
    return jinja_execute(rt, n->body, (jinja_frame){inner, frame.output});
}

static jinja_flow execute(interpreter *rt, const node *n, jinja_frame frame) {
    switch (n->kind) {
    case NODE_OUTPUT:
        write_output(rt, n, frame);
        return FLOW_NEXT;
    case NODE_SET:
        jinja_assign(rt, n->target, jinja_evaluate(rt, n->subject, frame.scope), frame.scope);
        return FLOW_NEXT;
    case NODE_IF:
        return execute_if(rt, n, frame);
    case NODE_FOR:
        return loop_execute(rt, n, frame);
    case NODE_WITH:
        return execute_with(rt, n, frame);
    default:
        return n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

jinja_flow jinja_execute(interpreter *rt, const node *statements, jinja_frame frame) {
    jinja_flow flow = FLOW_NEXT;
    size_t mark = rt->held.count;
    interpreter_enter(rt);
    for (const node *n = statements; n && flow == FLOW_NEXT; n = n->next) {
        rt->line = n->line;
        flow = execute(rt, n, frame);
        interpreter_release(rt, mark);
    }
    interpreter_leave(rt);
    return flow;
}
