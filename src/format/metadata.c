#include "format/metadata.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"

static const struct {
    const char *name;
    size_t size;
} types[] = {
    [META_U8] = {"u8", 1},       [META_I8] = {"i8", 1},     [META_U16] = {"u16", 2},
    [META_I16] = {"i16", 2},     [META_U32] = {"u32", 4},   [META_I32] = {"i32", 4},
    [META_F32] = {"f32", 4},     [META_BOOL] = {"bool", 1}, [META_STRING] = {"string", sizeof(meta_string)},
    [META_ARRAY] = {"array", 0}, [META_U64] = {"u64", 8},   [META_I64] = {"i64", 8},
    [META_F64] = {"f64", 8},
};

const char *meta_type_name(meta_type type) {
    return types[type].name;
}

size_t meta_type_size(meta_type type) {
    return types[type].size;
}

void meta_free(metadata *meta) {
    free(meta->entries.items);
    free(meta->slots.items);
    arena_free(&meta->mem);
    *meta = (metadata){0};
}

/* The slot that holds the key, or the empty one where it belongs. */
static uint32_t *slot_for(const metadata *meta, const char *key) {
    for (size_t at = mix64(fnv1a(meta->seed, key, strlen(key)));; at++) {
        uint32_t *slot = &meta->slots.items[at % meta->slots.count];
        if (!*slot || strcmp(meta->entries.items[*slot - 1].key, key) == 0)
            return slot;
    }
}

static void fill_slots(metadata *meta) {
    memset(meta->slots.items, 0, meta->slots.count * sizeof *meta->slots.items);
    for (size_t i = 0; i < meta->entries.count; i++)
        *slot_for(meta, meta->entries.items[i].key) = (uint32_t)i + 1;
}

static bool make_room(metadata *meta) {
    if (!array_reserve(&meta->entries, meta->entries.count + 1))
        return false;
    if (2 * meta->entries.count < meta->slots.count)
        return true;
    size_t wanted = 4 * meta->entries.count + 64;
    if (wanted > UINT32_MAX || !array_reserve(&meta->slots, wanted))
        return false;
    meta->slots.count = wanted;
    meta->seed = system_random(); /* a random seed stops hash flooding by a crafted file */
    fill_slots(meta);
    return true;
}

const meta_entry *meta_find(const metadata *meta, const char *key) {
    uint32_t number = meta->slots.count ? *slot_for(meta, key) : 0;
    return number ? &meta->entries.items[number - 1] : NULL;
}

const meta_entry *meta_find_array(const metadata *meta, const char *key, meta_type type) {
    const meta_entry *entry = meta_find(meta, key);
    return entry && entry->is_array && entry->type == type ? entry : NULL;
}

static const meta_entry *find_scalar(const metadata *meta, const char *key) {
    const meta_entry *entry = meta_find(meta, key);
    return entry && !entry->is_array ? entry : NULL;
}

const char *meta_get_string(const metadata *meta, const char *key) {
    const meta_entry *entry = find_scalar(meta, key);
    return entry && entry->type == META_STRING ? ((const meta_string *)entry->values)->data : NULL;
}

bool meta_int_at(const meta_entry *entry, size_t index, int64_t *out) {
    if (index >= entry->count)
        return false;
    switch (entry->type) {
    case META_U8:
        *out = ((const uint8_t *)entry->values)[index];
        return true;
    case META_I8:
        *out = (int64_t)((const int8_t *)entry->values)[index];
        return true;
    case META_U16:
        *out = ((const uint16_t *)entry->values)[index];
        return true;
    case META_I16:
        *out = ((const int16_t *)entry->values)[index];
        return true;
    case META_U32:
        *out = ((const uint32_t *)entry->values)[index];
        return true;
    case META_I32:
        *out = ((const int32_t *)entry->values)[index];
        return true;
    case META_U64:
    case META_I64:
        if (entry->type == META_U64 && ((const uint64_t *)entry->values)[index] > INT64_MAX)
            return false;
        *out = ((const int64_t *)entry->values)[index];
        return true;
    default:
        return false;
    }
}

bool meta_real_at(const meta_entry *entry, size_t index, double *out) {
    int64_t whole;
    if (meta_int_at(entry, index, &whole))
        *out = (double)whole;
    else if (index < entry->count && entry->type == META_F32)
        *out = ((const float *)entry->values)[index];
    else if (index < entry->count && entry->type == META_F64)
        *out = ((const double *)entry->values)[index];
    else
        return false;
    return true;
}

bool meta_get_int(const metadata *meta, const char *key, int64_t *out) {
    const meta_entry *entry = find_scalar(meta, key);
    return entry && meta_int_at(entry, 0, out);
}

bool meta_get_real(const metadata *meta, const char *key, double *out) {
    const meta_entry *entry = find_scalar(meta, key);
    return entry && meta_real_at(entry, 0, out);
}

bool meta_get_bool(const metadata *meta, const char *key, bool *out) {
    const meta_entry *entry = find_scalar(meta, key);
    if (!entry || entry->type != META_BOOL)
        return false;
    *out = *(const uint8_t *)entry->values != 0;
    return true;
}

/* Points the strings at copies of their text, all in one allocation. */
static bool copy_text(arena *mem, meta_string *strings, size_t count) {
    size_t total = count;
    for (size_t i = 0; i < count; i++)
        if (!checked_add(total, strings[i].size, &total))
            return false;
    char *text = arena_alloc(mem, total, 1);
    for (size_t i = 0; text && i < count; text += strings[i++].size + 1) {
        if (strings[i].size)
            memcpy(text, strings[i].data, strings[i].size);
        strings[i].data = text;
    }
    return text != NULL;
}

static void *copy_values(arena *mem, const meta_entry *entry) {
    size_t size = meta_type_size(entry->type);
    void *values = arena_alloc(mem, entry->count, size);
    if (!values || !entry->count)
        return values;
    memcpy(values, entry->values, entry->count * size);
    return entry->type != META_STRING || copy_text(mem, values, entry->count) ? values : NULL;
}

void meta_set(metadata *meta, const meta_entry *entry) {
    meta_entry copy = *entry;
    copy.key = arena_copy(&meta->mem, entry->key, strlen(entry->key));
    copy.values = copy_values(&meta->mem, entry);
    if (!copy.key || !copy.values || !make_room(meta)) {
        meta->failed = true;
        return;
    }
    uint32_t *slot = slot_for(meta, copy.key);
    if (!*slot)
        *slot = (uint32_t)++meta->entries.count;
    meta->entries.items[*slot - 1] = copy;
}

void meta_set_all(metadata *meta, const metadata *from) {
    for (size_t i = 0; i < from->entries.count; i++)
        meta_set(meta, &from->entries.items[i]);
    meta->failed |= from->failed;
}

void meta_set_scalar(metadata *meta, const char *key, meta_type type, const void *value) {
    meta_set(meta, &(meta_entry){.key = key, .type = type, .count = 1, .values = value});
}

void meta_set_array(metadata *meta, const char *key, meta_type type, const void *values, size_t count) {
    meta_set(meta,
             &(meta_entry){.key = key, .type = type, .is_array = true, .count = count, .values = values});
}

void meta_set_string(metadata *meta, const char *key, const char *value) {
    meta_set_scalar(meta, key, META_STRING, &(meta_string){value, strlen(value)});
}

void meta_set_u32(metadata *meta, const char *key, uint32_t value) {
    meta_set_scalar(meta, key, META_U32, &value);
}

void meta_set_f32(metadata *meta, const char *key, float value) {
    meta_set_scalar(meta, key, META_F32, &value);
}

void meta_set_bool(metadata *meta, const char *key, bool value) {
    meta_set_scalar(meta, key, META_BOOL, &(uint8_t){value});
}

bool meta_remove(metadata *meta, const char *key) {
    const meta_entry *entry = meta_find(meta, key);
    if (!entry)
        return false;
    size_t at = (size_t)(entry - meta->entries.items);
    memmove(&meta->entries.items[at], entry + 1, (--meta->entries.count - at) * sizeof *entry);
    fill_slots(meta);
    return true;
}
