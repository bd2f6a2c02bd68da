/* Sets of claims, each stored and expanded once. */
#include "grammar/schema/compiler.h"

enum {
    ALIAS_LIMIT = 16,
    PROOF_DEPTH_LIMIT = 48, /* deeper in the recursion than this, a node is assumed to have values */
};

static node_id intern_node(compiler *c, const uint32_t *claims, size_t count) {
    node_id id;
    if (!intern(&c->nodes, claims, count * sizeof *claims, &id))
        return NODE_NOTHING;
    interned *entry = &c->nodes.entries.items[id];
    if (!entry->value) {
        node *fresh = COMPILER_NEW(c, node, 1);
        if (!fresh)
            return NODE_NOTHING;
        *fresh = (node){.claims = entry->key, .claim_count = count};
        entry->value = fresh;
    }
    return id;
}

/* A claim without padding, to be a key. */
typedef struct claim_key {
    const json_t *value;
    uint32_t constant, denied;
} claim_key;

static node_id intern_claim(compiler *c, claim one) {
    claim_key key = {one.value, one.constant, one.denied};
    uint32_t id;
    return intern(&c->claims, &key, sizeof key, &id) ? intern_node(c, &id, 1) : NODE_NOTHING;
}

claim node_claim(const compiler *c, node_id id, size_t index) {
    const claim_key *key = c->claims.entries.items[node_at(c, id)->claims[index]].key;
    return (claim){key->value, key->constant != 0, key->denied != 0};
}

bool nodes_begin(compiler *c) {
    intern_node(c, NULL, 0);
    intern_claim(c, (claim){.value = json_false()});
    return !c->cost->spent;
}

node_id node_from_claim(compiler *c, claim one) {
    if (one.constant)
        return intern_claim(c, one);
    /* A bare $ref is the same node as its target, so that a definition is compiled once for all its uses. */
    for (int hops = 0; hops < ALIAS_LIMIT && json_object_get(one.value, "$ref"); hops++) {
        const json_t *target =
            c->old_draft || !schema_constrains(one.value) ? document_resolve(&c->doc, one.value) : NULL;
        if (!is_schema(target))
            break;
        one.value = target;
    }
    if (schema_constrains(one.value) || json_object_get(one.value, "$ref"))
        return intern_claim(c, one);
    return json_is_false(one.value) == one.denied ? NODE_ANY : NODE_NOTHING;
}

node_id node_from_schema(compiler *c, const json_t *schema) {
    return node_from_claim(c, (claim){.value = schema});
}

node_id node_and(compiler *c, node_id a, node_id b) {
    if (a == b || a == NODE_NOTHING || b == NODE_ANY)
        return a;
    if (b == NODE_NOTHING || a == NODE_ANY)
        return b;
    const node *left = node_at(c, a), *right = node_at(c, b);
    uint32_t *both = COMPILER_NEW(c, uint32_t, left->claim_count + right->claim_count);
    size_t count = 0;
    for (size_t i = 0, j = 0; both && (i < left->claim_count || j < right->claim_count);) {
        uint32_t x = i < left->claim_count ? left->claims[i] : UINT32_MAX;
        uint32_t y = j < right->claim_count ? right->claims[j] : UINT32_MAX;
        both[count++] = x < y ? x : y;
        i += x <= y;
        j += y <= x;
    }
    return intern_node(c, both, count);
}

const shape_list *node_shapes(compiler *c, node_id id, precision how) {
    node *n = node_at(c, id);
    expansion *result = &n->as[how];
    if (!result->begun) {
        result->begun = true;
        shape_list list = shapes_of(&shape_any);
        /* Denials come last: the more is known of a value, the fewer ways it has to differ. */
        for (int denied = 0; denied < 2; denied++)
            for (size_t i = 0; i < n->claim_count; i++)
                if (node_claim(c, id, i).denied == denied)
                    list = shapes_with_claim(c, list, node_claim(c, id, i), how);
        shapes_append(c, &result->shapes, list);
        result->done = true;
    }
    return result->done ? &result->shapes : NULL;
}

bool shape_is_void(compiler *c, const shape *s, precision how) {
    if (s->types & ~(TYPE_ARRAY | TYPE_OBJECT))
        return false;
    bool arrays = s->types & TYPE_ARRAY, objects = s->types & TYPE_OBJECT;
    for (uint32_t i = 0; arrays && i < s->item_count.min && i <= s->prefix_count; i++)
        arrays = !node_is_void(c, shape_item(s, i), how);
    for (uint32_t i = 0; objects && i < s->property_count; i++)
        objects = !s->properties[i].required || !node_is_void(c, s->properties[i].value, how);
    return !arrays && !objects;
}

bool node_is_void(compiler *c, node_id id, precision how) {
    expansion *result = &node_at(c, id)->as[how];
    if (!budget_spend(c->cost, 1) || id == NODE_NOTHING)
        return true;
    if (result->checked || c->cost->depth > PROOF_DEPTH_LIMIT || !budget_enter(c->cost))
        return result->is_void;
    result->checked = true;
    const shape_list *shapes = node_shapes(c, id, how);
    bool is_void = shapes != NULL;
    for (size_t i = 0; is_void && i < shapes->count; i++)
        is_void = shape_is_void(c, &shapes->items[i], how);
    budget_leave(c->cost);
    return result->is_void = is_void;
}
