/* From nodes to terms, in three passes: find the nodes that a value can reach, work out which of them
 * anything finite satisfies, and write the rules of those. A part that nothing satisfies is thus never
 * offered. */
#include <stdlib.h>

#include "base/util.h"
#include "grammar/members.h"
#include "grammar/schema/compiler.h"

enum {
    /* Alternative objects or arrays for one value. A matcher may have to follow them all at once. */
    CONTAINER_LIMIT = 512,
};

typedef struct emitter {
    compiler *c;
    ARRAY(node_id) reached;
    const notation *how; /* of the values within the outermost one; NULL for JSON */
    term space, comma;
} emitter;

static shape_list shapes_at(const emitter *e, node_id id) {
    return node_at(e->c, id)->as[AT_MOST].shapes;
}

static const json_t *schema_at(const emitter *e, node_id id) {
    return id > NODE_NOTHING ? node_claim(e->c, id, 0).value : e->c->doc.root;
}

static void reach(emitter *e, node_id id) {
    node *n = node_at(e->c, id);
    if (!n->reached)
        budget_got(e->c->cost, array_push(&e->reached, id));
    n->reached = true;
}

static int compare_words(const void *a, const void *b) {
    return (*(const uintptr_t *)a > *(const uintptr_t *)b) - (*(const uintptr_t *)a < *(const uintptr_t *)b);
}

/* The keys of a set that no property names. Alternative shapes mostly name the same ones, and getting the
 * same automaton lets a matcher follow them as one. */
static const dfa *unnamed_keys(compiler *c, const shape *s, const dfa *keys) {
    uint32_t count = s->property_count;
    uintptr_t *key = COMPILER_NEW(c, uintptr_t, count + 1);
    meta_string *names = COMPILER_NEW(c, meta_string, count);
    if (!key || !names)
        return NULL;
    for (uint32_t i = 0; i < count; i++) {
        key[i] = s->properties[i].name;
        names[i] = name_text(c, s->properties[i].name);
    }
    qsort(key, count, sizeof *key, compare_words);
    key[count] = (uintptr_t)keys;
    const dfa **known = compiler_memo(c, MEMO_OTHER_KEYS, key, (count + 1) * sizeof *key, sizeof *known);
    if (known && !*known)
        *known = dfa_subtract(c->alloc, keys, dfa_from_texts(c->alloc, names, count));
    return known ? *known : NULL;
}

/* Takes the properties' names out of the regions, and drops the regions that allow nothing. */
static void separate_keys(compiler *c, shape *s) {
    key_region *regions = COMPILER_NEW(c, key_region, s->region_count);
    uint32_t count = 0;
    for (uint32_t i = 0; regions && i < s->region_count; i++) {
        if (s->regions[i].value == NODE_NOTHING || !s->regions[i].keys->start)
            continue;
        regions[count] = (key_region){unnamed_keys(c, s, s->regions[i].keys), s->regions[i].value};
        count += regions[count].keys && regions[count].keys->start;
    }
    s->regions = regions;
    s->region_count = count;
}

static void reach_members(emitter *e, shape *s) {
    uint32_t required = 0;
    separate_keys(e->c, s);
    for (uint32_t i = 0; i < s->property_count; i++) {
        reach(e, s->properties[i].value);
        required += s->properties[i].required;
    }
    for (uint32_t i = 0; i < s->region_count; i++)
        reach(e, s->regions[i].value);
    if (s->region_count && s->member_count.min > required + 1)
        compiler_give_up(e->c, s->counted_by, "minProperties",
                         "a key that the schema does not name could be written twice; name the keys, and set "
                         "additionalProperties to false");
}

static void explore(emitter *e, node_id id) {
    compiler *c = e->c;
    node_shapes(c, id, AT_MOST);
    size_t begun = choice_begin(c->store), containers = 0;
    shape_list shapes = shapes_at(e, id);
    for (size_t i = 0; i < shapes.count && budget_require(c->cost, containers < CONTAINER_LIMIT); i++) {
        shape *s = &shapes.items[i];
        choice_add(c->store, emit_scalars(c, s, e->how));
        for (uint32_t j = 0; (s->types & TYPE_ARRAY) && j <= s->prefix_count && j < s->item_count.max; j++)
            reach(e, shape_item(s, j));
        if (s->types & TYPE_OBJECT)
            reach_members(e, s);
        containers += (s->types & (TYPE_ARRAY | TYPE_OBJECT)) != 0;
    }
    node *n = node_at(c, id);
    n->value = choice_end(c->store, begun);
    n->has_containers = containers > 0;
    n->satisfiable = n->value != TERM_DEAD;
    compiler_check(c, schema_at(e, id), NULL);
}

static bool satisfiable(const emitter *e, node_id id) {
    return node_at(e->c, id)->satisfiable;
}

static bool accepts_string(const emitter *e, node_id id, meta_string text) {
    uint32_t length = 0;
    for (size_t i = 0; i < text.size; i++)
        length += (text.data[i] & 0xc0) != 0x80;
    shape_list shapes = shapes_at(e, id);
    for (size_t i = 0; i < shapes.count && budget_spend(e->c->cost, 1 + length); i++) {
        const shape *s = &shapes.items[i];
        if ((s->types & TYPE_STRING) && length >= s->length.min && length <= s->length.max &&
            dfa_accepts(s->strings, text.data, text.size))
            return true;
    }
    return false;
}

/* The different strings that may stand anywhere in an array of unique items. */
static member_list distinct_items(const emitter *e, const shape *s) {
    compiler *c = e->c;
    size_t most = json_array_size(s->distinct);
    term *members = BUDGET_NEW(c->cost, c->alloc.mem, term, most);
    member_list list = {members, BUDGET_NEW(c->cost, c->alloc.mem, bool, most), .separator = e->comma,
                        .min = s->item_count.min, .max = s->item_count.max};
    for (size_t i = 0; members && i < most && budget_spend(c->cost, list.count / 16); i++) {
        meta_string text = string_of(json_array_get(s->distinct, i));
        term item = term_then(c->store, spell_string(c, text, e->how), e->space);
        for (uint32_t j = 0; item && j <= s->prefix_count; j++)
            item = accepts_string(e, shape_item(s, j), text) ? item : TERM_DEAD;
        for (uint32_t j = 0; j < list.count; j++)
            item = members[j] == item ? TERM_DEAD : item;
        members[list.count] = item;
        list.count += item != TERM_DEAD;
    }
    return list;
}

/* An item or property that the shape's arrays or objects need and can't have; NODE_ANY if there is none. */
static node_id missing_item(const emitter *e, const shape *s) {
    for (uint32_t i = 0; i < s->item_count.min && i <= s->prefix_count; i++)
        if (!satisfiable(e, shape_item(s, i)))
            return shape_item(s, i);
    return s->distinct && distinct_items(e, s).count < s->item_count.min ? NODE_NOTHING : NODE_ANY;
}

static node_id missing_member(const emitter *e, const shape *s) {
    uint32_t possible = 0;
    for (uint32_t i = 0; i < s->property_count; i++) {
        if (satisfiable(e, s->properties[i].value))
            possible++;
        else if (s->properties[i].required)
            return s->properties[i].value;
    }
    for (uint32_t i = 0; i < s->region_count; i++)
        if (satisfiable(e, s->regions[i].value))
            return NODE_ANY;
    return possible < s->member_count.min ? NODE_NOTHING : NODE_ANY;
}

/* NODE_ANY if some array or object fits the node; otherwise a part that nothing fits, or NODE_NOTHING. */
static node_id missing_part(const emitter *e, node_id id) {
    shape_list shapes = shapes_at(e, id);
    node_id blamed = NODE_NOTHING;
    for (size_t i = 0; i < shapes.count; i++) {
        const shape *s = &shapes.items[i];
        budget_spend(e->c->cost, 1 + (s->property_count + s->prefix_count) / 4);
        node_id item = s->types & TYPE_ARRAY ? missing_item(e, s) : NODE_NOTHING;
        node_id member = s->types & TYPE_OBJECT ? missing_member(e, s) : NODE_NOTHING;
        if (item == NODE_ANY || member == NODE_ANY)
            return NODE_ANY;
        blamed = blamed == NODE_NOTHING ? MAX(item, member) : blamed;
    }
    return blamed;
}

static void find_satisfiable(emitter *e) {
    for (bool changed = true; changed && budget_spend(e->c->cost, e->reached.count / 4);) {
        changed = false;
        for (size_t i = e->reached.count; i-- && !e->c->cost->spent;) {
            node *n = node_at(e->c, e->reached.items[i]);
            if (!n->satisfiable && missing_part(e, e->reached.items[i]) == NODE_ANY)
                changed = n->satisfiable = true;
        }
    }
}

/* Follows the unsatisfiable items and properties down to the innermost one, which the error names. */
static void refuse_unsatisfiable(emitter *e, node_id id) {
    for (node_id part; !node_at(e->c, id)->blamed && (part = missing_part(e, id)) > NODE_NOTHING; id = part)
        node_at(e->c, id)->blamed = true;
    if (node_at(e->c, id)->blamed)
        compiler_refuse(e->c, schema_at(e, id), NULL,
                        "is endlessly recursive: it always contains itself; make the inner value optional");
    else if (e->c->denied)
        compiler_refuse(
            e->c, schema_at(e, id), NULL,
            "is unsatisfiable, or oneOf, not or if leave only values that can't be enforced; try anyOf");
    else
        compiler_refuse(e->c, schema_at(e, id), NULL, "is unsatisfiable: no value meets all its keywords");
}

static void refuse_inexpressible(const emitter *e, node_id id) {
    compiler_refuse(e->c, schema_at(e, id), NULL,
                    "needs a key or a string that the model's syntax can't write");
}

/* A value and the whitespace after it. */
static term spaced(const emitter *e, node_id id) {
    return term_then(e->c->store, node_at(e->c, id)->value, e->space);
}

static term emit_items(const emitter *e, const shape *s) {
    term_store *store = e->c->store;
    count_range count = s->item_count;
    if (!count.max)
        return TERM_EMPTY;
    if (s->distinct) {
        member_list list = distinct_items(e, s);
        return e->c->cost->spent ? TERM_DEAD : term_members(store, list);
    }
    uint32_t listed = MIN(MAX(s->prefix_count, 1), count.max);
    term rest = term_repeat(store, term_then(store, e->comma, spaced(e, s->items)),
                            count.min - MIN(count.min, listed),
                            count.max == UNBOUNDED ? UNBOUNDED : count.max - listed);
    while (listed--) {
        rest = TERM_SEQUENCE(store, listed ? e->comma : TERM_EMPTY, spaced(e, shape_item(s, listed)), rest);
        rest = term_or(store, rest, listed >= count.min ? TERM_EMPTY : TERM_DEAD);
    }
    return rest;
}

static term enclose(const emitter *e, char open, term inside, char close) {
    term_store *store = e->c->store;
    return TERM_SEQUENCE(store, term_byte(store, open), e->space, inside, term_byte(store, close));
}

static term emit_node(const emitter *e, node_id id, unsigned types, const notation *how);

static term emit_member(const emitter *e, term key, node_id value, const notation *how) {
    term_store *store = e->c->store;
    if (!how || !how->member_end)
        return term_then(store, key, spaced(e, value));
    return TERM_SEQUENCE(store, key, emit_node(e, value, TYPE_ANY, how), how->member_end);
}

/* What stands within an object's braces. */
static term emit_members(const emitter *e, const shape *s, const notation *how) {
    compiler *c = e->c;
    term *members = BUDGET_NEW(c->cost, c->alloc.mem, term, s->property_count);
    bool *required = BUDGET_NEW(c->cost, c->alloc.mem, bool, s->property_count);
    if (!members || !required || missing_member(e, s) != NODE_ANY)
        return TERM_DEAD;
    member_list list = {members,
                        required,
                        .separator = how && how->member_end ? TERM_EMPTY : e->comma,
                        .min = s->member_count.min,
                        .max = s->member_count.max,
                        .in_order = c->options.in_order};
    for (const property *p = s->properties; p && p < s->properties + s->property_count; p++) {
        members[list.count] = emit_member(e, spell_key(c, name_text(c, p->name), how), p->value, how);
        if (p->required && members[list.count] == TERM_DEAD && !c->cost->spent)
            refuse_inexpressible(e, p->value);
        required[list.count] = p->required;
        list.count += members[list.count] != TERM_DEAD;
    }
    for (uint32_t i = 0; i < s->region_count; i++) {
        term key = spell_other_keys(c, s, s->regions[i].keys, how);
        list.extra = term_or(c->store, list.extra, emit_member(e, key, s->regions[i].value, how));
    }
    return term_members(c->store, list);
}

/* The node's values of these types. `how` spells the scalars; arrays and objects are as the emitter has them.
 */
static term emit_node(const emitter *e, node_id id, unsigned types, const notation *how) {
    term_store *store = e->c->store;
    shape_list shapes = shapes_at(e, id);
    size_t begun = choice_begin(store);
    for (size_t i = 0; i < shapes.count && !store->cost.spent; i++) {
        shape s = shapes.items[i];
        s.types &= types;
        choice_add(store, emit_scalars(e->c, &s, how));
        if (s.types & TYPE_ARRAY)
            choice_add(store, enclose(e, '[', emit_items(e, &s), ']'));
        if (s.types & TYPE_OBJECT)
            choice_add(store, enclose(e, '{', emit_members(e, &s, e->how), '}'));
    }
    return choice_end(store, begun);
}

/* Only arrays and objects can recurse, so a node without them needs no rule. */
static void emit_rules(const emitter *e) {
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < e->reached.count && !e->c->cost->spent; i++) {
            node *n = node_at(e->c, e->reached.items[i]);
            if (!n->satisfiable || !n->has_containers)
                continue;
            if (!pass) {
                n->value = term_rule(e->c->store);
                continue;
            }
            term body = emit_node(e, e->reached.items[i], TYPE_ANY, e->how);
            if (body == TERM_DEAD && !e->c->cost->spent)
                refuse_inexpressible(e, e->reached.items[i]);
            term_set_rule(e->c->store, n->value, body);
        }
    }
}

/* The node's objects in a notation that writes only their members. */
static term emit_unbraced(const emitter *e, node_id id, const notation *how) {
    term_store *store = e->c->store;
    shape_list shapes = shapes_at(e, id);
    size_t begun = choice_begin(store);
    for (size_t i = 0; i < shapes.count && !store->cost.spent; i++)
        if (shapes.items[i].types & TYPE_OBJECT)
            choice_add(store, emit_members(e, &shapes.items[i], how));
    return choice_end(store, begun);
}

static term emit_root(const emitter *e, node_id root) {
    const schema_options *options = &e->c->options;
    unsigned types = 0;
    for (size_t i = 0; i < shapes_at(e, root).count; i++)
        types |= shapes_at(e, root).items[i].types;
    term value = options->only_objects && types != TYPE_OBJECT ? emit_node(e, root, TYPE_OBJECT, e->how)
                                                               : node_at(e->c, root)->value;
    if (value == TERM_DEAD && !e->c->cost->spent)
        compiler_refuse(e->c, schema_at(e, root), NULL, "allows no object");
    if (options->notation == e->how)
        return value;
    *options->as_json = value;
    value = emit_unbraced(e, root, options->notation);
    if (value == TERM_DEAD && !e->c->cost->spent)
        refuse_inexpressible(e, root);
    return value;
}

term emit_value(compiler *c, node_id root) {
    const notation *how = c->options.notation;
    emitter e = {.c = c, .how = how && !how->member_end ? how : NULL};
    c->space = json_whitespace(c->store);
    e.space = e.how ? TERM_EMPTY : c->space;
    e.comma = term_then(c->store, term_byte(c->store, ','), e.space);
    reach(&e, root);
    for (size_t i = 0; i < e.reached.count && !c->cost->spent; i++)
        explore(&e, e.reached.items[i]);
    find_satisfiable(&e);
    emit_rules(&e);
    if (!satisfiable(&e, root) && !c->cost->spent)
        refuse_unsatisfiable(&e, root);
    term value = c->cost->spent ? TERM_DEAD : emit_root(&e, root);
    free(e.reached.items);
    return value;
}
