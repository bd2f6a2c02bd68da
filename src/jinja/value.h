/* The values that a template computes with, and the memory and limits of one rendering.
 *
 * Memory is reference-counted, and only containers and slots hold references. A new value is also kept until
 * the template's current statement ends, so temporaries need no counting. An error calls longjmp() on
 * `interpreter.escape`, and interpreter_free() then frees everything, cycles included. */
#pragma once

#include <setjmp.h>
#include <stdint.h>
#include <string.h>

#include "base/json.h" /* first, or its parameters named `value` would shadow the type */

enum {
    TEMPLATE_STEP_LIMIT = 100 * 1000 * 1000,
    TEMPLATE_FREE_STEPS = 5 * 1000 * 1000, /* what the smallest request may take */
    TEMPLATE_STEPS_PER_INPUT_STEP = 1000,  /* and how many more for each step of reading the request */
    TEMPLATE_DEPTH_LIMIT = 400,            /* so that rendering fits a thread with 512 KiB of stack */
    TEMPLATE_MEMORY_LIMIT = 512 << 20,
    TEMPLATE_TEXT_LIMIT = 64 << 20,
};

typedef enum value_kind {
    VALUE_ABSENT,    /* an argument that was not given; never seen by a template */
    VALUE_UNDEFINED, /* `text` is the name that was looked for */
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INT,
    VALUE_BIG_INT, /* past 64 bits, from the request: `text` is its digits, and arithmetic on it fails */
    VALUE_REAL,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_TUPLE,
    VALUE_KEYS, /* these three are the views of a dict: lists without subscripts */
    VALUE_VALUES,
    VALUE_ITEMS,
    VALUE_DICT,      /* `items` holds a key and a value for each of `count` entries */
    VALUE_GENERATOR, /* one slot: the list of what is left */
    VALUE_NAMESPACE, /* two slots: a dict and, for a scope, the scope around it */
    VALUE_LOOP,      /* the slots of loop.c */
    VALUE_MACRO,     /* `owner` holds the slots of the scope that it was defined in */
    VALUE_FUNCTION,  /* `owner`, if any, holds the object whose method it is */
} value_kind;

/* Strings and lists are views of a block and never change. Appending to the view that ends where its block's
 * contents end writes in place, so building one piece by piece takes linear time. */
typedef struct value {
    value_kind kind;
    bool markup;         /* a string that went through `safe` or `escape` */
    struct block *owner; /* NULL if the contents outlive the rendering */
    size_t count;        /* bytes or items */
    union {
        int64_t integer; /* also a bool's 0 or 1 */
        double real;
        const char *text;
        struct value *items;
        const struct node *node;
        const struct builtin *builtin;
    };
} value;

/* `capacity` values, or `capacity` bytes of text followed by as many of mask. */
typedef struct block {
    struct block *previous, *next;
    size_t references, used, capacity;
    bool is_text;
    value slots[];
} block;

/* Set `err`, `escape` and `step_limit`, and zero the rest. */
typedef struct interpreter {
    error *err;
    jmp_buf escape;
    int line, depth;
    size_t steps, step_limit, memory;
    size_t charged; /* to the current account: the most that `memory` has been */
    block *blocks;
    ARRAY(block *) held;
    buffer scratch; /* for formatting; see str_take_scratch() */
} interpreter;

void interpreter_free(interpreter *interp);
/* Ends the rendering with ERROR_USAGE and a message that names the line. */
_Noreturn void interpreter_fail(interpreter *interp, const char *format, ...) PRINTF_LIKE(2, 3);
_Noreturn void interpreter_fail_memory(interpreter *interp);
/* A step is about the work of one operator, one item of a list or 32 bytes of text. */
void interpreter_spend(interpreter *interp, size_t steps);
/* Every recursion that a template controls goes between these two. */
void interpreter_enter(interpreter *interp);
void interpreter_leave(interpreter *interp);
/* Releases the temporaries made since `held.count` was `mark`. */
void interpreter_release(interpreter *interp, size_t mark);
block *interpreter_allocate(interpreter *interp, size_t capacity, bool is_text);

static inline value value_empty(value_kind kind) {
    return (value){.kind = kind, .text = ""};
}

static inline value value_bool(bool truth) {
    return (value){.kind = VALUE_BOOL, .integer = truth};
}

static inline value value_int(int64_t integer) {
    return (value){.kind = VALUE_INT, .integer = integer};
}

static inline value value_real(double real) {
    return (value){.kind = VALUE_REAL, .real = real};
}

/* A string that counts as the template's own text. It is not copied. */
static inline value value_literal(const char *text) {
    return (value){.kind = VALUE_STRING, .count = strlen(text), .text = text};
}

static inline bool value_is_word(value v, const char *word) {
    return v.kind == VALUE_STRING && v.count == strlen(word) && memcmp(v.text, word, v.count) == 0;
}

static inline bool value_is_integer(value v) {
    return v.kind == VALUE_INT || v.kind == VALUE_BOOL;
}

static inline bool value_is_number(value v) {
    return value_is_integer(v) || v.kind == VALUE_BIG_INT || v.kind == VALUE_REAL;
}

static inline bool value_is_array(value v) {
    return v.kind == VALUE_LIST || v.kind == VALUE_TUPLE;
}

static inline bool value_has_length(value v) {
    return v.kind == VALUE_UNDEFINED || (v.kind >= VALUE_STRING && v.kind <= VALUE_DICT);
}

/* Whether an optional argument was given, and is not None. */
static inline bool value_is_given(value v) {
    return v.kind != VALUE_ABSENT && v.kind != VALUE_NONE;
}

static inline value value_or(value v, value fallback) {
    return v.kind == VALUE_ABSENT ? fallback : v;
}

/* Jinja's Undefined, for a `name` that was not found. */
value value_undefined(value name);
/* Python's name for its type. */
const char *value_type_name(value v);
bool value_truth(value v);

/* Fails with "expected WANTED, not TYPE", or says that the value is undefined. */
_Noreturn void value_reject(interpreter *interp, value v, const char *wanted);
int64_t value_need_integer(interpreter *interp, value v);
double value_need_number(interpreter *interp, value v);
value value_need_string(interpreter *interp, value v);
/* Python's int() of a float. */
value value_truncate(interpreter *interp, double real);

/* A value with `count` slots that can be stored to, all absent at first. */
value value_with_slots(interpreter *interp, value_kind kind, size_t count);
void value_store(interpreter *interp, value *slot, value v);
/* Keeps a value alive until the statement ends, even if the slot that it was read from changes. */
value value_hold(interpreter *interp, value v);

bool value_equal(interpreter *interp, value a, value b);
/* The list that a loop over the value would see. It uses a generator up. */
value value_iterate(interpreter *interp, value v);
value value_generator(interpreter *interp, value list);

void list_push(interpreter *interp, value *list, value item);
void list_extend(interpreter *interp, value *list, value more);
value list_slice(value list, size_t start, size_t end);
value list_reverse(interpreter *interp, value list);

/* Absent if there is no such key. */
value dict_get(interpreter *interp, value dict, value key);
/* These two are for a dict that no template has seen yet. The key that is added must be new. */
void dict_add(interpreter *interp, value *dict, value key, value item);
void dict_set(interpreter *interp, value *dict, value key, value item);
/* `kind` is VALUE_KEYS, VALUE_VALUES or VALUE_ITEMS. */
value dict_view(interpreter *interp, value dict, value_kind kind);

/* `outer` is absent for a template's own namespace() and for the outermost scope. */
value namespace_create(interpreter *interp, value outer);
/* Also searches the enclosing scopes. Absent if none has the name. */
value namespace_get(interpreter *interp, value space, value name);
void namespace_set(interpreter *interp, value space, value name, value item);
