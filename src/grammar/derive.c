/* Steps a term over one symbol. */
#include <stdlib.h>

#include "base/util.h"
#include "grammar/chars.h"
#include "grammar/lexeme.h"
#include "grammar/members.h"

enum {
    NO_BYTES = 1, /* the index of the empty byte set */
};

#define FIRST_IN_PROGRESS UINT32_MAX

static code_range range_of(term_node node) {
    return (code_range){(int32_t)node.min, (int32_t)node.max};
}

term term_unfold(term_store *store, term t) {
    term_node node = term_get(store, t);
    if (node.kind == KIND_RULE)
        return store->tables->rules.items[node.state];
    term unfolded = term_recall(store, t).unfolded;
    if (!unfolded) {
        unfolded = members_unfold(store, node);
        term_remember(store, t, (term_cache){term_recall(store, t).first, unfolded});
    }
    return unfolded;
}

static const byte_set *byte_set_at(const term_store *store, uint32_t index) {
    return index < store->base_byte_sets ? &store->base->byte_sets.items[index]
                                         : &store->byte_sets.items[index - store->base_byte_sets];
}

static void remember_first(term_store *store, term t, uint32_t index) {
    term_remember(store, t, (term_cache){index, term_recall(store, t).unfolded});
}

static uint32_t first_index(term_store *store, term t);

static void add_first(term_store *store, term t, byte_set *first) {
    uint32_t index = first_index(store, t);
    for (size_t i = 0; i < COUNT_OF(first->words); i++)
        first->words[i] |= byte_set_at(store, index)->words[i];
}

static uint32_t find_first(term_store *store, term t) {
    term_node node = term_get(store, t);
    byte_set first = {0};
    switch (node.kind) {
    case KIND_SYMBOL:
        if (node.min < SYMBOL_TOKEN)
            byte_set_add(&first, (int)node.min, (int)node.max);
        break;
    case KIND_CHAR:
        char_first(store, node.index, range_of(node), &first);
        break;
    case KIND_TEXT:
        text_first(store, node, &first);
        break;
    case KIND_SEQUENCE:
        if (!term_nullable(store, node.left))
            return first_index(store, node.left);
        add_first(store, node.left, &first);
        add_first(store, node.right, &first);
        break;
    case KIND_CHOICE:
        while (t && budget_spend(&store->cost, 1))
            add_first(store, choice_next(store, &t), &first);
        break;
    case KIND_REPEAT:
        return first_index(store, node.left);
    default:
        return first_index(store, term_unfold(store, t));
    }
    bool kept = budget_got(&store->cost, array_push(&store->byte_sets, first));
    return kept ? store->base_byte_sets + (uint32_t)store->byte_sets.count - 1 : NO_BYTES;
}

static uint32_t first_index(term_store *store, term t) {
    uint32_t index = term_recall(store, t).first;
    if (index == FIRST_IN_PROGRESS) {
        store->left_recursive = t;
        store->cost.spent = true;
        return NO_BYTES;
    }
    if (index)
        return index;
    if (!budget_enter(&store->cost))
        return NO_BYTES;
    if (term_at(store, t)->kind == KIND_RULE)
        remember_first(store, t, FIRST_IN_PROGRESS);
    index = find_first(store, t);
    remember_first(store, t, index);
    budget_leave(&store->cost);
    return index;
}

byte_set term_first(term_store *store, term t) {
    uint32_t index = first_index(store, t);
    return *byte_set_at(store, index);
}

static term derive_sequence(term_store *store, term t, uint32_t symbol) {
    branch split = term_split(store, t);
    term within = term_then(store, term_derive(store, split.head, symbol), split.tail);
    return term_nullable(store, split.head) ? term_or(store, within, term_derive(store, split.tail, symbol))
                                            : within;
}

static term derive_choice(term_store *store, term rest, uint32_t symbol) {
    size_t begun = choice_begin(store);
    while (rest && budget_spend(&store->cost, 1))
        choice_add(store, term_derive(store, choice_next(store, &rest), symbol));
    return choice_end(store, begun);
}

static term derive_repeat(term_store *store, term_node node, uint32_t symbol) {
    term again = term_repeat(store, node.left, node.min - (node.min > 0), node.max - (node.max != UNBOUNDED));
    return term_then(store, term_derive(store, node.left, symbol), again);
}

static term find_derivative(term_store *store, term t, uint32_t symbol) {
    term_node node = term_get(store, t);
    switch (node.kind) {
    case KIND_CHAR:
        return symbol < SYMBOL_TOKEN ? char_derive(store, node.index, range_of(node), (uint8_t)symbol)
                                     : TERM_DEAD;
    case KIND_TEXT:
        return symbol < SYMBOL_TOKEN ? text_derive(store, node, (uint8_t)symbol) : TERM_DEAD;
    case KIND_SEQUENCE:
        return derive_sequence(store, t, symbol);
    case KIND_CHOICE:
        return derive_choice(store, t, symbol);
    case KIND_REPEAT:
        return derive_repeat(store, node, symbol);
    default:
        return term_derive(store, term_unfold(store, t), symbol);
    }
}

static derivative *memo_slot(const term_store *store, term t, uint32_t symbol) {
    size_t mask = store->memo_slots - 1, at = mix64(((uint64_t)t << 32 | symbol) ^ store->cost.seed) & mask;
    while (store->memo[at].from && (store->memo[at].from != t || store->memo[at].symbol != symbol))
        at = (at + 1) & mask;
    return &store->memo[at];
}

static bool grow_memo(term_store *store) {
    size_t old_slots = store->memo_slots, slots = MAX(old_slots * 4, (size_t)1024);
    derivative *old = store->memo, *memo = calloc(slots, sizeof *memo);
    if (!budget_got(&store->cost, memo != NULL))
        return false;
    store->memo = memo;
    store->memo_slots = slots;
    for (size_t i = 0; i < old_slots; i++)
        if (old[i].from)
            *memo_slot(store, old[i].from, old[i].symbol) = old[i];
    free(old);
    return true;
}

term term_derive(term_store *store, term t, uint32_t symbol) {
    const term_node *node = term_at(store, t);
    if (node->kind <= KIND_SYMBOL)
        return node->kind == KIND_SYMBOL && symbol >= node->min && symbol <= node->max ? TERM_EMPTY
                                                                                       : TERM_DEAD;
    if (symbol < SYMBOL_TOKEN) {
        uint32_t first = first_index(store, t);
        if (!byte_set_has(byte_set_at(store, first), symbol))
            return TERM_DEAD;
    }
    const derivative *known = store->memo_slots ? memo_slot(store, t, symbol) : NULL;
    if (known && known->from)
        return known->to;
    if (!budget_enter(&store->cost))
        return TERM_DEAD;
    term result = find_derivative(store, t, symbol);
    budget_leave(&store->cost);
    if (store->memo_count * 2 < store->memo_slots || grow_memo(store)) {
        *memo_slot(store, t, symbol) = (derivative){t, result, symbol};
        store->memo_count++;
    }
    return result;
}

term term_derive_text(term_store *store, term t, const char *text, size_t size) {
    for (size_t i = 0; i < size && t; i++)
        t = term_derive(store, t, (uint8_t)text[i]);
    return t;
}
