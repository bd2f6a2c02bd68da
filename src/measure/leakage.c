#include "measure/leakage.h"

#include <stdlib.h>

#include "base/util.h"

enum {
    BOILERPLATE_REPEATS = 3,
};

typedef ARRAY(uint64_t) hash_list;

static uint64_t hash_span(const int32_t *tokens) {
    return fnv1a(FNV1A_START, tokens, LEAKAGE_SPAN * sizeof *tokens);
}

void leakage_record_as(metadata *meta, const char *key, const int32_t *tokens, size_t count) {
    size_t spans = count / LEAKAGE_SPAN;
    uint64_t *hashes = calloc(spans + 1, sizeof *hashes);
    meta->failed |= !hashes;
    for (size_t i = 0; hashes && i < spans; i++)
        hashes[i] = hash_span(tokens + i * LEAKAGE_SPAN);
    if (hashes)
        meta_set_array(meta, key, META_U64, hashes, spans);
    free(hashes);
}

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void sort(hash_list *list) {
    if (list->items)
        qsort(list->items, list->count, sizeof *list->items, ascending);
}

static bool holds(const hash_list *sorted, uint64_t hash, size_t times) {
    size_t low = 0;
    for (size_t high = sorted->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (sorted->items[middle] < hash)
            low = middle + 1;
        else
            high = middle;
    }
    return low + times <= sorted->count && sorted->items[low + times - 1] == hash;
}

static int count_leaked(const passage *text, const hash_list *recorded, const hash_list *own) {
    int leaked = 0, covered = text->prompt;
    for (int at = text->prompt; at + LEAKAGE_SPAN <= text->length; at++) {
        uint64_t hash = hash_span(text->tokens + at);
        if (!holds(recorded, hash, 1) || holds(own, hash, BOILERPLATE_REPEATS))
            continue;
        leaked += at + LEAKAGE_SPAN - MAX(at, covered);
        covered = at + LEAKAGE_SPAN;
    }
    return leaked;
}

static bool add_recorded(hash_list *list, const metadata *meta, const char *key) {
    const meta_entry *entry = meta_find_array(meta, key, META_U64);
    for (size_t i = 0; entry && i < entry->count; i++)
        if (!array_push(list, ((const uint64_t *)entry->values)[i]))
            return false;
    return true;
}

bool leakage_count(const metadata *meta, const passage *list, size_t count, int *leaked, error *err) {
    hash_list recorded = {0}, own = {0};
    bool ok = add_recorded(&recorded, meta, LEAKAGE_KEY) && add_recorded(&recorded, meta, IMATRIX_SPANS_KEY);
    for (size_t i = 0; i < count; i++)
        for (int at = 0; ok && at + LEAKAGE_SPAN <= list[i].length; at++)
            ok = array_push(&own, hash_span(list[i].tokens + at));
    sort(&recorded);
    sort(&own);
    for (size_t i = 0; ok && i < count; i++)
        leaked[i] = count_leaked(&list[i], &recorded, &own);
    free(recorded.items);
    free(own.items);
    return ok || fail_memory(err);
}
