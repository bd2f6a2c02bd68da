/* The values of one shape that are outside another. What can't be said as a shape is left out: a number that
 * is no multiple, a wrong item after the first, a wrong key that no property names. */
#include "base/util.h"
#include "grammar/schema/compiler.h"

static shape only(const shape *s, unsigned types) {
    shape part = *s;
    part.types &= types;
    return part;
}

/* Adds `part` with the count at *range, which is within it, below and then above the banned range. */
static void add_other_counts(compiler *c, shape *part, count_range *range, count_range banned,
                             outcomes *out) {
    count_range own = *range;
    if (banned.min > own.min) {
        *range = (count_range){own.min, MIN(own.max, banned.min - 1)};
        shapes_add(c, &out->usual, *part);
    }
    if (banned.max < own.max) {
        *range = (count_range){MAX(own.min, banned.max + 1), own.max};
        shapes_add(c, &out->usual, *part);
    }
    *range = own;
}

static void subtract_numbers(compiler *c, shape part, const shape *banned, outcomes *out) {
    if (banned->step.units)
        compiler_leave_out(c);
    if (limit_compare(banned->min, part.min) > 0) {
        shape lower = part;
        lower.max = limit_lower(part.max, limit_exclude(c->alloc, banned->min, true));
        shapes_add(c, &out->usual, lower);
    }
    if (limit_compare(banned->max, part.max) < 0) {
        part.min = limit_higher(part.min, limit_exclude(c->alloc, banned->max, false));
        shapes_add(c, &out->usual, part);
    }
}

static void subtract_strings(compiler *c, shape part, const shape *banned, outcomes *out) {
    add_other_counts(c, &part, &part.length, banned->length, out);
    part.strings = dfa_subtract(c->alloc, part.strings, banned->strings);
    shapes_add(c, &out->usual, part);
}

/* The values of `own` that fail one claim of `banned`; NODE_NOTHING if there are sure to be none. */
static node_id failing(compiler *c, node_id own, node_id banned, size_t index) {
    claim opposite = node_claim(c, banned, index);
    opposite.denied = !opposite.denied;
    node_id values = own == banned ? NODE_NOTHING : node_and(c, own, node_from_claim(c, opposite));
    return node_is_void(c, values, AT_MOST) ? NODE_NOTHING : values;
}

static void add_with_item(compiler *c, const shape *part, uint32_t index, node_id value, shape_list *out) {
    node_id *prefix = value == NODE_NOTHING ? NULL : COMPILER_NEW(c, node_id, index + 1);
    if (!prefix)
        return;
    prefix[index] = value;
    shape item = shape_any;
    item.prefix = prefix;
    item.prefix_count = item.item_count.min = index + 1;
    shapes_add(c, out, shape_meet(c, part, &item));
}

static void subtract_arrays(compiler *c, shape part, const shape *banned, outcomes *out) {
    bool later_items = banned->items != NODE_ANY && banned->items != part.items &&
                       MIN(part.item_count.max, banned->item_count.max) > banned->prefix_count + 1;
    if (later_items || banned->distinct)
        compiler_leave_out(c);
    add_other_counts(c, &part, &part.item_count, banned->item_count, out);
    for (uint32_t i = 0; i <= banned->prefix_count && !c->cost->spent; i++)
        for (size_t j = 0; j < node_at(c, shape_item(banned, i))->claim_count; j++)
            add_with_item(c, &part, i, failing(c, shape_item(&part, i), shape_item(banned, i), j),
                          &out->usual);
}

static void subtract_property(compiler *c, const shape *part, property own, property banned, outcomes *out) {
    if (banned.required && !own.required)
        shapes_add(c, &out->usual, shape_with_property(c, part, (property){own.name, NODE_NOTHING, false}));
    for (size_t i = 0; i < node_at(c, banned.value)->claim_count; i++) {
        property wrong = {own.name, failing(c, own.value, banned.value, i), true};
        /* A model hardly ever wants a key that only the banned shape names, with a value that it rejects. */
        bool rare = own.value == NODE_ANY && !own.required && banned.value != NODE_NOTHING;
        if (wrong.value != NODE_NOTHING)
            shapes_add(c, rare ? &out->rare : &out->usual, shape_with_property(c, part, wrong));
    }
}

static bool allows_no_member(compiler *c, const shape *s) {
    for (uint32_t i = 0; i < s->region_count; i++)
        if (!node_is_void(c, s->regions[i].value, AT_LEAST))
            return false;
    for (uint32_t i = 0; i < s->property_count; i++)
        if (!node_is_void(c, s->properties[i].value, AT_LEAST))
            return false;
    return true;
}

/* Whether some key that no property names could be valid in `s` and not in `banned`. */
static bool differ_in_other_keys(compiler *c, const shape *s, const shape *banned) {
    for (uint32_t i = 0; i < s->region_count; i++) {
        const dfa *keys = s->regions[i].value == NODE_NOTHING ? &dfa_nothing : s->regions[i].keys;
        for (uint32_t j = 0; j < banned->region_count; j++)
            if (banned->regions[j].value == NODE_ANY || banned->regions[j].value == s->regions[i].value)
                keys = dfa_subtract(c->alloc, keys, banned->regions[j].keys);
        if (!keys || keys->start)
            return true;
    }
    return false;
}

static void subtract_objects(compiler *c, shape part, const shape *banned, outcomes *out) {
    shape both = shape_meet(c, &part, banned);
    /* A repeated key would count twice, so exceeding a maximum can be enforced only if that is 0. */
    bool only_empty = !banned->member_count.max || allows_no_member(c, &both);
    for (uint32_t i = 0; only_empty && i < both.property_count; i++) {
        if (both.properties[i].required) { /* so not even the empty object is in both */
            shapes_add(c, &out->usual, part);
            return;
        }
    }
    if (!only_empty && c->options.dropped &&
        (banned->member_count.max < part.member_count.max || differ_in_other_keys(c, &part, banned)))
        compiler_leave_out(c);
    add_other_counts(c, &part, &part.member_count,
                     (count_range){banned->member_count.min, only_empty ? 0 : UNBOUNDED}, out);
    for (uint32_t i = 0; i < both.property_count && !only_empty; i++) {
        uint32_t name = both.properties[i].name;
        subtract_property(c, &part, shape_property(c, &part, name), shape_property(c, banned, name), out);
    }
}

void shape_subtract(compiler *c, const shape *s, const shape *banned, outcomes *out) {
    unsigned shared = s->types & banned->types;
    shapes_add(c, &out->usual, only(s, ~shared));
    if (shared & TYPE_NUMBER)
        subtract_numbers(c, only(s, shared & TYPE_NUMBER), banned, out);
    if (shared & TYPE_STRING)
        subtract_strings(c, only(s, TYPE_STRING), banned, out);
    if (shared & TYPE_ARRAY)
        subtract_arrays(c, only(s, TYPE_ARRAY), banned, out);
    if (shared & TYPE_OBJECT)
        subtract_objects(c, only(s, TYPE_OBJECT), banned, out);
}
