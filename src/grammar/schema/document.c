#include "grammar/schema/document.h"

#include <string.h>

#include "grammar/digits.h"

/* Where a table has, or is to have, the value for a key; NULL once the budget is spent. */
static const json_t **slot(interner *table, const void *key, size_t size) {
    uint32_t id;
    return intern(table, key, size, &id) ? (const json_t **)&table->entries.items[id].value : NULL;
}

static void remember(interner *table, const void *key, size_t size, const json_t *value) {
    const json_t **place = slot(table, key, size);
    if (place && !*place)
        *place = value;
}

static const json_t *recall(interner *table, const void *key, size_t size) {
    const json_t **place = slot(table, key, size);
    return place ? *place : NULL;
}

static const char *id_of(const json_t *schema) {
    const char *id = json_member_string(schema, "$id");
    return id ? id : json_member_string(schema, "id");
}

static void index_anchor(document *doc, const json_t *schema) {
    const char *anchor = json_member_string(schema, "$anchor");
    const char *name = anchor ? arena_printf(&doc->ids.keys, "#%s", anchor) : NULL;
    if (anchor && budget_got(doc->ids.cost, name != NULL))
        remember(&doc->ids, name, strlen(name), schema);
}

static void index_values(document *doc, const json_t *value, const json_t *base) {
    if (!budget_enter(doc->ids.cost))
        return;
    const char *id = id_of(value), *key;
    if (id && *id) {
        size_t size = strlen(id);
        remember(&doc->ids, id, size - (id[size - 1] == '#'), value);
        base = *id == '#' ? base : value;
    }
    index_anchor(doc, value);
    if (base != doc->root && json_object_get(value, "$ref"))
        remember(&doc->bases, &value, sizeof value, base);
    json_t *child;
    json_object_foreach ((json_t *)value, key, child)
        index_values(doc, child, base);
    for (size_t i = 0; i < json_array_size(value); i++)
        index_values(doc, json_array_get(value, i), base);
    budget_leave(doc->ids.cost);
}

static char read_url_byte(const char **at, const char *end) {
    char c = *(*at)++;
    int32_t escaped = c == '%' ? read_hex(at, end, 2) : -1;
    return (char)(escaped < 0 ? c : escaped);
}

static const json_t *child_named(const json_t *value, const buffer *name) {
    const char *at = buffer_text(name), *end = at + name->size;
    uint32_t index;
    if (json_is_array(value))
        return read_count(&at, end, &index) && at == end ? json_array_get(value, index) : NULL;
    return json_object_getn(value, at, name->size);
}

static const json_t *follow_pointer(const json_t *value, const char *at, budget *cost) {
    const char *end = at + strlen(at);
    buffer name = {0};
    while (value && at < end) {
        buffer_truncate(&name, 0);
        for (at++; at < end && *at != '/';) {
            char c = read_url_byte(&at, end);
            if (c == '~' && (*at == '0' || *at == '1'))
                c = *at++ == '0' ? '~' : '/';
            buffer_putc(&name, c);
        }
        value = budget_got(cost, !name.failed) ? child_named(value, &name) : NULL;
    }
    buffer_free(&name);
    return value;
}

/* The subschema whose $id is this address, as written or beside the base's own. */
static const json_t *find_resource(document *doc, const json_t *base, const char *address, size_t size) {
    const json_t *found = recall(&doc->ids, address, size);
    const char *own = id_of(base), *slash = own ? strrchr(own, '/') : NULL;
    if (found || !slash)
        return found;
    buffer whole = {0};
    buffer_append(&whole, own, (size_t)(slash + 1 - own));
    buffer_append(&whole, address, size);
    found = budget_got(doc->ids.cost, !whole.failed) ? recall(&doc->ids, whole.data, whole.size) : NULL;
    buffer_free(&whole);
    return found;
}

const json_t *document_resolve(document *doc, const json_t *schema) {
    const char *reference = json_member_string(schema, "$ref");
    if (!reference || !budget_spend(doc->ids.cost, strlen(reference) / 4))
        return NULL;
    if (!doc->indexed)
        index_values(doc, doc->root, doc->root);
    doc->indexed = true;
    const json_t *base = recall(&doc->bases, &schema, sizeof schema);
    base = base ? base : doc->root;
    size_t address = strcspn(reference, "#");
    const char *fragment = reference + address + (reference[address] == '#');
    if (*fragment && *fragment != '/')
        return recall(&doc->ids, fragment - 1, strlen(fragment) + 1);
    if (address)
        return follow_pointer(find_resource(doc, base, reference, address), fragment, doc->ids.cost);
    /* Many schemas give each part an $id, yet write their pointers from the root, so try both. */
    const json_t *target = follow_pointer(base, fragment, doc->ids.cost);
    return target ? target : follow_pointer(doc->root, fragment, doc->ids.cost);
}

static bool find_path(const json_t *from, const json_t *value, buffer *out, int depth) {
    if (from == value || depth > JSON_DEPTH_LIMIT)
        return from == value;
    size_t size = out->size, index;
    const char *key;
    json_t *child;
    json_object_foreach ((json_t *)from, key, child) {
        buffer_putc(out, '/');
        for (const char *c = key; *c; c++)
            buffer_puts(out, *c == '~' ? "~0" : *c == '/' ? "~1" : (char[]){(uint8_t)*c < ' ' ? '?' : *c, 0});
        if (find_path(child, value, out, depth + 1))
            return true;
        buffer_truncate(out, size);
    }
    json_array_foreach (from, index, child) {
        buffer_printf(out, "/%zu", index);
        if (find_path(child, value, out, depth + 1))
            return true;
        buffer_truncate(out, size);
    }
    return false;
}

bool document_path(const document *doc, const json_t *value, buffer *out) {
    buffer_putc(out, '#');
    return find_path(doc->root, value, out, 0);
}

bool document_is_old_draft(const document *doc) {
    const char *draft = json_member_string(doc->root, "$schema");
    return draft && strstr(draft, "/draft-0");
}

void document_free(document *doc) {
    interner_free(&doc->ids);
    interner_free(&doc->bases);
}
