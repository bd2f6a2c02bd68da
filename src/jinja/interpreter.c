#include "jinja/interpreter.h"

#include "jinja/print.h"

value jinja_closure(const node *code, value scope) {
    return (value){.kind = VALUE_MACRO, .owner = scope.owner, .node = code};
}

value jinja_closure_scope(value closure) {
    return (value){.kind = VALUE_NAMESPACE, .owner = closure.owner, .items = closure.owner->slots};
}

jinja_frame jinja_capture(interpreter *interp, value scope) {
    jinja_frame frame = {scope, value_with_slots(interp, VALUE_LIST, 1).items};
    value_store(interp, frame.output, value_literal(""));
    return frame;
}

value jinja_render(interpreter *interp, const node *statements, value scope) {
    jinja_frame frame = jinja_capture(interp, scope);
    jinja_execute(interp, statements, frame);
    return *frame.output;
}

static value look_up(interpreter *interp, value name, value scope) {
    value found = namespace_get(interp, scope, name);
    return found.kind == VALUE_ABSENT ? value_or(builtin_function(name), value_undefined(name)) : found;
}

static value evaluate_sequence(interpreter *interp, const node *n, value_kind kind, value scope) {
    value list = value_empty(kind);
    for (const node *item = n->arguments; item; item = item->next)
        list_push(interp, &list, jinja_evaluate(interp, item, scope));
    return list;
}

static value evaluate_dict(interpreter *interp, const node *n, value scope) {
    value flat = evaluate_sequence(interp, n, VALUE_LIST, scope), dict = value_empty(VALUE_DICT);
    for (size_t i = 0; i < flat.count; i += 2)
        dict_set(interp, &dict, flat.items[i], flat.items[i + 1]);
    return dict;
}

static call_arguments evaluate_arguments(interpreter *interp, const node *call, value scope) {
    call_arguments out = {value_empty(VALUE_TUPLE), value_empty(VALUE_DICT)};
    for (const node *n = call->arguments; n; n = n->next) {
        bool is_wrapped = n->kind == NODE_KEYWORD || n->kind == NODE_SPREAD || n->kind == NODE_SPREAD_DICT;
        value v = jinja_evaluate(interp, is_wrapped ? n->subject : n, scope);
        if (!is_wrapped)
            list_push(interp, &out.positional, v);
        else if (n->kind == NODE_KEYWORD)
            dict_set(interp, &out.named, n->constant, v);
        else if (n->kind == NODE_SPREAD)
            list_extend(interp, &out.positional, value_iterate(interp, v));
        else if (v.kind != VALUE_DICT)
            value_reject(interp, v, "a dict after **");
        for (size_t i = 0; n->kind == NODE_SPREAD_DICT && i < v.count; i++)
            dict_set(interp, &out.named, value_need_string(interp, v.items[2 * i]), v.items[2 * i + 1]);
    }
    interp->line = call->line;
    return out;
}

static bool has_parameter(interpreter *interp, const node *parameters, value name) {
    while (parameters && !value_equal(interp, parameters->constant, name))
        parameters = parameters->next;
    return parameters;
}

/* Sets `varargs` and `kwargs` from the arguments that no parameter took. */
static void bind_extras(interpreter *interp, const node *macro, value positional, value named, value scope) {
    if ((positional.count && !(macro->flags & NODE_USES_VARARGS)) ||
        (named.count && !(macro->flags & NODE_USES_KWARGS)))
        interpreter_fail(interp, "the macro %.*s was given an argument that it does not take",
                         str_shown(macro->constant), macro->constant.text);
    if (macro->flags & NODE_USES_VARARGS)
        namespace_set(interp, scope, value_literal("varargs"), positional);
    if (macro->flags & NODE_USES_KWARGS)
        namespace_set(interp, scope, value_literal("kwargs"), named);
}

static value call_macro(interpreter *interp, value closure, call_arguments given) {
    const node *macro = closure.node;
    value scope = namespace_create(interp, jinja_closure_scope(closure));
    value positional = given.positional, unclaimed = value_empty(VALUE_DICT);
    const node *by_name = macro->arguments;
    for (; by_name && positional.count; by_name = by_name->next) {
        namespace_set(interp, scope, by_name->constant, positional.items[0]);
        positional = list_slice(positional, 1, positional.count);
    }
    for (size_t i = 0; i < given.named.count; i++) {
        value name = given.named.items[2 * i], v = given.named.items[2 * i + 1];
        if (has_parameter(interp, by_name, name) ||
            ((macro->flags & NODE_USES_CALLER) && value_is_word(name, "caller")))
            namespace_set(interp, scope, name, v);
        else
            dict_add(interp, &unclaimed, name, v);
    }
    bind_extras(interp, macro, positional, unclaimed, scope);
    for (const node *n = by_name; n; n = n->next)
        if (dict_get(interp, given.named, n->constant).kind == VALUE_ABSENT)
            namespace_set(interp, scope, n->constant,
                          n->subject ? jinja_evaluate(interp, n->subject, scope)
                                     : value_undefined(n->constant));
    return jinja_render(interp, macro->body, scope);
}

static value evaluate_call(interpreter *interp, const node *n, value subject, value scope) {
    call_arguments arguments = evaluate_arguments(interp, n, scope);
    if (n->kind != NODE_CALL) {
        if (!n->builtin)
            builtin_fail_unknown(interp, n->kind == NODE_FILTER ? "filter" : "test", n->constant);
        return builtin_run(interp, n->builtin, subject, arguments);
    }
    if (subject.kind == VALUE_MACRO)
        return call_macro(interp, subject, arguments);
    if (subject.kind == VALUE_LOOP)
        return loop_recurse(interp, subject, arguments);
    if (subject.kind != VALUE_FUNCTION)
        value_reject(interp, subject, "something to call");
    return builtin_run(interp, subject.builtin, subject.owner ? subject.owner->slots[0] : subject, arguments);
}

static value evaluate_comparison(interpreter *interp, const node *n, value left, value scope) {
    for (const node *link = n->arguments; link; link = link->next) {
        value right = jinja_evaluate(interp, link->arguments, scope);
        interp->line = link->line;
        if (!value_truth(value_operate(interp, link->op, left, right)))
            return value_bool(false);
        left = right;
    }
    return value_bool(true);
}

/* The kinds of node that begin by evaluating their subject. */
static value apply(interpreter *interp, const node *n, value subject, value scope) {
    value operand;
    interp->line = n->line;
    switch (n->kind) {
    case NODE_ATTRIBUTE:
        return value_attribute(interp, subject, n->constant);
    case NODE_SUBSCRIPT:
        return value_subscript(interp, subject, jinja_evaluate(interp, n->arguments, scope));
    case NODE_SLICE:
        operand = evaluate_sequence(interp, n, VALUE_LIST, scope);
        return value_slice(interp, subject, operand.items[0], operand.items[1], operand.items[2]);
    case NODE_NOT:
        return value_bool(!value_truth(subject));
    case NODE_NEGATE:
        return value_negate(interp, subject);
    case NODE_AND:
    case NODE_OR:
        return value_truth(subject) == (n->kind == NODE_OR) ? subject
                                                            : jinja_evaluate(interp, n->arguments, scope);
    case NODE_BINARY:
        operand = jinja_evaluate(interp, n->arguments, scope);
        interp->line = n->line;
        return value_operate(interp, n->op, subject, operand);
    case NODE_COMPARE:
        return evaluate_comparison(interp, n, subject, scope);
    default:
        return evaluate_call(interp, n, subject, scope);
    }
}

static value evaluate(interpreter *interp, const node *n, value scope) {
    switch (n->kind) {
    case NODE_LITERAL:
        return n->constant;
    case NODE_NAME:
        return look_up(interp, n->constant, scope);
    case NODE_LIST:
        return evaluate_sequence(interp, n, VALUE_LIST, scope);
    case NODE_TUPLE:
        return evaluate_sequence(interp, n, VALUE_TUPLE, scope);
    case NODE_DICT:
        return evaluate_dict(interp, n, scope);
    case NODE_CHOICE:
        n = value_truth(jinja_evaluate(interp, n->condition, scope)) ? n->subject : n->otherwise;
        return n ? jinja_evaluate(interp, n, scope) : value_empty(VALUE_UNDEFINED);
    case NODE_CAPTURE:
        return jinja_render(interp, n->body, namespace_create(interp, scope));
    case NODE_MACRO:
        return jinja_closure(n, scope);
    default:
        return apply(interp, n, jinja_evaluate(interp, n->subject, scope), scope);
    }
}

value jinja_evaluate(interpreter *interp, const node *n, value scope) {
    interpreter_enter(interp);
    value result = evaluate(interp, n, scope);
    interpreter_leave(interp);
    return result;
}

void jinja_assign(interpreter *interp, const node *target, value v, value scope) {
    if (target->kind == NODE_TUPLE) {
        value items = value_iterate(interp, v);
        size_t count = 0;
        for (const node *part = target->arguments; part; part = part->next, count++)
            if (count < items.count)
                jinja_assign(interp, part, items.items[count], scope);
        if (count != items.count)
            interpreter_fail(interp, "expected %zu values to unpack, not %zu", count, items.count);
        return;
    }
    value space = target->kind == NODE_ATTRIBUTE ? jinja_evaluate(interp, target->subject, scope) : scope;
    if (space.kind != VALUE_NAMESPACE)
        value_reject(interp, space, "a namespace to set an attribute of");
    namespace_set(interp, space, target->constant, v);
}

static void write_output(interpreter *interp, const node *n, jinja_frame frame) {
    value piece = value_str(interp, jinja_evaluate(interp, n->subject, frame.scope)), text = *frame.output;
    str_append(interp, &text, piece);
    value_store(interp, frame.output, text);
}

static jinja_flow execute_if(interpreter *interp, const node *n, jinja_frame frame) {
    while (!value_truth(jinja_evaluate(interp, n->condition, frame.scope))) {
        n = n->otherwise;
        if (!n || n->kind != NODE_IF || n->next) /* anything but an elif, which needs no recursion */
            return jinja_execute(interp, n, frame);
    }
    return jinja_execute(interp, n->body, frame);
}

static jinja_flow execute_with(interpreter *interp, const node *n, jinja_frame frame) {
    value inner = namespace_create(interp, frame.scope);
    for (const node *set = n->arguments; set; set = set->next)
        jinja_assign(interp, set->target, jinja_evaluate(interp, set->subject, frame.scope), inner);
    return jinja_execute(interp, n->body, (jinja_frame){inner, frame.output});
}

static jinja_flow execute(interpreter *interp, const node *n, jinja_frame frame) {
    switch (n->kind) {
    case NODE_OUTPUT:
        write_output(interp, n, frame);
        return FLOW_NEXT;
    case NODE_SET:
        jinja_assign(interp, n->target, jinja_evaluate(interp, n->subject, frame.scope), frame.scope);
        return FLOW_NEXT;
    case NODE_IF:
        return execute_if(interp, n, frame);
    case NODE_FOR:
        return loop_execute(interp, n, frame);
    case NODE_WITH:
        return execute_with(interp, n, frame);
    default:
        return n->kind == NODE_BREAK ? FLOW_BREAK : FLOW_CONTINUE;
    }
}

jinja_flow jinja_execute(interpreter *interp, const node *statements, jinja_frame frame) {
    jinja_flow flow = FLOW_NEXT;
    size_t mark = interp->held.count;
    interpreter_enter(interp);
    for (const node *n = statements; n && flow == FLOW_NEXT; n = n->next) {
        interp->line = n->line;
        flow = execute(interp, n, frame);
        interpreter_release(interp, mark);
    }
    interpreter_leave(interp);
    return flow;
}
