#include "tokenizer/index.h"

#include <string.h>

#include "base/system.h"
#include "base/util.h"

size_t index_slot_count(size_t count) {
    size_t slots = 2;
    while (slots < 2 * count)
        slots *= 2;
    return slots;
}

bool index_create(token_index *index, const meta_string *texts, size_t count, arena *mem, error *err) {
    size_t slots = index_slot_count(count);
    *index = (token_index){texts, ARENA_NEW(mem, int32_t, slots), slots - 1, system_random()};
    if (!index->slots)
        return fail_memory(err);
    for (size_t i = 0; i < slots; i++)
        index->slots[i] = TOKEN_NONE;
    return true;
}

/* The slot that holds the text, or the free one where it belongs. */
static int32_t *slot_of(const token_index *index, uint64_t hash, const char *text, size_t size) {
    for (size_t at = mix64(hash);; at++) {
        int32_t *slot = &index->slots[at & index->mask];
        if (*slot == TOKEN_NONE)
            return slot;
        if (index->texts[*slot].size == size && memcmp(index->texts[*slot].data, text, size) == 0)
            return slot;
    }
}

void index_add(token_index *index, int32_t id) {
    meta_string text = index->texts[id];
    int32_t *slot = slot_of(index, fnv1a(index->seed, text.data, text.size), text.data, text.size);
    if (*slot == TOKEN_NONE)
        *slot = id;
}

int32_t index_find(const token_index *index, const char *text, size_t size) {
    return size ? *slot_of(index, fnv1a(index->seed, text, size), text, size) : TOKEN_NONE;
}

int32_t index_find_hashed(const token_index *index, uint64_t hash, const char *text, size_t size) {
    return *slot_of(index, hash, text, size);
}
