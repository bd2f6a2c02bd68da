#include "grammar/term.h"

#include <stdlib.h>
#include <string.h>

#include "base/system.h"
#include "base/util.h"

enum {
    TERM_LIMIT = 4 << 20,
    FIRST_SLOTS = 1024,
};

bool term_store_create(term_store *store, term_tables *tables) {
    *store = (term_store){.tables = tables, .cost.seed = system_random(), .slot_count = FIRST_SLOTS};
    store->slots = calloc(FIRST_SLOTS, sizeof *store->slots);
    /* Byte set 0 means "not worked out yet", so the constants' empty set is number 1. */
    return store->slots && array_push(&store->nodes, (term_node){.cache.first = 1}) &&
           array_push(&store->nodes, (term_node){.cache.first = 1, .nullable = true}) &&
           array_push(&store->byte_sets, (byte_set){0}) && array_push(&store->byte_sets, (byte_set){0});
}

bool term_store_extend(term_store *store, const term_store *base) {
    *store = (term_store){.base = base,
                          .base_terms = (uint32_t)base->nodes.count,
                          .base_byte_sets = (uint32_t)base->byte_sets.count,
                          .tables = base->tables,
                          .cost.seed = base->cost.seed,
                          .slot_count = FIRST_SLOTS};
    store->slots = calloc(FIRST_SLOTS, sizeof *store->slots);
    store->base_caches = calloc(CEIL_DIV(store->base_terms, TERM_CACHE_PAGE), sizeof(term_cache *));
    return store->slots && store->base_caches;
}

void term_store_free(term_store *store) {
    for (size_t i = 0; store->base_caches && i < CEIL_DIV(store->base_terms, TERM_CACHE_PAGE); i++)
        free(store->base_caches[i]);
    free(store->base_caches);
    free(store->nodes.items);
    free(store->slots);
    free(store->byte_sets.items);
    free(store->memo);
    free(store->branches.items);
}

size_t term_store_bytes(const term_store *store) {
    return store->base_terms / TERM_CACHE_PAGE * sizeof(term_cache *) +
           store->base_cache_pages * TERM_CACHE_PAGE * sizeof(term_cache) +
           store->nodes.capacity * sizeof(term_node) + store->slot_count * sizeof(term) +
           store->byte_sets.capacity * sizeof(byte_set) + store->memo_slots * sizeof(derivative) +
           store->branches.capacity * sizeof(branch);
}

void term_remember(term_store *store, term t, term_cache cache) {
    if (t >= store->base_terms) {
        store->nodes.items[t - store->base_terms].cache = cache;
        return;
    }
    term_cache **page = &store->base_caches[t / TERM_CACHE_PAGE];
    if (!*page) {
        *page = calloc(TERM_CACHE_PAGE, sizeof **page);
        if (!budget_got(&store->cost, *page != NULL))
            return;
        store->base_cache_pages++;
        term start = t - t % TERM_CACHE_PAGE;
        for (term i = start; i < MIN(start + TERM_CACHE_PAGE, store->base_terms); i++)
            (*page)[i - start] = term_at(store, i)->cache;
    }
    (*page)[t % TERM_CACHE_PAGE] = cache;
}

term term_move(term_store *to, const term_store *from, term t) {
    term shared = from->base_terms;
    if (t < shared)
        return t;
    term *moved = calloc(t + 1, sizeof *moved);
    if (!budget_got(&to->cost, moved != NULL))
        return TERM_DEAD;
    /* A term's parts are older than it, so one pass down marks what is in use and one pass up rebuilds it. */
    moved[t] = TERM_EMPTY;
    for (term i = t; i >= shared; i--)
        if (moved[i])
            moved[term_at(from, i)->left] = moved[term_at(from, i)->right] = TERM_EMPTY;
    for (term i = shared; i <= t; i++) {
        term_node node = term_get(from, i);
        node.left = node.left < shared ? node.left : moved[node.left];
        node.right = node.right < shared ? node.right : moved[node.right];
        node.cache = (term_cache){0};
        moved[i] = moved[i] ? term_make(to, node) : TERM_DEAD;
    }
    t = moved[t];
    free(moved);
    return t;
}

static size_t hash_node(const term_store *store, const term_node *node) {
    uint64_t hash = mix64(store->cost.seed ^ ((uint64_t)node->left << 32 | node->right));
    hash ^= ((uint64_t)node->min << 32 | node->max) * (store->cost.seed | 1);
    return mix64(hash + ((uint64_t)node->state << 24 | (uint64_t)node->index << 8 | node->kind));
}

static bool same_node(const term_node *a, const term_node *b) {
    return a->left == b->left && a->right == b->right && a->kind == b->kind && a->index == b->index &&
           a->state == b->state && a->min == b->min && a->max == b->max;
}

static term *find_slot(const term_store *store, const term_node *node) {
    size_t mask = store->slot_count - 1, at = hash_node(store, node) & mask;
    while (store->slots[at] && !same_node(term_at(store, store->slots[at]), node))
        at = (at + 1) & mask;
    return &store->slots[at];
}

static bool grow_slots(term_store *store) {
    term *slots = calloc(store->slot_count * 4, sizeof *slots);
    if (!budget_got(&store->cost, slots != NULL))
        return false;
    free(store->slots);
    store->slots = slots;
    store->slot_count *= 4;
    for (term t = MAX(store->base_terms, TERM_EMPTY + 1); t < store->base_terms + store->nodes.count; t++)
        *find_slot(store, term_at(store, t)) = t;
    return true;
}

term term_make(term_store *store, term_node node) {
    if (!budget_spend(&store->cost, 2) || (store->nodes.count * 2 > store->slot_count && !grow_slots(store)))
        return TERM_DEAD;
    bool may_be_shared = MAX(node.left, node.right) < store->base_terms;
    term shared = may_be_shared ? *find_slot(store->base, &node) : TERM_DEAD;
    if (shared)
        return shared;
    term *slot = find_slot(store, &node);
    if (!*slot && budget_require(&store->cost, store->base_terms + store->nodes.count < TERM_LIMIT) &&
        budget_got(&store->cost, array_push(&store->nodes, node)))
        *slot = store->base_terms + (term)store->nodes.count - 1;
    return *slot;
}

term term_symbols(term_store *store, uint32_t first, uint32_t last) {
    return term_make(store, (term_node){.kind = KIND_SYMBOL, .min = first, .max = last});
}

term term_literal(term_store *store, const char *text, size_t size) {
    term rest = TERM_EMPTY;
    while (size && rest)
        rest = term_then(store, term_byte(store, text[--size]), rest);
    return rest;
}

term term_then(term_store *store, term head, term tail) {
    if (head == TERM_DEAD || tail == TERM_DEAD)
        return TERM_DEAD;
    if (head == TERM_EMPTY || tail == TERM_EMPTY)
        return head == TERM_EMPTY ? tail : head;
    bool nullable = term_nullable(store, head) && term_nullable(store, tail);
    return term_make(store, (term_node){KIND_SEQUENCE, nullable, .left = head, .right = tail});
}

term term_sequence(term_store *store, const term *parts, size_t count) {
    term rest = TERM_EMPTY;
    while (count)
        rest = term_then(store, parts[--count], rest);
    return rest;
}

term term_repeat(term_store *store, term part, uint32_t min, uint32_t max) {
    if (min > max || (part == TERM_DEAD && min))
        return TERM_DEAD;
    if (!max || part <= TERM_EMPTY)
        return TERM_EMPTY;
    if (max == 1)
        return min ? part : term_or(store, part, TERM_EMPTY);
    bool nullable = !min || term_nullable(store, part);
    return term_make(store, (term_node){KIND_REPEAT, nullable, .left = part, .min = min, .max = max});
}

term term_rule(term_store *store) {
    uint32_t number = (uint32_t)store->tables->rules.count;
    if (!budget_got(&store->cost, array_push(&store->tables->rules, TERM_DEAD)))
        return TERM_DEAD;
    return term_make(store, (term_node){.kind = KIND_RULE, .state = number});
}

void term_set_rule(term_store *store, term rule, term body) {
    if (rule != TERM_DEAD)
        store->tables->rules.items[term_get(store, rule).state] = body;
}

branch term_split(term_store *store, term t) {
    term_node node = term_get(store, t);
    if (node.kind != KIND_SEQUENCE)
        return (branch){t, TERM_EMPTY, t};
    branch split = {node.left, node.right, t};
    while ((node = term_get(store, split.head)).kind == KIND_SEQUENCE) {
        split.head = node.left;
        split.tail = term_then(store, node.right, split.tail);
    }
    return split;
}

void choice_add(term_store *store, term t) {
    while (t != TERM_DEAD && budget_spend(&store->cost, 1))
        budget_got(&store->cost, array_push(&store->branches, (branch){.whole = choice_next(store, &t)}));
}

static int compare_branches(const void *left, const void *right) {
    const branch *a = left, *b = right;
    return a->head != b->head ? (a->head > b->head) - (a->head < b->head)
                              : (a->tail > b->tail) - (a->tail < b->tail);
}

/* One alternative for the sorted branches from `first` to before `end`, which share a head. */
static term join_tails(term_store *store, size_t first, size_t end) {
    branch one = store->branches.items[first];
    if (one.tail == store->branches.items[end - 1].tail)
        return term_then(store, one.head, one.tail);
    size_t tails = choice_begin(store);
    for (size_t i = first; i < end; i++)
        choice_add(store, store->branches.items[i].tail);
    return term_then(store, one.head, choice_end(store, tails));
}

static term join_branches(term_store *store, size_t begun) {
    size_t end = store->branches.count;
    for (size_t i = begun; i < end; i++)
        store->branches.items[i] = term_split(store, store->branches.items[i].whole);
    qsort(store->branches.items + begun, end - begun, sizeof(branch), compare_branches);
    term rest = TERM_DEAD;
    while (end > begun) {
        size_t first = end - 1;
        while (first > begun && store->branches.items[first - 1].head == store->branches.items[first].head)
            first--;
        term one = join_tails(store, first, end);
        bool nullable = term_nullable(store, one) || term_nullable(store, rest);
        rest = rest ? term_make(store, (term_node){KIND_CHOICE, nullable, .left = one, .right = rest}) : one;
        end = first;
    }
    return rest;
}

term choice_end(term_store *store, size_t begun) {
    size_t count = store->branches.count - begun;
    term result = count == 1 ? store->branches.items[begun].whole : TERM_DEAD;
    if (count > 1 && budget_spend(&store->cost, 2 * count) && budget_enter(&store->cost)) {
        result = join_branches(store, begun);
        budget_leave(&store->cost);
    }
    store->branches.count = begun;
    return result;
}

term term_or(term_store *store, term a, term b) {
    if (a == TERM_DEAD || b == TERM_DEAD || a == b)
        return a ? a : b;
    size_t begun = choice_begin(store);
    choice_add(store, a);
    choice_add(store, b);
    return choice_end(store, begun);
}
