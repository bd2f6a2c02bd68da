#include "corpus/overlap.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

enum {
    HALF = WINDOW_TOKENS / 2,
};

static uint32_t hash_tokens(const int32_t *tokens, size_t count) {
    return (uint32_t)mix64(fnv1a(FNV1A_START, tokens, count * sizeof *tokens));
}

static size_t window_start(size_t end) {
    return end - MIN(end, WINDOW_TOKENS);
}

/* Of the window that ends before token `end`, which is at least HALF. */
static uint64_t hash_window(const int32_t *tokens, size_t end) {
    size_t start = window_start(end), middle = end - HALF;
    return window_hash_of(hash_tokens(tokens + start, middle - start), hash_tokens(tokens + middle, HALF));
}

static void mark_window(bool *marks, size_t end) {
    for (size_t i = window_start(end); i < end; i++)
        marks[i] = true;
}

bool windows_add(window_list *list, const int32_t *tokens, size_t count, error *err) {
    for (size_t end = HALF; end <= count; end++)
        if (!array_push(list, hash_window(tokens, end)))
            return fail_memory(err);
    return true;
}

static int ascending(const void *a, const void *b) {
    return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

void windows_sort(window_list *list) {
    if (list->items)
        qsort(list->items, list->count, sizeof *list->items, ascending);
}

static size_t lower_bound(const window_list *sorted, uint64_t hash) {
    size_t low = 0;
    for (size_t high = sorted->count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (sorted->items[middle] < hash)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

void windows_mark(const window_list *sorted, size_t times, const int32_t *tokens, size_t count, bool *marks) {
    for (size_t end = HALF; end <= count; end++) {
        uint64_t hash = hash_window(tokens, end);
        size_t last = lower_bound(sorted, hash) + times - 1;
        if (last < sorted->count && sorted->items[last] == hash)
            mark_window(marks, end);
    }
}

/* Marks the windows that were met before. `met` has a flag for each entry of the list. */
static void mark_later_copies(const window_list *own, bool *met, const passage *text, bool *marks) {
    for (size_t end = HALF; end <= (size_t)text->length; end++) {
        bool *flag = &met[lower_bound(own, hash_window(text->tokens, end))];
        if (*flag)
            mark_window(marks, end);
        *flag = true;
    }
}

/* Adds one passage's points to `out`, given its tokens' marks, and returns how many have leaked. */
static size_t divide_points(overlap *out, const passage *text, const bool *repeats, const bool *calibrated) {
    size_t fresh = 0, shared = 0, in_long_runs = 0, run = 0, points_in_run = 0;
    for (int i = 0; i < text->length; i++) {
        bool is_point = i >= text->prompt, is_shared = calibrated[i] && !repeats[i];
        run = is_shared ? run + 1 : 0;
        points_in_run = is_shared ? points_in_run + is_point : 0;
        if (run >= LEAK_TOKENS) {
            in_long_runs += points_in_run;
            points_in_run = 0;
        }
        if (!is_point)
            continue;
        bool counts = !repeats[i] && !calibrated[i];
        out->counts[out->counted + out->repeated + out->calibrated] = counts;
        *(counts ? &out->counted : is_shared ? &out->calibrated : &out->repeated) += 1;
        fresh += counts;
        shared += is_shared;
    }
    return shared >= HALF && shared >= 2 * fresh ? shared : in_long_runs;
}

typedef struct comparison {
    const passage *list;
    size_t count;
    const window_list *calibration;
    window_list own;
    bool *repeats, *calibrated; /* for the tokens of one passage */
} comparison;

/* With `met`, only the later copies of a text repeat. */
static void divide_all(overlap *out, const comparison *c, bool *met) {
    out->counted = out->repeated = out->calibrated = 0;
    for (size_t i = 0; i < c->count; i++) {
        const passage *text = &c->list[i];
        size_t length = (size_t)text->length;
        memset(c->repeats, 0, length);
        memset(c->calibrated, 0, length);
        if (met)
            mark_later_copies(&c->own, met, text, c->repeats);
        else
            windows_mark(&c->own, 2, text->tokens, length, c->repeats);
        windows_mark(c->calibration, 1, text->tokens, length, c->calibrated);
        out->leaked[i] = divide_points(out, text, c->repeats, c->calibrated);
    }
}

bool overlap_find(overlap *out, const passage *list, size_t count, const window_list *calibration, arena *mem,
                  error *err) {
    comparison c = {.list = list, .count = count, .calibration = calibration};
    size_t tokens = 0, longest = 0;
    bool ok = true;
    for (const passage *text = list; ok && text < list + count; text++) {
        tokens += (size_t)text->length;
        longest = MAX(longest, (size_t)text->length);
        ok = windows_add(&c.own, text->tokens, (size_t)text->length, err);
    }
    windows_sort(&c.own);
    *out = (overlap){.counts = ARENA_NEW(mem, bool, tokens + 1), .leaked = ARENA_NEW(mem, size_t, count + 1)};
    c.repeats = ARENA_NEW(mem, bool, longest + 1);
    c.calibrated = ARENA_NEW(mem, bool, longest + 1);
    bool *met = ARENA_NEW(mem, bool, c.own.count + 1);
    ok = ok && ((out->counts && out->leaked && c.repeats && c.calibrated && met) || fail_memory(err));
    if (ok)
        divide_all(out, &c, NULL);
    if (ok && !out->counted && !out->calibrated)
        divide_all(out, &c, met);
    free(c.own.items);
    return ok;
}
