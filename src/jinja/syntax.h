/* A parsed template. Blocks that give text are expressions, so few kinds of statement remain: plain text and
 * {% filter %} are outputs, {% macro %} is an assignment, and {% call %} outputs a call with a `caller`. */
#pragma once

#include "base/arena.h"
#include "jinja/builtins.h"
#include "jinja/operators.h"

typedef enum node_kind {
    NODE_LITERAL,     /* constant */
    NODE_NAME,        /* constant */
    NODE_LIST,        /* [arguments] */
    NODE_TUPLE,       /* (arguments) */
    NODE_DICT,        /* {arguments}, keys and values in turn */
    NODE_ATTRIBUTE,   /* subject.constant */
    NODE_SUBSCRIPT,   /* subject[arguments] */
    NODE_SLICE,       /* subject[arguments], of which there are three */
    NODE_CALL,        /* subject(arguments) */
    NODE_FILTER,      /* subject | constant(arguments) */
    NODE_TEST,        /* subject is constant(arguments) */
    NODE_KEYWORD,     /* constant = subject, in a list of arguments or parameters; a default may be missing */
    NODE_SPREAD,      /* *subject, in a list of arguments */
    NODE_SPREAD_DICT, /* **subject, likewise */
    NODE_NOT,         /* not subject */
    NODE_NEGATE,      /* -subject */
    NODE_AND,         /* subject and arguments */
    NODE_OR,          /* subject or arguments */
    NODE_BINARY,      /* subject op arguments */
    NODE_COMPARE,     /* subject arguments, each a NODE_BINARY whose subject is the operand before it */
    NODE_CHOICE,      /* subject if condition else otherwise */
    NODE_CAPTURE,     /* the text of body */
    NODE_MACRO,       /* a macro named constant, with parameters in arguments and a body */

    NODE_OUTPUT, /* {{ subject }} */
    NODE_SET,    /* set target = subject */
    NODE_IF,     /* if condition, body, else otherwise */
    NODE_FOR,    /* for target in subject if condition, body, else otherwise */
    NODE_WITH,   /* with arguments (each a NODE_SET), body */
    NODE_BREAK,
    NODE_CONTINUE,
} node_kind;

enum {
    /* A macro accepts each of these only if its body names it. */
    NODE_USES_VARARGS = 1,
    NODE_USES_KWARGS = 2,
    NODE_USES_CALLER = 4,
    NODE_IS_RECURSIVE = 8, /* of a loop */
};

typedef struct node {
    node_kind kind;
    int line;
    operator_kind op;
    unsigned flags;
    value constant;
    const builtin *builtin; /* of a filter or a test; NULL if unknown, which is an error only when reached */
    struct node *subject, *arguments, *target, *condition, *body, *otherwise;
    struct node *next; /* the next statement or argument */
} node;

/* Gives the first statement, or NULL for an empty template. Nodes live in `mem` and don't point into
 * `source`. Failures name the line. */
bool jinja_parse(const node **out, const char *source, size_t size, arena *mem, error *err);
