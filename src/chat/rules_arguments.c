/* The grammar of one tool's arguments, in each way of writing them. */
#include <string.h>

#include "base/util.h"
#include "chat/rules.h"
#include "chat/value_types.h"

#define KEY_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$.-"
#define ANY_KEY "[A-Za-z0-9_$.-]{1,64}"

enum {
    MAX_BARE_KEYS = 64, /* the grammar grows with the square of this */
    MAX_TAGGED_KEYS = 256,
    MAX_SCHEMAS = 16384, /* in all tools; the builder bounds the work on each, but a fallback always fits */
    MAX_LOGGED = 600,
};

typedef struct tool_writer {
    rule_writer *w;
    grammar_builder *builder;
    const json_t *tool, *root;
    bool strict;
    const char *key; /* of the argument that is being compiled by itself, or NULL */
} tool_writer;

/* A strict tool is refused for it; for any other it is logged. */
static void cannot_enforce(tool_writer *t, const char *what, size_t size) {
    rule_writer *w = t->w;
    const char *name = function_name(t->tool), *dot = t->key ? "." : "", *key = t->key ? t->key : "";
    if (t->strict && !w->failed)
        w->failed =
            !fail_as(w->err, ERROR_USAGE, "the strict tool %s%s%.64s: %.*s", name, dot, key, (int)size, what);
    else if (w->unenforced.size < MAX_LOGGED)
        buffer_printf(&w->unenforced, "%s%s%s%.64s: %.*s", w->unenforced.size ? "; " : "", name, dot, key,
                      (int)size, what);
}

/* If the schema is of no use at all, any value of the type `fallback` will do; NULL means of any type. */
static piece compile(tool_writer *t, const json_t *schema, const char *bare_end, const char *fallback) {
    buffer dropped = {0};
    schema_options how = {
        .dropped = t->strict ? NULL : &dropped, .document = t->root, .bare_string_end = bare_end};
    piece value = 0;
    error why;
    if (++t->w->schemas == MAX_SCHEMAS)
        t->w->failed = !fail_as(t->w->err, ERROR_USAGE,
                                "tools: there are %d parameters or more; offer fewer tools", MAX_SCHEMAS);
    if (!t->w->failed && !piece_try_schema(t->builder, schema, how, &value, &why)) {
        cannot_enforce(t, why.message, strlen(why.message));
        json_t *loose = json_pack("{s:s*}", "type", fallback);
        value = piece_schema(t->builder, loose ? loose : json_true(),
                             (schema_options){.bare_string_end = bare_end});
        json_decref(loose);
    }
    for (size_t at = 0, size; at < dropped.size; at += size + 1) {
        size = strcspn(dropped.data + at, "\n");
        cannot_enforce(t, dropped.data + at, size);
    }
    buffer_free(&dropped);
    return value;
}

/* The same, for only those values of the schema that have this type. */
static piece compile_as(tool_writer *t, const json_t *schema, const char *type, const char *bare_end) {
    const char *own = json_member_string(schema, "type");
    if (own && strcmp(own, type) == 0)
        return compile(t, schema, bare_end, type);
    json_t *narrowed = json_pack("{s:s, s:[O]}", "type", type, "allOf", schema);
    if (!narrowed)
        t->w->failed = !fail_memory(t->w->err);
    piece value = compile(t, narrowed, bare_end, type);
    json_decref(narrowed);
    return value;
}

static bool is_required(const json_t *schema, const char *key) {
    const json_t *names = json_member(schema, "required");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (name && strcmp(name, key) == 0)
            return true;
    }
    return false;
}

/* A keyword that says more than what each member or item is by itself, or NULL. */
static const char *relating_keyword(const json_t *schema) {
    static const char *const keywords[] = {"$ref",
                                           "$dynamicRef",
                                           "allOf",
                                           "anyOf",
                                           "oneOf",
                                           "not",
                                           "if",
                                           "enum",
                                           "const",
                                           "patternProperties",
                                           "propertyNames",
                                           "minProperties",
                                           "maxProperties",
                                           "dependencies",
                                           "dependentRequired",
                                           "dependentSchemas",
                                           "unevaluatedProperties",
                                           "prefixItems",
                                           "contains",
                                           "uniqueItems",
                                           "unevaluatedItems"};
    for (size_t i = 0; i < COUNT_OF(keywords); i++)
        if (json_object_get(schema, keywords[i]))
            return keywords[i];
    const json_t *names = json_member(schema, "required");
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (!name || !json_object_get(json_member(schema, "properties"), name))
            return "required";
    }
    return NULL;
}

/* The members of an object's schema, each as `write` gives it. */
typedef struct member_rules {
    piece *parts;
    bool *required;
    size_t count;
} member_rules;

static member_rules each_member(tool_writer *t, const json_t *schema,
                                piece (*write)(tool_writer *t, const json_t *value)) {
    json_t *properties = json_member(schema, "properties"), *value;
    member_rules members = {rules_alloc(t->w, json_object_size(properties), sizeof *members.parts),
                            rules_alloc(t->w, json_object_size(properties), sizeof *members.required), 0};
    const char *key;
    json_object_foreach (properties, key, value) {
        if (!members.parts || !members.required || t->w->failed)
            break;
        t->key = key;
        members.required[members.count] = is_required(schema, key);
        members.parts[members.count++] = write(t, value);
    }
    return members;
}

static piece tagged_value(tool_writer *t, const json_t *schema) {
    grammar_builder *b = t->builder;
    unsigned types = value_types(schema, t->root);
    if (types_are_text(types))
        return compile(t, schema, rules_leading_text(t->w, &t->w->syntax->value_end), "string");
    piece value = compile(t, schema, NULL, NULL);
    if (types != TYPE_BOOLEAN || relating_keyword(schema))
        return value;
    /* Their templates print them as Python does, so models have learnt both. */
    return PIECE_CHOICE(b, value, piece_literal(b, "True"), piece_literal(b, "False"));
}

static piece tagged_pair(tool_writer *t, piece key, piece value) {
    rule_writer *w = t->w;
    const call_syntax *syntax = w->syntax;
    return PIECE_SEQUENCE(t->builder, rules_phrase(w, &syntax->key), key, rules_phrase(w, &syntax->value),
                          value, rules_phrase(w, &syntax->value_end), rules_phrase(w, &syntax->member_end));
}

static piece tagged_member(tool_writer *t, const json_t *schema) {
    return tagged_pair(t, piece_literal(t->builder, t->key), tagged_value(t, schema));
}

static piece tagged_arguments(tool_writer *t) {
    grammar_builder *b = t->builder;
    const char *keyword = relating_keyword(t->root);
    if (keyword)
        cannot_enforce(t, keyword, strlen(keyword));
    if (MAX(json_object_size(json_member(t->root, "properties")),
            json_array_size(json_member(t->root, "required"))) > MAX_TAGGED_KEYS) {
        t->w->failed = !fail_as(t->w->err, ERROR_USAGE,
                                "tools: %s has more than the %d parameters that this model can take",
                                function_name(t->tool), MAX_TAGGED_KEYS);
        return 0;
    }
    member_rules members = each_member(t, t->root, tagged_member);
    if (members.count)
        return piece_any_order(b, members.parts, members.required, members.count);
    const json_t *others = json_member(t->root, "additionalProperties");
    if (json_is_false(others) || (!others && json_member(t->root, "properties")))
        return piece_literal(b, "");
    piece any = tagged_pair(t, piece_regex(b, ANY_KEY, strlen(ANY_KEY)),
                            tagged_value(t, others ? others : json_true()));
    return piece_repeat(b, any, 0, PIECE_UNBOUNDED);
}

static piece bare_value(tool_writer *t, const json_t *schema);

static piece bare_member(tool_writer *t, const json_t *schema) {
    buffer key = {0};
    if (*t->key && !t->key[strspn(t->key, KEY_CHARACTERS)])
        buffer_puts(&key, t->key);
    else
        json_write_string(&key, t->key, strlen(t->key), false);
    buffer_putc(&key, ':');
    t->w->failed |= !buffer_ok(&key, t->w->err);
    piece name = piece_literal(t->builder, buffer_text(&key));
    buffer_free(&key);
    return PIECE_SEQUENCE(t->builder, name, bare_value(t, schema));
}

/* Any member may come first, and the others in any order, each after a comma. */
static piece bare_object(tool_writer *t, const json_t *schema) {
    grammar_builder *b = t->builder;
    member_rules members = each_member(t, schema, bare_member);
    piece bodies[MAX_BARE_KEYS + 1], others[MAX_BARE_KEYS], comma = piece_literal(b, ",");
    bool needed[MAX_BARE_KEYS], may_be_empty = true;
    size_t count = 0;
    for (; count < members.count; count++) {
        size_t rest = 0;
        for (size_t i = 0; i < members.count; i++) {
            if (i == count)
                continue;
            needed[rest] = members.required[i];
            others[rest++] = PIECE_SEQUENCE(b, comma, members.parts[i]);
        }
        bodies[count] = members.parts[count];
        if (rest)
            bodies[count] = PIECE_SEQUENCE(b, bodies[count], piece_any_order(b, others, needed, rest));
        may_be_empty &= !members.required[count];
    }
    if (may_be_empty)
        bodies[count++] = piece_literal(b, "");
    return PIECE_SEQUENCE(b, piece_literal(b, "{"), piece_choice(b, bodies, count), piece_literal(b, "}"));
}

static bool fits_bare_object(const json_t *schema) {
    size_t count = json_object_size(json_member(schema, "properties"));
    return count > 0 && count <= MAX_BARE_KEYS && !relating_keyword(schema);
}

static bool fits_bare_array(const json_t *schema) {
    const json_t *least = json_member(schema, "minItems");
    return json_is_object(json_member(schema, "items")) && !json_member(schema, "maxItems") &&
           json_number_value(least) <= 1 && !relating_keyword(schema);
}

static piece bare_array(tool_writer *t, const json_t *schema) {
    grammar_builder *b = t->builder;
    piece item = bare_value(t, json_member(schema, "items"));
    piece more = piece_repeat(b, PIECE_SEQUENCE(b, piece_literal(b, ","), item), 0, PIECE_UNBOUNDED);
    uint32_t least = json_number_value(json_member(schema, "minItems")) > 0;
    return PIECE_SEQUENCE(b, piece_literal(b, "["), piece_repeat(b, PIECE_SEQUENCE(b, item, more), least, 1),
                          piece_literal(b, "]"));
}

/* The parser takes plain JSON too, so whatever is too intricate for this form is still enforced, as that. */
static piece bare_value(tool_writer *t, const json_t *schema) {
    grammar_builder *b = t->builder;
    unsigned types = value_types(schema, t->root);
    if (types == TYPE_OBJECT && fits_bare_object(schema))
        return bare_object(t, schema);
    if (types == TYPE_ARRAY && fits_bare_array(schema))
        return bare_array(t, schema);
    if (!types_are_text(types))
        return compile(t, schema, NULL, NULL);
    const phrase *mark = &t->w->syntax->quote;
    piece quote = rules_phrase(t->w, mark);
    piece text =
        PIECE_SEQUENCE(b, quote, compile_as(t, schema, "string", rules_leading_text(t->w, mark)), quote);
    return types == TYPE_STRING ? text : PIECE_CHOICE(b, text, compile(t, schema, NULL, NULL));
}

piece rules_arguments(rule_writer *w, const json_t *tool) {
    tool_writer t = {.w = w,
                     .builder = w->builder,
                     .tool = tool,
                     .root = function_member(tool, "parameters"),
                     .strict = json_is_true(function_member(tool, "strict"))};
    if (phrase_is_set(&w->syntax->key))
        return tagged_arguments(&t);
    if (phrase_is_set(&w->syntax->quote) && fits_bare_object(t.root))
        return bare_object(&t, t.root);
    return compile_as(&t, t.root, "object", NULL);
}
