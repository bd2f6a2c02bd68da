/* Runs a parsed template by walking its nodes. */
#pragma once

#include "jinja/syntax.h"

typedef struct jinja_frame {
    value scope;   /* a namespace: where names are looked up and set */
    value *output; /* the slot that holds the text so far */
} jinja_frame;

/* How a run of statements ended. */
typedef enum jinja_flow {
    FLOW_NEXT,
    FLOW_BREAK,
    FLOW_CONTINUE,
} jinja_flow;

/* The text of these statements, run in this scope. */
value jinja_render(interpreter *interp, const node *statements, value scope);

/* Only interpreter.c and loop.c use the functions below. */
value jinja_evaluate(interpreter *interp, const node *n, value scope);
jinja_flow jinja_execute(interpreter *interp, const node *statements, jinja_frame frame);
void jinja_assign(interpreter *interp, const node *target, value v, value scope);
/* A frame with an empty output. */
jinja_frame jinja_capture(interpreter *interp, value scope);
/* A VALUE_MACRO: code and the scope around it. */
value jinja_closure(const node *code, value scope);
value jinja_closure_scope(value closure);

jinja_flow loop_execute(interpreter *interp, const node *n, jinja_frame frame);
/* loop.index and the like; absent for another name. */
value loop_attribute(interpreter *interp, value loop, value name);
/* loop(items), in a recursive loop. */
value loop_recurse(interpreter *interp, value loop, call_arguments arguments);
