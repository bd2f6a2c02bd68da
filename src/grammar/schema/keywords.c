/* Reads the keywords that limit a value directly. */
#include <math.h>
#include <string.h>

#include "base/util.h"
#include "grammar/schema/compiler.h"
#include "grammar/schema/formats.h"

/* One keyword being read into a shape of its own, which starts as shape_any. */
typedef struct reading {
    compiler *c;
    const json_t *schema, *value;
    const char *keyword;
    shape out;
    error problem;
} reading;

static bool malformed(reading *r, const char *wanted) {
    return fail(&r->problem, "its value must be %s", wanted);
}

static bool is_upper(const reading *r) {
    return strstr(r->keyword, "max") || strstr(r->keyword, "Max");
}

static long double number_of(const json_t *value) {
    return limit_of(value).value;
}

static unsigned type_named(const json_t *name) {
    static const struct {
        const char *name;
        unsigned types;
    } names[] = {{"null", TYPE_NULL},       {"boolean", TYPE_TRUE | TYPE_FALSE},
                 {"integer", TYPE_INTEGER}, {"number", TYPE_NUMBER},
                 {"string", TYPE_STRING},   {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (size_t i = 0; json_is_string(name) && i < COUNT_OF(names); i++)
        if (!strcmp(json_string_value(name), names[i].name))
            return names[i].types;
    return 0;
}

static bool read_type(reading *r) {
    bool listed = json_is_array(r->value);
    r->out.types = 0;
    for (size_t i = 0; i < (listed ? json_array_size(r->value) : 1); i++) {
        unsigned types = type_named(listed ? json_array_get(r->value, i) : r->value);
        if (!types)
            return malformed(r,
                             "null, boolean, integer, number, string, array or object, or a list of those");
        r->out.types |= types;
    }
    return true;
}

static bool read_limit(reading *r) {
    bool upper = is_upper(r), strict = r->keyword[0] == 'e';
    const json_t *limit = r->value;
    if (strict && json_is_boolean(limit)) { /* draft 4: it modifies the other keyword */
        limit = json_object_get(r->schema, upper ? "maximum" : "minimum");
        if (json_is_false(r->value) || !limit)
            return true;
    }
    if (!json_is_number(limit))
        return malformed(r, "a number");
    number_limit value = limit_of(limit);
    *(upper ? &r->out.max : &r->out.min) = strict ? limit_exclude(r->c->alloc, value, upper) : value;
    return true;
}

static bool read_multiple(reading *r) {
    return step_from_number(number_of(r->value), &r->out.step) ||
           malformed(r, "a positive number whose digits, without the point, make at most 10000");
}

static bool read_count_limit(reading *r) {
    long double count = number_of(r->value);
    if (!json_is_number(r->value) || count < 0 || count != floorl(count))
        return malformed(r, "a whole number, 0 or more");
    const char *what = r->keyword + strlen("min");
    count_range *range = *what == 'L'   ? &r->out.length
                         : *what == 'I' ? &r->out.item_count
                                        : &r->out.member_count;
    *(is_upper(r) ? &range->max : &range->min) = (uint32_t)fminl(count, UNBOUNDED - 1);
    r->out.counted_by = r->schema;
    return true;
}

static bool read_pattern(reading *r) {
    if (!json_is_string(r->value))
        return malformed(r, "a string");
    r->out.strings = compiler_regex(r->c, string_of(r->value), REGEX_ANYWHERE, &r->problem);
    return r->out.strings != NULL;
}

static bool read_format(reading *r) {
    const string_format *format = json_is_string(r->value) ? format_find(json_string_value(r->value)) : NULL;
    if (!format)
        return true;
    if (!format->pattern)
        return fail(&r->problem, "the format '%s' is not supported; use pattern instead", format->name);
    meta_string pattern = {format->pattern, strlen(format->pattern)};
    r->out.strings = compiler_regex(r->c, pattern, REGEX_WHOLE, &r->problem);
    r->out.length.max = format->max_length ? format->max_length : UNBOUNDED;
    return r->out.strings != NULL;
}

/* The array's elements, as constants or as schemas. */
static void set_prefix(compiler *c, shape *s, const json_t *array, bool constants) {
    node_id *prefix = COMPILER_NEW(c, node_id, json_array_size(array));
    for (s->prefix = prefix; prefix && s->prefix_count < json_array_size(array); s->prefix_count++)
        prefix[s->prefix_count] =
            node_from_claim(c, (claim){json_array_get(array, s->prefix_count), constants, false});
}

static bool read_items(reading *r) {
    const json_t *prefix = json_object_get(r->schema, "prefixItems"),
                 *rest = json_object_get(r->schema, "items");
    if (json_is_array(rest) && rest == r->value) { /* the older spelling of a tuple */
        prefix = rest;
        rest = json_object_get(r->schema, "additionalItems");
    } else if (json_is_array(rest)) {
        rest = NULL;
    }
    bool ok = (!prefix || json_is_array(prefix)) && (!rest || is_schema(rest));
    for (size_t i = 0; i < json_array_size(prefix); i++)
        ok = ok && is_schema(json_array_get(prefix, i));
    if (!ok)
        return malformed(r, "a schema, or a list of schemas");
    set_prefix(r->c, &r->out, prefix, false);
    r->out.items = rest ? node_from_schema(r->c, rest) : NODE_ANY;
    return true;
}

static bool all_strings(const json_t *array) {
    for (size_t i = 0; i < json_array_size(array); i++)
        if (!json_is_string(json_array_get(array, i)))
            return false;
    return json_is_array(array);
}

static bool read_unique(reading *r) {
    const json_t *most = json_object_get(r->schema, "maxItems"), *items = json_object_get(r->schema, "items");
    const json_t *type = json_object_get(r->schema, "type");
    if (!json_is_true(r->value) || (json_is_number(most) && number_of(most) <= 1) ||
        (type_named(type) & ~TYPE_ARRAY))
        return true;
    node_id item = json_is_object(items) ? node_from_schema(r->c, items) : NODE_ANY;
    r->out.distinct = item == NODE_ANY ? NULL : json_object_get(node_claim(r->c, item, 0).value, "enum");
    return (all_strings(r->out.distinct) && !json_object_get(r->schema, "prefixItems")) ||
           fail(&r->problem, "it is supported only where the items are an enum of strings");
}

/* The object's members, as constants that are required or as schemas. */
static void set_properties(compiler *c, shape *s, const json_t *object, bool constants) {
    property *list = COMPILER_NEW(c, property, json_object_size(object));
    const char *key;
    size_t size;
    json_t *value;
    s->properties = list;
    json_object_keylen_foreach ((json_t *)(list ? object : NULL), key, size, value) {
        node_id own = node_from_claim(c, (claim){value, constants, false});
        list[s->property_count++] = (property){name_id(c, (meta_string){key, size}), own, constants};
    }
}

static bool all_schemas(const json_t *object) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)object, key, value)
        if (!is_schema(value))
            return false;
    return json_is_object(object);
}

/* Sets two regions: the keys of the set, and the others. */
static void split_keys(compiler *c, shape *s, const dfa *keys, node_id inside, node_id outside) {
    key_region *regions = COMPILER_NEW(c, key_region, 2);
    const dfa *others = dfa_subtract(c->alloc, &dfa_everything, keys);
    if (!regions || !others)
        return;
    regions[0] = (key_region){keys, inside};
    regions[1] = (key_region){others, outside};
    s->regions = regions;
    s->region_count = 2;
}

static bool read_properties(reading *r) {
    if (!all_schemas(r->value))
        return malformed(r, "an object of schemas");
    set_properties(r->c, &r->out, r->value, false);
    return true;
}

static bool read_pattern_properties(reading *r) {
    if (!all_schemas(r->value))
        return malformed(r, "an object of schemas");
    const char *key;
    size_t size;
    json_t *value;
    json_object_keylen_foreach ((json_t *)r->value, key, size, value) {
        const dfa *keys = compiler_regex(r->c, (meta_string){key, size}, REGEX_ANYWHERE, &r->problem);
        if (!keys)
            return false;
        shape one = shape_any;
        split_keys(r->c, &one, keys, node_from_schema(r->c, value), NODE_ANY);
        r->out = shape_meet(r->c, &r->out, &one);
    }
    return true;
}

static bool read_additional(reading *r) {
    if (!is_schema(r->value))
        return malformed(r, "a schema");
    node_id additional = node_from_schema(r->c, r->value);
    if (additional == NODE_ANY)
        return true;
    const dfa *matched = &dfa_nothing;
    const char *key;
    size_t size;
    json_t *value;
    json_object_keylen_foreach (json_object_get(r->schema, "patternProperties"), key, size, value) {
        const dfa *keys = compiler_regex(r->c, (meta_string){key, size}, REGEX_ANYWHERE, &r->problem);
        if (!keys)
            return false;
        matched = dfa_unite(r->c->alloc, matched, keys);
    }
    set_properties(r->c, &r->out, json_object_get(r->schema, "properties"), false);
    split_keys(r->c, &r->out, matched, NODE_ANY, additional);
    return true;
}

static bool read_required(reading *r) {
    if (!all_strings(r->value))
        return malformed(r, "a list of names");
    r->out = shape_requiring(r->c, r->value);
    return true;
}

static bool read_unsupported(reading *r) {
    bool harmless = r->keyword[0] == 'u' && node_from_schema(r->c, r->value) == NODE_ANY;
    return harmless || fail(&r->problem, "it is not supported; remove it or say the same in another way");
}

/* Properties keep the order in which they are first met, so `properties` comes before `required`. */
static const struct {
    const char *name;
    bool (*read)(reading *r);
} keywords[] = {
    {"type", read_type},
    {"minimum", read_limit},
    {"maximum", read_limit},
    {"exclusiveMinimum", read_limit},
    {"exclusiveMaximum", read_limit},
    {"multipleOf", read_multiple},
    {"minLength", read_count_limit},
    {"maxLength", read_count_limit},
    {"pattern", read_pattern},
    {"format", read_format},
    {"minItems", read_count_limit},
    {"maxItems", read_count_limit},
    {"prefixItems", read_items},
    {"items", read_items},
    {"uniqueItems", read_unique},
    {"minProperties", read_count_limit},
    {"maxProperties", read_count_limit},
    {"properties", read_properties},
    {"patternProperties", read_pattern_properties},
    {"additionalProperties", read_additional},
    {"required", read_required},
    {"contains", read_unsupported},
    {"unevaluatedItems", read_unsupported},
    {"unevaluatedProperties", read_unsupported},
    {"$dynamicRef", read_unsupported},
    {"$recursiveRef", read_unsupported},
};

bool schema_constrains(const json_t *schema) {
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (json_object_get(schema, keywords[i].name))
            return true;
    return schema_has_applicator(schema);
}

const shape *schema_own_shape(compiler *c, const json_t *schema) {
    shape *own = compiler_memo(c, MEMO_OWN_SHAPE, &schema, sizeof schema, sizeof *own);
    if (!own || own->strings)
        return own ? own : &shape_any;
    *own = shape_any;
    reading r = {.c = c, .schema = schema};
    for (size_t i = 0; i < COUNT_OF(keywords) && budget_spend(c->cost, 1); i++) {
        r.keyword = keywords[i].name;
        if (!(r.value = json_object_get(schema, r.keyword)))
            continue;
        r.out = shape_any;
        if (keywords[i].read(&r))
            *own = shape_meet(c, own, &r.out);
        else
            compiler_give_up(c, schema, r.keyword, r.problem.message);
        compiler_check(c, schema, r.keyword);
    }
    return own;
}

shape shape_requiring(compiler *c, const json_t *names) {
    shape s = shape_any;
    property *list = COMPILER_NEW(c, property, json_array_size(names));
    s.properties = list;
    for (size_t i = 0; list && i < json_array_size(names); i++) {
        const json_t *text = json_array_get(names, i);
        uint32_t name = json_is_string(text) ? name_id(c, string_of(text)) : UINT32_MAX;
        if (name != UINT32_MAX && !shape_property(c, &s, name).required)
            list[s.property_count++] = (property){name, NODE_ANY, true};
    }
    return s;
}

static unsigned type_of(const json_t *value) {
    /* 2.0 gets both kinds of number, so that it may be written as its author wrote it. */
    static const unsigned types[] = {
        [JSON_OBJECT] = TYPE_OBJECT,   [JSON_ARRAY] = TYPE_ARRAY, [JSON_STRING] = TYPE_STRING,
        [JSON_INTEGER] = TYPE_INTEGER, [JSON_REAL] = TYPE_NUMBER, [JSON_TRUE] = TYPE_TRUE,
        [JSON_FALSE] = TYPE_FALSE,     [JSON_NULL] = TYPE_NULL,
    };
    return json_is_any_integer(value) ? TYPE_INTEGER : types[json_typeof(value)];
}

static shape constant_shape(compiler *c, const json_t *value) {
    shape s = shape_any;
    s.types = type_of(value);
    if (json_is_number(value)) {
        s.min = s.max = limit_of(value);
    } else if (json_is_string(value)) {
        s.strings = dfa_from_texts(c->alloc, (meta_string[]){string_of(value)}, 1);
    } else if (json_is_array(value)) {
        set_prefix(c, &s, value, true);
        s.item_count = (count_range){s.prefix_count, s.prefix_count};
    } else if (json_is_object(value)) {
        set_properties(c, &s, value, true);
        s.region_count = 0;
    }
    return c->cost->spent ? shape_any : s;
}

shape_list constant_shapes(compiler *c, const json_t *value) {
    shape_list *list = compiler_memo(c, MEMO_CONSTANT, &value, sizeof value, sizeof *list);
    if (list && !list->count)
        shapes_add(c, list, constant_shape(c, value));
    return list ? *list : (shape_list){0};
}

shape_list enum_shapes(compiler *c, const json_t *values) {
    shape_list *list = compiler_memo(c, MEMO_ENUM, &values, sizeof values, sizeof *list);
    if (!list || list->count)
        return list ? *list : (shape_list){0};
    meta_string *texts = COMPILER_NEW(c, meta_string, json_array_size(values));
    size_t count = 0;
    for (size_t i = 0; texts && i < json_array_size(values); i++) {
        const json_t *value = json_array_get(values, i);
        if (json_is_string(value))
            texts[count++] = string_of(value);
        else
            shapes_add(c, list, constant_shape(c, value));
    }
    shape strings = shape_any;
    strings.types = TYPE_STRING;
    strings.strings = dfa_from_texts(c->alloc, texts, count);
    shapes_add(c, list, strings);
    return *list;
}
