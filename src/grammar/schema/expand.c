/* Applicators: the keywords that apply other schemas, or constants, to the same value. Each has two sides:
 * what is left of a list of shapes if it holds, and what is left if it does not. */
#include <string.h>

#include "base/util.h"
#include "grammar/schema/compiler.h"

enum {
    NESTING_LIMIT = 64,
    /* Negation multiplies shapes. These limit how many it may add; the rest are left out. */
    USUAL_GROWTH = 24,
    RARE_GROWTH = 4,
    RARE_LIMIT = 12,
};

/* One keyword of one subschema, being applied. */
typedef struct step {
    compiler *c;
    precision how;
    int depth;
    const json_t *schema, *value;
    const char *keyword;
} step;

static shape_list admit(step at, shape_list list, const json_t *schema);
static shape_list deny(step at, shape_list list, const json_t *schema);

static shape_list either(compiler *c, shape_list a, shape_list b) {
    shape_list both = {0};
    shapes_append(c, &both, a);
    shapes_append(c, &both, b);
    return both;
}

static shape_list gather(compiler *c, outcomes found, size_t given) {
    shape_list list = found.usual;
    list.count = MIN(list.count, 2 * given + USUAL_GROWTH);
    size_t limit = list.count ? MIN(list.count + RARE_GROWTH, (size_t)RARE_LIMIT) : USUAL_GROWTH;
    for (size_t i = 0; i < found.rare.count && list.count < limit; i++)
        shapes_add(c, &list, found.rare.items[i]);
    if (list.count < found.usual.count + found.rare.count)
        compiler_leave_out(c);
    return list;
}

static bool all_void(compiler *c, shape_list list) {
    for (size_t i = 0; i < list.count; i++)
        if (!shape_is_void(c, &list.items[i], AT_LEAST))
            return false;
    return true;
}

static shape_list deny_shapes(compiler *c, shape_list list, shape_list banned) {
    for (size_t i = 0; i < banned.count && !c->cost->spent; i++) {
        outcomes found = {0};
        for (const shape *s = list.items; s && s < list.items + list.count; s++) {
            if (all_void(c, shapes_meet(c, shapes_of(s), shapes_of(&banned.items[i]))))
                shapes_add(c, &found.usual, *s);
            else
                shape_subtract(c, s, &banned.items[i], &found);
        }
        list = gather(c, found, list.count);
    }
    return list;
}

/* Whether to apply a keyword that needs negation. A relaxed compilation reports it as dropped instead. */
static bool may_subtract(step at) {
    if (at.how == AT_MOST && at.c->relaxed)
        compiler_give_up(at.c, at.schema, at.keyword, "");
    return at.how == AT_MOST && !at.c->relaxed;
}

static shape_list constants_of(step at) {
    return strcmp(at.keyword, "enum") ? constant_shapes(at.c, at.value) : enum_shapes(at.c, at.value);
}

static shape_list admit_constants(step at, shape_list list) {
    return shapes_meet(at.c, list, constants_of(at));
}

static shape_list deny_constants(step at, shape_list list) {
    return deny_shapes(at.c, list, constants_of(at));
}

static shape_list admit_all(step at, shape_list list) {
    for (size_t i = 0; i < json_array_size(at.value); i++)
        list = admit(at, list, json_array_get(at.value, i));
    return list;
}

static shape_list deny_all(step at, shape_list list) {
    shape_list found = {0};
    for (size_t i = 0; i < json_array_size(at.value); i++)
        shapes_append(at.c, &found, deny(at, list, json_array_get(at.value, i)));
    return found;
}

static shape_list admit_any(step at, shape_list list) {
    shape_list found = {0};
    for (size_t i = 0; i < json_array_size(at.value); i++)
        shapes_append(at.c, &found, admit(at, list, json_array_get(at.value, i)));
    return found;
}

/* Denies every alternative but one. */
static shape_list deny_others(step at, shape_list list, size_t spared) {
    for (size_t i = 0; i < json_array_size(at.value) && list.count; i++)
        if (i != spared)
            list = deny(at, list, json_array_get(at.value, i));
    return list;
}

static shape_list deny_any(step at, shape_list list) {
    return deny_others(at, list, SIZE_MAX);
}

static shape_list admit_one(step at, shape_list list) {
    if (!may_subtract(at))
        return admit_any(at, list);
    shape_list found = {0};
    for (size_t i = 0; i < json_array_size(at.value); i++)
        shapes_append(at.c, &found, deny_others(at, admit(at, list, json_array_get(at.value, i)), i));
    return found;
}

/* No alternative holds, or two do. */
static shape_list deny_one(step at, shape_list list) {
    shape_list found = {0};
    shapes_append(at.c, &found, deny_any(at, list));
    for (size_t i = 1; i < json_array_size(at.value); i++) {
        shape_list first = admit(at, list, json_array_get(at.value, i));
        for (size_t j = 0; j < i && first.count && !at.c->cost->spent; j++)
            shapes_append(at.c, &found, admit(at, first, json_array_get(at.value, j)));
    }
    return found;
}

static shape_list admit_not(step at, shape_list list) {
    return may_subtract(at) ? deny(at, list, at.value) : list;
}

static shape_list deny_not(step at, shape_list list) {
    return admit(at, list, at.value);
}

static shape_list branch_on(step at, shape_list list, shape_list (*apply)(step, shape_list, const json_t *)) {
    const json_t *then = json_object_get(at.schema, "then"), *otherwise = json_object_get(at.schema, "else");
    shape_list met = apply(at, admit(at, list, at.value), is_schema(then) ? then : json_true());
    return either(at.c, met,
                  apply(at, deny(at, list, at.value), is_schema(otherwise) ? otherwise : json_true()));
}

static shape_list admit_if(step at, shape_list list) {
    return may_subtract(at) ? branch_on(at, list, admit) : list;
}

static shape_list deny_if(step at, shape_list list) {
    return branch_on(at, list, deny);
}

/* The objects of the list that have the key; or all its values that lack it. */
static shape_list with_key(compiler *c, shape_list list, meta_string key, bool present) {
    shape s = shape_with_property(c, &shape_any,
                                  (property){name_id(c, key), present ? NODE_ANY : NODE_NOTHING, present});
    s.types &= present ? TYPE_OBJECT : TYPE_ANY;
    return shapes_meet(c, list, shapes_of(&s));
}

static shape_list admit_dependencies(step at, shape_list list) {
    const char *key;
    size_t size;
    json_t *needs;
    json_object_keylen_foreach ((json_t *)(may_subtract(at) ? at.value : NULL), key, size, needs) {
        shape_list present = with_key(at.c, list, (meta_string){key, size}, true);
        shape names = shape_requiring(at.c, needs);
        present =
            json_is_array(needs) ? shapes_meet(at.c, present, shapes_of(&names)) : admit(at, present, needs);
        list = either(at.c, with_key(at.c, list, (meta_string){key, size}, false), present);
    }
    return list;
}

static shape_list deny_dependencies(step at, shape_list list) {
    shape_list found = {0};
    const char *key;
    size_t size;
    json_t *needs;
    json_object_keylen_foreach ((json_t *)at.value, key, size, needs) {
        shape_list present = with_key(at.c, list, (meta_string){key, size}, true);
        shape names = shape_requiring(at.c, needs);
        shapes_append(at.c, &found,
                      json_is_array(needs) ? deny_shapes(at.c, present, shapes_of(&names))
                                           : deny(at, present, needs));
    }
    return found;
}

static shape_list admit_names(step at, shape_list list) {
    compiler *c = at.c;
    unsigned types = 0;
    for (size_t i = 0; i < list.count; i++)
        types |= list.items[i].types;
    if (!(types & TYPE_OBJECT))
        return list;
    shape keys = shape_any;
    keys.types = TYPE_STRING;
    shape_list names = admit(at, shapes_of(&keys), at.value);
    key_region *region = COMPILER_NEW(c, key_region, 1);
    const dfa *allowed = &dfa_nothing;
    for (size_t i = 0; i < names.count; i++) {
        const dfa *lengths = dfa_from_lengths(c->alloc, names.items[i].length.min, names.items[i].length.max);
        allowed = dfa_unite(c->alloc, allowed, dfa_intersect(c->alloc, names.items[i].strings, lengths));
    }
    if (!region || !allowed)
        return (shape_list){0};
    *region = (key_region){allowed, NODE_ANY};
    keys = shape_any;
    keys.regions = region;
    return shapes_meet(c, list, shapes_of(&keys));
}

static shape_list deny_names(step at, shape_list list) {
    (void)list;
    compiler_leave_out(at.c);
    return (shape_list){0};
}

static shape_list admit_reference(step at, shape_list list) {
    return admit(at, list, document_resolve(&at.c->doc, at.schema));
}

static shape_list deny_reference(step at, shape_list list) {
    return deny(at, list, document_resolve(&at.c->doc, at.schema));
}

typedef enum operand {
    TAKES_ANYTHING,
    TAKES_LIST,
    TAKES_SCHEMA,
    TAKES_SCHEMAS,
    TAKES_DEPENDENCIES,
    TAKES_REFERENCE,
} operand;

/* $ref is first. Those that add to what is known of a value come before those that split it into cases. */
static const struct applicator {
    const char *name;
    operand takes;
    shape_list (*admit)(step at, shape_list list);
    shape_list (*deny)(step at, shape_list list);
} applicators[] = {
    {"$ref", TAKES_REFERENCE, admit_reference, deny_reference},
    {"const", TAKES_ANYTHING, admit_constants, deny_constants},
    {"enum", TAKES_LIST, admit_constants, deny_constants},
    {"propertyNames", TAKES_SCHEMA, admit_names, deny_names},
    {"allOf", TAKES_SCHEMAS, admit_all, deny_all},
    {"anyOf", TAKES_SCHEMAS, admit_any, deny_any},
    {"oneOf", TAKES_SCHEMAS, admit_one, deny_one},
    {"not", TAKES_SCHEMA, admit_not, deny_not},
    {"if", TAKES_SCHEMA, admit_if, deny_if},
    {"dependencies", TAKES_DEPENDENCIES, admit_dependencies, deny_dependencies},
    {"dependentRequired", TAKES_DEPENDENCIES, admit_dependencies, deny_dependencies},
    {"dependentSchemas", TAKES_DEPENDENCIES, admit_dependencies, deny_dependencies},
};

bool schema_has_applicator(const json_t *schema) {
    for (size_t i = 1; i < COUNT_OF(applicators); i++)
        if (json_object_get(schema, applicators[i].name))
            return true;
    return false;
}

/* What is wrong with the keyword's value, or NULL. */
static const char *find_problem(step at, operand takes) {
    bool ok = json_is_array(at.value);
    const char *key;
    json_t *part;
    budget_spend(at.c->cost, (json_array_size(at.value) + json_object_size(at.value)) / 8);
    switch (takes) {
    case TAKES_LIST:
        return ok ? NULL : "its value must be a list";
    case TAKES_SCHEMA:
        return is_schema(at.value) ? NULL : "its value must be a schema";
    case TAKES_SCHEMAS:
        for (size_t i = 0; i < json_array_size(at.value); i++)
            ok = ok && is_schema(json_array_get(at.value, i));
        return ok ? NULL : "its value must be a list of schemas";
    case TAKES_DEPENDENCIES:
        ok = json_is_object(at.value);
        json_object_foreach ((json_t *)at.value, key, part)
            ok = ok && (is_schema(part) || json_is_array(part));
        return ok ? NULL : "its value must be an object of schemas or of lists of names";
    case TAKES_REFERENCE:
        return is_schema(document_resolve(&at.c->doc, at.schema))
                   ? NULL
                   : "it leads to no schema in this document, and nothing is fetched; put the target in "
                     "$defs";
    default:
        return NULL;
    }
}

static bool is_lone_reference(const compiler *c, const json_t *schema) {
    return c->old_draft && json_object_get(schema, "$ref");
}

/* Sets the step's keyword and value, if the schema has that applicator and it is sound. */
static bool find_applicator(step *at, const struct applicator *row) {
    at->keyword = row->name;
    at->value = json_object_get(at->schema, row->name);
    if (!at->value || (row != applicators && is_lone_reference(at->c, at->schema)))
        return false;
    const char *problem = find_problem(*at, row->takes);
    if (problem)
        compiler_give_up(at->c, at->schema, row->name, problem);
    return !problem && !at->c->cost->spent;
}

static const shape *own_shape(step at) {
    return is_lone_reference(at.c, at.schema) ? &shape_any : schema_own_shape(at.c, at.schema);
}

static bool descend(step *at, const json_t *schema) {
    if (++at->depth > NESTING_LIMIT && !at->c->cost->spent)
        compiler_refuse(
            at->c, at->schema, at->keyword,
            "leads back to itself without passing through a property or an item, or nests too deeply");
    at->schema = schema;
    return budget_spend(at->c->cost, COUNT_OF(applicators)) && budget_enter(at->c->cost);
}

static shape_list admit(step at, shape_list list, const json_t *schema) {
    if (json_is_true(schema) || !list.count)
        return list;
    if (json_is_false(schema) || !descend(&at, schema))
        return (shape_list){0};
    list = shapes_meet(at.c, list, shapes_of(own_shape(at)));
    for (size_t i = 0; i < COUNT_OF(applicators); i++) {
        if (find_applicator(&at, &applicators[i])) {
            list = applicators[i].admit(at, list);
            compiler_check(at.c, schema, at.keyword);
        }
    }
    budget_leave(at.c->cost);
    return list;
}

/* A value is outside a schema if it fails any one keyword. */
static shape_list deny(step at, shape_list list, const json_t *schema) {
    compiler *c = at.c;
    step widest = at;
    widest.how = AT_LEAST;
    shape_list apart = {0}, overlapping = {0};
    for (const shape *s = list.items; s && s < list.items + list.count && !c->cost->spent; s++)
        shapes_add(c, all_void(c, admit(widest, shapes_of(s), schema)) ? &apart : &overlapping, *s);
    c->denied |= overlapping.count > 0;
    if (!overlapping.count || !json_is_object(schema) || !descend(&at, schema))
        return apart;
    outcomes found = {.usual = deny_shapes(c, overlapping, shapes_of(own_shape(at)))};
    for (size_t i = 0; i < COUNT_OF(applicators); i++)
        if (find_applicator(&at, &applicators[i]))
            shapes_append(c, &found.usual, applicators[i].deny(at, overlapping));
    budget_leave(c->cost);
    return either(c, apart, gather(c, found, overlapping.count));
}

shape_list shapes_with_claim(compiler *c, shape_list list, claim one, precision how) {
    step at = {.c = c, .how = how, .value = one.value, .keyword = "const"};
    if (one.denied && how == AT_LEAST)
        return list;
    if (one.constant)
        return (one.denied ? deny_constants : admit_constants)(at, list);
    return (one.denied ? deny : admit)(at, list, one.value);
}
