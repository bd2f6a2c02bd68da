#include "eval/contract/selection.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "eval/contract/judge.h"

typedef struct candidate {
    const char *path, *id;
    json_t *receipt;
    json_int_t bytes;
    judgement judged;
} candidate;

static int order(double a, double b) {
    return (a > b) - (a < b);
}

static bool passes(const candidate *c) {
    return json_array_size(c->judged.reasons) == 0;
}

/* Negative if `a` ranks higher, and then *why says what `b` lost on. */
static int compare_merit(const candidate *a, const candidate *b, const char **why) {
    const struct {
        int result;
        const char *why;
    } steps[] = {
        {order(b->judged.tokens_per_second, a->judged.tokens_per_second), "it is slower"},
        {order(a->judged.first_token_seconds, b->judged.first_token_seconds), "its first token comes later"},
        {order((double)a->bytes, (double)b->bytes), "it is larger"},
        {strcmp(a->id, b->id), "its id is higher"},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        if (steps[i].result) {
            *why = steps[i].why;
            return steps[i].result;
        }
    }
    *why = "it is the same receipt";
    return strcmp(a->path, b->path);
}

static int best_first(const void *first, const void *second) {
    const candidate *a = first, *b = second;
    const char *why;
    if (passes(a) != passes(b))
        return passes(a) ? -1 : 1;
    if (a->judged.unsound != b->judged.unsound)
        return a->judged.unsound - b->judged.unsound;
    return a->judged.miss != b->judged.miss ? order(a->judged.miss, b->judged.miss)
                                            : compare_merit(a, b, &why);
}

static bool load(candidate *out, const contract *c, const char *path, error *err) {
    json_t *receipt = receipt_read(path, err);
    const char *id = json_member_string(receipt, "sha256");
    *out = (candidate){.path = path,
                       .id = id ? id : "",
                       .receipt = receipt,
                       .bytes = json_integer_value(json_member(json_member(receipt, "artifact"), "bytes"))};
    return receipt && judge_receipt(c, receipt, path, &out->judged, err);
}

static bool check_comparable(const contract *c, const candidate *list, size_t count, error *err) {
    const candidate *first = NULL;
    for (const candidate *next = list; next < list + count; next++) {
        if (next->judged.unsound)
            continue;
        first = first ? first : next;
        for (identity i = 0; i < IDENTITY_COUNT; i++) {
            const char *name = identity_names[i], *hash = receipt_identity(first->receipt, name);
            if (!c->pins[i] && strcmp(hash, receipt_identity(next->receipt, name)) != 0)
                return fail(
                    err,
                    "%s and %s differ in their %s, so they cannot be compared; say in the contract which "
                    "counts, as with \"%s\": \"%s\"",
                    first->path, next->path, name, name, hash);
        }
    }
    return true;
}

static json_t *describe(const candidate *c, const candidate *best) {
    const char *why = NULL;
    if (passes(c) && c != best)
        compare_merit(best, c, &why);
    return json_pack("{so sO? ss sb so ss? sI sO? sf sf sO sO*}", "receipt", json_text_of(c->path),
                     "artifact", json_member(json_member(c->receipt, "artifact"), "path"), "id", c->id,
                     "passed", passes(c), "rank", passes(c) ? json_integer(c - best + 1) : json_null(),
                     "lost_because", why, "bytes", c->bytes, "kl_mean",
                     json_member(json_member(c->receipt, "quality"), "kl_mean"), "tokens_per_second",
                     c->judged.tokens_per_second, "first_token_seconds", c->judged.first_token_seconds,
                     "reasons", c->judged.reasons, "tokens_per_second_range", c->judged.spread);
}

static json_t *rank(const contract *c, candidate *list, size_t count, error *err) {
    qsort(list, count, sizeof *list, best_first);
    json_t *all = json_array();
    for (size_t i = 0; i < count; i++)
        all = json_appended(all, describe(&list[i], list));
    json_t *best = json_array_get(all, 0);
    return json_made(json_pack("{ss sO? sO? so}", "primary", regime_names[c->primary], "winner",
                               passes(list) ? best : NULL, "nearest_miss", passes(list) ? NULL : best,
                               "candidates", all),
                     err);
}

json_t *selection_decide(const contract *c, const char *const *receipt_paths, size_t count, error *err) {
    candidate *list = calloc(count, sizeof *list);
    bool ok = list || fail_memory(err);
    for (size_t i = 0; ok && i < count; i++)
        ok = load(&list[i], c, receipt_paths[i], err);
    json_t *verdict = ok && check_comparable(c, list, count, err) ? rank(c, list, count, err) : NULL;
    for (size_t i = 0; list && i < count; i++) {
        json_decref(list[i].receipt);
        json_decref(list[i].judged.reasons);
    }
    free(list);
    return verdict;
}

bool selection_check_winner(const json_t *verdict, error *err) {
    const json_t *nearest = json_member(verdict, "nearest_miss"), *reasons = json_member(nearest, "reasons");
    const json_t *reason = json_array_get(reasons, 0);
    return !nearest ||
           fail(err, "no candidate meets the contract; the nearest miss is %s (%s: %s%s)",
                json_member_string(nearest, "receipt"), json_member_string(reason, "code"),
                json_member_string(reason, "message"), json_array_size(reasons) > 1 ? "; and more" : "");
}
