#include "grammar/interner.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

static uint32_t hash_key(uint64_t hash, const uint8_t *key, size_t size) {
    for (; size >= sizeof hash; key += sizeof hash, size -= sizeof hash) {
        uint64_t word;
        memcpy(&word, key, sizeof word);
        hash = mix64(hash ^ word);
    }
    return (uint32_t)mix64(fnv1a(hash, key, size));
}

static bool grow(interner *table) {
    size_t count = MAX(table->slot_count * 4, (size_t)64);
    uint32_t *slots = calloc(count, sizeof *slots);
    if (!budget_got(table->cost, slots != NULL))
        return false;
    for (uint32_t id = 0; id < table->entries.count; id++) {
        size_t at = table->entries.items[id].hash & (count - 1);
        while (slots[at])
            at = (at + 1) & (count - 1);
        slots[at] = id + 1;
    }
    free(table->slots);
    table->slots = slots;
    table->slot_count = count;
    return true;
}

bool intern(interner *table, const void *key, size_t size, uint32_t *id) {
    if (!budget_spend(table->cost, 1 + size / 16) ||
        (table->entries.count * 2 >= table->slot_count && !grow(table)))
        return false;
    uint32_t hash = hash_key(table->cost->seed, key, size);
    size_t mask = table->slot_count - 1, at = hash & mask;
    for (; table->slots[at]; at = (at + 1) & mask) {
        *id = table->slots[at] - 1;
        const interned *entry = &table->entries.items[*id];
        if (entry->hash == hash && entry->size == size && (!size || !memcmp(entry->key, key, size)))
            return true;
    }
    *id = (uint32_t)table->entries.count;
    interned entry = {.key = arena_copy(&table->keys, key, size), .size = (uint32_t)size, .hash = hash};
    if (!budget_got(table->cost, entry.key && array_push(&table->entries, entry)))
        return false;
    table->slots[at] = *id + 1;
    return budget_spend(table->cost, 3);
}

void interner_free(interner *table) {
    free(table->entries.items);
    free(table->slots);
    arena_free(&table->keys);
}
