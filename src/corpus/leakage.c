#include "corpus/leakage.h"

#include <stdlib.h>

#include "base/util.h"

enum {
    BOILERPLATE_REPEATS = 3,
};

typedef ARRAY(uint64_t) hash_list;

static uint64_t hash_span(const int32_t *tokens) {
    return fnv1a(FNV1A_START, tokens, LEAKAGE_SPAN * sizeof *tokens);
}

static uint32_t hash_short_span(const int32_t *tokens) {
    return (uint32_t)mix64(fnv1a(FNV1A_START, tokens, LEAKAGE_SHORT_SPAN * sizeof *tokens));
}

static void record(metadata *meta, const char *key, const char *short_key, const int32_t *tokens,
                   size_t count) {
    size_t spans = count / LEAKAGE_SPAN, short_spans = count / LEAKAGE_SHORT_SPAN;
    uint64_t *hashes = calloc(spans + 1, sizeof *hashes);
    uint32_t *short_hashes = calloc(short_spans + 1, sizeof *short_hashes);
    if (hashes && short_hashes) {
        for (size_t i = 0; i < spans; i++)
            hashes[i] = hash_span(tokens + i * LEAKAGE_SPAN);
        for (size_t i = 0; i < short_spans; i++)
            short_hashes[i] = hash_short_span(tokens + i * LEAKAGE_SHORT_SPAN);
        meta_set_array(meta, key, META_U64, hashes, spans);
        meta_set_array(meta, short_key, META_U32, short_hashes, short_spans);
    }
    meta->failed |= !hashes || !short_hashes;
    free(hashes);
    free(short_hashes);
}

void leakage_record(metadata *meta, const int32_t *tokens, size_t count) {
    record(meta, LEAKAGE_KEY, LEAKAGE_SHORT_KEY, tokens, count);
}

void leakage_record_imatrix(metadata *meta, const int32_t *tokens, size_t count) {
    record(meta, IMATRIX_SPANS_KEY, IMATRIX_SHORT_SPANS_KEY, tokens, count);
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

/* The first token is left out, because either text may have had a BOS put there. */
static bool is_recorded_whole(const passage *text, const metadata *meta, const char *key) {
    const meta_entry *entry = meta_find_array(meta, key, META_U32);
    if (!entry || text->length < LEAKAGE_LEAST_LENGTH || text->length - text->prompt >= 2 * LEAKAGE_SPAN - 1)
        return false;
    const uint32_t *recorded = entry->values;
    for (int start = 1; start <= LEAKAGE_SHORT_SPAN; start++) {
        size_t spans = (size_t)(text->length - start) / LEAKAGE_SHORT_SPAN;
        uint32_t first = hash_short_span(text->tokens + start);
        for (size_t at = 0; at + spans <= entry->count; at++) {
            size_t same = recorded[at] == first;
            while (same && same < spans &&
                   recorded[at + same] == hash_short_span(text->tokens + start + same * LEAKAGE_SHORT_SPAN))
                same++;
            if (same == spans)
                return true;
        }
    }
    return false;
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
    for (size_t i = 0; ok && i < count; i++) {
        bool whole = is_recorded_whole(&list[i], meta, LEAKAGE_SHORT_KEY) ||
                     is_recorded_whole(&list[i], meta, IMATRIX_SHORT_SPANS_KEY);
        leaked[i] = whole ? list[i].length - list[i].prompt : count_leaked(&list[i], &recorded, &own);
    }
    free(recorded.items);
    free(own.items);
    return ok || fail_memory(err);
}
