/* Filters, tests, methods and global functions. Each is a row of a table that ends with a zeroed one. */
#pragma once

#include "jinja/value.h"

enum {
    BUILTIN_MAX_PARAMETERS = 4,
};

typedef struct call_arguments {
    value positional; /* a tuple */
    value named;      /* a dict */
} call_arguments;

typedef struct builtin_call {
    value self;                         /* what is filtered or tested, or whose method this is */
    value args[BUILTIN_MAX_PARAMETERS]; /* in the order of the parameters; absent if not given */
    call_arguments rest;                /* all of them, if the parameters are "*" */
    int variant;
} builtin_call;

typedef struct builtin {
    const char *name;
    value (*run)(interpreter *interp, const builtin_call *call);
    const char *parameters; /* "old new ?count", where ? marks an optional one; or "*" */
    int variant;            /* tells apart the rows that share a function */
} builtin;

extern const builtin jinja_value_filters[], jinja_list_filters[], jinja_tests[], jinja_functions[];
extern const builtin jinja_string_methods[], jinja_list_methods[], jinja_dict_methods[], jinja_loop_methods[];

/* These two give NULL for an unknown name. */
const builtin *builtin_filter(value name);
const builtin *builtin_test(value name);
/* These two give a VALUE_FUNCTION, or absent for an unknown name. */
value builtin_function(value name);
value builtin_method(interpreter *interp, value self, value name);

value builtin_run(interpreter *interp, const builtin *function, value self, call_arguments arguments);
/* `kind` is "filter" or "test". */
_Noreturn void builtin_fail_unknown(interpreter *interp, const char *kind, value name);
