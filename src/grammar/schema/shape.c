/* The intersection of shapes. */
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "grammar/schema/compiler.h"

enum {
    SHAPE_LIMIT = 4096,
    REGION_LIMIT = 64,
};

static const key_region any_key = {&dfa_everything, NODE_ANY};

const shape shape_any = {
    .types = TYPE_ANY,
    .min.value = -INFINITY,
    .max.value = INFINITY,
    .strings = &dfa_everything,
    .length.max = UNBOUNDED,
    .item_count.max = UNBOUNDED,
    .regions = &any_key,
    .region_count = 1,
    .member_count.max = UNBOUNDED,
};

uint32_t name_id(compiler *c, meta_string name) {
    uint32_t id;
    return intern(&c->names, name.data, name.size, &id) ? id : UINT32_MAX;
}

meta_string name_text(const compiler *c, uint32_t name) {
    if (name >= c->names.entries.count)
        return (meta_string){"", 0};
    return (meta_string){c->names.entries.items[name].key, c->names.entries.items[name].size};
}

static const property *find_property(compiler *c, const shape *s, uint32_t name) {
    bool afforded = budget_spend(c->cost, 1 + s->property_count / 32);
    for (uint32_t i = 0; afforded && i < s->property_count; i++)
        if (s->properties[i].name == name)
            return &s->properties[i];
    return NULL;
}

property shape_property(compiler *c, const shape *s, uint32_t name) {
    const property *named = find_property(c, s, name);
    if (named)
        return *named;
    meta_string text = name_text(c, name);
    for (uint32_t i = 0; i < s->region_count && budget_spend(c->cost, 1 + text.size / 4); i++)
        if (dfa_accepts(s->regions[i].keys, text.data, text.size))
            return (property){name, s->regions[i].value, false};
    return (property){name, NODE_NOTHING, false};
}

node_id shape_item(const shape *s, uint32_t index) {
    return index < s->prefix_count ? s->prefix[index] : s->items;
}

static count_range meet_counts(count_range a, count_range b) {
    return (count_range){MAX(a.min, b.min), MIN(a.max, b.max)};
}

static void meet_arrays(compiler *c, shape *out, const shape *a, const shape *b) {
    uint32_t count = MAX(a->prefix_count, b->prefix_count);
    node_id *prefix = count ? COMPILER_NEW(c, node_id, count) : NULL;
    for (uint32_t i = 0; prefix && i < count; i++)
        prefix[i] = node_and(c, shape_item(a, i), shape_item(b, i));
    out->prefix = prefix;
    out->prefix_count = prefix ? count : 0;
    out->items = node_and(c, a->items, b->items);
    out->item_count = meet_counts(a->item_count, b->item_count);
    out->distinct = a->distinct ? a->distinct : b->distinct;
}

static void meet_properties(compiler *c, shape *out, const shape *a, const shape *b) {
    property *both = COMPILER_NEW(c, property, a->property_count + b->property_count);
    uint32_t count = 0;
    for (uint32_t i = 0; both && i < a->property_count + b->property_count; i++) {
        bool of_a = i < a->property_count;
        property own = of_a ? a->properties[i] : b->properties[i - a->property_count];
        if (!of_a && find_property(c, a, own.name))
            continue;
        property other = shape_property(c, of_a ? b : a, own.name);
        both[count++] =
            (property){own.name, node_and(c, own.value, other.value), own.required || other.required};
    }
    out->properties = both;
    out->property_count = count;
}

static void meet_regions(compiler *c, shape *out, const shape *a, const shape *b) {
    key_region *both = COMPILER_NEW(c, key_region, a->region_count * b->region_count);
    uint32_t count = 0;
    for (uint32_t i = 0; both && i < a->region_count * b->region_count; i++) {
        key_region x = a->regions[i / b->region_count], y = b->regions[i % b->region_count];
        key_region met = {dfa_intersect(c->alloc, x.keys, y.keys), node_and(c, x.value, y.value)};
        if (met.keys && met.keys->start && met.value != NODE_NOTHING &&
            budget_require(c->cost, count < REGION_LIMIT))
            both[count++] = met;
    }
    out->regions = both;
    out->region_count = count;
}

static bool has_any_keys(const shape *s) {
    return !s->property_count && s->regions == &any_key && s->region_count;
}

static void meet_objects(compiler *c, shape *out, const shape *a, const shape *b) {
    out->member_count = meet_counts(a->member_count, b->member_count);
    out->counted_by = a->member_count.min >= b->member_count.min ? a->counted_by : b->counted_by;
    if (has_any_keys(a) || has_any_keys(b)) {
        const shape *other = has_any_keys(a) ? b : a;
        out->properties = other->properties;
        out->property_count = other->property_count;
        out->regions = other->regions;
        out->region_count = other->region_count;
        return;
    }
    meet_properties(c, out, a, b);
    meet_regions(c, out, a, b);
}

shape shape_meet(compiler *c, const shape *a, const shape *b) {
    shape out = shape_any;
    out.types = budget_spend(c->cost, 4) ? a->types & b->types : 0;
    if (out.types & TYPE_NUMBER) {
        out.min = limit_higher(a->min, b->min);
        out.max = limit_lower(a->max, b->max);
        out.step = step_combine(a->step, b->step);
    }
    if (out.types & TYPE_STRING) {
        out.strings = dfa_intersect(c->alloc, a->strings, b->strings);
        out.length = meet_counts(a->length, b->length);
    }
    if (out.types & TYPE_ARRAY)
        meet_arrays(c, &out, a, b);
    if (out.types & TYPE_OBJECT)
        meet_objects(c, &out, a, b);
    return c->cost->spent ? (shape){.strings = &dfa_nothing} : out;
}

shape shape_with_property(compiler *c, const shape *s, property added) {
    property *one = COMPILER_NEW(c, property, 1);
    shape only = shape_any;
    if (one) {
        *one = added;
        only.properties = one;
        only.property_count = 1;
    }
    return shape_meet(c, s, &only);
}

static unsigned possible_types(const shape *s) {
    unsigned types = s->types;
    if ((types & TYPE_INTEGER) && ceill(s->min.value) > s->max.value)
        types &= ~TYPE_INTEGER;
    if (limit_compare(s->min, s->max) > 0 ||
        (!(types & TYPE_INTEGER) && s->min.value == s->max.value && s->min.value == floorl(s->min.value)))
        types &= ~TYPE_NUMBER;
    if (!s->strings->start ||
        MAX(s->length.min, s->strings->states[s->strings->start].distance) > s->length.max)
        types &= ~TYPE_STRING;
    if (s->item_count.min > s->item_count.max)
        types &= ~TYPE_ARRAY;
    uint32_t required = 0;
    for (uint32_t i = 0; i < s->property_count; i++) {
        required += s->properties[i].required;
        if (s->properties[i].required && s->properties[i].value == NODE_NOTHING)
            types &= ~TYPE_OBJECT;
    }
    return MAX(required, s->member_count.min) > s->member_count.max ? types & ~TYPE_OBJECT : types;
}

void shapes_add(compiler *c, shape_list *list, shape s) {
    s.types = budget_spend(c->cost, 1 + s.property_count / 16) ? possible_types(&s) : 0;
    if (!s.types || !budget_require(c->cost, list->count < SHAPE_LIMIT))
        return;
    if (list->count >= list->capacity) {
        shape *items = COMPILER_NEW(c, shape, 2 * list->count + 1);
        if (!items)
            return;
        if (list->count)
            memcpy(items, list->items, list->count * sizeof *items);
        *list = (shape_list){items, list->count, 2 * list->count + 1};
    }
    list->items[list->count++] = s;
}

void shapes_append(compiler *c, shape_list *list, shape_list more) {
    for (size_t i = 0; i < more.count; i++)
        shapes_add(c, list, more.items[i]);
}

shape_list shapes_meet(compiler *c, shape_list a, shape_list b) {
    shape_list both = {0};
    for (size_t i = 0; i < a.count && !c->cost->spent; i++)
        for (size_t j = 0; j < b.count; j++)
            shapes_add(c, &both, shape_meet(c, &a.items[i], &b.items[j]));
    return both;
}
