/* {% for %} and its `loop` variable. */
#include "jinja/interpreter.h"

/* A loop's `if` filter is evaluated lazily, as in Jinja, since the body may change what it tests. */
enum {
    SLOT_CODE,    /* the loop's node and the scope around it */
    SLOT_ITEMS,   /* those that passed the condition */
    SLOT_PENDING, /* those not tried yet */
    SLOT_INDEX,
    SLOT_DEPTH,
    SLOT_CHANGED, /* the last arguments of loop.changed() */
    SLOT_COUNT,
};

/* Tries items until `wanted` have passed or none is left, and returns how many have. */
static size_t gather(interpreter *interp, value *slots, size_t wanted) {
    const node *n = slots[SLOT_CODE].node;
    size_t mark = interp->held.count;
    while (slots[SLOT_ITEMS].count < wanted && slots[SLOT_PENDING].count) {
        value pending = value_hold(interp, slots[SLOT_PENDING]);
        value scope = namespace_create(interp, jinja_closure_scope(slots[SLOT_CODE]));
        value_store(interp, &slots[SLOT_PENDING], list_slice(pending, 1, pending.count));
        jinja_assign(interp, n->target, pending.items[0], scope);
        if (value_truth(jinja_evaluate(interp, n->condition, scope))) {
            value items = slots[SLOT_ITEMS];
            list_push(interp, &items, pending.items[0]);
            value_store(interp, &slots[SLOT_ITEMS], items);
        }
        interpreter_release(interp, mark);
    }
    return slots[SLOT_ITEMS].count;
}

static jinja_flow run_loop(interpreter *interp, const node *n, value subject, int64_t depth,
                           jinja_frame frame) {
    value loop = value_with_slots(interp, VALUE_LOOP, SLOT_COUNT), *slots = loop.items;
    value_store(interp, &slots[SLOT_CODE], jinja_closure(n, frame.scope));
    value_store(interp, &slots[SLOT_ITEMS], value_empty(VALUE_LIST));
    value_store(interp, &slots[n->condition ? SLOT_PENDING : SLOT_ITEMS], value_iterate(interp, subject));
    slots[SLOT_DEPTH] = value_int(depth);

    jinja_flow flow = FLOW_NEXT;
    bool finished_a_pass = false; /* Jinja runs `else` unless some pass reached the end of the body */
    size_t mark = interp->held.count;
    for (size_t i = 0; flow != FLOW_BREAK && i < gather(interp, slots, i + 1); i++) {
        value scope = namespace_create(interp, frame.scope);
        slots[SLOT_INDEX] = value_int((int64_t)i);
        interp->line = n->line;
        namespace_set(interp, scope, value_literal("loop"), loop);
        jinja_assign(interp, n->target, slots[SLOT_ITEMS].items[i], scope);
        flow = jinja_execute(interp, n->body, (jinja_frame){scope, frame.output});
        finished_a_pass = finished_a_pass || flow == FLOW_NEXT;
        interpreter_release(interp, mark);
    }
    if (finished_a_pass || !n->otherwise)
        return FLOW_NEXT;
    return jinja_execute(interp, n->otherwise,
                         (jinja_frame){namespace_create(interp, frame.scope), frame.output});
}

jinja_flow loop_execute(interpreter *interp, const node *n, jinja_frame frame) {
    return run_loop(interp, n, jinja_evaluate(interp, n->subject, frame.scope), 0, frame);
}

value loop_recurse(interpreter *interp, value loop, call_arguments arguments) {
    value code = loop.items[SLOT_CODE];
    if (!(code.node->flags & NODE_IS_RECURSIVE) || arguments.positional.count != 1)
        interpreter_fail(interp, "loop() takes one argument, in a loop that is marked recursive");
    jinja_frame frame = jinja_capture(interp, jinja_closure_scope(code));
    run_loop(interp, code.node, arguments.positional.items[0], loop.items[SLOT_DEPTH].integer + 1, frame);
    return *frame.output;
}

value loop_attribute(interpreter *interp, value loop, value name) {
    value *slots = loop.items;
    int64_t index = slots[SLOT_INDEX].integer;
    size_t after = (size_t)index + 1;
    if (value_is_word(name, "index0") || value_is_word(name, "index"))
        return value_int(index + value_is_word(name, "index"));
    if (value_is_word(name, "first"))
        return value_bool(index == 0);
    if (value_is_word(name, "last"))
        return value_bool(gather(interp, slots, after + 1) == after);
    if (value_is_word(name, "length"))
        return value_int((int64_t)gather(interp, slots, SIZE_MAX));
    if (value_is_word(name, "revindex0") || value_is_word(name, "revindex"))
        return value_int((int64_t)(gather(interp, slots, SIZE_MAX) - after) +
                         value_is_word(name, "revindex"));
    if (value_is_word(name, "previtem") && index > 0)
        return slots[SLOT_ITEMS].items[index - 1];
    if (value_is_word(name, "nextitem") && gather(interp, slots, after + 1) > after)
        return slots[SLOT_ITEMS].items[after];
    if (value_is_word(name, "depth0") || value_is_word(name, "depth"))
        return value_int(slots[SLOT_DEPTH].integer + value_is_word(name, "depth"));
    return value_empty(VALUE_ABSENT);
}

static value cycle(interpreter *interp, const builtin_call *call) {
    value choices = call->rest.positional;
    if (!choices.count)
        interpreter_fail(interp, "loop.cycle() needs something to cycle through");
    return choices.items[(size_t)call->self.items[SLOT_INDEX].integer % choices.count];
}

static value changed(interpreter *interp, const builtin_call *call) {
    value *last = &call->self.items[SLOT_CHANGED];
    bool differs = !value_equal(interp, *last, call->rest.positional);
    value_store(interp, last, call->rest.positional);
    return value_bool(differs);
}

const builtin jinja_loop_methods[] = {
    {"cycle", cycle, "*", 0},
    {"changed", changed, "*", 0},
    {0},
};
