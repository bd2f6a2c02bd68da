/* What the files of this folder share.
 *
 * A *claim* says that a value meets a subschema or equals a constant, or that it does not. A *node* is a set
 * of claims about one value; there are finitely many, so recursive schemas end. Expanding a node resolves
 * every applicator ($ref, allOf, oneOf, not, ...) into a list of alternative *shapes*: plain limits for each
 * type, with nodes for the values within. Shapes become terms.
 *
 * Where negation can't be exact, a strict schema leaves shapes out, so whatever it allows validates. A
 * lenient one drops the negation, so it allows whatever validates. */
#pragma once

#include "grammar/regex.h"
#include "grammar/schema/document.h"
#include "grammar/schema/numbers.h"
#include "grammar/schema/schema.h"

typedef uint32_t node_id;

enum {
    NODE_ANY,
    NODE_NOTHING,
};

enum {
    TYPE_NULL = 1,
    TYPE_TRUE = 2,
    TYPE_FALSE = 4,
    TYPE_INTEGER = 8,
    TYPE_FRACTION = 16, /* a number that is no integer */
    TYPE_STRING = 32,
    TYPE_ARRAY = 64,
    TYPE_OBJECT = 128,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 255,
};

typedef struct claim {
    const json_t *value;
    bool constant, denied;
} claim;

typedef struct count_range {
    uint32_t min, max;
} count_range;

typedef struct property {
    uint32_t name; /* in compiler.names */
    node_id value;
    bool required;
} property;

typedef struct key_region {
    const dfa *keys;
    node_id value;
} key_region;

/* Its arrays are shared and never change. */
typedef struct shape {
    unsigned types;

    number_limit min, max;
    number_step step;

    const dfa *strings;
    count_range length;

    const node_id *prefix;
    uint32_t prefix_count;
    node_id items;
    count_range item_count;
    const json_t *distinct; /* not NULL: the items are different strings of this array */

    const property *properties;
    const key_region *regions; /* disjoint, for the keys that no property names; other keys are forbidden */
    uint32_t property_count, region_count;
    count_range member_count;
    const json_t *counted_by; /* the subschema that set member_count.min */
} shape;

/* In the compiler's arena. */
typedef struct shape_list {
    shape *items;
    size_t count, capacity;
} shape_list;

typedef enum precision {
    AT_MOST,  /* only valid values: for writing */
    AT_LEAST, /* every valid value: for proving that two schemas share none */
    PRECISION_COUNT,
} precision;

typedef struct expansion {
    shape_list shapes;
    bool begun, done;
    bool checked, is_void;
} expansion;

typedef struct node {
    const uint32_t *claims; /* sorted numbers in compiler.claims */
    size_t claim_count;
    expansion as[PRECISION_COUNT];
    /* For emit.c. */
    bool reached, has_containers, satisfiable, blamed;
    term value;
} node;

typedef enum memo_kind {
    MEMO_OWN_SHAPE,
    MEMO_CONSTANT,
    MEMO_ENUM,
    MEMO_WHOLE_REGEX,
    MEMO_PATTERN,
    MEMO_NUMBERS,
    MEMO_OTHER_KEYS,
    MEMO_RAW_STRINGS,
    MEMO_RAW_KEYS,
    MEMO_DROPPED,
    MEMO_COUNT,
} memo_kind;

typedef struct compiler {
    term_store *store;
    budget *cost; /* a refusal marks it as spent, so that every loop ends */
    dfa_allocator alloc;
    arena mem;
    schema_options options;
    bool relaxed, old_draft;
    document doc;
    interner claims, names;
    interner nodes; /* values are nodes */
    interner memos[MEMO_COUNT];
    term space;  /* JSON's whitespace */
    bool denied; /* some shape was narrowed by a denial */
    bool refused, too_complex;
    error *err;
} compiler;

#define COMPILER_NEW(c, type, count) BUDGET_NEW((c)->cost, &(c)->mem, type, count)

/* schema.c */

/* "KEYWORD at PATH PROBLEM"; the keyword may be NULL. */
void compiler_refuse(compiler *c, const json_t *schema, const char *keyword, const char *problem);
/* Refuses the keyword or, if lenient, reports it as dropped. */
void compiler_give_up(compiler *c, const json_t *schema, const char *keyword, const char *reason);
/* Notes that a negation leaves out valid values. A lenient schema must allow them all, so this ends its first
 * attempt, and it is compiled again without negation. */
void compiler_leave_out(compiler *c);
/* False if the budget is spent. If there is no error yet, it then names this keyword as too complex. */
bool compiler_check(compiler *c, const json_t *schema, const char *keyword);

/* Zeroed memory of `value_size` bytes, the same each time for a kind and key; NULL once the budget is spent.
 */
void *compiler_memo(compiler *c, memo_kind kind, const void *key, size_t size, size_t value_size);
/* NULL, with the reason in *err, for a regex that is bad or too complex, which does not spend the budget. */
const dfa *compiler_regex(compiler *c, meta_string pattern, regex_scope scope, error *err);

static inline bool is_schema(const json_t *value) {
    return json_is_object(value) || json_is_boolean(value);
}

static inline meta_string string_of(const json_t *text) {
    return (meta_string){json_string_value(text), json_string_length(text)};
}

/* nodes.c */

static inline node *node_at(const compiler *c, node_id id) {
    return c->nodes.entries.items[id].value;
}

bool nodes_begin(compiler *c);
node_id node_from_claim(compiler *c, claim one);
node_id node_from_schema(compiler *c, const json_t *schema);
node_id node_and(compiler *c, node_id a, node_id b);
claim node_claim(const compiler *c, node_id id, size_t index);
/* NULL while the node is being expanded. */
const shape_list *node_shapes(compiler *c, node_id id, precision how);
/* True only if it is certain that no value fits. */
bool node_is_void(compiler *c, node_id id, precision how);
bool shape_is_void(compiler *c, const shape *s, precision how);

/* shape.c */

extern const shape shape_any;

uint32_t name_id(compiler *c, meta_string name);
meta_string name_text(const compiler *c, uint32_t name);
/* What the shape says of a key, whether or not it names it. */
property shape_property(compiler *c, const shape *s, uint32_t name);
node_id shape_item(const shape *s, uint32_t index);
shape shape_meet(compiler *c, const shape *a, const shape *b);
shape shape_with_property(compiler *c, const shape *s, property added);
/* Adds the shape, less the types that its own limits rule out, unless that leaves none. */
void shapes_add(compiler *c, shape_list *list, shape s);
void shapes_append(compiler *c, shape_list *list, shape_list more);
shape_list shapes_meet(compiler *c, shape_list a, shape_list b);

static inline shape_list shapes_of(const shape *s) {
    return (shape_list){(shape *)s, s->types != 0, 0};
}

/* keywords.c */

/* Whether the subschema has a keyword, other than $ref, that can rule a value out. */
bool schema_constrains(const json_t *schema);
/* What the keywords say that apply no subschema to the value itself. */
const shape *schema_own_shape(compiler *c, const json_t *schema);
/* Objects that have all the names of a JSON array, and every other type. */
shape shape_requiring(compiler *c, const json_t *names);
shape_list constant_shapes(compiler *c, const json_t *value);
shape_list enum_shapes(compiler *c, const json_t *values);

/* expand.c */

/* Other than $ref. */
bool schema_has_applicator(const json_t *schema);
/* The values of the list of which the claim holds. */
shape_list shapes_with_claim(compiler *c, shape_list list, claim one, precision how);

/* negate.c */

/* The ways to be outside a shape. `rare` ones need a key that only the negated schema names, and are the
 * first to be left out. */
typedef struct outcomes {
    shape_list usual, rare;
} outcomes;

void shape_subtract(compiler *c, const shape *s, const shape *banned, outcomes *out);

/* emit.c */

term emit_value(compiler *c, node_id root);

/* scalars.c */

/* The shape's values other than arrays and objects. */
term emit_scalars(compiler *c, const shape *s, const notation *how);

/* spelling.c: in each of these, `how` is NULL for JSON. */

term spell_constants(compiler *c, unsigned types, const notation *how);
term spell_strings(compiler *c, const dfa *set, count_range length, const notation *how);
/* These two are TERM_DEAD for a text that the notation can't express. */
term spell_string(compiler *c, meta_string text, const notation *how);
/* Keys include what stands between them and their value. */
term spell_key(compiler *c, meta_string name, const notation *how);
/* The keys of a set that holds none of the shape's properties. */
term spell_other_keys(compiler *c, const shape *s, const dfa *keys, const notation *how);
