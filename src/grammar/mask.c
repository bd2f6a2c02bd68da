/* Computes token masks. A state is split into heads, such as the rest of a string, and the tails that follow
 * them. Most tokens stay within a head, and heads recur, so those tokens are kept in an LRU cache by head.
 * Only the few tokens that run on into a tail are checked at every step. */
#include "grammar/mask.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "grammar/chars.h"
#include "grammar/lexeme.h"

enum {
    SPLIT_LIMIT = 512, /* past this, a state is walked whole: taking it apart could take exponential time */
    WIDE_BYTES = 24,   /* a term that can begin with this many bytes is worth caching */
};

typedef struct walker {
    term_store *store;
    const trie_node *nodes;
    uint64_t *mask;
    cached_mask *entry; /* where exits are noted, or NULL */
    uint32_t settled;   /* the plain tokens of up to this many characters are in the mask already */
} walker;

static void walk(const walker *w, uint32_t parent, term t, bool note_exits);

/* The node's byte is one that `t` can begin with. As there are no dead ends, a leaf needs no derivative. */
static void enter(const walker *w, uint32_t at, term t) {
    trie_node node = w->nodes[at];
    if (node.token != TOKEN_NONE)
        mask_set(w->mask, node.token);
    if (node.child_count)
        walk(w, at, term_derive(w->store, t, node.byte), w->entry != NULL);
}

static void walk(const walker *w, uint32_t parent, term t, bool note_exits) {
    uint32_t begin = w->nodes[parent].children, end = begin + w->nodes[parent].child_count;
    if (!budget_spend(&w->store->cost, 1))
        return;
    byte_set first = term_first(w->store, t);
    note_exits = note_exits && term_nullable(w->store, t);
    for (uint32_t at = begin; at < end; at++) {
        if (w->nodes[at].longest <= w->settled)
            continue;
        if (byte_set_has(&first, w->nodes[at].byte))
            enter(w, at, t);
        if (note_exits && byte_set_has(&w->entry->follow, w->nodes[at].byte))
            budget_got(&w->store->cost, array_push(&w->entry->exits, at));
    }
}

static bool begins_plain(byte_set first) {
    for (int byte = ' '; byte <= '~'; byte++)
        if (byte_set_has(&first, (unsigned)byte) && range_has_plain(byte, byte))
            return true;
    return first.words[3] != 0;
}

/* Whether each plain character is a whole match of `t`, and the beginning of no other: [^"\\] in GBNF. */
static bool is_any_plain_character(term_store *store, term t) {
    code_set lacking = {0};
    bool single = true;
    if (term_get(store, t).kind == KIND_RULE)
        t = term_unfold(store, t);
    while (t && single) {
        term one = choice_next(store, &t);
        term_node node = term_get(store, one);
        if (node.kind == KIND_CHAR && node.index == CHAR_UTF8)
            code_set_add(&lacking, (int32_t)node.min, (int32_t)node.max, &store->cost);
        else
            single = !begins_plain(term_first(store, one));
    }
    code_set_invert(&lacking, CODE_LAST, &store->cost);
    for (size_t i = 0; i < lacking.count; i++)
        single = single && !range_has_plain(lacking.items[i].first, lacking.items[i].last);
    free(lacking.items);
    return single;
}

static plain_runs find_plain_runs(term_store *store, term head) {
    term_node node = term_get(store, head);
    if (node.kind == KIND_TEXT)
        return text_plain_runs(store, node, PLAIN_TOKEN_LIMIT);
    bool repeats_plain = node.kind == KIND_REPEAT && is_any_plain_character(store, node.left);
    return (plain_runs){repeats_plain ? node.max : 0, repeats_plain};
}

static bool fill_entry(masker *m, cached_mask *entry, term head, byte_set follow) {
    size_t size = m->trie->words * sizeof *entry->inside;
    if (!entry->inside)
        entry->inside = malloc(size);
    if (!budget_got(&m->store->cost, entry->inside != NULL))
        return false;
    entry->head = head;
    entry->follow = follow;
    entry->exits.count = 0;
    plain_runs runs = find_plain_runs(m->store, head);
    walker w = {m->store, m->trie->nodes.items, entry->inside, entry,
                MIN(runs.most, (uint32_t)PLAIN_TOKEN_LIMIT)};
    memcpy(entry->inside, m->trie->plain + w.settled * m->trie->words, size);
    bool all_settled = w.settled == PLAIN_TOKEN_LIMIT || (runs.exact && !begins_plain(follow));
    walk(&w, all_settled ? m->trie->not_plain : m->trie->all, head, false);
    return true;
}

static const cached_mask *find_entry(masker *m, term head, byte_set follow) {
    cached_mask *oldest = m->cache;
    for (cached_mask *entry = m->cache; entry < m->cache + MASK_CACHE_SIZE; entry++) {
        if (entry->head == head && !memcmp(&entry->follow, &follow, sizeof follow)) {
            entry->used = ++m->clock;
            return entry;
        }
        if (entry->used < oldest->used)
            oldest = entry;
    }
    oldest->used = ++m->clock;
    return fill_entry(m, oldest, head, follow) ? oldest : NULL;
}

/* Adds the tokens that begin within `head`. */
static void add_head(masker *m, term head, term tail, uint64_t *mask) {
    const cached_mask *entry = find_entry(m, head, term_first(m->store, tail));
    if (!entry || !budget_spend(&m->store->cost, entry->exits.count + m->trie->words / 16))
        return;
    const uint64_t *inside = entry->inside;
    for (size_t i = 0, words = m->trie->words; i < words; i++)
        mask[i] |= inside[i];
    walker w = {m->store, m->trie->nodes.items, mask, NULL, 0};
    for (size_t i = 0; i < entry->exits.count; i++)
        enter(&w, entry->exits.items[i], tail);
}

/* For `t` followed by `tail`: adds the tokens of its cached heads to the mask, and its other alternatives to
 * the open choice, which the caller walks. */
static void take_apart(masker *m, term t, term tail, uint64_t *mask) {
    term_store *store = m->store;
    term_node node = term_get(store, t);
    /* A number starts with few bytes but many tokens, so it is worth caching too; 7 stands for any digit. */
    byte_set first = term_first(store, t);
    bool wide = byte_set_count(&first) >= WIDE_BYTES || byte_set_has(&first, '7');
    if (!wide || node.kind <= KIND_CHAR || m->splits_left-- <= 0) {
        choice_add(store, term_then(store, t, tail));
    } else if (node.kind == KIND_SEQUENCE) {
        take_apart(m, node.left, term_then(store, node.right, tail), mask);
    } else if (node.kind == KIND_CHOICE) {
        while (t && !store->cost.spent)
            take_apart(m, choice_next(store, &t), tail, mask);
    } else if (node.kind == KIND_RULE || node.kind == KIND_MEMBERS) {
        take_apart(m, term_unfold(store, t), tail, mask);
    } else {
        add_head(m, t, tail, mask);
        if (node.nullable)
            take_apart(m, tail, TERM_EMPTY, mask);
    }
}

void masker_add(masker *m, term state, uint64_t *mask) {
    m->splits_left = SPLIT_LIMIT;
    size_t begun = choice_begin(m->store);
    take_apart(m, state, TERM_EMPTY, mask);
    term rest = choice_end(m->store, begun);
    byte_set first = term_first(m->store, rest);
    if (byte_set_count(&first) >= WIDE_BYTES)
        add_head(m, rest, TERM_EMPTY, mask);
    else
        walk(&(walker){m->store, m->trie->nodes.items, mask, NULL, 0}, m->trie->all, rest, false);
}

void masker_clear(masker *m) {
    for (size_t i = 0; i < MASK_CACHE_SIZE; i++) {
        free(m->cache[i].inside);
        free(m->cache[i].exits.items);
        m->cache[i] = (cached_mask){0};
    }
}
